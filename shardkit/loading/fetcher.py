"""Turn an order's steps into requests. Records that a decoder could not read fast itself are fetched ahead here."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from shardkit.dataset.shards import ShardReader
from shardkit.errors import DatasetError
from shardkit.loading.cache import DiskCache
from shardkit.loading.options import LoaderOptions
from shardkit.loading.order import Pool, RankOrder
from shardkit.loading.view import BatchRequest, View
from shardkit.runtime.arrays import Array, pick, slices_by_size
from shardkit.runtime.workers import in_background
from shardkit.schema.field import PictureField

_REQUEST_SAMPLES, _REQUEST_BYTES = 1024, 4_000_000
_AHEAD_BYTES = 80_000_000  # of records; a pool of typical samples has less
_GAP = 8  # records' worth of unwanted bytes that a range runs over


class Fetcher:
    """Groups steps into requests and, from a bucket or by blocks, fetches a pool's records while the last is used."""

    def __init__(self, view: View, options: LoaderOptions, reads_records: bool) -> None:
        self._view, self._options, self._reads_records = view, options, reads_records
        self._cache = DiskCache(options.cache, options.cache_size) if options.cache else None
        self.last_asked: tuple[ShardReader, list[int]] = view.splits[0].shards, []  # by shard number

    def _steps_together(self, order: RankOrder, has_records: bool) -> int:
        """Small batches of one shape are built several at a time, so that there are fewer hand-overs."""
        (height, width), batch_size = self._view.shape, self._options.batch_size
        has_own_sizes = not self._options.size and any(isinstance(own, PictureField) for own in self._view.columns)
        if not height or not width or has_own_sizes or self._options.transform:
            return 1
        sample_bytes = max(height * width * self._view.geometry.channels, self._view.sample_bytes if has_records else 0)
        samples = min(_REQUEST_SAMPLES, _REQUEST_BYTES // sample_bytes)
        return max(1, min(samples // batch_size, len(order) // 16))

    def _fetch(self, shards: ShardReader, entries: Array) -> list[bytes]:
        self.last_asked = shards, np.unique(entries["shard"]).tolist()
        gap = min(_GAP * self._view.sample_bytes, 100_000)
        try:
            return shards.fetch(entries, gap, partial(self._cache.ranges, shards) if self._cache else None)
        except DatasetError:
            if self._cache:
                self._cache.forget(shards)
            raise

    def _in_pieces(self, pools: Iterator[Pool]) -> Iterator[Pool]:
        """Divide the pools whose records would take too much memory."""
        lengths = self._view.entries["length"]
        for epoch, first_step, steps in pools:
            sizes = np.array([lengths[step.samples].sum() for step in steps])
            for piece in slices_by_size(sizes, _AHEAD_BYTES):
                yield Pool(epoch, first_step + piece.start, steps[piece])

    def _next_with_records(self, pools: Iterator[Pool]) -> tuple[Pool, list[bytes]]:
        """Take a pool, and fetch the checked records of its steps, end to end."""
        pool = next(pools)
        view, records = self._view, list[bytes]()
        samples, places = np.unique(np.concatenate([step.samples for step in pool.steps]), return_inverse=True)
        by_split = np.split(samples, samples.searchsorted(view.first_samples[1:-1]))
        for split, own in zip(view.splits, by_split, strict=True):
            if len(own):
                records += self._fetch(split.shards, view.entries.take(own))
        return pool, pick(records, places.tolist())

    def requests_of(self, pool: Pool, together: int = 1, records: list[bytes] | None = None) -> Iterator[BatchRequest]:
        first = 0
        while first < len(pool.steps):
            steps = pool.steps[first : first + together]
            if records and sum(map(len, records[: together * len(steps[0].samples)])) > 2 * _REQUEST_BYTES:
                steps = steps[:1]  # these are far larger than the typical ones
            samples, draws = map(np.concatenate, zip(*steps, strict=True))
            request = self._view.request(pool.epoch, samples, records and records[: len(samples)])
            if self._view.mixture.is_mix:  # which may repeat a sample, and then transforms it afresh
                request = request._replace(draws=draws)
            yield request._replace(sizes=[len(step.samples) for step in steps], step=pool.first_step + first)
            first += len(steps)
            if records:
                del records[: len(samples)]

    def requests(self, order: RankOrder, epoch: int, step: int) -> Iterator[BatchRequest]:
        """Yield requests from a position on, epoch after epoch."""
        is_far = order.order.is_by_blocks or not self._view.is_local or self._cache is not None
        fetches_ahead = self._reads_records and is_far
        pools, together = order.pools(epoch, step), self._steps_together(order, fetches_ahead)
        while not fetches_ahead:
            yield from self.requests_of(next(pools), together)
        fetch = partial(self._next_with_records, self._in_pieces(pools))
        ahead = in_background(fetch)
        while True:
            pool, records = ahead.result()
            ahead = in_background(fetch)
            yield from self.requests_of(pool, together, records)
