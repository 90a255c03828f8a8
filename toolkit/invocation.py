"""Telling the `leanvlm` command from a program that imports the package. Python runs `__init__.py` first for both."""

import sys
from pathlib import Path

SCRIPTS = ("leanvlm", "leanvlm.exe")


def looks_like_the_command() -> bool:
    """Python was given a script named `leanvlm`, or `-m leanvlm`."""
    if sys.argv[:1] == ["-m"]:  # as it is while Python imports the module's package
        return sys.orig_argv[-len(sys.argv) :][:1] in (["leanvlm"], ["-mleanvlm"])
    return any(Path(name).name in SCRIPTS for name in sys.argv[:1])


def is_the_command() -> bool:
    """A user's own script of that name is not, because it may rely on the registration with the Auto classes."""
    return looks_like_the_command() and (sys.argv[0] == "-m" or _was_installed(Path(sys.argv[0])))


def _was_installed(script: Path) -> bool:
    from importlib.metadata import distributions  # slow, so not before Ctrl-C is handled

    files = (file for one in distributions(name="leanvlm") for file in one.files or () if file.name in SCRIPTS)
    return any(Path(file.locate()).resolve().parent == script.resolve().parent for file in files)
