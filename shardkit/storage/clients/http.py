"""Web servers, read-only, on the sessions of fsspec's HTTP file system. Paths are whole, encoded URLs."""

import base64
import io
import netrc
import os
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import IO, Any, NamedTuple

from shardkit.errors import Fault, MissingExtra
from shardkit.storage.address import encode_url
from shardkit.storage.clients.base import CONNECT_SECONDS, READ_SECONDS, Client
from shardkit.storage.failures import Fatal, Refusal, Throttled, http_date, http_outcome
from shardkit.storage.stamps import Contents, Status, time_stamp, version_stamp
from shardkit.storage.window import Transfer

aiohttp = MissingExtra.load("aiohttp", "Reading http(s)://", "http")
from yarl import URL  # noqa: E402

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
# These say how to reach a server. Any other option may hold a secret, so no redirect takes it to another origin.
_TRANSPORT_OPTIONS = ("proxy", "proxy_auth", "proxy_headers", "ssl", "verify_ssl", "timeout")
_IMAGE_ENDS = (b"\xff\xd9", b"IEND\xaeB`\x82")  # of a JPEG and of a PNG


class _Unsuccessful(Exception):
    def __init__(self, outcome: Fault | Exception) -> None:
        self.outcome = outcome


class _Way(NamedTuple):
    """How to ask one origin."""

    fs: Any
    headers: dict[str, str]
    options: dict[str, Any]


async def _session(**options: Any) -> Any:
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS, sock_read=READ_SECONDS)
    return aiohttp.ClientSession(**{"connector": aiohttp.TCPConnector(limit=0), "timeout": timeout} | options)


def _transport(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in _TRANSPORT_OPTIONS}


def _is_same_origin(first: URL, url: URL) -> bool:
    is_upgrade = (first.scheme, first.port, url.scheme, url.port) == ("http", 80, "https", 443)
    return first.host == url.host and (is_upgrade or (first.scheme, first.port) == (url.scheme, url.port))


def _saved_login(host: str) -> tuple[str, str] | None:
    with suppress(OSError, netrc.NetrcParseError):
        if found := netrc.netrc(os.environ.get("NETRC") or os.path.expanduser("~/.netrc")).authenticators(host):
            return found[0] or found[1], found[2]
    return None


def _status(size: int, headers: Any) -> Status:
    if etag := headers.get("ETag"):
        return Status(size, version_stamp(size, etag))
    return Status(size, time_stamp(size, http_date(headers.get("Last-Modified"))))


def _has_marked_end(answer: Any) -> bool:
    """Otherwise the body ends when the connection does, and one that drops leaves no sign."""
    return answer.content_length is not None or "chunked" in answer.headers.get("Transfer-Encoding", "").lower()


async def _copy(answer: Any, file: IO[bytes], transfer: Transfer, is_held: bool) -> None:
    while piece := await answer.content.readany():
        transfer.advance()
        file.write(piece)
        if is_held:
            transfer.admit(file.tell())


async def _until_whole(fetch: Callable[[], Awaitable[tuple[int, bool]]]) -> None:
    """Repeat a fetch, which returns its length and whether that is certain, until it is or comes twice in a row."""
    earlier = None
    for _ in range(4):
        length, is_certain = await fetch()
        if is_certain or length == earlier:
            return
        earlier = length
    raise OSError("the server tells no length, and each answer has another")


class HTTPClient(Client):
    most_in_flight = 160
    read_only = "a web server"

    def __init__(self, options: dict[str, Any]) -> None:
        from fsspec.implementations.http import HTTPFileSystem

        # aiohttp would look for a proxy and a login again at each request, and fail on a login beside a header.
        of_session = dict(options.get("client_kwargs") or {})
        self._trusts_environment = of_session.pop("trust_env", True)
        own = {"get_client": _session, "skip_instance_cache": True}
        super().__init__(HTTPFileSystem(**own | options | {"client_kwargs": of_session}))
        self._elsewhere = HTTPFileSystem(**own | _transport(options), client_kwargs=_transport(of_session))
        self._ways: dict[tuple[str, str, bool], _Way] = {}

    def outcome(self, error: Exception) -> Fault | Exception:
        if isinstance(error, _Unsuccessful):
            return error.outcome
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            return Fatal(f"{error}. If you trust its issuer, name its certificate in SSL_CERT_FILE")
        if isinstance(error, aiohttp.NonHttpUrlClientError):
            return Refusal("it redirects to something other than HTTP")
        if isinstance(error, aiohttp.InvalidURL):
            return Fault.MISSING
        return super().outcome(error)

    def _new_way(self, url: URL, is_home: bool) -> _Way:
        """A header or the option `auth` comes before the URL's login, and that before the one in ~/.netrc."""
        fs = self.fs if is_home else self._elsewhere
        options = fs.kwargs | {"allow_redirects": False}
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        login = (url.user or "", url.password or "") if url.user or url.password else None
        if self._trusts_environment:
            login = login or _saved_login(url.host or "")
            proxy = urllib.request.getproxies().get(url.scheme)
            if proxy and "proxy" not in fs.client_kwargs and not urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
                options.setdefault("proxy", proxy)
        given = [*headers, *options, *fs.client_kwargs, *dict(fs.client_kwargs.get("headers") or {})]
        if login and not any(name.lower() in ("auth", "authorization") for name in given):
            headers["Authorization"] = "Basic " + base64.b64encode(":".join(login).encode()).decode()
        return _Way(fs, headers, options)

    async def _send(self, method: str, url: URL, first: URL, headers: dict[str, str]) -> Any:
        is_home = url is first or _is_same_origin(first, url)
        if (key := (url.scheme, url.raw_authority, is_home)) not in self._ways:
            self._ways[key] = self._new_way(url, is_home)
        way = self._ways[key]
        session = await way.fs.set_session()
        bare = url.with_user(None) if "@" in url.raw_authority else url
        options = way.options if url is first else way.options | {"params": None}  # a redirect names its whole query
        return await session.request(method, bare, headers=way.headers | headers, **options)

    async def _follow(self, method: str, path: str, headers: dict[str, str]) -> Any:
        """aiohttp's own redirects respell a signed URL, and take our headers wherever they lead."""
        first = url = _parse(path)
        for _ in range(_MOST_REDIRECTS + 1):
            answer = await self._send(method, url, first, headers)
            if answer.status not in _REDIRECTS or "Location" not in answer.headers:
                return answer
            answer.release()
            url = url.join(_parse(answer.headers["Location"].partition("#")[0], escape=True))
            if first.user and not url.user and _is_same_origin(first, url):
                url = url.with_user(first.user).with_password(first.password)
        raise Refusal(f"more than {_MOST_REDIRECTS} redirects")

    @asynccontextmanager
    async def _ask(self, method: str, path: str, **headers: str) -> AsyncIterator[Any]:
        async with await self._follow(method, path, headers) as answer:
            if answer.status >= 300 and answer.status != 416:
                cause = f"HTTP {answer.status} {answer.reason}"
                if answer.status in (400, 401, 403) and b"expired" in (await answer.content.read(4096)).lower():
                    raise OSError(f"{cause}, expired")  # which is no answer about the file
                raise _Unsuccessful(http_outcome(answer.status, cause, answer.headers.get("Retry-After")))
            yield answer

    async def read(self, path: str, transfer: Transfer) -> Contents:
        found = Contents([], [])

        async def fetch() -> tuple[int, bool]:
            async with self._ask("GET", path) as answer:
                is_sized = answer.content_length is not None and "Content-Encoding" not in answer.headers
                if is_sized:
                    transfer.admit(answer.content_length)
                await _copy(answer, body := io.BytesIO(), transfer, is_held=not is_sized)
            data = body.getvalue()
            found[:], found.stamps = [data], [_status(len(data), answer.headers).stamp]
            return len(data), _has_marked_end(answer) or data.endswith(_IMAGE_ENDS)

        await _until_whole(fetch)
        return found

    async def range(self, path: str, start: int, stop: int, transfer: Transfer) -> bytes:
        pieces: list[bytes] = []

        async def fetch() -> tuple[int, bool]:
            pieces.clear()
            async with self._ask("GET", path, Range=f"bytes={start}-{stop - 1}") as answer:
                if answer.status == 416:
                    return 0, True
                at = 0 if answer.status == 200 else start  # some servers ignore ranges
                while at < stop and (piece := await answer.content.readany()):
                    transfer.advance()
                    pieces.append(piece[max(start - at, 0) : stop - at])
                    at += len(piece)
                return at, at >= stop or _has_marked_end(answer)

        await _until_whole(fetch)
        return b"".join(pieces)

    async def status(self, path: str) -> Status:
        try:
            async with self._ask("HEAD", path) as answer:
                if answer.content_length:
                    return _status(answer.content_length, answer.headers)
        except _Unsuccessful as error:  # a signed URL, and many a server, allows only GET
            if error.outcome is Fault.MISSING or isinstance(error.outcome, Throttled):
                raise
        except OSError:
            pass
        async with self._ask("GET", path, Range="bytes=0-0") as answer:
            if answer.status == 416:
                return _status(0, answer.headers)
            total = answer.headers.get("Content-Range", "").rpartition("/")[2]
            if total.isdigit() or answer.content_length is not None:
                return _status(int(total if total.isdigit() else answer.content_length), answer.headers)
            return _status(sum([len(piece) async for piece in answer.content.iter_any()]), answer.headers)

    async def download(self, path: str, local: str, transfer: Transfer) -> None:
        async def fetch() -> tuple[int, bool]:
            async with self._ask("GET", path) as answer:
                with open(local, "wb") as file:
                    await _copy(answer, file, transfer, is_held=False)
                    return file.tell(), _has_marked_end(answer)

        await _until_whole(fetch)

    async def names(self, folder: str, transfer: Transfer) -> list[str]:
        return []


def _parse(text: str, escape: bool = False) -> URL:
    """Take a URL as it is spelled, since another spelling would spoil its signature."""
    try:
        url = URL(encode_url(text) if escape else text, encoded=True)
        url.port  # noqa: B018 (which is checked only on use)
    except ValueError as error:
        raise aiohttp.InvalidURL(text) from error
    return url
