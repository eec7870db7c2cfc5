"""What every store offers. Calls take batches, and never mistake an outage for a missing file."""

import mmap
import operator
import os
import posixpath
import random
import re
import threading
import time
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from typing import IO, Any, TypeVar

import google_crc32c

from shardkit.errors import Fault, StorageError, UsageError
from shardkit.names import IMAGE_EXTENSION
from shardkit.redaction import redact, redact_within
from shardkit.runtime.arrays import T, pick
from shardkit.runtime.display import logger, printable
from shardkit.storage.stamps import Contents, Status

MAX_FILE_BYTES = 256_000_000

Item = TypeVar("Item")
Page = tuple[list[tuple[str, Status]], str | None]  # files by name, and the token of the next page
PRIVATE = "__shardkit__"
TEMPORARY = f"{PRIVATE}/tmp"
ByteRange = tuple[str, int, int]
_PLAINLY_A_FILE = re.compile(rf"(?:{IMAGE_EXTENSION}|\.txt)$")


# One try at a batch: (position, outcome) in any order. An exception as outcome means "unknown".
# `Contents` answer for a run of positions, from the given one on.
Outcomes = Generator[tuple[int, T | Fault | Exception], None, None]
Answers = Iterator[tuple[int, T | Fault]]

# A vanished mount says "no such file", and an expired key says "forbidden".
_DOUBTFUL = (Fault.MISSING, Fault.FORBIDDEN)
_FAILURES_IN_A_ROW = 32
_WARN_SECONDS = 5


class Backoff:
    """Back-off with jitter, which ends in a `StorageError` once failures have lasted too long."""

    def __init__(self, store: "Files") -> None:
        self._store = store
        self._has_warned = False
        self.reset()

    def reset(self) -> None:
        self._since = time.monotonic()
        self._pause = 0.01

    def wait(self, cause: str) -> None:
        waited, limit = time.monotonic() - self._since, self._store.retry_seconds
        if waited >= limit:
            raise StorageError(
                f"{self._store} still fails after {waited:.0f} s of retries: {cause}. "
                "Run the same command again when it is back."
            ) from None
        if waited > _WARN_SECONDS and not self._has_warned:
            self._has_warned = True
            logger.warning("shardkit: retrying %s for up to %.0f s: %s", self._store, limit, printable(cause))
        time.sleep(min(self._pause * random.uniform(0.5, 1), limit - waited))
        self._pause = min(self._pause * 2, 5)


def one_by_one(answers: Answers[Contents]) -> Answers[bytes]:
    for first, outcome in answers:
        if isinstance(outcome, Fault):
            yield first, outcome
        else:
            yield from enumerate(outcome, first)


def sizes_of(answers: Answers[Status]) -> Answers[int]:
    return ((at, status if isinstance(status, Fault) else status.size) for at, status in answers)


def in_order(answers: Answers[T], count: int) -> list[T | Fault]:
    found = dict(answers)
    return [found[position] for position in range(count)]


class Files(ABC):
    """Files that can be read by name. Names are literal, never patterns. Instances can be pickled."""

    is_local = False
    is_shareable = True  # other processes see the same files

    def __init__(self, url: str) -> None:
        self.url = url
        try:
            self.retry_seconds = float(os.environ.get("SHARDKIT_RETRY_SECONDS", 60))
        except ValueError:
            raise UsageError("SHARDKIT_RETRY_SECONDS must be a number of seconds, such as 60") from None

    def __repr__(self) -> str:
        return redact(self.url)

    def warm_up(self) -> None:  # noqa: B027
        """Load what the first call would have to."""

    def locate(self, name: str) -> str:
        """Return a file's whole address, for messages."""
        name = redact(name)
        return name if "://" in name or (self.is_local and name.startswith("/")) else self._locate(name)

    def _locate(self, name: str) -> str:
        return f"{str(self).rstrip('/')}/{name}"

    def explain(self, error: BaseException) -> str:
        """Describe a library's error without the secrets that it may quote."""
        return redact_within(f"{type(error).__name__}: {error}".rstrip(": ."))

    def read(self, names: Sequence[str], known_good: Sequence[str] = ()) -> Answers[bytes]:
        """Yield (position, contents or fault) for each file, in any order and in bounded memory.

        `known_good` holds the sorted names of files that were there earlier. "Missing" and "forbidden" are
        believed only while the nearest of them can be read.
        """
        return one_by_one(self.read_neighbours(names, known_good))

    def read_neighbours(self, names: Sequence[str], known_good: Sequence[str] = ()) -> Answers[Contents]:
        """As `read`, with the contents and stamps of neighbouring files together, under the position of the first."""
        return self._settle(self._read, names, known_good)

    def stat(self, names: Sequence[str], known_good: Sequence[str] = ()) -> Answers[int]:
        """As `read`, with sizes in place of contents."""
        return sizes_of(self.status(names, known_good))

    def status(self, names: Sequence[str], known_good: Sequence[str] = ()) -> Answers[Status]:
        """As `stat`, with the stamp that a read would give beside each size."""
        return self._settle(self._status, names, known_good)

    def get(self, name: str) -> bytes | None:
        """Return a small file, or None if there is none."""
        [(_, data)] = self.read([name])
        if data is Fault.MISSING:
            return None
        if isinstance(data, Fault):
            raise StorageError(f"cannot read {self.locate(name)}: {data.detail}")
        return data

    def exists(self, name: str) -> bool:
        [(_, size)] = self.stat([name])
        if size is Fault.FORBIDDEN:
            raise StorageError(f"cannot read {self.locate(name)}: {size.detail}")
        return not isinstance(size, Fault)

    def pages(self, requests: Sequence[tuple[str, str]]) -> Sequence[Page | None]:
        """List a page for each (folder, token); the first token is empty. None where the store cannot or may not."""
        return [None] * len(requests)

    def _settle(
        self, attempt: Callable[[Sequence[Any]], Outcomes[Any]], items: Sequence[Any], known_good: Sequence[str]
    ) -> Answers[Any]:
        """Repeat `attempt` on whatever has no reliable answer yet."""
        backoff = Backoff(self)
        todo: Sequence[int] = range(len(items))
        doubted: set[int] = set()
        while todo:
            settled = bytearray(len(todo))
            doubts: dict[int, Fault] = {}
            cause, streak, first_failure = "", 0, 0.0
            with closing(attempt(items if len(todo) == len(items) else pick(items, todo))) as outcomes:
                for at, outcome in outcomes:
                    if isinstance(outcome, Exception):
                        item = items[todo[at]]
                        cause = f"{redact(item if isinstance(item, str) else item[0])}: {self.explain(outcome)}"
                        streak += 1
                        first_failure = first_failure if streak > 1 else time.monotonic()
                        if streak >= _FAILURES_IN_A_ROW or time.monotonic() - first_failure > self.retry_seconds / 4:
                            break
                    elif known_good and isinstance(outcome, Fault) and outcome in _DOUBTFUL:
                        doubts[at] = outcome
                    elif not isinstance(outcome, Contents) or len(outcome) == 1:
                        settled[at], streak = 1, 0
                        yield todo[at], outcome
                    else:
                        settled[at : at + len(outcome)], streak = b"\1" * len(outcome), 0
                        if len(todo) == len(items):
                            yield at, outcome
                        else:  # neighbours in a retry are no neighbours among the items
                            yield from zip(todo[at : at + len(outcome)], outcome.apart(), strict=True)
            if doubts and (trouble := self._check_known_good(attempt, known_good, [items[todo[at]] for at in doubts])):
                cause = trouble
                doubted.clear()
            else:
                # The store may have come back just before the good file was asked for, so a doubt must come twice.
                for at, fault in doubts.items():
                    if todo[at] in doubted:
                        settled[at] = 1
                        yield todo[at], fault
                    doubted.add(todo[at])
            if 1 in settled:
                backoff.reset()
            todo = [todo[at] for at, done in enumerate(settled) if not done] if 0 in settled else ()
            if cause:
                backoff.wait(cause)

    def _check_known_good(
        self, attempt: Callable[[Sequence[str]], Outcomes[T]], known_good: Sequence[str], names: Sequence[str]
    ) -> str:
        """Say what is wrong with the good files nearest to `names`, which are likeliest to share their mount."""
        nearest = set()
        for name in names:
            at = bisect(known_good, name)
            neighbours = known_good[max(at - 1, 0) : at + 1]
            nearest.add(max((len(os.path.commonprefix([name, other])), other) for other in neighbours)[1])
        asked = sorted(nearest)
        asked = asked[:: len(asked) // 4 + 1]
        with closing(attempt(asked)) as outcomes:
            for at, outcome in outcomes:
                if isinstance(outcome, Fault | Exception):
                    answer = outcome.detail if isinstance(outcome, Fault) else self.explain(outcome)
                    return (
                        f"{redact(asked[at])} was there before and now gives '{answer}', "
                        "as when a mount has gone away or a key has expired"
                    )
        return ""

    @abstractmethod
    def _read(self, names: Sequence[str]) -> Outcomes[Contents]: ...

    @abstractmethod
    def _status(self, names: Sequence[str]) -> Outcomes[Status]: ...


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
        return self.ranges(list(zip(names, starts, map(operator.add, starts, sizes), strict=True)))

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
