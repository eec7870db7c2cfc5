"""The single calls that a remote store is made of, for any asynchronous fsspec file system."""

import asyncio
import base64
import hashlib
import io
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import fsspec.asyn

from shardkit.errors import Fault
from shardkit.storage.base import Outcomes, Page
from shardkit.storage.failures import Fatal
from shardkit.storage.stamps import NO_STAMP, Contents, Status, version_stamp
from shardkit.storage.window import Call, TooLarge, Transfer, Window, in_flight

# The libraries' own time-outs, where they have any. They name the cause, and come sooner than the batch's deadline.
CONNECT_SECONDS, READ_SECONDS = 10, 20
PIECE_BYTES = 4_000_000  # of a body whose progress a library does not show
COPY_SPEEDUP = 100  # of a copy within a store, over the slowest transfer


class Client:
    """Methods take paths as `Address.join` gives them, and raise the library's own errors for `outcome` to judge."""

    most_in_flight = 64
    read_only = ""  # what the store is, if it cannot be written

    def __init__(self, fs: Any) -> None:
        self.fs = fs
        self.window = Window(self.most_in_flight)

    @property
    def bulk(self) -> Client:
        """The client that is fastest at reading."""
        return self

    def outcome(self, error: Exception) -> Fault | Exception:
        """Return a fault if the error is an answer about the file, and an exception if it is not."""
        for kind, fault in (
            (FileNotFoundError | NotADirectoryError, Fault.MISSING),
            (PermissionError, Fault.FORBIDDEN),
            (IsADirectoryError, Fault.NOT_A_FILE),
            (TooLarge, Fault.FILE_TOO_LARGE),
        ):
            if isinstance(error, kind):
                return fault
        if isinstance(error, TypeError | NotImplementedError):  # a wrong option, or a read-only store
            return Fatal(f"{type(error).__name__}: {error}")
        return error

    def at_once(self, result: Any) -> Any:
        """Return the outcome of a coroutine that blocks and never waits, with no event loop."""
        try:
            result.send(None)
        except StopIteration as end:
            return end.value
        except Exception as error:
            return self.outcome(error)
        raise AssertionError("the call waited")

    def each[Item](
        self, function: Callable[[Item, Transfer], Awaitable[Any]], items: Sequence[Item], silence: float
    ) -> Outcomes[Any]:
        """Make a call for each item, many at a time, on fsspec's event loop. `silence` is as for `in_flight`."""
        loop, tasks = fsspec.asyn.get_loop(), set[asyncio.Task[None]]()

        async def one(call: Call) -> None:
            try:
                call.finish(await function(items[call.position], call))
            except Exception as error:
                call.finish(self.outcome(error))

        def start(calls: list[Call]) -> None:
            for call in calls:
                tasks.add(task := loop.create_task(one(call)))
                task.add_done_callback(tasks.discard)

        try:
            yield from in_flight(
                lambda calls: loop.call_soon_threadsafe(start, calls), len(items), self.window, silence
            )
        finally:
            loop.call_soon_threadsafe(lambda: [task.cancel() for task in tasks])

    async def _piece(self, path: str, start: int, stop: int) -> tuple[bytes, str | None]:
        """Return a range, and the file's version. fsspec tells none, and asking would take another request."""
        return bytes(await self.fs._cat_file(path, start=start, end=stop)), None

    async def read(self, path: str, transfer: Transfer) -> Contents:
        # The size is unknown until the body is here, so only so much of it is asked for.
        transfer.advance(PIECE_BYTES)
        data, version = await self._piece(path, 0, PIECE_BYTES)
        if len(data) == PIECE_BYTES:
            transfer.admit(size := (await self.status(path)).size)
            if size > len(data):
                data += await self.range(path, PIECE_BYTES, size, transfer)
        return Contents([data], [version_stamp(len(data), version)])

    async def range(self, path: str, start: int, stop: int, transfer: Transfer) -> bytes:
        transfer.advance(stop - start)
        return (await self._piece(path, start, stop))[0]

    async def status(self, path: str) -> Status:
        return file_status(await self.fs._info(path))

    async def download(self, path: str, local: str, transfer: Transfer) -> None:
        transfer.advance((await self.status(path)).size)
        await self.fs._get_file(path, local)

    async def upload(self, local: str, path: str, temporary: str, transfer: Transfer) -> None:
        """Put a file in place whole. A store whose writes are not atomic goes by way of `temporary`."""
        transfer.advance(os.path.getsize(local))
        await self.fs._put_file(local, path)

    async def names(self, folder: str, transfer: Transfer) -> list[str]:
        transfer.advance(PIECE_BYTES)
        return base_names(folder, await self.fs._ls(folder, detail=False))

    async def page(self, folder: str, token: str) -> Page | None:
        """List some of the files below a folder, by their paths from it. None if this store cannot."""
        return None

    async def delete(self, path: str) -> None:
        await self.fs._rm_file(path)

    async def prune(self, folder: str) -> None:
        """Remove an empty folder, where there are folders."""

    async def move(self, source: str, target: str, transfer: Transfer) -> None:
        transfer.advance((await self.status(source)).size // COPY_SPEEDUP)
        await self._copy(source, target, transfer)
        await self.delete(source)

    async def _copy(self, source: str, target: str, transfer: Transfer) -> None:
        await self.fs._cp_file(source, target)


class BucketClient(Client):
    """An object store, whose folders are the beginnings of its keys."""

    async def _keys(self, bucket: str, prefix: str, token: str, delimiter: str | None) -> Page:
        """List a page of whole keys. With a delimiter, a folder is one key that ends in it."""
        raise NotImplementedError

    async def page(self, folder: str, token: str, delimiter: str | None = None) -> Page:
        bucket, _, key = folder.lstrip("/").partition("/")
        prefix = key and key + "/"
        found, following = await self._keys(bucket, prefix, token, delimiter)
        return [(name[len(prefix) :], status) for name, status in found if name != prefix], following

    async def names(self, folder: str, transfer: Transfer) -> list[str]:
        names: dict[str, None] = {}  # a folder may also be there as an object
        token: str | None = ""
        while token is not None:
            found, token = await self.page(folder, token, "/")
            names |= dict.fromkeys(name.removesuffix("/") for name, _ in found)
            transfer.advance()
        return list(names)

    async def download(self, path: str, local: str, transfer: Transfer) -> None:
        with open(local, "wb") as file:
            versions, is_whole = set(), False
            while not is_whole:
                transfer.advance(PIECE_BYTES)
                data, version = await self._piece(path, file.tell(), file.tell() + PIECE_BYTES)
                is_whole = file.write(data) != PIECE_BYTES
                versions.add(version)
            if len(versions - {None}) > 1:
                raise OSError("it changed while it was read")


class WatchedFile(io.FileIO):
    """A local file for a library to send. Each piece that the library takes is progress."""

    def __init__(self, path: str, transfer: Transfer) -> None:
        super().__init__(path)
        self._transfer = transfer

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        self._transfer.advance(len(data))
        return data


async def content_md5(local: str, transfer: Transfer) -> str:
    """Return the checksum by which a store notices a damaged upload, as HTTP spells it."""

    def digest() -> bytes:
        md5 = hashlib.md5(usedforsecurity=False)
        with open(local, "rb") as file:
            while piece := file.read(1 << 20):
                md5.update(piece)
                transfer.advance()
        return md5.digest()

    return base64.b64encode(await asyncio.to_thread(digest)).decode()


def file_status(info: dict[str, Any]) -> Status:
    if info["type"] == "directory":
        raise IsADirectoryError
    return Status(int(info["size"]), NO_STAMP)


def base_names(folder: str, paths: list[str]) -> list[str]:
    """Some stores list a folder's own marker, which is left out."""
    return [path.rstrip("/").rpartition("/")[2] for path in paths if path.strip("/") != folder.strip("/")]
