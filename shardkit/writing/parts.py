"""The encode task: check neighbouring rows' images and frame them into one part file.

A part is a series of entries (record, facts, path, label), then its receipt, then a CRC of it all.
Entries are in key order, in as many runs as memory demands, so any stretch of a shard is one
range from each run.
"""

from typing import IO

import google_crc32c
import numpy as np

from shardkit.arrays import Array, bounds, cache_sized, lengths, pick
from shardkit.errors import FATAL, Fault
from shardkit.formats import FORMATS
from shardkit.formats.common import Samples, joined
from shardkit.images.common import SHAPE, Mask
from shardkit.storage import Store
from shardkit.text import redact_image
from shardkit.writing.job import Job, order_keys
from shardkit.writing.rejects import stop_if_fatal
from shardkit.writing.source import SampleBatch, Source
from shardkit.writing.spool import Selection

# A receipt has one of these per row, in key order. A reject has a fault and no entry.
RECEIPT = np.dtype([("offset", "<u8"), ("row", "<u4"), ("record", "<u4"), ("entry", "<u4"), ("fault", "u1")])
_FACTS = [("row", "<u8"), *((name, "<u4") for name in ("crc32c", "image_offset", "image_length", "path_length"))]
_MASK_FACTS = [("mask_offset", "<u4"), ("mask_length", "<u4"), ("mask_values", "u1", 32)]
_RUN_BYTES = 32_000_000
_CHECK_BYTES = 16_000_000


def facts_type(job: Job) -> np.dtype[np.void]:
    return np.dtype([*_FACTS, ("shape", SHAPE), *_MASK_FACTS * (job.labels == "mask")])


class Checksummed:
    """A file that knows the size and the CRC-32C of what went into it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size = self.crc32c = 0

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self.size += len(data)
        self.crc32c = google_crc32c.extend(self.crc32c, data)


def _class_ids(job: Job, labels: list[bytes]) -> list[int] | None:
    if job.labels != "class":
        return None
    return [int(label) if job.classes is None else job.classes[label.decode()] for label in labels]


def _entries(job: Job, samples: Samples, masks: list[Mask]) -> tuple[list[bytes], list[bytes]]:
    """Return the two halves of some samples' entries: their records, and what their sidecar needs."""
    records, starts, mask_starts = FORMATS[job.layout.format].frame(samples, job.image_extension)
    facts = np.empty(len(records), facts_type(job))
    facts["row"], facts["shape"] = samples.rows, samples.shapes
    if samples.masks:
        facts["mask_offset"], facts["mask_length"] = mask_starts, lengths(samples.masks)
        facts["mask_values"] = np.frombuffer(b"".join(mask.values for mask in masks), np.uint8).reshape(-1, 32)
    facts["crc32c"] = np.fromiter(map(google_crc32c.value, records), np.uint32, len(records))
    facts["image_offset"], facts["image_length"] = starts, lengths(samples.images)
    facts["path_length"] = lengths(samples.paths)
    return records, list(joined(facts.view(f"V{facts.itemsize}").tolist(), samples.paths, samples.labels))


def _redacted(paths: list[bytes]) -> list[bytes]:
    return [redact_image(path.decode()).encode() for path in paths]


class _Part:
    """A part that is being made. Positions count the selection's rows that have no fault from the start."""

    def __init__(self, job: Job, selection: Selection, file: IO[bytes]) -> None:
        self._job, self._numbers, self._file = job, selection.numbers, Checksummed(file)
        self._receipt = np.zeros(len(selection.rows), RECEIPT)
        self._receipt["row"], self._receipt["fault"] = selection.rows, selection.faults
        self._keys, self._fit = order_keys(selection.rows, job.layout), np.flatnonzero(selection.faults == 0)
        self._paths, self._labels, _ = self.fields = selection.fields(self._fit)
        if b"://" in selection.text:
            self._paths = _redacted(self._paths)
            if job.labels == "mask":
                self._labels = _redacted(self._labels)
        # The entries that wait to be written: the places of their rows in the receipt, and their two halves.
        self._waiting: list[Array] = []
        self._records: list[bytes] = []
        self._notes: list[bytes] = []

    def add(self, batch: SampleBatch) -> None:
        """Frame a batch while its images are still in the CPU's cache."""
        job, receipt = self._job, self._receipt
        # Such a part is never published: on a cluster it could replace the one that is made once the cause is gone.
        stop_if_fatal({int(receipt["row"][self._fit[at]]): fault for at, fault in batch.faults.items()})
        receipt["fault"][self._fit[list(batch.faults)]] = list(batch.faults.values())
        if not batch.positions:
            return
        at = self._fit[batch.positions]
        paths, labels = pick(self._paths, batch.positions), pick(self._labels, batch.positions)
        rows, mask_files = self._numbers[at] + job.first_row, [mask.file for mask in batch.masks] or None
        samples = Samples(rows, paths, labels, _class_ids(job, labels), batch.images, batch.shapes, mask_files)
        records, notes = _entries(job, samples, batch.masks)
        receipt["record"][at] = sizes = lengths(records)
        receipt["entry"][at] = sizes + lengths(notes)
        self._waiting.append(at)
        self._records += records
        self._notes += notes
        if receipt["entry"].sum() - self._file.size > _RUN_BYTES:
            self._write_run()

    def _write_run(self) -> None:
        if not self._waiting:
            return
        at = np.concatenate(self._waiting)
        order = np.argsort(self._keys[at])
        offsets = self._file.size + bounds(self._receipt["entry"][at[order]])
        self._receipt["offset"][at[order]] = offsets[:-1]
        for piece in cache_sized(len(order), int(offsets[-1]) - self._file.size):
            chosen = order[piece].tolist()
            halves = [b""] * (2 * len(chosen))
            halves[0::2], halves[1::2] = pick(self._records, chosen), pick(self._notes, chosen)
            self._file.write(b"".join(halves))
        self._waiting, self._records, self._notes = [], [], []

    def finish(self) -> Array:
        """Write what is left, the receipt and the CRC. Return the receipt."""
        self._write_run()
        receipt = self._receipt.take(np.argsort(self._keys))
        self._file.write(receipt.tobytes())
        self._file.write(self._file.crc32c.to_bytes(4, "little"))
        return receipt


def _make(job: Job, source: Source, selection: Selection, name: str) -> Array:
    # Parts are not synced: most never reach the disk, and one that a power cut spoils fails its CRC.
    with job.out.create(name, durable=False) as file:
        part = _Part(job, selection, file)
        for batch in source.samples(part.fields, job.recipe):
            part.add(batch)
        return part.finish()


def _recover(out: Store, name: str, rows: int) -> Array | None:
    """Return the receipt of a part from an earlier attempt, if the part is whole."""
    [(_, size)] = out.stat([name])
    if isinstance(size, Fault) or (end := size - 4) < rows * RECEIPT.itemsize:
        return None
    crc = 0
    for start in range(0, end, _CHECK_BYTES):
        [piece] = out.ranges([(name, start, min(end, start + _CHECK_BYTES))])
        crc = google_crc32c.extend(crc, b"" if isinstance(piece, Fault) else piece)
    [tail] = out.ranges([(name, end - rows * RECEIPT.itemsize, size)])
    if isinstance(tail, Fault) or tail[-4:] != crc.to_bytes(4, "little"):
        return None
    return np.frombuffer(tail, RECEIPT, rows)


def any_is_good(job: Job, source: Source, selection: Selection, among: Array) -> bool:
    """Say whether some rejected rows have been mended since. `among` holds row numbers."""
    again = np.flatnonzero(np.isin(selection.rows, among) & (selection.faults == 0))
    batches = source.samples(selection.fields(again), job.recipe)
    return any(batch.positions or set(batch.faults.values()).intersection(FATAL) for batch in batches)


def encode(job: Job, source: Source, selection: Selection, name: str, exists: bool) -> Array:
    """Make a part, unless an earlier attempt did and its rejects are still bad. Return its receipt."""
    receipt = _recover(job.out, name, len(selection.rows)) if exists else None
    if receipt is None or any_is_good(job, source, selection, receipt["row"][receipt["fault"] > 0]):
        return _make(job, source, selection, name)
    return receipt
