"""The encode task: check neighbouring rows' images and frame them into one part file.

A part is a series of entries (record, facts, path, label), then its receipt, then a CRC of it all.
Entries are in key order, in as many runs as memory demands, so any stretch of a shard is one
range from each run.
"""

import struct
from collections.abc import Collection, Iterator
from operator import itemgetter
from typing import IO, cast

import google_crc32c
import numpy as np

from shardkit.arrays import Array, bounds, cache_sized, lengths, pick
from shardkit.errors import FATAL, Fault
from shardkit.formats import FORMATS
from shardkit.formats.common import Memo, Samples, joined
from shardkit.images.common import Shape
from shardkit.storage import Store
from shardkit.text import redact_image
from shardkit.writing.job import Job, order_keys
from shardkit.writing.source import Outcomes, Sample, Source
from shardkit.writing.spool import Selection

# A receipt has one of these per row, in key order. A reject has a fault and no entry.
RECEIPT = np.dtype([("offset", "<u8"), ("row", "<u4"), ("record", "<u4"), ("entry", "<u4"), ("fault", "u1")])
_SHAPE = np.dtype([("format", "u1"), ("height", "<u4"), ("width", "<u4"), ("channels", "u1")])
_FACTS = [("row", "<u8"), *((name, "<u4") for name in ("crc32c", "image_offset", "image_length", "path_length"))]
_MASK_FACTS = [("mask_offset", "<u4"), ("mask_length", "<u4"), ("mask_values", "u1", 32)]
_BATCH_BYTES = 600_000
_RUN_BYTES = 32_000_000
_CHECK_BYTES = 16_000_000


def facts_type(job: Job) -> np.dtype[np.void]:
    return np.dtype([*_FACTS, ("shape", _SHAPE), *_MASK_FACTS * (job.labels == "mask")])


class Checksummed:
    """A file that knows the size and the CRC-32C of what went into it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size = self.crc32c = 0

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self.size += len(data)
        self.crc32c = google_crc32c.extend(self.crc32c, data)


def _batches(images: Outcomes, faults: dict[int, Fault]) -> Iterator[dict[int, Sample]]:
    """Group good images while they are still in the CPU's cache. Bad ones go into `faults`."""
    batch, held = {}, 0
    for at, image in images:
        if type(image) is not tuple:
            faults[at] = cast(Fault, image)
            continue
        batch[at] = image
        held += len(image[0])
        if held > _BATCH_BYTES:
            yield batch
            batch, held = {}, 0
    if batch:
        yield batch


def _class_ids(job: Job, labels: list[bytes]) -> list[int] | None:
    if job.labels != "class":
        return None
    return [int(label) if job.classes is None else job.classes[label.decode()] for label in labels]


@Memo
def _packed_shape(shape: Shape) -> bytes:
    return struct.pack("<BIIB", *shape)


def _entries(
    job: Job, rows: Array, paths: list[bytes], labels: list[bytes], images: Collection[Sample]
) -> tuple[list[bytes], Array]:
    """Return the entries of some samples, and the sizes of the records in them."""
    files, shapes = list(map(itemgetter(0), images)), list(map(itemgetter(1), images))
    masks = [image[2] for image in images if len(image) == 3] if job.labels == "mask" else []
    mask_files = [mask.file for mask in masks] or None
    samples = Samples(rows + job.first_row, paths, labels, _class_ids(job, labels), files, shapes, mask_files)
    records, starts, mask_starts = FORMATS[job.layout.format].frame(samples, job.image_extension)
    facts = np.empty(len(records), facts_type(job))
    facts["row"] = samples.rows
    if mask_files:
        facts["mask_offset"], facts["mask_length"] = mask_starts, lengths(mask_files)
        facts["mask_values"] = np.frombuffer(b"".join(mask.values for mask in masks), np.uint8).reshape(-1, 32)
    facts["crc32c"] = np.fromiter(map(google_crc32c.value, records), np.uint32)
    facts["image_offset"], facts["image_length"], facts["path_length"] = starts, lengths(files), lengths(paths)
    facts["shape"] = np.frombuffer(b"".join(_packed_shape.of(shapes)), _SHAPE)
    return list(joined(records, facts.view(f"V{facts.itemsize}").tolist(), paths, labels)), lengths(records)


def _write_run(part: Checksummed, entries: dict[int, bytes], keys: Array, receipt: Array) -> None:
    positions = np.fromiter(entries, np.int64, len(entries))
    positions = positions[np.argsort(keys[positions])]
    offsets = part.size + bounds(receipt["entry"][positions])
    receipt["offset"][positions] = offsets[:-1]
    for piece in cache_sized(len(positions), int(offsets[-1]) - part.size):
        part.write(b"".join(map(entries.pop, positions[piece].tolist())))


def _redacted(paths: list[bytes]) -> list[bytes]:
    return [redact_image(path.decode()).encode() for path in paths]


def _make(job: Job, source: Source, selection: Selection, name: str) -> Array:
    receipt = np.zeros(len(selection.rows), RECEIPT)
    receipt["row"], receipt["fault"] = selection.rows, selection.faults
    keys, fit = order_keys(selection.rows, job.layout), np.flatnonzero(selection.faults == 0)
    shown, labels, _ = fields = selection.fields(fit)
    if b"://" in selection.text:
        shown, labels = _redacted(shown), _redacted(labels) if job.labels == "mask" else labels
    faults: dict[int, Fault] = {}
    entries: dict[int, bytes] = {}
    # Parts are not synced: most never reach the disk, and one that a power cut spoils fails its CRC.
    with job.out.create(name, durable=False) as file:
        part = Checksummed(file)
        for batch in _batches(source.samples(fields, job.recipe), faults):
            at = fit[list(batch)]
            made, receipt["record"][at] = _entries(
                job, selection.numbers[at], pick(shown, batch), pick(labels, batch), batch.values()
            )
            receipt["entry"][at] = lengths(made)
            entries.update(zip(at.tolist(), made, strict=True))
            if receipt["entry"].sum() - part.size > _RUN_BYTES:
                _write_run(part, entries, keys, receipt)
        _write_run(part, entries, keys, receipt)
        receipt["fault"][fit[list(faults)]] = list(faults.values())
        receipt = receipt.take(np.argsort(keys))
        part.write(receipt.tobytes())
        file.write(part.crc32c.to_bytes(4, "little"))
    return receipt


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
    outcomes = source.samples(selection.fields(again), job.recipe)
    return any(not isinstance(outcome, Fault) or outcome in FATAL for _, outcome in outcomes)


def encode(job: Job, source: Source, selection: Selection, name: str, exists: bool) -> Array:
    """Make a part, unless an earlier attempt did and its rejects are still bad. Return its receipt."""
    receipt = _recover(job.out, name, len(selection.rows)) if exists else None
    if receipt is None or np.isin(receipt["fault"], FATAL).any():
        return _make(job, source, selection, name)
    if any_is_good(job, source, selection, receipt["row"][receipt["fault"] > 0]):
        return _make(job, source, selection, name)
    return receipt
