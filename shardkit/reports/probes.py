"""Short measurements of storage, decoding and the loader, each of which ends on time whatever hangs."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count, cycle

import numpy as np

from shardkit.arrays import Array, scattered
from shardkit.images import Recipe
from shardkit.reading.assembly import Task
from shardkit.reading.loader import Loader
from shardkit.reading.order import Step
from shardkit.reading.planner import Planner
from shardkit.reading.stages import TRANSFORM, Stopwatch
from shardkit.storage import Root

_RUN_BYTES, _MOST_RUNS, _TASK_BYTES = 1_000_000, 32, 4_000_000


def rate(work: Iterator[int], seconds: float) -> float:
    """Return the samples a second of some work, which yields their counts. A first piece only warms up."""
    marks, done = [(time.perf_counter(), 0)], Future[None]()

    def run() -> None:
        try:
            for samples in work:
                marks.append((time.perf_counter(), marks[-1][1] + samples))
                if marks[-1][0] - marks[0][0] > seconds:
                    break
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    with suppress(TimeoutError):
        done.result(seconds + 1)
    (started, before), (ended, after) = marks[len(marks) > 2], marks[-1]
    return (after - before) / (ended - started) if after else 0.0


class Probe:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._shards = planner, planner.members[0].shards
        self._entries = planner.table.entries
        self._count = max(1, min(len(self._entries), 1024, _TASK_BYTES // planner.order.sample_bytes))
        self._task: Task | None = None

    def _random(self, count: int) -> Array:
        """Other samples each time, so that a second look does not find them in the page cache."""
        return scattered(0, len(self._entries), count, time.time())

    def reads(self) -> Iterator[int]:
        """Read as a loader would: scattered records from a disk, and several runs at once from a bucket."""
        length = max(1, _RUN_BYTES // self._planner.order.sample_bytes)
        for round in count():
            if self._shards.store.is_local:
                samples = self._random(min(self._count, 8 << min(round, 9)))
                records = self._shards.read(self._entries[samples])
            else:
                starts = self._random(min(_MOST_RUNS, 4 ** min(round, 3)))
                samples = np.unique((starts[:, None] + np.arange(length)) % len(self._entries))
                records = self._shards.fetch(self._entries[samples])
            own = samples[: self._count]
            self._task = self._planner.task(0, [Step(own, own)], records[: len(own)])
            yield len(samples)

    def decodes(self) -> Iterator[int]:
        assembler = replace(self._planner.assembler(channels_first=False), transform=None)
        while task := self._task:
            assembler(task)
            yield len(task.entries)

    def transform_rate(self, seconds: float) -> float:
        """Go sample by sample, since one task of a slow transform could take minutes."""
        assembler, stopwatch, made = self._planner.assembler(channels_first=False), Stopwatch(), 0
        samples = zip(self._task.indices.tolist(), self._task.records or (), strict=True) if self._task else ()

        def work() -> Iterator[int]:
            nonlocal made
            for sample, record in cycle(samples):
                assembler(self._planner.task(0, [Step(own := np.array([sample]), own)], [record]), stopwatch=stopwatch)
                made += 1
                yield 1

        rate(work(), seconds)
        return made / (stopwatch.totals()[TRANSFORM] or 1)

    def batch_rate(self, seconds: float) -> float:
        with closing(Loader(self._planner)) as loader:
            loader.watchdog.has_spoken = True
            return rate((len(batch["index"]) for _ in count() for batch in loader), seconds)


class SourceProbe:
    """The same for the images of a manifest."""

    def __init__(self, root: Root, names: list[str]) -> None:
        self._root, self._names = root, names
        self.files: list[bytes] = []

    def reads(self) -> Iterator[int]:
        held = 0
        for _, data in self._root.read(self._names):
            if isinstance(data, bytes) and (held := held + len(data)) < _TASK_BYTES + len(data):
                self.files.append(data)
            yield 1

    def decodes(self) -> Iterator[int]:
        while files := list(self.files):
            yield len(list(Recipe().apply(files)))
