"""The server's socket."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from leanvlm.utils.checks import InputError, as_input_error


@contextmanager
def bound_socket(host: str, port: int) -> Iterator[socket.socket]:
    """It does not listen yet, so a load balancer is refused, and not kept waiting, while the model loads."""
    with _named_faults(host, port):
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)  # without the protocol, asyncio leaves Nagle's algorithm on
    with listener:
        with _named_faults(host, port):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        yield listener


def listen(listener: socket.socket) -> str:
    """Returns its URL. Another server may have taken the port since it was bound."""
    host, port = listener.getsockname()[:2]
    with _named_faults(host, port):
        listener.listen()
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


@contextmanager
def _named_faults(host: str, port: int) -> Iterator[None]:
    try:
        with as_input_error(f"{host} is no host's name"):
            yield
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(f"Port {port} is in use. Stop the program that has it, or give another --port.") from error
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Give another --host or --port.") from error
