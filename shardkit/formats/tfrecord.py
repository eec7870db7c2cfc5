"""Frame a sample as a `tf.train.Example` in a TFRecord, from cached byte prefixes.

Protobuf objects would cost more than checking the image does.
"""

from collections.abc import Iterable
from functools import cache, lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np
from google_crc32c import extend as extend_crc, value as crc32c

from shardkit.formats.framing import Memo, joined, row_bytes, shape_of
from shardkit.images.common import FORMAT_NAMES
from shardkit.runtime.arrays import Array, lengths
from shardkit.schema.block import Block
from shardkit.schema.field import FileField, Schema

FOOTER, FRAMING_BYTES = b"", 200
BYTES_LIST, INT64_LIST = 1, 3  # the kinds of feature


@lru_cache(maxsize=1 << 14)
def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _field(number: int, head: bytes, rest: int = 0) -> bytes:
    """Start a length-delimited field that holds `head` and `rest` more bytes."""
    return b"%c%b%b" % (number << 3 | 2, _varint(len(head) + rest), head)


def _entry(key: str, kind: int, head: bytes, rest: int = 0) -> bytes:
    feature = _field(kind, _field(1, head, rest), rest)
    return _field(1, _field(1, key.encode()) + _field(2, feature, rest), rest)


@cache
def _prefixes(key: str) -> Memo[int, bytes]:
    """What precedes a feature's bytes, by their count."""
    return Memo(partial(_entry, key, BYTES_LIST, b""))


@cache
def _integers(key: str) -> Memo[int, bytes]:
    return Memo(lambda value: _entry(key, INT64_LIST, _varint(value)))


def _feature(key: str, values: list[bytes] | Array) -> list[list[bytes]]:
    """Return columns of pieces that, joined, make a feature for each row."""
    if isinstance(values, np.ndarray):
        return [_integers(key).of(values.tolist())]
    return [_prefixes(key).of(map(len, values)), values]


@Memo
def _shape_features(shape: bytes) -> bytes:
    image_format, *sides = shape_of(shape)
    features = [_entry("image/format", BYTES_LIST, FORMAT_NAMES[image_format].encode())]
    for name, side in zip(("height", "width", "channels"), sides, strict=True):
        features.append(_integers(f"image/{name}")[side])
    return b"".join(features)


def _rotated(crc: Any) -> Any:
    """TFRecord's rotation of a CRC, or of an array of them."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def crc_fields(crcs: Iterable[int]) -> list[bytes]:
    rotated: list[bytes] = _rotated(np.fromiter(crcs, np.uint32)).astype("<u4").view("V4").tolist()
    return rotated


@Memo
def _envelope(size: int) -> tuple[bytes, int]:
    """Return what precedes `size` bytes of features: the record's header and the start of the Example.

    Also return the CRC of the payload so far.
    """
    example = _field(1, b"", size)
    length = (len(example) + size).to_bytes(8, "little")
    return length + _rotated(crc32c(length)).to_bytes(4, "little") + example, crc32c(example)


def frame(block: Block, schema: Schema, image_extension: str) -> list[bytes]:
    columns = [_shape_features.of(row_bytes(block.shapes)), *_feature("image/filename", block.encoded("path"))]
    offsets = {}  # from the start of the features
    for field in schema.fields:
        for key, values in field.features(block).items():
            columns += _feature(key, values)
        if isinstance(field, FileField):
            offsets[field.file] = sum(map(lengths, columns[:-1]))  # its file is its last feature
    # The image comes last, so that it is copied only once.
    images, sizes = block.files["image"], block.numbers["image_length"]
    features = joined(*columns, _prefixes("image/encoded").of(sizes.tolist()))
    offsets["image"] = lengths(features)
    envelopes = _envelope.of((offsets["image"] + sizes).tolist())
    heads, crcs = list(map(itemgetter(0), envelopes)), map(itemgetter(1), envelopes)
    crcs = map(extend_crc, map(extend_crc, crcs, features, strict=True), images, strict=True)
    block.numbers |= {f"{name}_offset": lengths(heads) + offset for name, offset in offsets.items()}
    return joined(heads, features, images, crc_fields(crcs))
