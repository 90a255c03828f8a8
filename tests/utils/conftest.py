from tests.toolkit.conftest import cli, here  # noqa: F401
