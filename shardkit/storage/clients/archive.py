"""A zip or a tar, on any store, read in the order in which its members lie."""

import io
import os
import posixpath
import zipfile
import zlib
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import IO, Any, cast

import fsspec

from shardkit.errors import Fault, StorageError
from shardkit.storage.base import Outcomes, Store
from shardkit.storage.clients.serial import SerialClient
from shardkit.storage.failures import Fatal
from shardkit.storage.local import LocalStore
from shardkit.storage.stamps import Status, disk_stamps, version_stamp
from shardkit.storage.window import ALONE, Transfer

_REMOTE_BUFFER_BYTES = 1 << 20
_UTF8_FLAG = 1 << 11


class _RemoteFile(io.RawIOBase):
    """Reads by a store's ranges, so that an archive has that store's retries, deadline and care for secrets."""

    def __init__(self, store: Store, name: str, size: int) -> None:
        self._store, self._name, self._size, self._at = store, name, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        target = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._at, os.SEEK_END: self._size}[whence]
        if target < 0:
            raise OSError("the file is too short")
        self._at = target
        return target

    def readinto(self, buffer: Any, /) -> int:
        stop = min(self._at + len(buffer), self._size)
        if stop <= self._at:
            return 0
        [data] = self._store.ranges([(self._name, self._at, stop)])
        if isinstance(data, Fault):
            raise StorageError(f"cannot read {self._store.locate(self._name)}: {data.detail}")
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def _opened(store: Store, name: str) -> tuple[IO[bytes], int]:
    """Return the archive's file, which stays open as long as the client, and its stamp."""
    if isinstance(store, LocalStore):
        file = store.open(name)
        return file, disk_stamps([os.fstat(file.fileno())])[0]
    status = store.status_of(name)
    if isinstance(status, Fault):
        raise StorageError(f"cannot open {store.locate(name)}: {status.detail}")
    return io.BufferedReader(_RemoteFile(store, name, status.size), _REMOTE_BUFFER_BYTES), status.stamp


def _zip_name(member: zipfile.ZipInfo) -> str:
    """Many programs write UTF-8 and leave out the flag. A name in the old code page is next to never valid UTF-8."""
    if not member.flag_bits & _UTF8_FLAG and not member.filename.isascii():
        with suppress(UnicodeError):
            return member.filename.encode("cp437").decode()
    return member.filename


class ArchiveClient(SerialClient):
    read_only = "an archive"

    def __init__(self, kind: str, store: Store, name: str) -> None:
        file, self._stamp = _opened(store, name)
        self._is_zip = kind == "zip"
        packing = {} if self._is_zip else {"compression": fsspec.utils.infer_compression(name.partition("?")[0])}
        super().__init__(fsspec.filesystem(kind, fo=file, **packing))

    @cached_property
    def _members(self) -> dict[str, tuple[int, int | None, Any]]:
        """Each member's offset, size (None unless it is a file) and entry. The library's tar look-up is linear."""
        if self._is_zip:
            found = (
                (_zip_name(one), one.header_offset, None if one.is_dir() else one.file_size, one)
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

    def each[Item](
        self, function: Callable[[Item, Transfer], Awaitable[Any]], items: Sequence[Item], silence: float
    ) -> Outcomes[Any]:
        """Make the calls in this thread. The deadline is that of the store under the archive."""
        offsets = [self._members.get(item, (0,))[0] if isinstance(item, str) else 0 for item in items]
        for position in sorted(range(len(items)), key=offsets.__getitem__):
            yield position, self._in_turn(function(items[position], ALONE))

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
        return cast(IO[bytes], self.fs.zip.open(entry) if self._is_zip else self.fs.tar.extractfile(entry))

    async def status(self, path: str) -> Status:
        size, entry = self._member(path)
        version = (entry.CRC, entry.date_time) if self._is_zip else self._stamp  # a tar has no checksum of contents
        return Status(size, version_stamp(size, version))

    async def names(self, folder: str, transfer: Transfer) -> list[str]:
        prefix = folder + "/"
        return list({name[len(prefix) :].partition("/")[0] for name in self._members if name.startswith(prefix)})
