"""The single calls that a remote store is made of, for any asynchronous fsspec file system."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import fsspec.asyn

from shardkit.errors import Fault, ShardkitError
from shardkit.storage.base import Item, Outcomes, Page
from shardkit.storage.stamps import NO_STAMP, Contents, Status, version_stamp
from shardkit.storage.window import Admit, PendingCall, Refused, Window, in_flight

CONNECT_SECONDS, SILENT_SECONDS = 10, 20
_FIRST_BYTES = 4_000_000


class Fatal(Exception):
    """A failure that no retry can mend."""


class Client:
    """Methods take paths as `locate` gives them, and raise the library's own errors for `outcome` to judge."""

    most_in_flight = 64
    read_only = ""  # what the store is, if it cannot be written

    def __init__(self, fs: Any) -> None:
        self.fs = fs
        self.bulk = self  # another client may be faster at reading
        self._window = Window(self.most_in_flight)

    def outcome(self, error: Exception) -> Fault | Exception:
        """Return a fault if the error is an answer about the file, and an exception if it is not."""
        for kind, fault in (
            (FileNotFoundError | NotADirectoryError, Fault.MISSING),
            (PermissionError, Fault.FORBIDDEN),
            (IsADirectoryError, Fault.NOT_A_FILE),
        ):
            if isinstance(error, kind):
                return fault
        if isinstance(error, TypeError | NotImplementedError | ShardkitError):  # a wrong option, or a read-only store
            return Fatal(f"{type(error).__name__}: {error}")
        return error

    async def _guarded(self, result: Awaitable[Any]) -> Any:
        try:
            return await result
        except (Refused, Fatal) as error:
            return error
        except Exception as error:
            return self.outcome(error)

    def at_once(self, result: Awaitable[Any]) -> Any:
        """Return the outcome of a call that blocks and never waits, with no event loop."""
        try:
            self._guarded(result).send(None)
        except StopIteration as end:
            return end.value
        raise AssertionError("the call waited")

    def each(self, call: Callable[[Item, Admit], Awaitable[Any]], items: Sequence[Item]) -> Outcomes[Any]:
        """Make a call for each item, many at a time, on fsspec's event loop."""
        loop, tasks = fsspec.asyn.get_loop(), set[asyncio.Task[None]]()

        async def one(item: Item, admit: Admit, report: Callable[[Any], None]) -> None:
            report(await self._guarded(call(item, admit)))

        def start(calls: list[PendingCall[Item]]) -> None:
            for arguments in calls:
                tasks.add(task := loop.create_task(one(*arguments)))
                task.add_done_callback(tasks.discard)

        try:
            yield from in_flight(lambda calls: loop.call_soon_threadsafe(start, calls), items, self._window)
        finally:
            loop.call_soon_threadsafe(lambda: [task.cancel() for task in tasks])

    async def read(self, path: str, admit: Admit) -> Contents:
        # The size is unknown until the body is here, so only so much of it is asked for.
        data, version = await self._range_and_version(path, 0, _FIRST_BYTES)
        if len(data) == _FIRST_BYTES:
            admit(size := (await self.status(path)).size)
            if size > len(data):
                data += await self.range(path, _FIRST_BYTES, size)
        return Contents([data], [version_stamp(len(data), version)])

    async def _range_and_version(self, path: str, start: int, stop: int) -> tuple[bytes, str | None]:
        """fsspec's reads tell no version, and asking for it would take another request."""
        return bytes(await self.fs._cat_file(path, start=start, end=stop)), None

    async def range(self, path: str, start: int, stop: int) -> bytes:
        return (await self._range_and_version(path, start, stop))[0]

    async def status(self, path: str) -> Status:
        return file_status(await self.fs._info(path))

    async def download(self, path: str, local: str) -> None:
        await self.fs._get_file(path, local)

    async def upload(self, local: str, path: str, temporary: str) -> None:
        """Put a file in place whole. A store whose writes are not atomic goes by way of `temporary`."""
        await self.fs._put_file(local, path)

    async def names(self, folder: str) -> list[str]:
        return base_names(folder, await self.fs._ls(folder, detail=False))

    async def page(self, folder: str, token: str) -> Page | None:
        """List some of the files below a folder, by their paths from it. None if this store cannot."""
        return None

    async def delete(self, path: str) -> None:
        await self.fs._rm_file(path)

    async def prune(self, folder: str) -> None:
        """Remove an empty folder, where there are folders."""

    async def move(self, source: str, target: str) -> None:
        await self.status(source)
        await self.fs._cp_file(source, target)
        await self.delete(source)


def file_status(info: dict[str, Any]) -> Status:
    if info["type"] == "directory":
        raise IsADirectoryError
    return Status(int(info["size"]), NO_STAMP)


def base_names(folder: str, paths: list[str]) -> list[str]:
    """Some stores list a folder's own marker, which is left out."""
    return [path.rstrip("/").rpartition("/")[2] for path in paths if path.strip("/") != folder.strip("/")]
