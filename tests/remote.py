"""Running a script as a user would who has no leanvlm."""

import os
import subprocess
import sys

WITHOUT_LEANVLM = """
import gc, sys
sys.modules["leanvlm"] = None  # any import of it now fails
gc.disable()  # it would take a quarter of the imports' time
"""


def run_without_leanvlm(script, *arguments, folder):
    environment = {**os.environ, "HF_MODULES_CACHE": str(folder / "modules")}
    command = [sys.executable, "-c", WITHOUT_LEANVLM + script, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
