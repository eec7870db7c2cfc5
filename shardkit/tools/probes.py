"""Short measurements of storage, decoding and the loader, each of which ends on time whatever hangs."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count, cycle

import numpy as np

from shardkit.images.recipe import Recipe
from shardkit.loading.loader import Loader
from shardkit.loading.stopwatch import TRANSFORM, Stopwatch
from shardkit.loading.view import BatchRequest
from shardkit.runtime.arrays import Array, scattered
from shardkit.runtime.pool import in_background
from shardkit.storage import Root

_SERIES_BYTES, _MOST_SERIES, _REQUEST_BYTES = 1_000_000, 32, 4_000_000


def rate(work: Iterator[int], seconds: float) -> float:
    """Return the samples a second of some work, which yields their counts. A first piece only warms up."""
    marks = [(time.perf_counter(), 0)]

    def run() -> None:
        for samples in work:
            marks.append((time.perf_counter(), marks[-1][1] + samples))
            if marks[-1][0] - marks[0][0] > seconds:
                break

    with suppress(TimeoutError):
        in_background(run).result(seconds + 1)
    (started, before), (ended, after) = marks[1 if len(marks) > 2 else 0], marks[-1]
    return (after - before) / (ended - started) if after else 0.0


class LoaderProbe:
    def __init__(self, loader: Loader) -> None:
        self._loader, self._view = loader, loader.view
        self._entries, self._shards = loader.view.entries, loader.view.splits[0].shards
        self._count = max(1, min(len(self._entries), 1024, _REQUEST_BYTES // self._view.sample_bytes))
        self._request: BatchRequest | None = None

    def _random(self, count: int) -> Array:
        """Other samples each time, so that a second look does not find them in the page cache."""
        return scattered(0, len(self._entries), count, time.time())

    def reads(self) -> Iterator[int]:
        """Read as a loader would: scattered records from a disk, and several series at once from a bucket."""
        length = max(1, _SERIES_BYTES // self._view.sample_bytes)
        for round in count():
            if self._shards.store.is_local:
                samples = self._random(min(self._count, 8 << min(round, 9)))
                records = self._shards.read(self._entries[samples])
            else:
                starts = self._random(min(_MOST_SERIES, 4 ** min(round, 3)))
                samples = np.unique((starts[:, None] + np.arange(length)) % len(self._entries))
                records = self._shards.fetch(self._entries[samples])
            self._request = self._view.request(0, samples[: self._count], records=records[: self._count])
            yield len(samples)

    def decodes(self) -> Iterator[int]:
        decoder = replace(self._loader.decoder, transform=None)
        while request := self._request:
            decoder(request)
            yield len(request.entries)

    def transform_rate(self, seconds: float) -> float:
        """Go sample by sample, since one request of a slow transform could take minutes."""
        decoder, stopwatch, made = self._loader.decoder, Stopwatch(), 0
        samples = zip(self._request.indices.tolist(), self._request.records or (), strict=True) if self._request else ()

        def work() -> Iterator[int]:
            nonlocal made
            for sample, record in cycle(samples):
                decoder(self._view.request(0, np.array([sample]), records=[record]), stopwatch=stopwatch)
                made += 1
                yield 1

        rate(work(), seconds)
        return made / (stopwatch.totals()[TRANSFORM] or 1)

    def batch_rate(self, seconds: float) -> float:
        with closing(self._loader) as loader:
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
            if isinstance(data, bytes) and held < _REQUEST_BYTES:
                self.files.append(data)
                held += len(data)
            yield 1

    def decodes(self) -> Iterator[int]:
        while files := list(self.files):
            yield len(list(Recipe().apply(files)))
