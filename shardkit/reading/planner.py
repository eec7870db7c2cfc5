"""From a dataset and options to an endless stream of one rank's tasks."""

from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from itertools import count
from threading import Thread

import numpy as np
import psutil

from shardkit.arrays import Array, bounds, pick
from shardkit.errors import DatasetError, UsageError
from shardkit.reading.assembly import Assembler, Task
from shardkit.reading.cache import DiskCache
from shardkit.reading.geometry import Geometry
from shardkit.reading.labels import Labelling
from shardkit.reading.options import Options, leaves
from shardkit.reading.order import Order, Step, own_share
from shardkit.reading.table import Member, Table

_TASK_SAMPLES, _TASK_BYTES = 1024, 4_000_000
_MAX_MAPS = 128  # each holds a file descriptor
_GAP = 8  # records' worth of unwanted bytes that a range runs over


def apportion(total: int, weights: list[float]) -> list[int]:
    """Divide a total by weight, in whole numbers that add up to it."""
    edges = np.rint(np.cumsum([0, *weights]) / sum(weights) * total).astype(np.int64)
    shares: list[int] = np.diff(edges).tolist()
    return shares


class Planner:
    def __init__(
        self, members: list[Member], weights: list[float] | None, length: int | None, options: Options
    ) -> None:
        self.members, self.options, self.is_mix = members, options, weights is not None
        labelling = members[0].labelling
        if labelling.alphabet is None and (options.time_steps or options.max_label_length):
            raise UsageError("time_steps and max_label_length are for text, and this dataset has none")
        self.fields = self._fields(labelling)
        sizing = Geometry(options.size, options.max_width, 1)
        self.table = table = Table(members, options, lambda columns: sizing.widths(columns["height"], columns["width"]))
        self.geometry = Geometry(options.size, options.max_width, options.channels or max(table.ranges["channels"]))
        self.decodes = "image" in self.fields or "mask" in self.fields
        if self.decodes and not options.transform:
            self.geometry.height(np.array(sorted(table.ranges["height"])))
        is_local = all(member.shards.store.is_local for member in members)
        asked = options.shuffle if options.shuffle is not None else self.is_mix or members[0].split == "train"
        shuffle = asked if isinstance(asked, str) else ("global" if is_local else "blocks") if asked else None
        shards = [shard for member in members for shard in member.shards.shards]
        self.order = Order(
            counts=tuple(table.counts),
            shares=tuple(apportion(length or sum(table.counts), weights) if weights else table.counts),
            batch=options.batch_size * options.world_size,
            drop_remainder=options.drop_remainder,
            shuffle=shuffle,
            seed=options.seed,
            sample_bytes=sum(shard.size for shard in shards) // sum(shard.count for shard in shards),
        )
        # Such shards end up in the page cache whole. Larger ones are read record by record, with hints.
        is_small = sum(shard.size for shard in shards) < psutil.virtual_memory().total / 8
        self._fits_in_memory = is_small and len(shards) <= _MAX_MAPS
        self.order.check(options.world_size)
        self.by_width = bool(shuffle and options.size and options.size[1] is None)
        heights, widths = (table.ranges[side] for side in ("height", "width"))
        height, width = options.size or (max(heights), max(widths) if len(widths) == 1 else None)
        batch_bytes = options.batch_size * height * (width or 8 * height) * self.geometry.channels
        # Small batches of one shape are built several at a time: there are fewer hand-overs, and more crops to stack.
        together = min(_TASK_SAMPLES // options.batch_size, _TASK_BYTES // batch_bytes, len(self.order) // 16)
        self._task_steps = max(1, together) if width and not options.transform else 1
        self.task_bytes = batch_bytes * self._task_steps
        self._cache = DiskCache(options.cache, options.cache_size) if options.cache else None
        reads_records = self.decodes or options.transform
        self._fetches = bool(reads_records and (shuffle == "blocks" or not is_local or self._cache))
        self.fetching: tuple[Member, list[int]] = members[0], []  # the shards last asked for
        self._first_samples = bounds(np.array(table.counts))
        self._first_shards = bounds(np.array([len(member.shards.names) for member in members]))
        self._shard_starts = np.concatenate([member.shards.starts[:-1] for member in members])

    def _fields(self, labelling: Labelling) -> tuple[str, ...]:
        targets = ["mask"] if labelling.has_masks else ["text", "label", *["label_length"] * bool(labelling.alphabet)]
        offered = ["image", *targets, "width", "index", *["source"] * self.is_mix]
        asked = offered if self.options.fields is None else list(dict.fromkeys(leaves(self.options.fields)))
        if unknown := [name for name in asked if name not in offered]:
            raise UsageError(f"there is no field {unknown[0]!r}; this dataset has {', '.join(offered)}")
        return tuple(asked)

    def assembler(self, channels_first: bool) -> Assembler:
        members = [(one.shards.records(), one.labelling) for one in self.members]
        options = self.options
        return Assembler(
            members,
            [one.white_level for one in self.members],
            self.geometry,
            self.fields,
            channels_first,
            options.max_label_length,
            options.transform,
            options.seed,
            self._fits_in_memory,
        )

    def _widths(self, samples: Array) -> Array:
        return self.geometry.widths(self.table.entries["height"][samples], self.table.entries["width"][samples])

    def task(self, epoch: int, steps: list[Step], records: list[bytes] | None = None) -> Task:
        step = Step(*map(np.concatenate, zip(*steps, strict=True)))
        entries = self.table.entries.take(step.samples)
        sources = self._first_samples.searchsorted(step.samples, "right") - 1
        indices = self._shard_starts[self._first_shards[sources] + entries["shard"]] + entries["record"]
        # A plain dataset's samples keep their random numbers whatever is filtered.
        draws = step.draws if self.is_mix else indices
        return Task(
            epoch,
            [len(one.samples) for one in steps],
            entries,
            sources.astype(np.int32),
            indices,
            draws,
            self.table.labels(step.samples, entries),
            records,
        )

    def _fetch(self, pool: list[Step]) -> list[bytes]:
        """Return the checked records of a pool's steps, end to end."""
        samples, places = np.unique(np.concatenate([step.samples for step in pool]), return_inverse=True)
        records: list[bytes] = []
        for member, own in zip(
            self.members, np.split(samples, samples.searchsorted(self._first_samples[1:-1])), strict=True
        ):
            if len(own):
                entries, cache = self.table.entries.take(own), self._cache
                self.fetching = member, np.unique(entries["shard"]).tolist()
                gap = min(_GAP * self.order.sample_bytes, 100_000)
                try:
                    records += member.shards.fetch(
                        entries, gap, partial(cache.ranges, member.shards) if cache else None
                    )
                except DatasetError:
                    if cache:
                        cache.forget(member.shards)
                    raise
        return pick(records, places.tolist())

    def _pools(self, epoch: int, step: int) -> Iterator[tuple[int, list[Step]]]:
        for number in count(epoch):
            for pool in self.order.pools(
                number, step if number == epoch else 0, self._widths if self.by_width else None
            ):
                yield number, [own_share(one, self.options.rank, self.options.world_size) for one in pool]

    def _fetch_ahead(self, pools: Iterator[tuple[int, list[Step]]]) -> "Future[tuple[int, list[Step], list[bytes]]]":
        future: Future[tuple[int, list[Step], list[bytes]]] = Future()

        def work() -> None:
            try:
                epoch, pool = next(pools)
                future.set_result((epoch, pool, self._fetch(pool)))
            except BaseException as error:
                future.set_exception(error)

        Thread(target=work, daemon=True).start()
        return future

    def _grouped(self, pool: list[Step]) -> list[list[Step]]:
        return [pool[first : first + self._task_steps] for first in range(0, len(pool), self._task_steps)]

    def tasks(self, epoch: int, step: int) -> Iterator[Task]:
        """Yield tasks from a position on, epoch after epoch."""
        pools = self._pools(epoch, step)
        if not self._fetches:
            yield from (self.task(number, steps) for number, pool in pools for steps in self._grouped(pool))
        ahead = self._fetch_ahead(pools)
        while True:
            number, pool, records = ahead.result()
            ahead = self._fetch_ahead(pools)
            for steps in self._grouped(pool):
                size = sum(len(one.samples) for one in steps)
                yield self.task(number, steps, records[:size])
                del records[:size]
