"""Keep many slow calls in flight: as many as the latency needs, within a budget of bytes, and never for ever."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

from shardkit.errors import Fault
from shardkit.runtime.machine import spare_descriptors
from shardkit.storage.base import MAX_FILE_BYTES, Outcomes
from shardkit.storage.failures import Throttled

BUDGET = 64_000_000
SLOWEST = 50_000  # bytes a second that are expected of a transfer whose progress cannot be seen
_CALLS_PER_SECOND = 9000  # more than a core can check; times the latency, it is how many must be in flight
_FEWEST = 8


class NoRoom(Exception):
    """The body must wait until others have been handed on."""


class TooLarge(Exception):
    """The body is over the limit for one file."""


class Transfer:
    """What a call tells about its body as it goes. A call that is made alone has no budget and no deadline."""

    __slots__ = ()

    def admit(self, size: int) -> None:
        """Ask before holding `size` bytes in all. Raises `NoRoom` or `TooLarge`."""
        if size > MAX_FILE_BYTES:
            raise TooLarge

    def advance(self, unseen: int = 0) -> None:
        """Put off the deadline: the call has made progress, and moves `unseen` bytes before it can tell again."""


ALONE = Transfer()


class Window:
    """What has been learnt about a store. It lasts from one batch to the next."""

    def __init__(self, most: int) -> None:
        self._most = min(most, spare_descriptors() // 3)  # each call holds a socket or a file
        self._latency = 0.0
        self._largest = BUDGET / 32

    def note(self, seconds: float, size: int) -> None:
        # The quickest calls show the latency; the others include our own queue.
        self._latency = min(self._latency * 1.0005, seconds) if self._latency else seconds
        self._largest = max(self._largest * 0.9, size, 1)

    def back_off(self) -> None:
        self._largest = min(self._largest * 2, BUDGET)

    @property
    def size(self) -> int:
        wanted = max(_FEWEST, self._latency * _CALLS_PER_SECOND)
        return max(1, int(min(self._most, wanted, BUDGET / self._largest)))


class _Batch:
    """What the calls of one batch share."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.held = 0
        self.finished: queue.SimpleQueue[tuple[Call, float, Any]] = queue.SimpleQueue()

    def wait(self, running: Collection[Call], silence: float) -> list[tuple[Call, float, Any]]:
        """Return the calls that have finished; none if for `silence` seconds no call has even made progress."""
        timeout = silence
        while timeout > 0:
            try:
                first = self.finished.get(timeout=min(timeout, threading.TIMEOUT_MAX))
            except queue.Empty:
                timeout = max(call.busy_until for call in running) + silence - time.perf_counter()
            else:
                return [first, *(self.finished.get() for _ in range(self.finished.qsize()))]
        return []


class Call(Transfer):
    """One of the calls in flight, for the item at `position`."""

    __slots__ = ("_batch", "busy_until", "held", "position", "started")

    def __init__(self, batch: _Batch, position: int, started: float) -> None:
        self._batch, self.position, self.held = batch, position, 0
        self.started = self.busy_until = started

    def admit(self, size: int) -> None:
        if size > MAX_FILE_BYTES:
            raise TooLarge
        with self._batch.lock:
            others = self._batch.held - self.held
            if others and others + size > BUDGET:
                raise NoRoom
            self.held, self._batch.held = size, others + size

    def advance(self, unseen: int = 0) -> None:
        self.busy_until = time.perf_counter() + unseen / SLOWEST

    def finish(self, outcome: Any) -> None:
        self._batch.finished.put((self, time.perf_counter(), outcome))


def in_flight(launch: Callable[[list[Call]], None], count: int, window: Window, silence: float) -> Outcomes[Any]:
    """Yield outcomes as they come. This is the one deadline of every store, and it needs no timer for each call.

    Once all the calls in flight have stood still for `silence` seconds, they are given up as unknown. After that, and
    after the store has asked for a pause, the calls that have not started get no outcome.
    """
    batch, waiting, running = _Batch(), deque(range(count)), set[Call]()
    while waiting or running:
        now, room = time.perf_counter(), min(len(waiting), window.size - len(running))
        if calls := [Call(batch, waiting.popleft(), now) for _ in range(room)]:
            running.update(calls)
            launch(calls)
        if not (results := batch.wait(running, silence)):
            for _ in running:
                window.back_off()
            yield from ((call.position, TimeoutError(f"no answer for {silence:.0f} s")) for call in running)
            return
        for call, moment, outcome in results:
            running.remove(call)
            with batch.lock:
                batch.held -= call.held
            if isinstance(outcome, Exception):
                window.back_off()
                if isinstance(outcome, NoRoom):
                    waiting.append(call.position)
                    continue
                if isinstance(outcome, Throttled):
                    waiting.clear()
            elif not isinstance(outcome, Fault):  # a mount may know from memory that a file is absent
                window.note(moment - call.started, call.held)
            yield call.position, outcome


def in_threads[Item](
    function: Callable[[Item, Transfer], Any], items: Sequence[Item], window: Window, silence: float
) -> Outcomes[Any]:
    """Make blocking calls in daemon threads, so that one that is stuck cannot hold the process."""
    jobs: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
    threads = 0

    def work() -> None:
        for call in iter(jobs.get, None):
            try:
                call.finish(function(items[call.position], call))
            except Exception as error:
                call.finish(error)

    def launch(calls: list[Call]) -> None:
        nonlocal threads
        for call in calls:
            jobs.put(call)
            if threads < window.size:
                try:
                    threading.Thread(target=work, daemon=True).start()
                    threads += 1
                except RuntimeError:  # at a limit on memory or processes, those that run will do
                    if not threads:
                        raise

    try:
        yield from in_flight(launch, len(items), window, silence)
    finally:
        for _ in range(threads):
            jobs.put(None)
