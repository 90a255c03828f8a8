"""Starting a server on loopback, and asking it about an image."""

import os
import socket
import subprocess
from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from time import monotonic, sleep

import httpx

CHAT, PATIENCE = "/v1/chat/completions", 1800  # seconds


@contextmanager
def local_server(command: Sequence[str]) -> Iterator[httpx.Client]:
    """A client of the server, once that is healthy. Its output is shown only after a failure."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    environment = {name: value for name, value in os.environ.items() if name != "LEANVLM_API_KEY"}
    with TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process:
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False) as client:
                _wait_until_healthy(client, process)
                yield client
        except Exception as error:
            log.seek(0)
            error.add_note(f"The output of {' '.join(command)} ends:\n{log.read()[-3000:].decode(errors='replace')}")
            raise
        finally:
            process.terminate()


def _wait_until_healthy(client: httpx.Client, process: subprocess.Popen[bytes]) -> None:
    deadline = monotonic() + PATIENCE
    while process.poll() is None and monotonic() < deadline:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return
        sleep(0.2)
    raise RuntimeError("The server did not start.")


def image_question(content: bytes, kind: str, question: str) -> list[dict[str, object]]:
    url = f"data:image/{kind.lower()};base64,{b64encode(content).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]
