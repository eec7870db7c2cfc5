"""Keep many slow calls in flight: as many as the latency needs, within a budget of bytes."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from shardkit.errors import Fault
from shardkit.storage.base import MAX_FILE_BYTES, Item, Outcomes

BUDGET = 64_000_000
_CALLS_PER_SECOND = 9000  # more than a core can check; times the latency, it is how many must be in flight
_FEWEST = 8

# A call asks this before it takes in a body of some size. It raises if the body must wait, or is too large.
Admit = Callable[[int], None]
OnOutcome = Callable[[Any], None]
PendingCall = tuple[Item, Admit, OnOutcome]


class Refused(Exception):
    def __init__(self, fault: Fault | None) -> None:
        self.fault = fault  # None: try again once there is room


class Window:
    """What has been learnt about a store. It lasts from one batch to the next."""

    def __init__(self, most: int) -> None:
        self._most = most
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


def refuse_too_large(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise Refused(Fault.FILE_TOO_LARGE)


class _Budget:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: dict[int, int] = {}
        self._total = 0

    def admit(self, position: int, size: int) -> None:
        refuse_too_large(size)
        with self._lock:
            others = self._total - self._held.get(position, 0)
            if others and others + size > BUDGET:
                raise Refused(None)
            self._held[position], self._total = size, others + size

    def release(self, position: int) -> int:
        with self._lock:
            size = self._held.pop(position, 0)
            self._total -= size
        return size


def in_flight(
    launch: Callable[[list[PendingCall[Item]]], None],
    items: Sequence[Item],
    window: Window,
    silence: float | None = None,
) -> Outcomes[Any]:
    """Yield outcomes as they come. If none comes for `silence` seconds, the calls are given up as unknown."""
    finished: queue.SimpleQueue[tuple[int, float, Any]] = queue.SimpleQueue()
    budget, waiting = _Budget(), deque(range(len(items)))
    started: dict[int, float] = {}

    def report(position: int, outcome: Any) -> None:
        finished.put((position, time.perf_counter(), outcome))

    while waiting or started:
        if batch := [waiting.popleft() for _ in range(min(len(waiting), window.size - len(started)))]:
            started.update(dict.fromkeys(batch, time.perf_counter()))
            launch([(items[at], partial(budget.admit, at), partial(report, at)) for at in batch])
        try:
            results = [finished.get(timeout=silence)]
        except queue.Empty:
            yield from ((position, TimeoutError(f"no answer for {silence:.0f} s")) for position in started)
            return
        results += (finished.get() for _ in range(finished.qsize()))
        for position, moment, outcome in results:
            seconds, size = moment - started.pop(position), budget.release(position)
            if isinstance(outcome, Exception):
                window.back_off()
            elif not isinstance(outcome, Fault):  # a mount may know from memory that a file is absent
                window.note(seconds, size)
            if isinstance(outcome, Refused) and outcome.fault is None:
                waiting.append(position)
            else:
                yield position, outcome.fault if isinstance(outcome, Refused) else outcome


def in_threads(
    call: Callable[[Item, Admit], Any], items: Sequence[Item], window: Window, silence: float | None = None
) -> Outcomes[Any]:
    """Make blocking calls in daemon threads, so that one stuck on a dead mount cannot hold the process."""
    jobs: queue.SimpleQueue[PendingCall[Item] | None] = queue.SimpleQueue()
    threads = 0

    def work() -> None:
        for item, admit, report in iter(jobs.get, None):
            try:
                report(call(item, admit))
            except Exception as error:
                report(error)

    def launch(calls: list[PendingCall[Item]]) -> None:
        nonlocal threads
        for one in calls:
            jobs.put(one)
            if threads < window.size:
                threads += 1
                threading.Thread(target=work, daemon=True).start()

    try:
        yield from in_flight(launch, items, window, silence)
    finally:
        for _ in range(threads):
            jobs.put(None)
