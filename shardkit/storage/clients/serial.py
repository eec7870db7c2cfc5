"""Archives, and any other fsspec file system that blocks. Few are safe in threads, so calls go one by one."""

import posixpath
import shutil
import threading
import zipfile
import zlib
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import IO, Any, cast

from shardkit.errors import Fault
from shardkit.storage.base import Item, Outcomes
from shardkit.storage.clients.base import Client, Fatal, base_names, file_status
from shardkit.storage.stamps import Contents, Status, version_stamp
from shardkit.storage.window import Admit, Refused, refuse_too_large


class SerialClient(Client):
    """Its coroutines never wait, so they run in the caller's thread, with no event loop."""

    def __init__(self, fs: Any) -> None:
        super().__init__(fs)
        self._lock = threading.Lock()

    def _order(self, items: Sequence[Any]) -> Sequence[int]:
        return range(len(items))

    def each(self, call: Callable[[Item, Admit], Awaitable[Any]], items: Sequence[Item]) -> Outcomes[Any]:
        for position in self._order(items):
            with self._lock:
                outcome = self.at_once(call(items[position], refuse_too_large))
            yield position, outcome.fault if isinstance(outcome, Refused) else outcome

    def _open(self, path: str) -> IO[bytes]:
        file: IO[bytes] = self.fs.open(path, "rb")
        return file

    async def read(self, path: str, admit: Admit) -> Contents:
        size, stamp = await self.status(path)
        admit(size)
        with self._open(path) as file:
            return Contents([file.read()], [stamp])

    async def range(self, path: str, start: int, stop: int) -> bytes:
        with self._open(path) as file:
            file.seek(start)
            return file.read(stop - start)

    async def status(self, path: str) -> Status:
        return file_status(self.fs.info(path))

    async def download(self, path: str, local: str) -> None:
        with self._open(path) as source, open(local, "wb") as target:
            shutil.copyfileobj(source, target)

    async def upload(self, local: str, path: str, temporary: str) -> None:
        for folder in map(posixpath.dirname, (temporary, path)):
            self.fs.makedirs(folder, exist_ok=True)
        self.fs.put_file(local, temporary)
        await self.move(temporary, path)

    async def names(self, folder: str) -> list[str]:
        self.fs.invalidate_cache()
        return base_names(folder, self.fs.ls(folder, detail=False))

    async def delete(self, path: str) -> None:
        self.fs.rm_file(path)

    async def prune(self, folder: str) -> None:
        with suppress(OSError):
            self.fs.rmdir(folder)

    async def move(self, source: str, target: str) -> None:
        await self.status(source)
        self.fs.mv(source, target)


class ArchiveClient(SerialClient):
    """A zip or a tar, read in the order in which its members lie."""

    read_only = "an archive"

    def __init__(self, fs: Any, stamp: int) -> None:
        super().__init__(fs)
        self._stamp = stamp

    @cached_property
    def _members(self) -> dict[str, tuple[int, int | None, Any]]:
        """Each member's offset, size (None unless it is a file) and entry. The library's tar look-up is linear."""
        if hasattr(self.fs, "zip"):
            found = (
                (one.filename, one.header_offset, None if one.is_dir() else one.file_size, one)
                for one in self.fs.zip.infolist()
            )
        else:
            found = ((one.name, one.offset, self._tar_size(one), one) for one in self.fs.tar.getmembers())
        return {
            posixpath.normpath("/" + name.replace("\\", "/").lstrip("/")): (offset, size, entry)
            for name, offset, size, entry in found
        }

    def _tar_size(self, member: Any) -> int | None:
        if member.islnk():  # how tar stores a file that it has met before
            member = self.fs.tar.getmember(member.linkname)
        return member.size if member.isfile() else None

    def _order(self, items: Sequence[Any]) -> Sequence[int]:
        offsets = [self._members.get(item, (0,))[0] if isinstance(item, str) else 0 for item in items]
        return sorted(range(len(items)), key=offsets.__getitem__)

    def outcome(self, error: Exception) -> Fault | Exception:
        if isinstance(error, zipfile.BadZipFile | zlib.error):
            return Fault.DAMAGED
        if isinstance(error, RuntimeError) and "encrypted" in str(error):
            return Fatal("the archive is encrypted; unpack it first")
        return super().outcome(error)

    def _member(self, path: str) -> tuple[int, Any]:
        if path not in self._members:
            raise FileNotFoundError
        _, size, entry = self._members[path]
        if size is None:
            raise IsADirectoryError
        return size, entry

    def _open(self, path: str) -> IO[bytes]:
        _, entry = self._member(path)
        return cast(IO[bytes], self.fs.zip.open(entry) if hasattr(self.fs, "zip") else self.fs.tar.extractfile(entry))

    async def status(self, path: str) -> Status:
        size, entry = self._member(path)
        if hasattr(self.fs, "zip"):
            return Status(size, version_stamp(size, (entry.CRC, entry.date_time)))
        return Status(size, version_stamp(size, self._stamp))  # a tar has no checksum of a member's contents

    async def names(self, folder: str) -> list[str]:
        prefix = folder + "/"
        return list({name[len(prefix) :].partition("/")[0] for name in self._members if name.startswith(prefix)})
