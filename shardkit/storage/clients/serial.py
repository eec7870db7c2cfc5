"""Any fsspec file system that blocks. Few are safe in threads, so calls go one by one."""

import os
import posixpath
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import IO, Any

from shardkit.storage.base import Outcomes
from shardkit.storage.clients.base import PIECE_BYTES, Client, base_names, file_status
from shardkit.storage.stamps import Contents, Status
from shardkit.storage.window import Transfer, in_threads


class SerialClient(Client):
    """Its coroutines never wait, so they need no event loop."""

    most_in_flight = 1

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._lock = threading.Lock()

    def _in_turn(self, result: Awaitable[Any]) -> Any:
        with self._lock:
            return self.at_once(result)

    def each[Item](
        self, function: Callable[[Item, Transfer], Awaitable[Any]], items: Sequence[Item], silence: float
    ) -> Outcomes[Any]:
        # In another thread, since only that can be walked away from.
        return in_threads(lambda item, transfer: self._in_turn(function(item, transfer)), items, self.window, silence)

    def _open(self, path: str) -> IO[bytes]:
        file: IO[bytes] = self.fs.open(path, "rb")
        return file

    async def read(self, path: str, transfer: Transfer) -> Contents:
        size, stamp = await self.status(path)
        transfer.admit(size)
        transfer.advance(size)
        with self._open(path) as file:
            return Contents([file.read()], [stamp])

    async def range(self, path: str, start: int, stop: int, transfer: Transfer) -> bytes:
        transfer.advance(max(stop - start, PIECE_BYTES))  # it may read ahead
        with self._open(path) as file:
            file.seek(start)
            return file.read(stop - start)

    async def status(self, path: str) -> Status:
        return file_status(self.fs.info(path))

    async def download(self, path: str, local: str, transfer: Transfer) -> None:
        transfer.advance((await self.status(path)).size)  # a cache takes in the whole file as it is opened
        with self._open(path) as source, open(local, "wb") as target:
            while piece := source.read(PIECE_BYTES):
                target.write(piece)

    async def upload(self, local: str, path: str, temporary: str, transfer: Transfer) -> None:
        for folder in map(posixpath.dirname, (temporary, path)):
            self.fs.makedirs(folder, exist_ok=True)
        transfer.advance(os.path.getsize(local))
        self.fs.put_file(local, temporary)
        await self.move(temporary, path, transfer)

    async def names(self, folder: str, transfer: Transfer) -> list[str]:
        transfer.advance(PIECE_BYTES)
        self.fs.invalidate_cache()
        return base_names(folder, self.fs.ls(folder, detail=False))

    async def delete(self, path: str) -> None:
        self.fs.rm_file(path)

    async def prune(self, folder: str) -> None:
        with suppress(OSError):
            self.fs.rmdir(folder)

    async def move(self, source: str, target: str, transfer: Transfer) -> None:
        transfer.advance((await self.status(source)).size)  # it may go by way of this machine
        self.fs.mv(source, target)
