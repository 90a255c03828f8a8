"""Visual-token pruning as ordinary transformers classes. Importing this registers them with the Auto classes."""

from . import interrupts  # noqa: F401 - first, so that Ctrl-C is quiet during the slow imports

# isort: split
from importlib import import_module
from typing import TYPE_CHECKING

from .invocation import is_the_command

if TYPE_CHECKING or not is_the_command():
    from .api import *  # noqa: F403
    from .api import FAMILIES, __all__  # noqa: F401
else:  # the command imports the library once its flags are parsed

    def __getattr__(name: str) -> object:
        return getattr(import_module(".api", __name__), name)
