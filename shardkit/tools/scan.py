"""The scan task: find the image and the label in each sample of a foreign shard, check them, and return blocks."""

import gzip
import hashlib
import mmap
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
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
from shardkit.errors import DatasetError, Fault, ImageTooLarge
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
from shardkit.schema.field import Field, FileField, Schema, field_type
from shardkit.storage import Store
from shardkit.storage.base import MAX_FILE_BYTES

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

    def settled(self, record: ForeignRecord, shard: str) -> SampleKeys:
        """Fill in from a shard's first sample what the user has not given."""
        listed = ", ".join(excerpt(name, 60) for name in sorted(record.fields)[:30]) or "none"

        def one(given: str | None, what: str, *patterns: re.Pattern[str]) -> str:
            usual = [name for name in record.fields if any(pattern.fullmatch(name) for pattern in patterns)]
            if given in record.fields or (given is None and len(usual) == 1):
                return given or usual[0]
            problem = f"it has no key {given!r}" if given else f"cannot tell which key holds the {what}"
            raise DatasetError(
                f"{shard}: {problem}. Its keys are: {listed}. Give --{what}-key"
                + {"image": ", or --shards to leave this file out.", "label": ", or --labels none.", "path": "."}[what]
            )

        image = one(None if self.image == ANY_IMAGE else self.image, "image", _IMAGE)
        label = None if self.labels == "none" else one(self.label, "label", _TEXT, _CLASS, _EITHER, _MASK)
        path = one(self.path, "path") if self.path else next(filter(_PATH.fullmatch, record.fields), None)
        values = record.fields[label] if label else [0]
        if len(values) != 1:
            raise DatasetError(
                f"{shard}: {label!r} holds {len(values) or 'no'} texts or whole numbers. "
                f"Its keys are: {listed}. Give --label-key."
            )
        is_class = isinstance(values[0], int) or _CLASS.fullmatch(label or "")
        labels = self.labels or ("class" if is_class else "mask" if _MASK.fullmatch(label or "") else "text")
        # In a tar, one sample may have a .jpg and the next a .png.
        return SampleKeys(ANY_IMAGE if record.key and self.image in (None, ANY_IMAGE) else image, label, path, labels)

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
    offsets: bytes = b""
    blocks: list[Block] = field(default_factory=list)  # with the sidecar's numbers, and no files
    deep: dict[float, str] = field(default_factory=dict)  # each `least_white` among the images, with one that has it


def _bytes(data: mmap.mmap, value: Value | None) -> bytes | None:
    if isinstance(value, slice):
        return data[value]
    return None if value is None else b"%d" % value


def _label(data: mmap.mmap, keys: SampleKeys, record: ForeignRecord) -> str | Fault:
    label = _bytes(data, keys.value(record, keys.label))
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
    elif keys.label:
        for at, record in enumerate(records):
            if isinstance(cell := _label(data, keys, record), Fault):
                block.reject(at, cell)
            else:
                block.labels[at] = cell
    return block


def _check(found: Scan, block: Block) -> None:
    """Reject the rows whose files are bad, and give the others their shapes."""
    schema, recipe, shapes = Schema([found.keys.field]), Recipe(), jpeg.ordinary_shapes(block.files["image"])
    for at in np.flatnonzero(block.faults == 0).tolist():
        least_white = 0.0
        try:
            shape = shapes[at].item()
            if shape[0] == OTHER:
                shape, least_white = inspect(block.files["image"][at])
            schema.encode_files(block, at, recipe, shape[1:3], shape[1:3])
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


def _scan(store: Store, name: str, keys: SampleKeys, lines: list[str]) -> Scan | None:
    with _unpacked(store, name) as (file, packed_crc):
        if not (head := file.read(512)).strip(b"\0"):
            return None
        if (format := foreign.format_of(head)) is None:
            raise foreign.Damage("it is no TFRecord or tar file, plain or gzipped")
        found, crc = None, _checksum(file)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for records in batched(_noted(foreign.records(format, file, data), lines), _BATCH, strict=False):
                if found is None:
                    keys = keys.settled(records[0], store.locate(name))
                    origin = "adopted" if packed_crc is None else "gzip"
                    shard = Shard(name, 0, len(data), crc, 0, 0, origin, packed_crc)
                    found = Scan(shard, format, keys)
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


def scan(store: Store, name: str, keys: SampleKeys) -> Scan | None:
    """Return None for a shard with no samples. A gzipped one gets an unpacked copy, as it has no random access."""
    lines: list[str] = []
    try:
        return _scan(store, name, keys, lines)
    except (foreign.Damage, EOFError, zlib.error, OSError) as error:
        raise DatasetError(
            f"{store.locate(name)}, record {len(lines)}: {error}. Mend it, or give --shards to leave it out."
        ) from None
