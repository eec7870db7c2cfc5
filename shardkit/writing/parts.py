"""The encode task: check neighbouring rows' images, and frame them into one part file.

A part is a series of items, then its receipt, then a CRC of it all. An item is a sample's record, followed by its
numbers and its cells for the sidecar. Items are in key order, in as many sections as memory demands, so a series of a
shard's samples is one range from each section.
"""

from typing import IO

import google_crc32c
import numpy as np

from shardkit.dataset.hashes import add_hashes, forms_of, sample_hashes
from shardkit.errors import COPIES, FATAL, Fault
from shardkit.formats.framing import joined, row_bytes, shard_format
from shardkit.redaction import redact_image
from shardkit.runtime.arrays import Array, any_has, bounds, cache_sized, interleaved, lengths, pick, take_spans
from shardkit.schema.block import Block, PackedTexts
from shardkit.schema.field import Schema
from shardkit.schema.sidecar import number_columns
from shardkit.sources.rejects import bad_rows
from shardkit.storage import Store
from shardkit.storage.base import Checksummed
from shardkit.writing.fetch import FileFetcher, stop_if_fatal
from shardkit.writing.plan import Job, order_keys

# What became of a row, and the stamp that its files had when they were read.
OUTCOME = np.dtype([("position", "<u4"), ("stamp", "<u4"), ("fault", "u1")])
# Also where its item is. A reject has none.
ITEM = np.dtype([("offset", "<u8"), ("length", "<u4"), ("item_length", "<u4"), *OUTCOME.descr])
# A receipt has one of these for each row, in key order. The hashes are for the screen: two forms, or one and 0.
RECEIPT = np.dtype([("image_hashes", "<u8", 2), ("sample_hashes", "<u8", 2), *ITEM.descr])
_SECTION_BYTES = 32_000_000


def _numbers_type(schema: Schema) -> np.dtype[np.void]:
    return np.dtype(number_columns(schema, without=["offset"]))  # which is not known until the shard is gathered


def _pack(block: Block, schema: Schema) -> tuple[list[bytes], Array]:
    """Return what follows the record in each row's item, and its size."""
    cells = {name: block.encoded(name) for name in schema.cells}
    columns = block.numbers | {f"{name}_length": lengths(own) for name, own in cells.items()}
    table = np.empty(len(block), _numbers_type(schema))
    for name in table.dtype.names or ():
        table[name] = columns[name]
    sizes = table.itemsize + np.sum([columns[f"{name}_length"] for name in cells], axis=0)
    return joined(row_bytes(table), *cells.values()), sizes


def unpack(data: bytes, starts: Array, schema: Schema) -> tuple[dict[str, Array], dict[str, PackedTexts]]:
    """Return the numbers and the cells that follow some records in `data`."""
    kind = _numbers_type(schema)
    at_every_byte = np.ndarray(len(data) - kind.itemsize + 1, f"V{kind.itemsize}", data, strides=1)
    table, starts, cells = at_every_byte[starts].view(kind), starts + kind.itemsize, {}
    for name in schema.cells:
        sizes = table[f"{name}_length"]
        cells[name] = PackedTexts(take_spans(data, starts, starts + sizes), sizes)
        starts = starts + sizes
    return {name: table[name] for name in kind.names or ()}, cells


def _frame(job: Job, block: Block) -> list[bytes]:
    """Return the records of some good rows, and give the block the numbers that they have in the dataset."""
    add_hashes(block)
    for field in job.unspelled:
        block.cells[field.name] = field.stored(block.cells[field.name])
    for name, cell in job.schema.files.items():
        block.numbers[f"{name}_length"] = lengths(block.files[name])
        if any_has(block.cells[cell], ":"):
            block.cells[cell] = list(map(redact_image, block.cells[cell]))
    block.numbers["row"] = block.numbers["row"] + job.first_row
    records = shard_format(job.layout.format).frame(block, job.schema, job.image_extension)
    block.numbers["length"] = lengths(records)
    block.numbers["crc32c"] = np.fromiter(map(google_crc32c.value, records), np.uint32, len(records))
    return records


def _receipt_of(block: Block) -> Array:
    receipt = np.zeros(len(block), RECEIPT)
    receipt["position"], receipt["fault"] = block.numbers["position"], block.faults
    return receipt


class _PartWriter:
    def __init__(self, job: Job, file: IO[bytes]) -> None:
        self._job, self._file = job, Checksummed(file)
        self._receipts: list[Array] = []
        # The items that wait for their section to be written: their receipts, and their two halves.
        self._waiting: list[Array] = []
        self._records: list[bytes] = []
        self._packed: list[bytes] = []

    def add(self, block: Block) -> None:
        """Frame a block while its images are still in the CPU's cache."""
        if block.faults.any():
            # Such a part is never published: on a cluster it could replace the one made once the cause is gone.
            stop_if_fatal(bad_rows(block.numbers))
            self._receipts.append(_receipt_of(block)[block.faults > 0])
        if not (good := block.good()):
            return
        records, receipt = _frame(self._job, good), _receipt_of(good)
        packed, sizes = _pack(good, self._job.schema)
        receipt["stamp"] = good.numbers["stamp"]
        for at, form in enumerate(forms_of(good.numbers, self._job.schema.files)):
            receipt["image_hashes"][:, at] = form["image_hash"]
            if self._job.is_append:
                receipt["sample_hashes"][:, at] = sample_hashes(good, form, self._job.compared)
        receipt["length"] = good.numbers["length"]
        receipt["item_length"] = good.numbers["length"] + sizes
        self._waiting.append(receipt)
        self._records += records
        self._packed += packed
        if sum(int(one["item_length"].sum()) for one in self._waiting) > _SECTION_BYTES:
            self._write_section()

    def _write_section(self) -> None:
        receipt = np.concatenate(self._waiting)
        order = np.argsort(order_keys(receipt["position"], self._job.layout))
        edges = bounds(receipt["item_length"][order])
        receipt["offset"][order] = self._file.size + edges[:-1]
        for piece in cache_sized(len(order), int(edges[-1])):
            chosen = order[piece].tolist()
            self._file.write(b"".join(interleaved([pick(self._records, chosen), pick(self._packed, chosen)])))
        self._receipts.append(receipt)
        self._waiting, self._records, self._packed = [], [], []

    def finish(self) -> Array:
        """Write what is left, the receipt and the CRC. Return the receipt."""
        if self._waiting:
            self._write_section()
        receipt = np.concatenate(self._receipts)
        receipt = receipt.take(np.argsort(order_keys(receipt["position"], self._job.layout)))
        self._file.write(receipt.tobytes())
        self._file.write(self._file.crc32c.to_bytes(4, "little"))
        return receipt


def _make(job: Job, fetcher: FileFetcher, block: Block, name: str) -> Array:
    # Parts are not synced: most never reach the disk, and one that a power cut spoils fails its CRC.
    with job.out.create(name, durable=False) as file:
        part = _PartWriter(job, file)
        for checked in fetcher.checked(block, job.recipe):
            part.add(checked)
        return part.finish()


def _recover(out: Store, name: str, rows: int) -> Array | None:
    """Return the receipt of a part from an earlier attempt, if the part is whole."""
    [(_, size)] = out.stat([name])
    if isinstance(size, Fault) or (end := size - 4) < rows * RECEIPT.itemsize:
        return None
    [tail] = out.ranges([(name, end - rows * RECEIPT.itemsize, size)])
    if isinstance(tail, Fault) or tail[-4:] != out.checksum(name, end).to_bytes(4, "little"):
        return None
    return np.frombuffer(tail, RECEIPT, rows)


def any_is_mended(job: Job, fetcher: FileFetcher, rejected: Block) -> bool:
    """Say whether some rows that were rejected would be so no longer."""
    return any(np.isin(checked.faults, [0, *FATAL]).any() for checked in fetcher.checked(rejected, job.recipe))


def is_unchanged(outcomes: Array, stamps: Array) -> bool:
    """Say whether the files that some rows were read from still have their stamps, which are now `stamps`."""
    was_read = np.isin(outcomes["fault"], [0, *COPIES])
    return bool(np.all((outcomes["stamp"] == stamps) & (stamps != 0), where=was_read))


def encode(job: Job, fetcher: FileFetcher, block: Block, name: str, stamps: Array | None) -> Array:
    """Make a part, and return its receipt.

    The rows have `stamps` if an earlier attempt made it. It is kept unless a file has changed or been mended since.
    """
    if stamps is not None and (receipt := _recover(job.out, name, len(block))) is not None:
        rejected = block.where(np.isin(block.numbers["position"], bad_rows(receipt)["position"]))
        in_manifest_order = receipt[np.argsort(receipt["position"])]
        if is_unchanged(in_manifest_order, stamps) and not any_is_mended(job, fetcher, rejected):
            return receipt
    return _make(job, fetcher, block, name)
