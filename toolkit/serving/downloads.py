"""Fetching a stranger's URL, from public addresses only."""

import asyncio
import socket
import ssl
from collections.abc import Sequence
from contextlib import aclosing, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx

from leanvlm.processors.media.media_sources import DOWNLOAD_SECONDS
from leanvlm.utils.checks import InputError

from .errors import ApiError
from .media import Attachment

MOST_REDIRECTS, CONNECT_SECONDS = 5, 10
GLOBAL_UNICAST, NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")
PLATFORM = ip_network("168.63.129.16/32"), ip_network("192.0.0.0/24")  # clouds serve their own machines at these
HEADERS = {"User-Agent": "leanvlm", "Accept-Encoding": "identity"}


def is_public(address: IPv4Address | IPv6Address) -> bool:
    """An IPv6 address that stands for an IPv4 address is judged as that."""
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast and not any(address in one for one in PLATFORM)
    inner = IPv4Address(address.packed[-4:]) if address in NAT64 else address.ipv4_mapped or address.sixtofour
    return is_public(inner) if inner else address.is_global and address in GLOBAL_UNICAST


class Downloader:
    """One request's downloads together may take `max_bytes` and `DOWNLOAD_SECONDS`."""

    def __init__(self, is_allowed: bool, max_bytes: int) -> None:
        self.tls, self.max_bytes = ssl.create_default_context() if is_allowed else None, max_bytes

    async def contents(self, attachments: Sequence[Attachment]) -> list[bytes]:
        contents, room, deadline = [], self.max_bytes, asyncio.get_running_loop().time() + DOWNLOAD_SECONDS
        for name, source in attachments:
            if isinstance(source, str):
                source = await self._download(source, name, room, deadline)
                room -= len(source)
            contents.append(source)
        return contents

    async def _download(self, url: str, name: str, room: int, deadline: float) -> bytes:
        if self.tls is None:
            raise InputError(f"{name} is a URL. Send it as a data: URI, or start the server with --allow-urls.")
        try:
            async with asyncio.timeout_at(deadline):
                return await self._follow(httpx.URL(url), room, self.tls)
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            cause = f"it takes over {DOWNLOAD_SECONDS} seconds" if isinstance(error, TimeoutError) else error
            raise InputError(f"{name} cannot be fetched: {cause}. Check the URL, or send a data: URI.") from error

    async def _follow(self, url: httpx.URL, room: int, tls: ssl.SSLContext) -> bytes:
        """A bare transport has no proxy, cookies or redirects, and a new one reuses no other host's connection."""
        for _ in range(MOST_REDIRECTS + 1):
            async with httpx.AsyncHTTPTransport(verify=tls) as transport, aclosing(await _get(transport, url)) as reply:
                if reply.status_code == httpx.codes.OK:
                    return await self._read(reply, room)
                if not reply.has_redirect_location:
                    raise InputError(f"its server answers with status {reply.status_code}")
                url = url.join(reply.headers["location"])
        raise InputError(f"it redirects over {MOST_REDIRECTS} times")

    async def _read(self, reply: httpx.Response, room: int) -> bytes:
        content = bytearray()
        async for chunk in reply.aiter_raw():
            content += chunk
            if len(content) > room:
                remedy = "Give smaller files, or raise the limit with --max-body-bytes."
                raise ApiError(413, f"The downloads have over {self.max_bytes} bytes. {remedy}", "request_too_large")
        return bytes(content)


async def _get(transport: httpx.AsyncHTTPTransport, url: httpx.URL) -> httpx.Response:
    """It connects to the very address that was checked, since a second look-up of the name could give another."""
    if url.scheme not in ("http", "https") or url.userinfo or not 0 <= (url.port or 0) < 2**16:
        raise InputError("only http and https are fetched, with a valid port and no user name")
    host, headers = url.raw_host.decode(), HEADERS | {"Host": url.netloc.decode()}
    extensions = {"sni_hostname": host, "timeout": {"connect": CONNECT_SECONDS}}
    for address in await _public_addresses(host):
        with suppress(httpx.ConnectError, httpx.ConnectTimeout):
            request = httpx.Request("GET", url.copy_with(host=address), headers=headers, extensions=extensions)
            return await transport.handle_async_request(request)
    raise InputError("its server cannot be reached, or has no valid certificate")


async def _public_addresses(host: str) -> list[str]:
    """An unknown name and a private one are refused alike, so that a caller cannot list the private names."""
    addresses = []
    with suppress(socket.gaierror):
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        addresses = [str(address[0]) for *_, address in found]
    if not addresses or not all(is_public(ip_address(one)) for one in addresses):
        raise InputError("its host has no public address")
    return addresses
