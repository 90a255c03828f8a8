"""`leanvlm serve` as a command."""

import logging
import os
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import sleep

import httpx
import pytest

from leanvlm.cli.serve import TextHandler
from tests.toolkit.launching import PATIENCE, command, started
from tests.toolkit.serving.served import CHAT, Served, about, reference, until

pytestmark = pytest.mark.usefixtures("here")


def test_a_taken_port_a_bad_key_and_a_missing_extra_exit_2_with_one_line(cli, monkeypatch):
    def said(*flags):
        status, out, err = cli("serve", "--model", "absent", "--port", 0, *flags)
        assert (status, out, err.count("\n")) == (2, "", 1)
        return err

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in said("--port", taken.getsockname()[1])
    assert "from 0 to 65535" in said("--port", 65536)
    monkeypatch.setenv("LEANVLM_API_KEY", "")
    assert "API key is empty" in said()
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert said().endswith("pip install fastapi httpx prometheus-client pydantic uvicorn\n")


def test_a_callers_text_stays_text_in_the_log(capfd):
    error = RuntimeError("a\nforged \x1b[2J")
    fields = {"msg": "from %s", "args": ("b\n\x9b",), "exc_info": (type(error), error, None)}
    TextHandler().emit(logging.makeLogRecord(fields))
    assert capfd.readouterr().err == "from b\\n\\x9b\n  RuntimeError: a\n  forged \\x1b[2J\n"


def serve_once_released(*flags):
    """The command, in a process of its own, with a model that waits for the file `go`."""
    from leanvlm import Engine

    step = Engine.step

    def held(*arguments):
        while not Path("go").exists():
            sleep(0.005)
        return step(*arguments)

    Engine.step = held
    return command("serve", *flags)


def test_sigterm_lets_accepted_requests_finish(speller):
    flags = "--model", speller, "--dtype", "float32", "--method", "none", "--max-new-tokens", 4, "--api-key", "key"
    log = Path("0.err")
    log.touch()
    with started(1, serve_once_released, *flags, "--port", 0, "--served-model-name", "toy") as (process,):
        until(lambda: "Serving toy" in log.read_text() or process.exitcode is not None)
        url = re.search(r"at (http://127\.0\.0\.1:\d+)/v1\n", log.read_text())[1]
        with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http, ThreadPoolExecutor(2) as pool:
            server = Served(url, None, http)
            try:
                assert http.post(CHAT).status_code == 401
                answers = [pool.submit(server.create, about(seed)) for seed in (1, 2)]
                until(lambda: server.metric("requests_waiting") == 2)
                os.kill(process.pid, signal.SIGTERM)
                until(lambda: "Waiting for connections" in log.read_text())
                with pytest.raises(httpx.ConnectError):
                    http.get("/health")
            finally:
                Path("go").touch()
            texts = [one.result().choices[0].message.content for one in answers]
        process.join(PATIENCE)
        assert (process.exitcode, "Traceback" in log.read_text(), Path("0.out").read_text()) == (0, False, "")
    assert texts == [reference(speller).answer(about(seed)).text for seed in (1, 2)]
