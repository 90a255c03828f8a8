"""The `leanvlm` script.

Importing the package takes seconds, since it registers our classes with transformers. So the script stands outside
it, and runs the package's `__init__.py` only once the flags are parsed.
"""

import os
import signal
import sys
from importlib.util import find_spec, module_from_spec

INTERRUPTED = 130


def main() -> int:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))  # there is nothing to clean up yet
    spec = find_spec("leanvlm")
    assert spec is not None and spec.loader is not None
    package, loader = module_from_spec(spec), spec.loader
    sys.modules["leanvlm"] = package
    from leanvlm.cli.main import main as run

    return run(import_package=lambda: loader.exec_module(package))
