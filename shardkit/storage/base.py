"""A folder that can also be listed, read in ranges and written."""

import mmap
import posixpath
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import IO

from shardkit.errors import Fault
from shardkit.storage.files import Attempt, Files, in_order
from shardkit.text import IMAGE_EXTENSION

PRIVATE = "__shardkit__"
TEMPORARY = f"{PRIVATE}/tmp"
Range = tuple[str, int, int]
_PLAINLY_A_FILE = re.compile(rf"(?:{IMAGE_EXTENSION}|\.txt)$")


class Store(Files):
    """A folder anywhere."""

    def ranges(self, ranges: Sequence[Range]) -> list[bytes | Fault]:
        """Read (name, start, stop) ranges, in order. A range is short where its file ends early."""
        return in_order(self._settle(self._ranges, ranges, ()), len(ranges))

    def spans(self, names: Sequence[str], starts: Sequence[int], sizes: Sequence[int]) -> Sequence[bytes | Fault]:
        """As `ranges`, by column."""
        return self.ranges(
            [(name, start, start + size) for name, start, size in zip(names, starts, sizes, strict=True)]
        )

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
    def _ranges(self, ranges: Sequence[Range]) -> Attempt[bytes]: ...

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
        return (name + "/" * (name in folders) for name in names)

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
