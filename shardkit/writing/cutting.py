"""Merge a round's receipts into key order, and cut that order into shards.

The order goes to files, a slice at a time, so that neither a large round nor a large shard is
ever held twice. A gather task names the spans of those files that it needs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardkit.formats.framing import shard_format
from shardkit.runtime.arrays import Array, bounds
from shardkit.writing.job import KEY_END, Job, count_below, order_keys
from shardkit.writing.parts import RECEIPT

ORDER = np.dtype([("part", "<u4"), *RECEIPT.descr])
_SLICE_ROWS = 1 << 16
_TASK_BYTES = 32_000_000
_TASK_SHARDS = 128


def part_name(round: int, number: int) -> str:
    return f"round{round}-{number}.part"


class OrderSpan(NamedTuple):
    """Some rows of a file of `ORDER`."""

    round: int
    file: str
    start: int
    stop: int


@dataclass
class ShardGroup:
    """Consecutive shards for one gather task. With their rejects, they hold the rows with keys up to `end`."""

    first_shard: int
    shards: list[list[OrderSpan]] = field(default_factory=lambda: [[]])
    end: int = KEY_END


def _merged(job: Job, receipts: dict[int, Array], low: int, high: int) -> Iterator[Array]:
    """Yield the rows of a round's parts that have keys from `low` up, in key order."""
    slices = -(-sum(map(len, receipts.values())) // _SLICE_ROWS)
    edges = [low + (high - low) * step // slices for step in range(slices)]
    cuts = {}
    for number, receipt in receipts.items():
        keys = order_keys(receipt["position"], job.layout)
        cuts[number] = [*np.searchsorted(keys, np.array(edges, np.uint64)).tolist(), count_below(keys, high)]
    for step in range(slices):
        pieces = [receipts[number][at[step] : at[step + 1]] for number, at in cuts.items()]
        merged = np.frombuffer(b"".join(piece.tobytes() for piece in pieces), RECEIPT)
        order = np.empty(len(merged), ORDER)
        order["part"] = np.repeat(list(cuts), [len(piece) for piece in pieces])
        for name in RECEIPT.names or ():
            order[name] = merged[name]
        yield order.take(np.argsort(order_keys(merged["position"], job.layout)))


class Cutter:
    """A shard closes only when the next good sample does not fit, so rejects never leave one short."""

    def __init__(self, job: Job, first_shard: int) -> None:
        self._job = job
        size = job.layout.shard_size
        self._by_bytes = size.unit == "bytes"
        self._capacity = size.limit - (len(shard_format(job.layout.format).FOOTER) if self._by_bytes else 0)
        self._open = ShardGroup(first_shard)
        self._load = 0  # of the open shard, in the unit of the capacity
        self._bytes = 0  # of the open group

    def _cuts(self, order: Array) -> Iterator[int]:
        """Yield the positions at which a new shard starts."""
        good = np.flatnonzero(order["fault"] == 0)
        totals = bounds(order["record_size"][good]) if self._by_bytes else np.arange(len(good) + 1)
        at = 0
        while at < len(good):
            fitting = int(np.searchsorted(totals, totals[at] + self._capacity - self._load, "right")) - 1
            stop = max(fitting, at if self._load else at + 1)
            self._load += int(totals[stop] - totals[at])
            at = stop
            if at < len(good):
                self._load = 0
                yield int(good[at])

    def add_round(self, round: int, receipts: dict[int, Array], low: int, high: int) -> Iterator[ShardGroup]:
        """Take a whole round, and yield the groups that it completes."""
        for step, order in enumerate(_merged(self._job, receipts, low, high)):
            file = f"round{round}-{step}.order"
            self._job.out.put(self._job.work(file), order.tobytes(), durable=False)
            sizes = bounds(order["record_size"])
            for start, stop in pairwise([0, *self._cuts(order), len(order)]):
                shards = self._open.shards
                if start < stop:
                    shards[-1].append(OrderSpan(round, file, start, stop))
                self._bytes += int(sizes[stop] - sizes[start])
                if stop == len(order):
                    break
                if self._bytes < _TASK_BYTES and len(shards) < _TASK_SHARDS:
                    shards.append([])
                    continue
                self._open.end = int(order_keys(order["position"][stop : stop + 1], self._job.layout)[0])
                yield self._open
                self._open, self._bytes = ShardGroup(self._open.first_shard + len(shards)), 0

    def finish(self) -> ShardGroup:
        return self._open
