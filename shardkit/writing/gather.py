"""The gather task: copy records from parts into shards, and write the shards' sidecars."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from typing import NamedTuple

import numpy as np
from google_crc32c import value as crc32c

from shardkit.dataset.index import Shard, shard_name, sidecar_name
from shardkit.errors import Fault, OutputError
from shardkit.formats.framing import shard_format
from shardkit.runtime.arrays import Array, bounds, cache_sized, spans, split_by_size
from shardkit.schema.sidecar import SidecarWriter
from shardkit.sources.rejects import REJECTED, all_bad_rows, bad_rows
from shardkit.storage.base import ByteRange, Checksummed
from shardkit.writing.cutting import ORDER, OrderSpan, ShardGroup, part_name
from shardkit.writing.job import Job
from shardkit.writing.parts import unpack

# A window takes a range from each part. On a disk it is no larger than makes that worth a call, to spare the cache.
_DISK_RANGE_BYTES, _DISK_WINDOW_BYTES = 100_000, 4_000_000
_BUCKET_WINDOW_BYTES = 48_000_000


class FinishedGroup(NamedTuple):
    """A written `ShardGroup`, saved as a checkpoint. A rerun starts after an unbroken series of them."""

    first_shard: int
    shards: list[Shard]
    end: int
    bad: Array

    @property
    def file_name(self) -> str:
        return f"{self.first_shard}.done"

    def to_bytes(self) -> bytes:
        return json.dumps([self.first_shard, self.shards, self.end, self.bad.tolist()], default=asdict).encode()

    @classmethod
    def parse(cls, data: bytes) -> "FinishedGroup":
        first_shard, shards, end, bad = json.loads(data)
        return cls(first_shard, [Shard(**shard) for shard in shards], end, np.array(list(map(tuple, bad)), REJECTED))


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
    parts, starts, sizes = (order[name][by_file].astype(np.int64) for name in ("part", "offset", "item_size"))
    stops = starts + sizes
    firsts = np.flatnonzero(np.r_[True, (parts[1:] != parts[:-1]) | (starts[1:] != stops[:-1])])
    lasts = np.r_[firsts[1:], len(order)] - 1
    reads = zip(parts[firsts].tolist(), starts[firsts].tolist(), stops[lasts].tolist(), strict=True)
    places = np.empty(len(order), np.int64)
    places[by_file] = bounds(sizes)[:-1]
    return _read(job, [(job.work(part_name(round, part)), start, stop) for part, start, stop in reads]), places


def _copy(job: Job, round: int, order: Array, shard: Checksummed, sidecar: SidecarWriter) -> None:
    data, starts = _load(job, round, order)
    stops = starts + order["record_size"]
    numbers, cells = unpack(data, stops, job.schema)
    numbers["offset"] = shard.size + bounds(order["record_size"])[:-1]
    for piece in cache_sized(len(order), len(data)):
        records = spans(data, starts[piece], stops[piece])
        if list(map(crc32c, records)) != numbers["crc32c"][piece].tolist():
            raise _spoiled(job)
        shard.write(b"".join(records))
    sidecar.extend(numbers, cells)


def _windows(job: Job, order_spans: list[OrderSpan], bad: list[Array]) -> Iterator[tuple[int, Array]]:
    """Yield the good rows of a shard in pieces of bounded size, each with its round. Collect the others in `bad`."""
    for round, file, start, stop in order_spans:
        order = np.frombuffer(_read(job, [(job.work(file), start * ORDER.itemsize, stop * ORDER.itemsize)]), ORDER)
        if order["fault"].any():
            bad.append(bad_rows(order))
            order = order[order["fault"] == 0]
        parts = 1 + int(order["part"].max(initial=0))
        size = min(parts * _DISK_RANGE_BYTES, _DISK_WINDOW_BYTES) if job.out.is_local else _BUCKET_WINDOW_BYTES
        for piece in split_by_size(order, order["item_size"], size):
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
    bad, shards = list[Array](), []
    for number, order_spans in enumerate(group.shards, job.first_shard + group.first_shard):
        windows = _windows(job, order_spans, bad)
        if first := next(windows, None):  # there is none if all of a split's rows are bad
            shards.append(_write_shard(job, shard_name(job.split, number, job.layout.format), chain([first], windows)))
    finished = FinishedGroup(group.first_shard, shards, group.end, all_bad_rows(bad))
    job.out.put(job.work(finished.file_name), finished.to_bytes())
    return finished
