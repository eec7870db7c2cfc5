"""From parts to shards: merge a round's receipts into key order, cut that into shards, and copy the records there.

The order goes to files, a slice at a time, so that neither a large round nor a large shard is ever held twice.
A gather task names the spans of those files that it needs.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
from google_crc32c import value as crc32c

from shardkit.dataset.index import Shard, shard_name, sidecar_name
from shardkit.errors import Fault, OutputError
from shardkit.formats.framing import shard_format
from shardkit.runtime.arrays import Array, bounds, cache_sized, joined_ranges, narrowed, spans, split_by_size
from shardkit.schema.sidecar import SidecarWriter
from shardkit.sources.rejects import bad_rows
from shardkit.storage.base import ByteRange, Checksummed
from shardkit.writing.parts import ITEM, OUTCOME, unpack
from shardkit.writing.plan import KEY_END, Job, count_below, order_keys

ORDER = np.dtype([("part", "<u4"), *ITEM.descr])
_SLICE_ROWS = 1 << 16
_TASK_BYTES = 32_000_000
_TASK_SHARDS = 128
# A window takes a range from each part. On a disk it is no larger than makes that worth a call, to spare the cache.
_DISK_RANGE_BYTES, _DISK_WINDOW_BYTES = 100_000, 4_000_000
_BUCKET_WINDOW_BYTES = 48_000_000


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
    slices = math.ceil(sum(map(len, receipts.values())) / _SLICE_ROWS)
    edges = [low + (high - low) * step // slices for step in range(slices)]
    cuts = {}
    for number, receipt in receipts.items():
        keys = order_keys(receipt["position"], job.layout)
        cuts[number] = [*np.searchsorted(keys, np.array(edges, np.uint64)).tolist(), count_below(keys, high)]
    for step in range(slices):
        pieces = [receipts[number][at[step] : at[step + 1]] for number, at in cuts.items()]
        merged = np.frombuffer(b"".join(piece.tobytes() for piece in pieces), ITEM)
        order = np.empty(len(merged), ORDER)
        order["part"] = np.repeat(list(cuts), [len(piece) for piece in pieces])
        for name in ITEM.names or ():
            order[name] = merged[name]
        yield order.take(np.argsort(order_keys(merged["position"], job.layout)))


class Cutter:
    """A shard closes only when the next good sample does not fit, so rejects never leave one short."""

    def __init__(self, job: Job, first_shard: int) -> None:
        self._job = job
        size = job.layout.shard_size
        self._by_bytes = size.unit == "bytes"
        self._capacity = size.limit - (len(shard_format(job.layout.format).FOOTER) if self._by_bytes else 0)
        self.open_group = ShardGroup(first_shard)
        self._load = 0  # of the open shard, in the unit of the capacity
        self._bytes = 0  # of the open group

    def _cuts(self, order: Array) -> Iterator[int]:
        """Yield the positions at which a new shard starts."""
        good = np.flatnonzero(order["fault"] == 0)
        totals = bounds(order["length"][good]) if self._by_bytes else np.arange(len(good) + 1)
        at = 0
        while at < len(good):
            fitting = int(np.searchsorted(totals, totals[at] + self._capacity - self._load, "right")) - 1
            stop = max(fitting, at if self._load else at + 1)
            self._load += int(totals[stop] - totals[at])
            at = stop
            if at < len(good):
                self._load = 0
                yield int(good[at])

    def add_round(self, round: int, receipts: dict[int, Array], low: int, high: int) -> list[ShardGroup]:
        """Take a whole round, and return the groups that it completes."""
        complete = []
        for step, order in enumerate(_merged(self._job, receipts, low, high)):
            file = f"round{round}-{step}.order"
            self._job.out.put(self._job.work(file), order.tobytes(), durable=False)
            sizes = bounds(order["length"])
            for start, stop in pairwise([0, *self._cuts(order), len(order)]):
                shards, ends_shard = self.open_group.shards, stop < len(order)
                if start < stop:
                    shards[-1].append(OrderSpan(round, file, start, stop))
                self._bytes += int(sizes[stop] - sizes[start])
                if ends_shard and self._bytes < _TASK_BYTES and len(shards) < _TASK_SHARDS:
                    shards.append([])
                elif ends_shard:
                    self.open_group.end = int(order_keys(order["position"][stop : stop + 1], self._job.layout)[0])
                    complete.append(self.open_group)
                    self.open_group, self._bytes = ShardGroup(self.open_group.first_shard + len(shards)), 0
        return complete


class FinishedGroup(NamedTuple):
    """A written `ShardGroup`, saved as a checkpoint. A rerun starts after an unbroken series of them."""

    first_shard: int
    shards: list[Shard]
    end: int
    bad: Array

    @property
    def file_name(self) -> str:
        return f"{self.first_shard}.done"

    def to_bytes(self, outcomes: Array) -> bytes:
        """A checkpoint has the `OUTCOME` of each row too, which only a rerun needs."""
        header = json.dumps([self.first_shard, self.shards, self.end], default=asdict)
        return header.encode() + b"\n" + outcomes.tobytes()

    @classmethod
    def parse(cls, data: bytes) -> tuple[FinishedGroup, Array]:
        header, _, rest = data.partition(b"\n")
        (first_shard, shards, end), outcomes = json.loads(header), np.frombuffer(rest, OUTCOME)
        return cls(first_shard, [Shard(**shard) for shard in shards], end, bad_rows(outcomes)), outcomes


def _spoiled(job: Job) -> OutputError:
    return OutputError(f"a file in {job.out.locate(job.work(''))} was changed or removed. The same command resumes.")


def _read(job: Job, ranges: list[ByteRange]) -> bytes:
    pieces = []
    for (_, start, stop), piece in zip(ranges, job.out.ranges(ranges), strict=True):
        if isinstance(piece, Fault) or len(piece) != stop - start:
            raise _spoiled(job)
        pieces.append(piece)
    return b"".join(pieces)


def _load(job: Job, round: int, order: Array) -> tuple[bytes, Array]:
    """Read some items with as few ranges as can be. Return the bytes, and where each item starts in them."""
    by_file = np.lexsort((order["offset"], order["part"]))
    parts, starts, sizes = (order[name][by_file].astype(np.int64) for name in ("part", "offset", "item_length"))
    reads, _ = joined_ranges(parts, starts, starts + sizes)
    places = np.empty(len(order), np.int64)
    places[by_file] = bounds(sizes)[:-1]
    return _read(job, [(job.work(part_name(round, part)), start, stop) for part, start, stop in reads]), places


def _copy(job: Job, round: int, order: Array, shard: Checksummed, sidecar: SidecarWriter) -> None:
    data, starts = _load(job, round, order)
    stops = starts + order["length"]
    numbers, cells = unpack(data, stops, job.schema)
    numbers["offset"] = shard.size + bounds(order["length"])[:-1]
    for piece in cache_sized(len(order), len(data)):
        records = spans(data, starts[piece], stops[piece])
        if list(map(crc32c, records)) != numbers["crc32c"][piece].tolist():
            raise _spoiled(job)
        shard.write(b"".join(records))
    sidecar.extend(numbers, cells)


def _windows(job: Job, order_spans: list[OrderSpan], outcomes: list[Array]) -> Iterator[tuple[int, Array]]:
    """Yield the good rows of a shard in pieces of bounded size, each with its round. All rows go to `outcomes`."""
    for round, file, start, stop in order_spans:
        order = np.frombuffer(_read(job, [(job.work(file), start * ORDER.itemsize, stop * ORDER.itemsize)]), ORDER)
        outcomes.append(narrowed(order, OUTCOME))
        if order["fault"].any():
            order = order[order["fault"] == 0]
        parts = 1 + int(order["part"].max(initial=0))
        size = min(parts * _DISK_RANGE_BYTES, _DISK_WINDOW_BYTES) if job.out.is_local else _BUCKET_WINDOW_BYTES
        for piece in split_by_size(order, order["item_length"], size):
            yield round, piece


def _write_shard(job: Job, name: str, windows: Iterator[tuple[int, Array]]) -> Shard:
    sidecar, count = SidecarWriter(job.out, job.schema), 0
    with job.out.create(job.place(name)) as file:
        shard = Checksummed(file)
        for round, order in windows:
            _copy(job, round, order, shard, sidecar)
            count += len(order)
        shard.write(shard_format(job.layout.format).FOOTER)
        job.lease.confirm()
        # The sidecar comes first: it is what marks a shard as ours to remove.
        saved = sidecar.save(job.place(sidecar_name(name)))
    return Shard(name, count, shard.size, shard.crc32c, saved.size, saved.crc32c)


def gather(job: Job, group: ShardGroup) -> FinishedGroup:
    pieces, shards = [np.empty(0, OUTCOME)], []
    for number, order_spans in enumerate(group.shards, job.first_shard + group.first_shard):
        windows = _windows(job, order_spans, pieces)
        if first := next(windows, None):  # there is none if all of a split's rows are bad
            shards.append(_write_shard(job, shard_name(job.split, number, job.layout.format), chain([first], windows)))
    outcomes = np.concatenate(pieces)
    finished = FinishedGroup(group.first_shard, shards, group.end, bad_rows(outcomes))
    job.out.put(job.work(finished.file_name), finished.to_bytes(outcomes))
    return finished
