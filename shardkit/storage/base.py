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
from dataclasses import dataclass, field
from typing import IO, Any

import google_crc32c

from shardkit.errors import Fault, ShardkitError, StorageError, UsageError
from shardkit.names import IMAGE_EXTENSION
from shardkit.redaction import redact, redact_within
from shardkit.runtime.arrays import pick, shared_start
from shardkit.runtime.display import logger, printable
from shardkit.storage.failures import Fatal, Refusal, Throttled
from shardkit.storage.stamps import Contents, Status

MAX_FILE_BYTES = 256_000_000

Page = tuple[list[tuple[str, Status]], str | None]  # files by name, and the token of the next page
PRIVATE = "__shardkit__"
TEMPORARY = f"{PRIVATE}/tmp"
ByteRange = tuple[str, int, int]
_PLAINLY_A_FILE = re.compile(rf"(?:{IMAGE_EXTENSION}|\.txt)$")


# One try at a batch: (position, outcome) in any order. An exception as outcome means "unknown".
# `Contents` answer for a run of positions, from the given one on.
type Outcomes[T] = Generator[tuple[int, T | Fault | Exception]]
type Answers[T] = Iterator[tuple[int, T | Fault]]

_FAILURES_IN_A_ROW = 32
_WARN_SECONDS = 5
_RENEW_SECONDS = 0.5  # a failure that passes sooner is not worth new connections


class Backoff:
    """Back-off with jitter, which ends in a `StorageError` once failures have lasted too long."""

    def __init__(self, store: Files) -> None:
        self._store = store
        self._has_warned = False
        self.reset()

    def reset(self) -> None:
        self._last_success = time.monotonic()
        self._first_failure: float | None = None
        self._pause = 0.01

    def wait(self, cause: str, asked: float = 0) -> None:
        """`asked` is the pause that the store itself has asked for."""
        now, limit = time.monotonic(), self._store.retry_seconds
        self._first_failure = self._first_failure or now
        waited = now - self._first_failure
        if now - self._last_success >= min(_RENEW_SECONDS, limit / 2) and not asked:
            self._store.renew()
        if asked > limit:
            raise StorageError(
                f"{self._store} asks for a pause of {asked:.0f} s: {cause}. "
                f"Run the same command again later, or raise SHARDKIT_RETRY_SECONDS from {limit:.0f} to wait."
            ) from None
        if waited >= limit:
            raise StorageError(
                f"{self._store} still fails after {waited:.0f} s of retries: {cause}. "
                "Run the same command again when it is back."
            ) from None
        if waited + asked > _WARN_SECONDS and not self._has_warned:
            self._has_warned = True
            logger.warning("shardkit: retrying %s for up to %.0f s: %s", self._store, limit, printable(cause))
        time.sleep(max(asked, min(self._pause * random.uniform(0.5, 1), limit - waited)))
        self._pause = min(self._pause * 2, 5)


@dataclass
class _Attempt:
    """What one try at a batch has left open. Positions count within that batch."""

    is_settled: bytearray
    doubts: dict[int, Fault | Refusal] = field(default_factory=dict)
    fatal: Fatal | None = None
    cause: str = ""  # of the last failure
    pause: float = 0  # that the store has asked for

    def note(self, failure: Fault | Exception, cause: str) -> None:
        self.cause = cause
        if isinstance(failure, Throttled):
            self.pause = max(self.pause, failure.seconds)


def one_by_one(answers: Answers[Contents]) -> Answers[bytes]:
    for first, outcome in answers:
        if isinstance(outcome, Fault):
            yield first, outcome
        else:
            yield from enumerate(outcome, first)


def sizes_of(answers: Answers[Status]) -> Answers[int]:
    return ((at, status if isinstance(status, Fault) else status.size) for at, status in answers)


def in_order[T](answers: Answers[T], count: int) -> list[T | Fault]:
    found = dict(answers)
    return [found[position] for position in range(count)]


class Files(ABC):
    """Files that can be read by name. Names are literal, never patterns. Instances can be pickled."""

    is_local = False
    is_shareable = True  # other processes see the same files

    def __init__(self, url: str) -> None:
        self.url = url
        self._has_renewed = False
        try:
            self.retry_seconds = float(os.environ.get("SHARDKIT_RETRY_SECONDS", 60))
        except ValueError:
            raise UsageError("SHARDKIT_RETRY_SECONDS must be a number of seconds, such as 60") from None

    def __repr__(self) -> str:
        return redact(self.url)

    def warm_up(self) -> None:  # noqa: B027
        """Load what the first call would have to."""

    def renew(self) -> None:  # noqa: B027
        """Have the next call look for credentials, and connect, anew."""

    def locate(self, name: str) -> str:
        """Return a file's whole address, for messages."""
        name = redact(name)
        return name if "://" in name or (self.is_local and name.startswith("/")) else self._locate(name)

    def _locate(self, name: str) -> str:
        return f"{str(self).rstrip('/')}/{name}"

    def explain(self, error: BaseException) -> str:
        """Describe a library's error without the secrets that it may quote."""
        kind = "" if isinstance(error, Fatal | Refusal | Throttled) else f"{type(error).__name__}: "
        return redact_within(f"{kind}{error}".rstrip(": ."))

    def read(self, names: Sequence[str], known_good: Sequence[str] = ()) -> Answers[bytes]:
        """Yield (position, contents or fault) for each file, in any order and in bounded memory.

        `known_good` holds the sorted names of files that were there earlier. "Missing", "forbidden" and
        "refused" are believed only while the nearest of them can be read.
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
        [(_, data)] = one_by_one(self._settle(self._read, [name], (), needs_all=True))
        if data is Fault.MISSING:
            return None
        if isinstance(data, Fault):
            raise StorageError(f"cannot read {self.locate(name)}: {data.detail}")
        return data

    def status_of(self, name: str) -> Status | Fault:
        """Look at a file that is needed. A refusal raises, with the store's reason."""
        status: Status | Fault
        [(_, status)] = self._settle(self._status, [name], (), needs_all=True)
        if status is Fault.FORBIDDEN:
            raise StorageError(f"cannot read {self.locate(name)}: {status.detail}")
        return status

    def exists(self, name: str) -> bool:
        return not isinstance(self.status_of(name), Fault)

    def pages(self, requests: Sequence[tuple[str, str]]) -> Sequence[Page | None]:
        """List a page for each (folder, token); the first token is empty. None where the store cannot or may not."""
        return [None] * len(requests)

    def _settle(
        self,
        call: Callable[[Sequence[Any]], Outcomes[Any]],
        items: Sequence[Any],
        known_good: Sequence[str],
        needs_all: bool = False,
    ) -> Answers[Any]:
        """Repeat `call` on whatever has no reliable answer yet. With `needs_all`, a refusal raises."""
        backoff, has_renewed = Backoff(self), False
        todo: Sequence[int] = range(len(items))
        doubted: set[int] = set()
        while todo:
            attempt = yield from self._try(call, items, todo, bool(known_good))
            if attempt.fatal and has_renewed:
                raise StorageError(f"{self}: {self.explain(attempt.fatal)}.")
            # The credentials at hand may be newer than those in use. A search for a first good file asks only once.
            may_be_stale = attempt.doubts and not known_good and (needs_all or not self._has_renewed)
            if not has_renewed and (attempt.fatal or may_be_stale):
                self.renew()
                has_renewed = self._has_renewed = True
            doubtful = [items[todo[at]] for at in attempt.doubts]
            if doubtful and known_good and not self._has_known_good(call, known_good, doubtful, attempt):
                doubted.clear()
                attempt.doubts.clear()
            # The store may have come back just before the good file was asked for, so a doubt must come twice.
            for at, doubt in attempt.doubts.items():
                if todo[at] in doubted:
                    if needs_all and isinstance(doubt, Refusal):
                        raise StorageError(f"{self} refuses {self._cause(items[todo[at]], doubt)}.")
                    attempt.is_settled[at] = 1
                    yield todo[at], doubt if isinstance(doubt, Fault) else Fault.REFUSED
                doubted.add(todo[at])
            if 1 in attempt.is_settled:
                backoff.reset()
            is_open = 0 in attempt.is_settled
            todo = [todo[at] for at, done in enumerate(attempt.is_settled) if not done] if is_open else ()
            if attempt.cause:
                backoff.wait(attempt.cause, attempt.pause)

    def _try(
        self,
        call: Callable[[Sequence[Any]], Outcomes[Any]],
        items: Sequence[Any],
        todo: Sequence[int],
        has_known_good: bool,
    ) -> Generator[tuple[int, Any], None, _Attempt]:
        """Make one try at the items `todo`, and yield the answers that are sure."""
        attempt, streak, first_failure = _Attempt(bytearray(len(todo))), 0, 0.0
        # An expired key says "forbidden", and a vanished mount says "no such file".
        doubtful = (Fault.FORBIDDEN, Fault.MISSING) if has_known_good else (Fault.FORBIDDEN,)
        with closing(call(items if len(todo) == len(items) else pick(items, todo))) as outcomes:
            for at, outcome in outcomes:
                if isinstance(outcome, Contents) and len(outcome) > 1:
                    attempt.is_settled[at : at + len(outcome)], streak = b"\1" * len(outcome), 0
                    if len(todo) == len(items):
                        yield at, outcome
                    else:  # neighbours in a retry are no neighbours among the items
                        yield from zip(todo[at : at + len(outcome)], outcome.apart(), strict=True)
                elif isinstance(outcome, Refusal) or (isinstance(outcome, Fault) and outcome in doubtful):
                    attempt.doubts[at] = outcome
                elif not isinstance(outcome, Exception):
                    attempt.is_settled[at], streak = 1, 0
                    yield todo[at], outcome
                elif isinstance(outcome, ShardkitError):  # from the store under an archive
                    raise outcome
                elif isinstance(outcome, Fatal):
                    attempt.fatal = outcome
                    break
                else:
                    attempt.note(outcome, self._cause(items[todo[at]], outcome))
                    if attempt.pause:  # no more calls start, and those in flight may yet succeed
                        continue
                    streak += 1
                    first_failure = first_failure if streak > 1 else time.monotonic()
                    if streak >= _FAILURES_IN_A_ROW or time.monotonic() - first_failure > self.retry_seconds / 4:
                        break
        return attempt

    def _cause(self, item: Any, error: Exception) -> str:
        return f"{redact(item if isinstance(item, str) else item[0]) or 'its listing'}: {self.explain(error)}"

    def _has_known_good(
        self,
        call: Callable[[Sequence[str]], Outcomes[Any]],
        known_good: Sequence[str],
        names: Sequence[str],
        attempt: _Attempt,
    ) -> bool:
        """Try the good files nearest to `names`, which are likeliest to share their mount. Note what is wrong."""
        if attempt.pause:
            return False
        nearest = set()
        for name in names:
            at = bisect(known_good, name)
            neighbours = known_good[max(at - 1, 0) : at + 1]
            nearest.add(max((len(shared_start([name, other])), other) for other in neighbours)[1])
        asked = sorted(nearest)
        asked = asked[:: len(asked) // 4 + 1]
        with closing(call(asked)) as outcomes:
            for at, outcome in outcomes:
                if isinstance(outcome, Fault | Exception):
                    answer = outcome.detail if isinstance(outcome, Fault) else self.explain(outcome)
                    attempt.note(
                        outcome,
                        f"{redact(asked[at])} was there before and now gives '{answer}', "
                        "as when a mount has gone away or a key has expired",
                    )
                    return False
        return True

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
        return in_order(self._settle(self._ranges, ranges, (), needs_all=True), len(ranges))

    def spans(self, names: Sequence[str], starts: Sequence[int], sizes: Sequence[int]) -> Sequence[bytes | Fault]:
        """As `ranges`, by column."""
        return self.ranges(list(zip(names, starts, map(operator.add, starts, sizes, strict=True), strict=True)))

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
    def sub(self, folder: str) -> Store:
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
