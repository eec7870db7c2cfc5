"""A folder behind a URL."""

import copy
import errno
import os
import posixpath
import tempfile
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import IO, TYPE_CHECKING, Any

from shardkit.errors import Fault, OutputError, ShardkitError, StorageError
from shardkit.redaction import SECRET_NAME, redact
from shardkit.storage.address import ALIASES, ENDPOINTS, Address
from shardkit.storage.base import TEMPORARY, Backoff, ByteRange, Outcomes, Page, Store, in_order
from shardkit.storage.stamps import Contents, Status
from shardkit.storage.window import Admit

if TYPE_CHECKING:
    from shardkit.storage.clients.base import Client

ClientCall = Callable[["Client", Any], Awaitable[Any]]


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
            yield from _secrets(value, is_secret or bool(SECRET_NAME.search(str(name))) or name == "headers")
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

    def sub(self, folder: str) -> "RemoteStore":
        other = copy.copy(self)  # which shares this one's connections
        other.address = replace(self.address, path=posixpath.normpath(f"{self.address.path}/{folder}"))
        other.url = other.address.url
        return other

    def explain(self, error: BaseException) -> str:
        text = super().explain(error).removeprefix("Fatal: ")
        for secret in _secrets(self._options):
            text = text.replace(secret, "***")
        return text

    def _client(self) -> "Client":
        from shardkit.storage.clients import client_for

        backoff = Backoff(self)
        while True:
            try:
                return client_for(self.address, self._options, self._run)
            except ShardkitError:
                raise
            except Exception as error:
                is_near = (self.address.inner or self.address).protocol == "file"
                if is_near or not isinstance(error, OSError) or isinstance(error, FileNotFoundError | PermissionError):
                    raise StorageError(f"cannot open {self}: {self.explain(error)}") from None
                backoff.wait(self.explain(error))

    def warm_up(self) -> None:
        self._client()

    def _attempt(
        self, client: "Client", call: Callable[[Any, Admit], Awaitable[Any]], items: Sequence[Any]
    ) -> Outcomes[Any]:
        from shardkit.storage.clients.base import Fatal

        with closing(client.each(call, items)) as outcomes:
            for position, outcome in outcomes:
                if isinstance(outcome, Fatal):
                    raise StorageError(f"{self}: {self.explain(outcome)}.")
                yield position, outcome

    def _read(self, names: Sequence[str]) -> Outcomes[Contents]:
        client = self._client().bulk
        return self._attempt(client, client.read, list(map(self.address.join, names)))

    def _status(self, names: Sequence[str]) -> Outcomes[Status]:
        client = self._client().bulk
        return self._attempt(client, lambda path, _: client.status(path), list(map(self.address.join, names)))

    def _ranges(self, ranges: Sequence[ByteRange]) -> Outcomes[bytes]:
        client = self._client().bulk
        return self._attempt(client, lambda span, _: client.range(self.address.join(span[0]), *span[1:]), ranges)

    def _do(self, call: ClientCall, items: Sequence[Any], in_bulk: bool = False) -> list[Any]:
        """Make calls, with retries, and return their results or faults in order."""
        client = self._client().bulk if in_bulk else self._client()
        attempt = partial(self._attempt, client, lambda item, _: call(client, item))
        return in_order(self._settle(attempt, items, ()), len(items))

    def _change(self, call: ClientCall, items: Sequence[Any], *harmless: Fault) -> None:
        if kind := self._client().read_only:
            raise StorageError(f"{self}: {kind} is read-only. Write to a folder, s3://, gs:// or sftp://.")
        for outcome in self._do(call, items):
            if isinstance(outcome, Fault) and outcome not in harmless:
                raise OutputError(
                    f"cannot write to {self}: {outcome.detail}. "
                    "Check its name, and that your credentials are current and may write there."
                )

    def pages(self, requests: Sequence[tuple[str, str]]) -> Sequence[Page | None]:
        found = self._do(lambda client, page: client.page(self.address.join(page[0]), page[1]), requests, in_bulk=True)
        return [None if isinstance(page, Fault) else page for page in found]

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        with _staging() as (file, local):
            [outcome] = self._do(lambda client, name: client.download(self.address.join(name), local), [name])
            if isinstance(outcome, Fault):
                raise OSError(None, outcome.detail)
            yield file

    @contextmanager
    def create(self, name: str, *, durable: bool = True) -> Iterator[IO[bytes]]:
        # Staged, since leaving an fsspec file by an exception would publish what was written so far.
        with _staging() as (file, local):
            yield file
            file.flush()
            temporary = self.address.join(f"{TEMPORARY}/{uuid.uuid4().hex}")
            self._change(lambda client, name: client.upload(local, self.address.join(name), temporary), [name])

    def remove(self, names: Sequence[str]) -> None:
        self._change(lambda client, name: client.delete(self.address.join(name)), names, Fault.MISSING)

    def prune(self, folder: str) -> None:
        self._do(lambda client, name: client.prune(self.address.join(name)), [folder])

    def move(self, pairs: Sequence[tuple[str, str]]) -> None:
        self._change(lambda client, pair: client.move(*map(self.address.join, pair)), pairs, Fault.MISSING)

    def list(self, folder: str = "") -> list[str]:
        [names] = self._do(lambda client, name: client.names(self.address.join(name.rstrip("/"))), [folder])
        if names is Fault.FORBIDDEN:
            raise StorageError(f"cannot list {self.locate(folder)}: {names.detail}. Check your credentials.")
        return [] if isinstance(names, Fault) else list(names)
