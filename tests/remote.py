"""Running a script as a user would who has no leanvlm.

Each gets a new process, forked from one that has imported torch and nothing of Hugging Face's.
"""

import gc
import json
import os
import subprocess
import sys
import traceback
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory


def run_without_leanvlm(script, *arguments, folder):
    environment = {**os.environ, "HF_MODULES_CACHE": str(folder / "modules")}
    with TemporaryDirectory() as logs:
        job = [script, [*map(str, arguments)], str(folder), environment, logs]
        print(json.dumps(job), file=_server().stdin, flush=True)
        status = int(_server().stdout.readline())
        assert status == 0, Path(logs, "2").read_text()
        return Path(logs, "1").read_text()


@cache
def _server():
    """It ends with its input, when the tests do."""
    return subprocess.Popen([sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _run(script, arguments, folder, environment, logs):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(f"{logs}/{stream}", os.O_WRONLY | os.O_CREAT), stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    try:
        exec(script, {"__name__": "__main__", "sys": sys})
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


def _serve():
    sys.modules["leanvlm"] = None  # any import of it now fails
    gc.disable()  # it would take a quarter of the imports' time
    import torch._dynamo
    import torch.distributed.tensor  # noqa: F401

    for line in sys.stdin:
        if not (child := os.fork()):
            os._exit(_run(*json.loads(line)))
        print(os.waitpid(child, 0)[1], flush=True)


if __name__ == "__main__":
    _serve()
