"""Keep many slow calls in flight, within a budget of bytes."""

import queue
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from shardkit.storage.base import Item, T

BUDGET = 64_000_000


class Window:
    """How many calls may be in flight, going by the largest recent answer."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._largest = BUDGET / 32

    def note(self, outcome: object) -> None:
        self._largest = max(self._largest * 0.9, len(outcome) if isinstance(outcome, bytes) else 1)

    @property
    def size(self) -> int:
        return max(1, min(self._limit, int(BUDGET / self._largest)))


def in_threads(
    call: Callable[[Item], T], items: Sequence[Item], threads: int, *, first: int = 0
) -> Generator[tuple[int, T], None, None]:
    """Yield (position, call(item)) as calls finish."""
    window, pool = Window(2 * threads), ThreadPoolExecutor(threads)
    finished: queue.SimpleQueue[Future[tuple[int, T]]] = queue.SimpleQueue()
    started = first
    try:
        for done in range(first, len(items)):
            while started < min(len(items), done + window.size):
                pool.submit(lambda at: (at, call(items[at])), started).add_done_callback(finished.put)
                started += 1
            result = finished.get().result()
            window.note(result[1])
            yield result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
