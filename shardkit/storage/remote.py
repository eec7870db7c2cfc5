"""A folder behind a URL."""

import copy
import errno
import os
import posixpath
import tempfile
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import IO, TYPE_CHECKING, Any

from shardkit.errors import Fault, OutputError, ShardkitError, StorageError
from shardkit.redaction import SECRET_NAME, redact
from shardkit.storage.address import ALIASES, ENDPOINTS, Address
from shardkit.storage.base import TEMPORARY, Backoff, ByteRange, Outcomes, Page, Store, in_order
from shardkit.storage.stamps import Contents, Status
from shardkit.storage.window import Transfer

if TYPE_CHECKING:
    from shardkit.storage.clients.base import Client

ClientCall = Callable[["Client", Any, Transfer], Awaitable[Any]]
SILENT_SECONDS = 30  # for which calls may stand still
_SECRET_OPTIONS = ("headers", "connection_string")  # beside those whose names say so


def _own_options(address: Address, options: Mapping[str, Any]) -> dict[str, Any]:
    """Options under a protocol's name are for that protocol alone, and the others for every one."""
    protocol = (address.inner or address).protocol
    scopes = {name: ALIASES.get(name, name) for name, value in options.items() if isinstance(value, Mapping)}
    own = {name: value for name, value in options.items() if scopes.get(name) not in (*ENDPOINTS, protocol)}
    for name, scope in scopes.items():
        own |= options[name] if scope == protocol else {}
    return own


def _secrets(options: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(options, Mapping):
        for name, value in options.items():
            yield from _secrets(value, is_secret or bool(SECRET_NAME.search(str(name))) or name in _SECRET_OPTIONS)
    elif is_secret and isinstance(options, str) and len(options) > 5:
        yield options


@contextmanager
def _staging() -> Iterator[tuple[IO[bytes], str]]:
    """Yield a local file, and a path to it. Where it can, it has no name, so a kill leaves nothing behind."""
    is_nameless = os.path.isdir("/proc/self/fd")
    try:
        with (tempfile.TemporaryFile if is_nameless else tempfile.NamedTemporaryFile)() as file:
            yield file, f"/proc/self/fd/{file.fileno()}" if is_nameless else file.name
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OutputError.of(f"{tempfile.gettempdir()} (TMPDIR)", error) from None


class RemoteStore(Store):
    def __init__(self, address: Address, options: Mapping[str, Any]) -> None:
        super().__init__(address.url)
        self.address, self._options = address, _own_options(address, options)
        self.is_shareable = address.protocol != "memory"
        self._run = uuid.uuid4().hex

    def _locate(self, name: str) -> str:
        return redact(replace(self.address, path=f"{self.address.path}/{name}").url)

    def sub(self, folder: str) -> RemoteStore:
        other = copy.copy(self)  # which shares this one's connections
        other.address = replace(self.address, path=posixpath.normpath(f"{self.address.path}/{folder}"))
        other.url = other.address.url
        return other

    def explain(self, error: BaseException) -> str:
        text = super().explain(error)
        for secret in _secrets(self._options):
            text = text.replace(secret, "***")
        return text

    @property
    def _silence(self) -> float:
        return max(SILENT_SECONDS, self.retry_seconds / 2)

    def _client(self) -> Client:
        from shardkit.storage.clients import client_for

        backoff = Backoff(self)
        while True:
            try:
                return client_for(self.address, self._options, self._run, self._silence)
            except ShardkitError:
                raise
            except Exception as error:
                is_passing = isinstance(error, OSError) and not isinstance(error, FileNotFoundError | PermissionError)
                if self.address.is_archive or not is_passing:
                    raise StorageError(f"cannot open {self}: {self.explain(error)}") from None
                backoff.wait(self.explain(error))

    def warm_up(self) -> None:
        self._client()

    def renew(self) -> None:
        from shardkit.storage.clients import renew

        renew(self.address, self._options, self._run)

    def _each(self, call: ClientCall, items: Sequence[Any], in_bulk: bool = True) -> Outcomes[Any]:
        client = self._client().bulk if in_bulk else self._client()
        return client.each(partial(call, client), items, self._silence)

    def _read(self, names: Sequence[str]) -> Outcomes[Contents]:
        return self._each(lambda client, path, transfer: client.read(path, transfer), self._paths(names))

    def _status(self, names: Sequence[str]) -> Outcomes[Status]:
        return self._each(lambda client, path, _: client.status(path), self._paths(names))

    def _ranges(self, ranges: Sequence[ByteRange]) -> Outcomes[bytes]:
        spans = [(self.address.join(name), start, stop) for name, start, stop in ranges]
        return self._each(lambda client, span, transfer: client.range(span[0], span[1], span[2], transfer), spans)

    def _paths(self, names: Sequence[str]) -> list[str]:
        return list(map(self.address.join, names))

    def _do(self, call: ClientCall, items: Sequence[Any]) -> list[Any]:
        """Make calls, with retries, and return their results or faults in order."""
        return in_order(self._settle(partial(self._each, call, in_bulk=False), items, (), needs_all=True), len(items))

    def _change(self, call: ClientCall, items: Sequence[Any], *harmless: Fault) -> None:
        if kind := self._client().read_only:
            raise StorageError(f"{self}: {kind} is read-only. Write to a folder, s3://, gs://, az:// or sftp://.")
        for outcome in self._do(call, items):
            if isinstance(outcome, Fault) and outcome not in harmless:
                raise OutputError(
                    f"cannot write to {self}: {outcome.detail}. "
                    "Check its name, and that your credentials are current and may write there."
                )

    def pages(self, requests: Sequence[tuple[str, str]]) -> Sequence[Page | None]:
        def page(client: Client, request: tuple[str, str], _: Transfer) -> Awaitable[Page | None]:
            return client.page(self.address.join(request[0]), request[1])

        found = in_order(self._settle(partial(self._each, page), requests, ()), len(requests))
        return [None if isinstance(one, Fault) else one for one in found]

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        path = self.address.join(name)
        with _staging() as (file, local):
            [outcome] = self._do(lambda client, _, transfer: client.download(path, local, transfer), [name])
            if isinstance(outcome, Fault):
                raise OSError(None, outcome.detail)
            yield file

    @contextmanager
    def create(self, name: str, *, durable: bool = True) -> Iterator[IO[bytes]]:
        def upload(client: Client, name: str, transfer: Transfer) -> Awaitable[None]:
            # A try that was given up may still be writing to its own temporary file.
            path, temporary = self._paths([name, f"{TEMPORARY}/{uuid.uuid4().hex}"])
            return client.upload(local, path, temporary, transfer)

        # Staged, since leaving an fsspec file by an exception would publish what was written so far.
        with _staging() as (file, local):
            yield file
            file.flush()
            self._change(upload, [name])

    def remove(self, names: Sequence[str]) -> None:
        self._change(lambda client, name, _: client.delete(self.address.join(name)), names, Fault.MISSING)

    def prune(self, folder: str) -> None:
        self._do(lambda client, name, _: client.prune(self.address.join(name)), [folder])

    def move(self, pairs: Sequence[tuple[str, str]]) -> None:
        def move(client: Client, pair: tuple[str, str], transfer: Transfer) -> Awaitable[None]:
            source, target = self._paths(pair)
            return client.move(source, target, transfer)

        self._change(move, pairs, Fault.MISSING)

    def list(self, folder: str = "") -> list[str]:
        path = self.address.join(folder.rstrip("/"))
        [names] = self._do(lambda client, _, transfer: client.names(path, transfer), [folder])
        if names is Fault.FORBIDDEN:
            raise StorageError(f"cannot list {self.locate(folder)}: {names.detail}. Check your credentials.")
        return [] if isinstance(names, Fault) else list(names)
