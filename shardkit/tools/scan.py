"""The scan task: find the image and the label in each sample of a foreign shard, check them, and return blocks."""

import gzip
import hashlib
import mmap
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from typing import IO, Any, cast

import google_crc32c
import numpy as np
from google_crc32c import value as crc32c

from shardkit.dataset.hashes import add_hashes, query_hashes
from shardkit.dataset.index import Shard
from shardkit.errors import BadImage, DatasetError, Fault, ImageTooLarge
from shardkit.formats import foreign
from shardkit.formats.foreign import ForeignRecord, Value, offsets_file, offsets_line
from shardkit.images import jpeg
from shardkit.images.checking import fault_of, inspect
from shardkit.images.common import OTHER
from shardkit.images.recipe import Recipe
from shardkit.names import GZIP_START, IMAGE_EXTENSION
from shardkit.redaction import redact_image
from shardkit.runtime.arrays import lengths
from shardkit.runtime.display import excerpt
from shardkit.schema import FIELD_TYPES
from shardkit.schema.block import Block
from shardkit.schema.cells import TEXT_MARK, unmarked
from shardkit.schema.field import Field, FileField, LabelStats, Schema, explained, field_type
from shardkit.schema.values import ValueField
from shardkit.storage import Store
from shardkit.storage.base import MAX_FILE_BYTES
from shardkit.tools.foreign_values import ForeignValues

_IMAGE = re.compile(rf"(?i)image/encoded|images?|img|(?:image|img)_(?:raw|bytes|data)|encoded|{IMAGE_EXTENSION[2:]}")
_TEXT = re.compile(r"(?i)image/text|text/string|text|(?:gt\.)?txt|transcription|caption")
_CLASS = re.compile(r"(?i)image/class/label|cls|class")
_EITHER = re.compile(r"(?i)labels?")
_MASK = re.compile(r"(?i)image/segmentation/class/encoded|mask|(?:mask|seg)\.png")
_PATH = re.compile(r"(?i)image/filename|file_?name|(?:image_?)?paths?|key")
ANY_IMAGE = "any image"
_BATCH = 256


@dataclass(frozen=True)
class SampleKeys:
    image: str | None = None
    label: str | None = None
    path: str | None = None
    labels: str | None = None  # a field type, or "none"

    def settled(self, record: ForeignRecord, own: ForeignValues, shard: str) -> SampleKeys:
        """Fill in from a shard's first sample what the user has not given."""
        listed = ", ".join(excerpt(name, 60) for name in sorted({*record.fields, *own.keys})[:30]) or "none"

        def one(given: str | None, what: str, *patterns: re.Pattern[str]) -> str:
            usual = [name for name in record.fields if any(pattern.fullmatch(name) for pattern in patterns)]
            is_inside = what == "label" and given and own.is_inside(given)
            if given in record.fields or is_inside or (given is None and len(usual) == 1):
                return given or usual[0]
            problem = f"it has no key {given!r}" if given else f"cannot tell which key holds the {what}"
            raise DatasetError(
                f"{shard}: {problem}. Its keys are: {listed}. Give --{what}-key"
                + {"image": ", or --shards to leave this file out.", "label": ", or --labels none.", "path": "."}[what]
            )

        image = one(None if self.image == ANY_IMAGE else self.image, "image", _IMAGE)
        label = None if self.labels == "none" else one(self.label, "label", _TEXT, _CLASS, _EITHER, _MASK)
        path = one(self.path, "path") if self.path else next(filter(_PATH.fullmatch, record.fields), None)
        values = record.fields.get(label or "", [slice(0)])
        is_number = isinstance(values[0], float) if values else False
        if label and own.is_inside(label):
            is_number = not own.cell(label).startswith(TEXT_MARK)
        if (len(values) != 1 and not isinstance(self.field, ValueField)) or (is_number and not self.labels):
            raise DatasetError(
                f"{shard}: {label!r} holds {excerpt(unmarked(own.cell(label or '')), 60)}, which is no single text or "
                f"class. Its keys are: {listed}. Give --label-key, or its type, as in --labels floats."
            )
        is_class = (values and isinstance(values[0], int)) or _CLASS.fullmatch(label or "")
        labels = self.labels or ("class" if is_class else "mask" if _MASK.fullmatch(label or "") else "text")
        # In a tar, one sample may have a .jpg and the next a .png.
        return SampleKeys(ANY_IMAGE if record.key and self.image in (None, ANY_IMAGE) else image, label, path, labels)

    def is_used(self, key: str) -> bool:
        """Say whether a key holds the image, the label or the path."""
        return key in (self.image, self.label, self.path) or (self.image == ANY_IMAGE and bool(_IMAGE.fullmatch(key)))

    def value(self, record: ForeignRecord, key: str | None) -> Value | None:
        names = list(filter(_IMAGE.fullmatch, record.fields)) if key == ANY_IMAGE else [key or ""]
        values = [value for name in names for value in record.fields.get(name, ())]
        return values[0] if len(values) == 1 else None

    @cached_property
    def field(self) -> Field:
        return field_type(self.labels if self.labels in FIELD_TYPES else "text")()


@dataclass
class Scan:
    """One shard. It has no sidecar yet, and its rows count from its first record."""

    shard: Shard
    format: str
    keys: SampleKeys
    columns: Mapping[str, Field]  # by the keys that hold them
    stats: dict[str, LabelStats] = field(default_factory=dict)  # of the fields that hold values, by their cells
    details: dict[int, str] = field(default_factory=dict)  # of the rejects, by their records
    offsets: bytes = b""
    blocks: list[Block] = field(default_factory=list)  # with the sidecar's numbers, and no files
    deep: dict[float, str] = field(default_factory=dict)  # each `least_white` among the images, with one that has it

    @cached_property
    def schema(self) -> Schema:
        return Schema([self.keys.field, *self.columns.values()])


def _bytes(data: mmap.mmap, value: Value | None) -> bytes | None:
    if isinstance(value, slice):
        return data[value]
    return None if value is None else str(value).encode()


def _label(data: mmap.mmap, keys: SampleKeys, record: ForeignRecord) -> str | Fault:
    label = _bytes(data, keys.value(record, keys.label))
    if (
        label is None
        and keys.label not in record.fields
        and (cell := ForeignValues(data, record).cell(keys.label or ""))
    ):
        label = unmarked(cell).encode(errors="surrogatepass")
    if label is None:
        return Fault.NO_LABEL
    text = label.decode(errors="replace")
    if "\0" in text or text.encode() != label:
        return Fault.BAD_LABEL
    return keys.field.adopt(text.removesuffix("\n") if record.key else text)  # a file's last line break is no label


def _add_files(block: Block, name: str, places: list[Value | None], data: mmap.mmap, missing: Fault) -> None:
    block.reject([at for at, place in enumerate(places) if not isinstance(place, slice)], missing)
    found = [place if isinstance(place, slice) else slice(0, 0) for place in places]
    block.files[name] = [data[place] for place in found]
    block.numbers[f"{name}_offset"] = np.array([place.start for place in found]) - block.numbers["offset"]
    block.numbers[f"{name}_length"] = lengths(block.files[name])


def _add_values(found: Scan, block: Block, data: mmap.mmap, records: Sequence[ForeignRecord]) -> None:
    """Give a block its columns, and its labels where those are values too."""
    fields = list(found.columns.items())
    if isinstance(found.keys.field, ValueField):
        fields.append((found.keys.label or "", found.keys.field))
    values = [ForeignValues(data, record) for record in records] if fields else []
    for key, own in fields:
        if isinstance(own, FileField):
            places = [found.keys.value(record, key) for record in records]
            _add_files(
                block,
                own.file,
                [place or slice(record.start, record.start) for place, record in zip(places, records, strict=True)],
                data,
                own.missing,
            )
            block.cells[own.name] = [
                path if file else "" for path, file in zip(block.paths, block.files[own.file], strict=True)
            ]
            continue
        block.cells[own.name] = [one.cell(key) for one in values]
        own.parse(block.storable(), found.stats.setdefault(own.name, LabelStats(found.shard.name, type(own))))
    for at, fault in block.rejected():
        found.details[int(block.lines[at])] = explained(found.schema.fields, block, at, fault)
    for _, own in fields:
        block.cells[own.name] = own.stored(block.cells[own.name])


def _block(found: Scan, data: mmap.mmap, records: Sequence[ForeignRecord], first: int) -> Block:
    """Return some records as rows, with their files. A row's line is the number of its record."""
    keys, label, paths = found.keys, found.keys.field, []
    for number, record in enumerate(records, first):
        named = (_bytes(data, keys.value(record, keys.path)) or b"").decode(errors="replace").replace("\0", "")
        paths.append(named or record.key or f"{found.shard.name}#{number}")
    block = Block.of(paths, [""] * len(paths), range(first, first + len(paths)))
    block.numbers["query_hash"] = query_hashes(block)
    paths[:] = map(redact_image, paths)
    block.numbers["offset"] = np.array([record.start for record in records])
    block.numbers["length"] = np.array([record.stop - record.start for record in records])
    block.reject(block.numbers["length"] > 2 * MAX_FILE_BYTES, Fault.FILE_TOO_LARGE)
    _add_files(block, "image", [keys.value(record, keys.image) for record in records], data, Fault.NOT_AN_IMAGE)
    if isinstance(label, FileField):
        _add_files(block, label.file, [keys.value(record, keys.label) for record in records], data, label.missing)
        block.cells[label.name] = paths
    elif keys.label and not isinstance(label, ValueField):
        for at, record in enumerate(records):
            if isinstance(cell := _label(data, keys, record), Fault):
                block.reject(at, cell)
            else:
                block.labels[at] = cell
    _add_values(found, block, data, records)
    return block


def _check(found: Scan, block: Block) -> None:
    """Reject the rows whose files are bad, and give the others their shapes."""
    schema, recipe, shapes = found.schema, Recipe(), jpeg.ordinary_shapes(block.files["image"])
    for at in np.flatnonzero(block.faults == 0).tolist():
        least_white = 0.0
        try:
            shape = shapes[at].item()
            if shape[0] == OTHER:
                shape, least_white = inspect(block.files["image"][at])
            as_stored = [block.files[own.file][at] for own in schema.pictures]
            schema.encode_files(block, at, recipe, shape[1:3], shape[1:3])
            if as_stored != [block.files[own.file][at] for own in schema.pictures]:  # the loaders would not convert it
                raise BadImage(Fault.COLUMN_FILE_BAD)
            shapes[at] = shape
        except Exception as error:
            block.reject(at, fault_of(error))
        if least_white or block.faults[at]:
            place = f"{found.shard.name}, record {block.lines[at]}: {excerpt(block.paths[at])}"
            if block.faults[at] == Fault.OUT_OF_MEMORY:
                raise ImageTooLarge.at(place)
            if not block.faults[at]:
                found.deep.setdefault(least_white, place)
    block.set_shapes(shapes)


def _checksum(file: IO[bytes]) -> int:
    file.seek(0)
    digest = hashlib.file_digest(cast(Any, file), google_crc32c.Checksum).digest()
    file.seek(0)
    return int.from_bytes(digest)


@contextmanager
def _unpacked(store: Store, name: str) -> Iterator[tuple[IO[bytes], int | None]]:
    """Yield a shard's plain bytes and, if it is gzipped, the CRC of the file itself."""
    with ExitStack() as stack:
        file = stack.enter_context(store.open(name))
        head, crc = file.read(512), None
        file.seek(0)
        if foreign.format_of(head) is None and head.startswith(GZIP_START):
            crc, packed = _checksum(file), gzip.GzipFile(fileobj=file)
            file = stack.enter_context(tempfile.TemporaryFile(dir=store.scratch_folder()))
            shutil.copyfileobj(packed, file)
            file.seek(0)
        yield file, crc


def _noted(records: Iterator[ForeignRecord], lines: list[str]) -> Iterator[ForeignRecord]:
    """`lines` gets each record's offsets at once, and so tells where any damage is."""
    for record in records:
        lines.append(offsets_line(record))
        yield record


def _scan(store: Store, name: str, keys: SampleKeys, columns: Mapping[str, Field], lines: list[str]) -> Scan | None:
    with _unpacked(store, name) as (file, packed_crc):
        if not (head := file.read(512)).strip(b"\0"):
            return None
        if (format := foreign.format_of(head)) is None:
            raise foreign.Damage("it is no TFRecord or tar file, plain or gzipped")
        found, crc = None, _checksum(file)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for records in batched(_noted(foreign.records(format, file, data), lines), _BATCH, strict=False):
                if found is None:
                    keys = keys.settled(records[0], ForeignValues(data, records[0]), store.locate(name))
                    origin = "adopted" if packed_crc is None else "gzip"
                    shard = Shard(name, 0, len(data), crc, 0, 0, origin, packed_crc)
                    found = Scan(shard, format, keys, columns)
                block = _block(found, data, records, first=len(lines) - len(records))
                _check(found, block)
                block.numbers["crc32c"] = np.array([crc32c(data[record.start : record.stop]) for record in records])
                add_hashes(block)
                block.files.clear()
                found.blocks.append(block)
        if found is None:
            return None
        if packed_crc is not None:
            file.seek(0)
            with store.create(found.shard.file) as copy:
                shutil.copyfileobj(file, copy)
    found.offsets = offsets_file(format, lines)
    return found


@contextmanager
def _naming_damage(store: Store, name: str) -> Iterator[list[str]]:
    """Yield a list for `_noted`."""
    lines: list[str] = []
    try:
        yield lines
    except (foreign.Damage, EOFError, zlib.error, OSError) as error:
        raise DatasetError(
            f"{store.locate(name)}, record {len(lines)}: {error}. Mend it, or give --shards to leave it out."
        ) from None


def scan(store: Store, name: str, keys: SampleKeys, columns: Mapping[str, Field]) -> Scan | None:
    """Return None for a shard with no samples. A gzipped one gets an unpacked copy, as it has no random access."""
    with _naming_damage(store, name) as lines:
        return _scan(store, name, keys, columns, lines)


def values_in(store: Store, name: str) -> Iterator[Sequence[tuple[ForeignRecord, ForeignValues]]]:
    """Yield a shard's samples in batches, unchecked. Each batch can be read until the next is asked for."""
    with _naming_damage(store, name) as lines, _unpacked(store, name) as (file, _):
        if format := foreign.format_of(file.read(512)):
            file.seek(0)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                records = _noted(foreign.records(format, file, data), lines)
                yield from batched(((one, ForeignValues(data, one)) for one in records), _BATCH, strict=False)
