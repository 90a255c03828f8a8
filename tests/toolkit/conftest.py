import pytest

from leanvlm.cli.main import main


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
