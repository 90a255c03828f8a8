"""Real processes with the environment that a launcher gives them. They fork from one server, to import torch once."""

import multiprocessing
import os
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

from leanvlm.cli.main import main

PATIENCE = 300  # seconds. A process that needs more hangs
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def environment_with(folder):
    """For a process that imports from `folder` first."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def command(*arguments):
    return main([*map(str, arguments)])


def _enter(environment, logs, target, arguments):
    os.environ.update(environment)
    for stream, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(logs / f"{environment['RANK']}.{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream)
    sys.exit(target(*arguments))


@contextmanager
def started(count, target, *arguments):
    """Their output goes into the current folder."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["leanvlm.cli.running", __name__])
    shared = {**LOOPBACK, "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(count)}
    environments = [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
    processes = [context.Process(target=_enter, args=(own, Path.cwd(), target, arguments)) for own in environments]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def launch(count, target, *arguments):
    """Each one's exit status, stdout and stderr. Unlike a launcher, this ends none when another fails."""
    with started(count, target, *arguments) as processes:
        for process in processes:
            process.join(PATIENCE)
        statuses = [process.exitcode for process in processes]
    return [
        (status, *(Path(f"{rank}.{name}").read_text() for name in ("out", "err")))
        for rank, status in enumerate(statuses)
    ]
