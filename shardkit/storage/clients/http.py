"""Web servers, read-only, on the session of fsspec's HTTP file system. Paths are whole, encoded URLs."""

import os
import urllib.request
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from shardkit.errors import Fault, MissingExtra
from shardkit.storage.clients.base import CONNECT_SECONDS, SILENT_SECONDS, Client
from shardkit.storage.stamps import Contents, Status, time_stamp, version_stamp
from shardkit.storage.window import Admit

aiohttp = MissingExtra.load("aiohttp", "Reading http(s)://", "http")
_PIECE = 1 << 20


async def _session(**options: Any) -> Any:
    defaults = {
        "connector": aiohttp.TCPConnector(limit=0),
        "timeout": aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS, sock_read=SILENT_SECONDS),
        # It looks for both again at each request, so only where there is something to find.
        "trust_env": bool(
            urllib.request.getproxies().keys() & {"http", "https"}
            or os.path.exists(os.environ.get("NETRC") or os.path.expanduser("~/.netrc"))
        ),
    }
    return aiohttp.ClientSession(**defaults | options)


def _status(size: int, headers: Any) -> Status:
    if etag := headers.get("ETag"):
        return Status(size, version_stamp(size, etag))
    modified = parsedate_tz(headers.get("Last-Modified"))
    return Status(size, time_stamp(size, modified and mktime_tz(modified)))


class HTTPClient(Client):
    most_in_flight = 160
    read_only = "a web server"

    def __init__(self, options: dict[str, Any]) -> None:
        from fsspec.implementations.http import HTTPFileSystem

        own = {"get_client": _session, "encoded": True, "skip_instance_cache": True}
        super().__init__(HTTPFileSystem(**own | options))

    def outcome(self, error: Exception) -> Fault | Exception:
        is_malformed = isinstance(error, aiohttp.InvalidURL) or (type(error) is ValueError and "URL" in str(error))
        return Fault.MISSING if is_malformed else super().outcome(error)

    @asynccontextmanager
    async def _ask(self, method: str, url: str, **headers: str) -> AsyncIterator[Any]:
        session = await self.fs.set_session()
        headers = {**self.fs.kwargs.get("headers", {}), "Accept-Encoding": "identity", **headers}
        options = self.fs.kwargs | {"headers": headers}
        async with session.request(method, self.fs.encode_url(url), **options) as answer:
            if answer.status >= 300 and answer.status != 416:
                text = (await answer.content.read(4096)).lower()
                if answer.status in (404, 410):
                    raise FileNotFoundError
                if answer.status == 403 and b"expired" not in text:
                    raise PermissionError
                raise OSError(f"HTTP {answer.status} {answer.reason}{', expired' if b'expired' in text else ''}")
            yield answer

    async def read(self, path: str, admit: Admit) -> Contents:
        async with self._ask("GET", path) as answer:
            if answer.content_length is not None and "Content-Encoding" not in answer.headers:
                admit(answer.content_length)
                data = await answer.read()
            else:
                data = bytearray()
                async for piece in answer.content.iter_chunked(_PIECE):
                    data += piece
                    admit(len(data))
            return Contents([bytes(data)], [_status(len(data), answer.headers).stamp])

    async def range(self, path: str, start: int, stop: int) -> bytes:
        async with self._ask("GET", path, Range=f"bytes={start}-{stop - 1}") as answer:
            if answer.status != 200:
                return b"" if answer.status == 416 else bytes(await answer.read())
            pieces, at = [], 0  # this server ignores ranges
            while at < stop and (piece := await answer.content.read(min(_PIECE, stop - at))):
                pieces.append(piece[max(start - at, 0) :])
                at += len(piece)
            return b"".join(pieces)

    async def status(self, path: str) -> Status:
        try:
            async with self._ask("HEAD", path) as answer:
                if answer.content_length:
                    return _status(answer.content_length, answer.headers)
        except FileNotFoundError:
            raise
        except OSError:
            pass  # a signed URL, and many a server, allows only GET
        async with self._ask("GET", path, Range="bytes=0-0") as answer:
            if answer.status == 416:
                return _status(0, answer.headers)
            total = answer.headers.get("Content-Range", "").rpartition("/")[2]
            if total.isdigit() or answer.content_length is not None:
                return _status(int(total if total.isdigit() else answer.content_length), answer.headers)
            return _status(sum([len(piece) async for piece in answer.content.iter_chunked(_PIECE)]), answer.headers)

    async def download(self, path: str, local: str) -> None:
        async with self._ask("GET", path) as answer:
            with open(local, "wb") as file:
                async for piece in answer.content.iter_chunked(_PIECE):
                    file.write(piece)

    async def names(self, folder: str) -> list[str]:
        return []
