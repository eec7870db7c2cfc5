"""The gather task: copy records from parts into shards, and write the shards' sidecars."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import chain, islice

import numpy as np
from google_crc32c import value as crc32c

from shardkit.arrays import Array, bounds, cache_sized, spans, take_spans
from shardkit.catalog import Shard, sidecar_name
from shardkit.errors import Fault, OutputError
from shardkit.formats import FORMATS
from shardkit.sidecar import Columns, SidecarBuilder
from shardkit.storage.base import Range, Store
from shardkit.writing.cutting import ORDER, Assignment, Stretch, part_name
from shardkit.writing.job import Job, scratch_folder, shard_name
from shardkit.writing.parts import Checksummed, facts_type

REJECT = np.dtype([("row", "<u4"), ("fault", "u1")])
# A window takes a range from each part. On a disk it is no larger than makes that worth a call, to spare the cache.
_DISK_RANGE_BYTES, _DISK_WINDOW_BYTES = 100_000, 4_000_000
_BUCKET_WINDOW_BYTES = 48_000_000


@dataclass
class Finished:
    """The durable proof that an assignment is done. An unbroken chain of these is where a rerun starts."""

    first_shard: int
    shards: list[Shard]
    end: int
    rejects: Array

    @staticmethod
    def file_name(first_shard: int) -> str:
        return f"{first_shard}.done"

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self) | {"rejects": self.rejects.tobytes().hex()}).encode()

    @classmethod
    def parse(cls, data: bytes) -> "Finished":
        fields = json.loads(data)
        rejects = np.frombuffer(bytes.fromhex(fields["rejects"]), REJECT)
        return cls(fields["first_shard"], [Shard(**shard) for shard in fields["shards"]], fields["end"], rejects)


def _spoiled(job: Job) -> OutputError:
    return OutputError(f"a file in {job.out.locate(job.work(''))} was changed or removed. The same command resumes.")


def _read(job: Job, ranges: list[Range]) -> bytes:
    pieces = []
    for (_, start, stop), piece in zip(ranges, job.out.ranges(ranges), strict=True):
        if isinstance(piece, Fault) or len(piece) != stop - start:
            raise _spoiled(job)
        pieces.append(piece)
    return b"".join(pieces)


def _load(job: Job, round: int, order: Array) -> tuple[bytes, Array]:
    """Read some entries with as few ranges as can be. Return the bytes, and where each entry starts in them."""
    by_file = np.lexsort((order["offset"], order["part"]))
    parts, starts, lengths = (order[name][by_file].astype(np.int64) for name in ("part", "offset", "entry"))
    stops = starts + lengths
    firsts = np.flatnonzero(np.r_[True, (parts[1:] != parts[:-1]) | (starts[1:] != stops[:-1])])
    reads = zip(parts[firsts].tolist(), starts[firsts].tolist(), stops[np.r_[firsts[1:], 0] - 1].tolist(), strict=True)
    at = np.empty(len(order), np.int64)
    at[by_file] = bounds(lengths)[:-1]
    return _read(job, [(job.work(part_name(round, part)), start, stop) for part, start, stop in reads]), at


def _copy(job: Job, round: int, order: Array, shard: Checksummed) -> Columns:
    """Append some records to a shard, and return their rows of the sidecar."""
    data, starts = _load(job, round, order)
    stops = starts + order["record"]
    offsets = shard.size + bounds(order["record"])[:-1]
    kind = facts_type(job)
    at_every_byte = np.ndarray(len(data) - kind.itemsize + 1, f"V{kind.itemsize}", data, strides=1)
    facts = at_every_byte[stops].view(kind)
    for piece in cache_sized(len(order), len(data)):
        records = spans(data, starts[piece], stops[piece])
        if list(map(crc32c, records)) != facts["crc32c"][piece].tolist():
            raise _spoiled(job)
        shard.write(b"".join(records))
    path_starts = stops + kind.itemsize
    label_starts, label_stops = path_starts + facts["path_length"], starts + order["entry"]
    return {name: table[name] for table in (facts, facts["shape"]) for name in table.dtype.names or ()} | {
        "offset": offsets,
        "length": order["record"],
        "label_length": label_stops - label_starts,
        "paths": np.frombuffer(take_spans(data, path_starts, label_starts), np.uint8),
        "labels": np.frombuffer(take_spans(data, label_starts, label_stops), np.uint8),
    }


def _windows(job: Job, stretches: list[Stretch], rejects: list[Array]) -> Iterator[tuple[int, Array]]:
    """Yield the good rows of a shard in pieces of bounded size, and collect the others."""
    for stretch in stretches:
        span = job.work(stretch.file), stretch.start * ORDER.itemsize, stretch.stop * ORDER.itemsize
        order = np.frombuffer(_read(job, [span]), ORDER)
        if (bad := order["fault"] > 0).any():
            rejects.append(order[bad][["row", "fault"]].astype(REJECT))
            order = order[~bad]
        parts = 1 + int(order["part"].max(initial=0))
        size = min(parts * _DISK_RANGE_BYTES, _DISK_WINDOW_BYTES) if job.out.is_local else _BUCKET_WINDOW_BYTES
        window = bounds(order["entry"])[:-1] // size
        for piece in np.split(order, np.flatnonzero(np.diff(window)) + 1):
            if len(piece):
                yield stretch.round, piece


def write_sidecar(store: Store, name: str, columns: SidecarBuilder) -> Checksummed:
    with store.create(name) as file:
        sidecar = Checksummed(file)
        for piece in columns.finish():
            sidecar.write(piece)
    return sidecar


def _write_shard(job: Job, name: str, windows: Iterator[tuple[int, Array]]) -> Shard:
    columns, count = SidecarBuilder(scratch_folder(job.out), job.labels == "mask"), 0
    with job.out.create(job.place(name)) as file:
        shard = Checksummed(file)
        for round, order in windows:
            columns.extend(_copy(job, round, order, shard))
            count += len(order)
        shard.write(FORMATS[job.layout.format].footer)
        job.lease.confirm()
        # The sidecar comes first: it is what marks a shard as ours to remove.
        sidecar = write_sidecar(job.out, job.place(sidecar_name(name)), columns)
    return Shard(name, count, shard.size, shard.crc32c, sidecar.size, sidecar.crc32c)


def gather(job: Job, assignment: Assignment) -> Finished:
    rejects = [np.empty(0, REJECT)]
    shards = []
    for number, stretches in enumerate(assignment.shards, job.first_shard + assignment.first_shard):
        windows = _windows(job, stretches, rejects)
        for first in islice(windows, 1):  # there is none if all of a split's rows are bad
            shards.append(_write_shard(job, shard_name(job.split, number, job.layout.format), chain([first], windows)))
    finished = Finished(assignment.first_shard, shards, assignment.end, np.concatenate(rejects))
    job.out.put(job.work(Finished.file_name(finished.first_shard)), finished.to_bytes())
    return finished
