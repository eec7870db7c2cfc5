"""The encode task: check neighbouring rows' images and frame them into one part file.

A part is a series of entries (record, facts, path, label), then its receipt, then a CRC of it all.
Entries are in key order, in as many runs as memory demands, so any stretch of a shard is one
range from each run.
"""

import struct
from collections.abc import Iterator
from typing import IO

import google_crc32c
import numpy as np

from shardkit.arrays import Array, bounds, cache_sized
from shardkit.errors import Fault
from shardkit.formats import FORMATS
from shardkit.storage import Store
from shardkit.text import redact
from shardkit.writing.job import Job, order_keys
from shardkit.writing.source import Source
from shardkit.writing.spool import Selection

# A receipt has one of these per row, in key order. A reject has a fault and no entry.
RECEIPT = np.dtype([("offset", "<u8"), ("row", "<u4"), ("record", "<u4"), ("entry", "<u4"), ("fault", "u1")])
FACTS = np.dtype(
    [(name, "<u4") for name in ("crc32c", "image_offset", "image_length", "height", "width", "path_length")]
    + [("format", "u1"), ("channels", "u1")]
)
_pack_facts = struct.Struct("<6I2B").pack
_RUN_BYTES = 32_000_000
_CHECK_BYTES = 16_000_000


class Checksummed:
    """A file that knows the size and the CRC-32C of what went into it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.size = self.crc32c = 0

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self.size += len(data)
        self.crc32c = google_crc32c.extend(self.crc32c, data)


def _runs(job: Job, source: Source, selection: Selection, receipt: Array) -> Iterator[dict[int, bytes]]:
    """Yield entries by position, as many at a time as memory allows. Faults and sizes go into `receipt`."""
    paths, labels = selection.columns()
    shown = [redact(path.decode()).encode() for path in paths] if b"://" in selection.text else paths
    rows = (selection.rows + job.first_row).tolist()
    fit = np.flatnonzero(selection.faults == 0).tolist()
    class_ids: list[int | None] = [None] * len(rows)
    if job.labels == "class":
        number = {name.encode(): id for id, name in enumerate(job.classes)}.get if job.classes else int
        for at in fit:
            class_ids[at] = number(labels[at])
    frame, crc32c = FORMATS[job.layout.format].framer(job.image_extension), google_crc32c.value
    entries, held, sizes = {}, 0, [0] * len(rows)
    for position, image in source.images([paths[at] for at in fit], job.recipe):
        at = fit[position]
        if isinstance(image, Fault):
            receipt["fault"][at] = image
            continue
        path, label = shown[at], labels[at]
        data, form, height, width, channels = image
        record, start = frame(rows[at], path, label, class_ids[at], image)
        facts = _pack_facts(crc32c(record), start, len(data), height, width, len(path), form, channels)
        entries[at] = b"".join((record, facts, path, label))
        sizes[at] = size = len(record)
        held += size
        if held > _RUN_BYTES:
            yield entries
            entries, held = {}, 0
    receipt["record"] = sizes
    yield entries


def _make(job: Job, source: Source, selection: Selection, name: str) -> Array:
    receipt = np.zeros(len(selection.rows), RECEIPT)
    receipt["row"], receipt["fault"] = selection.rows, selection.faults
    order = np.argsort(order_keys(selection.rows, job.layout))
    # Parts are not synced: most never reach the disk, and one that a power cut spoils fails its CRC.
    with job.out.create(name, durable=False) as file:
        part = Checksummed(file)
        for entries in _runs(job, source, selection, receipt):
            present = np.zeros(len(order), bool)
            present[list(entries)] = True
            positions = order[present[order]]
            run = [entries.pop(at) for at in positions.tolist()]
            lengths = np.fromiter(map(len, run), np.int64, len(run))
            receipt["entry"][positions], receipt["offset"][positions] = lengths, part.size + bounds(lengths)[:-1]
            for piece in cache_sized(len(run), int(lengths.sum())):
                part.write(b"".join(run[piece]))
        receipt = receipt.take(order)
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
    paths, _ = selection.columns()
    again = np.flatnonzero(np.isin(selection.rows, among) & (selection.faults == 0))
    return any(not isinstance(image, Fault) for _, image in source.images([paths[at] for at in again], job.recipe))


def encode(job: Job, source: Source, selection: Selection, name: str, exists: bool) -> Array:
    """Make a part, unless an earlier attempt did and its rejects are still bad. Return its receipt."""
    receipt = _recover(job.out, name, len(selection.rows)) if exists else None
    if receipt is None or any_is_good(job, source, selection, receipt["row"][receipt["fault"] > 0]):
        return _make(job, source, selection, name)
    return receipt
