"""A folder that can also be listed, read in ranges and written."""

import mmap
import posixpath
import re
import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import IO

import google_crc32c

from shardkit.errors import Fault
from shardkit.runtime.names import IMAGE_EXTENSION
from shardkit.storage.files import Files, Outcomes, in_order

PRIVATE = "__shardkit__"
TEMPORARY = f"{PRIVATE}/tmp"
ByteRange = tuple[str, int, int]
_PLAINLY_A_FILE = re.compile(rf"(?:{IMAGE_EXTENSION}|\.txt)$")


class Checksummed:
    """A file that knows the size and the CRC-32C of what went into it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size = self.crc32c = 0

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self.size += len(data)
        self.crc32c = google_crc32c.extend(self.crc32c, data)


class Store(Files):
    """A folder anywhere."""

    def ranges(self, ranges: Sequence[ByteRange]) -> list[bytes | Fault]:
        """Read (name, start, stop) ranges, in order. A range is short where its file ends early."""
        return in_order(self._settle(self._ranges, ranges, ()), len(ranges))

    def spans(self, names: Sequence[str], starts: Sequence[int], sizes: Sequence[int]) -> Sequence[bytes | Fault]:
        """As `ranges`, by column."""
        return self.ranges(
            [(name, start, start + size) for name, start, size in zip(names, starts, sizes, strict=True)]
        )

    def checksum(self, name: str, size: int, stop: threading.Event | None = None) -> int:
        """Return the CRC-32C of a file's first `size` bytes, or of those that can be read before `stop` is set."""
        # On a disk a range should stay in the CPU's cache. A bucket serves several at once.
        step, at_once = (1 << 20, 1) if self.is_local else (1 << 22, 4)
        ranges, crc = [(name, start, min(size, start + step)) for start in range(0, size, step)], 0
        for first in range(0, len(ranges), at_once):
            if stop and stop.is_set():
                break
            for piece in self.ranges(ranges[first : first + at_once]):
                crc = google_crc32c.extend(crc, b"" if isinstance(piece, Fault) else piece)
        return crc

    def scratch_folder(self) -> str | None:
        """Say where nameless temporary files go. None is the system's folder, a second choice as it may be memory."""
        return None

    def mapped(self, name: str) -> mmap.mmap | None:
        """Map a file into memory, if it is on this machine's own disk. Reading it after it is cut ends the process."""
        return None

    def put(self, name: str, data: bytes, *, durable: bool = True) -> None:
        with self.create(name, durable=durable) as file:
            file.write(data)

    @contextmanager
    def create_loose(self, name: str) -> Iterator[IO[bytes]]:
        """As `create`, in a folder that is no dataset and should be left with no private folder."""
        with self.create(name) as file:
            yield file
        for folder in TEMPORARY, PRIVATE:
            self.prune(folder)

    @abstractmethod
    def sub(self, folder: str) -> "Store":
        """Return a folder below this one, or with `..` above it."""

    @abstractmethod
    def _ranges(self, ranges: Sequence[ByteRange]) -> Outcomes[bytes]: ...

    @abstractmethod
    def open(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Open a file of any size for reading. Raises `FileNotFoundError` and its kin."""

    @abstractmethod
    def create(self, name: str, *, durable: bool = True) -> AbstractContextManager[IO[bytes]]:
        """Write a file that appears whole when the block ends, or not at all.

        Unless it is `durable`, it may come out of a power cut damaged.
        """

    @abstractmethod
    def list(self, folder: str = "") -> list[str]:
        """Return the names directly in a folder; none if it does not exist."""

    def scan(self, folder: str = "") -> Iterator[str]:
        """Yield the names directly in a folder, in any order, those of folders with a slash at the end."""
        names = self.list(folder)
        doubtful = [name for name in names if not _PLAINLY_A_FILE.search(name)]
        sizes = self.stat([posixpath.join(folder, name) for name in doubtful])
        folders = {doubtful[at] for at, size in sizes if isinstance(size, Fault)}
        return (name + "/" if name in folders else name for name in names)

    @abstractmethod
    def remove(self, names: Sequence[str]) -> None:
        """Remove the files among `names` that exist."""

    @abstractmethod
    def prune(self, folder: str) -> None:
        """Remove a folder if it is empty."""

    @abstractmethod
    def move(self, pairs: Sequence[tuple[str, str]]) -> None:
        """Rename each (source, target) whose source exists."""

    def clear(self, folder: str) -> None:
        """Remove a folder of plain files."""
        self.remove([f"{folder}/{name}" for name in self.list(folder)])
        self.prune(folder)
