import pytest

import leanvlm
from leanvlm.cli.main import main
from tests.qwen_toys import save_published
from tests.toolkit.requesting import save_speller
from tests.toolkit.watching import watched_passes
from tests.toys import LlavaToy


@pytest.fixture
def cli(capfd):
    """Run a command, and return its exit status, stdout and stderr."""

    def run(*arguments):
        capfd.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capfd.readouterr()

    return run


@pytest.fixture(scope="session")
def llava(tmp_path_factory):
    """A checkpoint for tests that do not depend on the family."""
    return LlavaToy().save(tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="session")
def speller(tmp_path_factory):
    """A checkpoint that can write JSON."""
    return save_speller(tmp_path_factory.mktemp("speller"))


@pytest.fixture(scope="session")
def retriever(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retriever")
    return leanvlm.convert(save_published(folder / "source"), folder / "model")


@pytest.fixture
def passes():
    with watched_passes() as seen:
        yield seen


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty current folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
