import pytest
import torch
from hypothesis import settings

from leanvlm.models.families import FAMILIES
from tests.toys import TOYS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", params=[family.name for family in FAMILIES])
def toy(request):
    return TOYS[request.param]()


@pytest.fixture(params=[family.name for family in FAMILIES if family.stock_model])
def stock_toy(request):
    """Of the families that transformers has too."""
    return TOYS[request.param]()


@pytest.fixture(scope="session")
def checkpoint(toy, tmp_path_factory):
    return toy.save(tmp_path_factory.mktemp("stock"))


@pytest.fixture(params=["left", "right"])
def side(request):
    return request.param


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield
