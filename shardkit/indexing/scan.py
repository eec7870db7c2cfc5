"""The scan task: check every sample of one foreign shard, and return its sidecar's columns."""

import gzip
import mmap
import re
import shutil
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import IO

import google_crc32c
import numpy as np

from shardkit import images
from shardkit.arrays import Array
from shardkit.catalog import Shard
from shardkit.errors import BadImage, DatasetError, Fault, ImageTooLarge
from shardkit.formats import foreign
from shardkit.formats.foreign import Record
from shardkit.images import jpeg_batches
from shardkit.images.common import OTHER, Shape
from shardkit.images.mask_rule import MaskRule
from shardkit.indexing import offsets
from shardkit.indexing.keys import Keys
from shardkit.sidecar import COLUMNS, MASK_COLUMNS
from shardkit.storage import Store
from shardkit.storage.files import MAX_FILE_BYTES
from shardkit.text import excerpt, redact_image
from shardkit.writing.job import scratch_folder

GZIP = b"\x1f\x8b"
_BATCH, _PIECE = 256, 1 << 22


@dataclass
class Scan:
    shard: Shard  # all but its sidecar
    format: str
    keys: Keys
    offsets: bytes
    columns: dict[str, Array]  # `row` counts from the shard's first record
    rejects: list[tuple[int, str, Fault]]  # record, path, reason
    deep: dict[float, str]  # each `least_white` among the images, with one that has it


@dataclass
class _Samples:
    name: str
    data: mmap.mmap
    keys: Keys
    columns: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    rejects: list[tuple[int, str, Fault]] = field(default_factory=list)
    deep: dict[float, str] = field(default_factory=dict)

    def _bytes(self, record: Record, key: str | None) -> bytes | None:
        value = self.keys.value(record, key)
        return self.data[value] if isinstance(value, slice) else None if value is None else b"%d" % value

    def image(self, record: Record) -> bytes:
        return self._bytes(record, self.keys.image) or b""

    def _label(self, record: Record) -> bytes:
        if self.keys.labels in ("none", "mask"):
            return b""
        label = self._bytes(record, self.keys.label)
        # Test sets often give every sample the class -1.
        if label is None or (self.keys.labels == "class" and re.fullmatch(rb"-[0-9]+\s*", label)):
            raise BadImage(Fault.NO_LABEL)
        is_text = b"\0" not in label and label.decode(errors="replace").encode() == label
        if not is_text or (self.keys.labels == "class" and not label.strip()):
            raise BadImage(Fault.BAD_LABEL)
        # A text file's last line break is no part of its label.
        return label.strip() if self.keys.labels == "class" else label.removesuffix(b"\n") if record.key else label

    def _span(self, record: Record, name: str, key: str | None, fault: Fault) -> dict[str, int]:
        if not isinstance(span := self.keys.value(record, key), slice):
            raise BadImage(fault)
        return {f"{name}_offset": span.start - record.start, f"{name}_length": span.stop - span.start}

    def add(self, number: int, record: Record, image: bytes, shape: Shape) -> None:
        named = (self._bytes(record, self.keys.path) or b"").decode(errors="replace").replace("\0", "")
        path = redact_image(named or record.key or f"{self.name}#{number}")
        try:
            if record.stop - record.start > 2 * MAX_FILE_BYTES:
                raise BadImage(Fault.FILE_TOO_LARGE)
            facts, label = self._span(record, "image", self.keys.image, Fault.NOT_AN_IMAGE), self._label(record)
            shape, least_white = images.inspect(image) if shape[0] == OTHER else (shape, 0)
            if self.keys.labels == "mask":
                from shardkit.images import masks

                facts |= self._span(record, "mask", self.keys.label, Fault.MASK_MISSING)
                mask = masks.store(self._bytes(record, self.keys.label) or b"", MaskRule(), shape[1:3], shape[1:3])
                self.columns["mask_values"] += mask.values
                label = path.encode()
        except Exception as error:
            if (fault := images.fault_of(error)) is Fault.OUT_OF_MEMORY:
                raise ImageTooLarge.at(f"{self.name}, record {number}: {excerpt(path)}") from None
            self.rejects.append((number, path, fault))
            return
        if least_white:
            self.deep.setdefault(least_white, f"{self.name}, record {number}: {excerpt(path)}")
        facts |= dict(zip(("format", "height", "width", "channels"), shape, strict=True))
        facts |= {"offset": record.start, "length": record.stop - record.start, "row": number}
        facts |= {"path_length": len(path.encode()), "label_length": len(label)}
        facts["crc32c"] = google_crc32c.value(self.data[record.start : record.stop])
        for name, value in facts.items():
            self.columns[name].append(value)
        self.columns["paths"] += path.encode()
        self.columns["labels"] += label


def _checksum(file: IO[bytes]) -> int:
    crc = file.seek(0)
    while piece := file.read(_PIECE):
        crc = google_crc32c.extend(crc, piece)
    file.seek(0)
    return crc


@contextmanager
def _unpacked(store: Store, name: str) -> Iterator[tuple[IO[bytes], int | None]]:
    """Yield a shard's plain bytes and, if it is gzipped, the CRC of the file itself."""
    with ExitStack() as stack:
        file = stack.enter_context(store.open(name))
        is_packed = foreign.format_of(head := file.read(512)) is None and head.startswith(GZIP)
        file.seek(0)
        crc = _checksum(file) if is_packed else None
        if is_packed:
            packed, file = (
                gzip.GzipFile(fileobj=file),
                stack.enter_context(tempfile.TemporaryFile(dir=scratch_folder(store))),
            )
            shutil.copyfileobj(packed, file)
            file.seek(0)
        yield file, crc


def _scan(store: Store, name: str, keys: Keys, lines: list[str]) -> Scan | None:
    with _unpacked(store, name) as (file, packed_crc):
        if not (head := file.read(512)).strip(b"\0"):
            return None
        if (format := foreign.format_of(head)) is None:
            raise foreign.Damage("it is no TFRecord or tar file, plain or gzipped")
        file.seek(0)
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            records, samples = foreign.records(format, file, data), None
            counted = ((lines.append(offsets.line(record)), record)[1] for record in records)  # type: ignore[func-returns-value]
            while batch := list(islice(counted, _BATCH)):
                samples = samples or _Samples(name, data, keys.settled(batch[0], store.locate(name)))
                files = list(map(samples.image, batch))
                for at, shape in enumerate(jpeg_batches.cleared(files).tolist()):
                    samples.add(len(lines) - len(batch) + at, batch[at], files[at], shape)
            if samples is None:
                return None
            origin = "adopted" if packed_crc is None else "gzip"
            shard = Shard(name, len(samples.columns["row"]), len(data), _checksum(file), 0, 0, origin, packed_crc)
        if packed_crc is not None:
            with store.create(shard.file) as copy:
                shutil.copyfileobj(file, copy)
    columns = {name: np.array(samples.columns[name], kind) for name, kind in (COLUMNS | MASK_COLUMNS).items()}
    return Scan(shard, format, samples.keys, offsets.text(format, lines), columns, samples.rejects, samples.deep)


def scan(store: Store, name: str, keys: Keys) -> Scan | None:
    """Return None for a shard with no samples. A gzipped one gets an unpacked copy, as it has no random access."""
    lines: list[str] = []
    try:
        return _scan(store, name, keys, lines)
    except (foreign.Damage, EOFError, zlib.error, OSError) as error:
        raise DatasetError(
            f"{store.locate(name)}, record {len(lines)}: {error}. Mend it, or give --shards to leave it out."
        ) from None
