import gc
import logging
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from hypothesis import settings

import leanvlm
from leanvlm.models.families import FAMILIES
from leanvlm.runtime.hardware import CPU_BFLOAT16
from tests.grids import GRIDS, covering
from tests.plain_megrezo import original_weights, save_original
from tests.simulated_devices import FIRST, SECOND, simulation
from tests.toy_families import TOYS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
logging.getLogger("torch.__trace").disabled = True  # with pytest's handler, the compiler would describe each tensor


def pytest_addoption(parser):
    parser.addoption("--grid", choices=[*GRIDS], default="pairs", help="which of a test's parameters to combine")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """A test that is named with its parameters always runs, and so does a slow one that is named."""
    if not any("[" in argument for argument in config.args):
        chosen = covering(items, config.getoption("--grid"), config.args)
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]


def pytest_collection_finish():
    """The collector would walk the imported libraries' millions of objects again and again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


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


@pytest.fixture(scope="session")
def megrez_weights():
    return original_weights()


@pytest.fixture(scope="session")
def original_megrez(megrez_weights, tmp_path_factory):
    folder = save_original(tmp_path_factory.mktemp("original"), megrez_weights)
    (folder / "preprocessor_config.json").write_text('{"scale_resolution": 112}')  # small pieces, to be quick
    return folder


@pytest.fixture(scope="session")
def converted_megrez(original_megrez, tmp_path_factory):
    return leanvlm.convert(original_megrez, tmp_path_factory.mktemp("converted"))


@pytest.fixture(scope="session", autouse=True)
def _float32_on_every_cpu():
    """So that no test depends on the machine's default dtype."""
    with mock.patch("leanvlm.runtime.hardware.CPU_BFLOAT16", ()):
        yield


@pytest.fixture(scope="session", autouse=True)
def _torch_alone(tmp_path_factory):
    """Tests of the extra `cpu` turn it on, and keep their graphs to themselves."""
    assets = str(tmp_path_factory.mktemp("assets"))
    with (
        mock.patch.dict("os.environ", LEANVLM_OPENVINO="0", HF_ASSETS_CACHE=assets),
        mock.patch("huggingface_hub.constants.HF_ASSETS_CACHE", assets),
    ):
        yield


@pytest.fixture
def choosing_dtypes(monkeypatch):
    """For a test of that default itself."""
    monkeypatch.setattr("leanvlm.runtime.hardware.CPU_BFLOAT16", CPU_BFLOAT16)


@pytest.fixture
def with_evidence(monkeypatch):
    """The toys with SmolVLM's tiles get the recipe of SmolVLM-256M as their `auto`."""
    for family in ("idefics3", "smolvlm"):
        monkeypatch.setattr(f"leanvlm.models.{family}.configuration_{family}.has_256m_shape", lambda _: True)


@pytest.fixture(params=["left", "right"])
def side(request):
    return request.param


@pytest.fixture(params=[False, True])
def renumber(request, toy):
    if request.param and toy.has_axes:
        pytest.skip("positions on three axes cannot be renumbered")
    return request.param


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def two_devices(request):
    """Their names, and the context to use them in. Beside a single GPU, the CPU is the second."""
    if request.param == "simulated":
        return FIRST, SECOND, simulation
    return "cuda:0", "cuda:1" if torch.cuda.device_count() > 1 else "cpu", exact_float32


def exact_float32():
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def generic_cpu_kernel(monkeypatch):
    """The 4-bit kernel of bitsandbytes for AVX-512 needs widths that divide by 32, which the toy models lack."""
    if find_spec("bitsandbytes"):
        monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False, raising=False)
