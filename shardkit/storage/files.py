"""Reading files by name. Calls take batches, and never mistake an outage for a missing file."""

import logging
import os
import random
import time
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, TypeVar

from shardkit.errors import Fault, StorageError, UsageError
from shardkit.runtime.arrays import T, pick
from shardkit.runtime.display import printable
from shardkit.runtime.redaction import redact, redact_within

MAX_FILE_BYTES = 256_000_000

Item = TypeVar("Item")
Page = tuple[list[tuple[str, int]], str | None]  # names with sizes, and the token of the next page


class Neighbours(list[T]):
    """The good outcomes of a run of positions, from the given one on. It spares a disk Python for each file."""


# One try at a batch: (position, outcome) in any order. An exception as outcome means "unknown".
Outcomes = Generator[tuple[int, T | Neighbours[T] | Fault | Exception], None, None]
Answers = Iterator[tuple[int, list[T] | Fault]]

# A vanished mount says "no such file", and an expired key says "forbidden".
_DOUBTFUL = (Fault.MISSING, Fault.FORBIDDEN)
_FAILURES_IN_A_ROW = 32
_WARN_SECONDS = 5

logger = logging.getLogger("shardkit")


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
        waited = time.monotonic() - self._since
        if waited >= self._store.retry_seconds:
            raise StorageError(
                f"{self._store} still fails after {waited:.0f} s of retries: {cause}. "
                "Run the same command again when it is back."
            ) from None
        if waited > _WARN_SECONDS and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "shardkit: retrying %s for up to %.0f s: %s", self._store, self._store.retry_seconds, printable(cause)
            )
        time.sleep(min(self._pause * random.uniform(0.5, 1), self._store.retry_seconds - waited))
        self._pause = min(self._pause * 2, 5)


def one_by_one(answers: Answers[T]) -> Iterator[tuple[int, T | Fault]]:
    for first, outcome in answers:
        if isinstance(outcome, Fault):
            yield first, outcome
        else:
            yield from enumerate(outcome, first)


def in_order(answers: Answers[T], count: int) -> list[T | Fault]:
    found = dict(one_by_one(answers))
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

    def read(self, names: Sequence[str], known_good: Sequence[str] = ()) -> Iterator[tuple[int, bytes | Fault]]:
        """Yield (position, contents or fault) for each file, in any order and in bounded memory.

        `known_good` holds the sorted names of files that were there earlier. "Missing" and "forbidden" are
        believed only while the nearest of them can be read.
        """
        return one_by_one(self.read_neighbours(names, known_good))

    def read_neighbours(self, names: Sequence[str], known_good: Sequence[str] = ()) -> Answers[bytes]:
        """As `read`, with the contents of neighbouring files in one list, under the position of the first."""
        return self._settle(self._read, names, known_good)

    def stat(self, names: Sequence[str], known_good: Sequence[str] = ()) -> Iterator[tuple[int, int | Fault]]:
        """As `read`, with sizes in place of contents."""
        return one_by_one(self._settle(self._stat, names, known_good))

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
        self, attempt: Callable[[Sequence[Any]], Outcomes[T]], items: Sequence[Any], known_good: Sequence[str]
    ) -> Answers[T]:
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
                    elif isinstance(outcome, Fault):
                        settled[at], streak = 1, 0
                        yield todo[at], outcome
                    else:
                        run = outcome if isinstance(outcome, Neighbours) else [outcome]
                        settled[at : at + len(run)], streak = b"\1" * len(run), 0
                        if len(todo) == len(items):
                            yield at, run
                        else:  # neighbours in a retry are no neighbours among the items
                            yield from ((todo[position], [one]) for position, one in enumerate(run, at))
            if doubts and (trouble := self._consult(attempt, known_good, [items[todo[at]] for at in doubts])):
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

    def _consult(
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
    def _read(self, names: Sequence[str]) -> Outcomes[bytes]: ...

    @abstractmethod
    def _stat(self, names: Sequence[str]) -> Outcomes[int]: ...
