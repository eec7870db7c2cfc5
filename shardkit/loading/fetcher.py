"""Turn a sampler's steps into requests. Records that a decoder could not read fast itself are fetched ahead here."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from shardkit.dataset.shards import ShardReader
from shardkit.errors import DatasetError
from shardkit.loading.cache import DiskCache
from shardkit.loading.options import LoaderOptions
from shardkit.loading.sampler import Sampler, Step
from shardkit.loading.view import BatchRequest, View
from shardkit.runtime.arrays import Array, pick
from shardkit.runtime.pool import in_background

_REQUEST_SAMPLES, _REQUEST_BYTES = 1024, 4_000_000
_GAP = 8  # records' worth of unwanted bytes that a range runs over


class Fetcher:
    def __init__(self, view: View, sampler: Sampler, options: LoaderOptions, reads_records: bool) -> None:
        self._view, self._sampler = view, sampler
        self._cache = DiskCache(options.cache, options.cache_size) if options.cache else None
        self._fetches_ahead = reads_records and (sampler.order.shuffle == "blocks" or not view.is_local or self._cache)
        self.last_asked: tuple[ShardReader, list[int]] = view.splits[0].shards, []  # by shard number
        if options.size:
            height, width = options.size
        else:
            narrowest, widest = view.extent("width")
            height, width = view.extent("height")[1], widest if widest == narrowest else None
        batch_bytes = options.batch_size * height * (width or 8 * height) * view.geometry.channels
        # Small batches of one shape are built several at a time, so that there are fewer hand-overs.
        together = min(_REQUEST_SAMPLES // options.batch_size, _REQUEST_BYTES // batch_bytes, len(sampler.order) // 16)
        self._request_steps = max(1, together) if width and not options.transform else 1
        self.request_bytes = batch_bytes * self._request_steps

    def _fetch(self, shards: ShardReader, entries: Array) -> list[bytes]:
        self.last_asked = shards, np.unique(entries["shard"]).tolist()
        gap = min(_GAP * self._view.sample_bytes, 100_000)
        if not self._cache:
            return shards.fetch(entries, gap)
        try:
            return shards.fetch(entries, gap, partial(self._cache.ranges, shards))
        except DatasetError:
            self._cache.forget(shards)
            raise

    def _next_with_records(self, pools: Iterator[tuple[int, list[Step]]]) -> tuple[int, list[Step], list[bytes]]:
        """Take a pool, and fetch the checked records of its steps, end to end."""
        view, (epoch, pool), records = self._view, next(pools), list[bytes]()
        samples, places = np.unique(np.concatenate([step.samples for step in pool]), return_inverse=True)
        by_split = np.split(samples, samples.searchsorted(view.first_samples[1:-1]))
        for split, own in zip(view.splits, by_split, strict=True):
            if len(own):
                records += self._fetch(split.shards, view.entries.take(own))
        return epoch, pool, pick(records, places.tolist())

    def _requests_of(self, epoch: int, pool: list[Step], records: list[bytes] | None = None) -> Iterator[BatchRequest]:
        for first in range(0, len(pool), self._request_steps):
            steps = pool[first : first + self._request_steps]
            samples, draws = map(np.concatenate, zip(*steps, strict=True))
            request = self._view.request(epoch, samples, records and records[: len(samples)])
            if self._view.mixture.is_mix:  # which may repeat a sample, and then transforms it afresh
                request = request._replace(draws=draws)
            yield request._replace(sizes=[len(step.samples) for step in steps])
            if records:
                del records[: len(samples)]

    def requests(self, epoch: int, step: int) -> Iterator[BatchRequest]:
        """Yield requests from a position on, epoch after epoch."""
        pools = self._sampler.pools(epoch, step)
        while not self._fetches_ahead:
            yield from self._requests_of(*next(pools))
        ahead = in_background(partial(self._next_with_records, pools))
        while True:
            fetched = ahead.result()
            ahead = in_background(partial(self._next_with_records, pools))
            yield from self._requests_of(*fetched)
