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
from shardkit.runtime.arrays import Array, bounds, lengths, spans
from shardkit.schema.block import Block
from shardkit.schema.field import Feature, FileField, Schema

FOOTER, FRAMING_BYTES = b"", 200
BYTES_LIST, FLOAT_LIST, INT64_LIST = 1, 2, 3  # the kinds of feature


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
def _prefixes(key: str, kind: int = BYTES_LIST) -> Memo[int, bytes]:
    """What precedes a feature's bytes, or its packed numbers, by the count of those bytes."""
    return Memo(partial(_entry, key, kind, b""))


def _varints(numbers: Array) -> tuple[Array, Array]:
    """Return a row of bytes for each number, padded with zeros, and the count of those that are no padding."""
    unsigned = numbers.astype(np.int64).view(np.uint64)
    shifts = np.arange(0, int(unsigned.max(initial=1)).bit_length(), 7, dtype=np.uint64)
    rests = unsigned[:, None] >> shifts
    goes_on = rests > 0x7F
    return rests.astype(np.uint8) & 0x7F | goes_on.astype(np.uint8) << 7, 1 + goes_on.sum(axis=1)


def _packed(numbers: Array, counts: Array | None) -> list[bytes]:
    """Return each row's numbers as protobuf packs them."""
    if numbers.dtype.kind == "f":
        with np.errstate(over="ignore"):
            single = numbers.astype("<f4")
        if counts is None:
            return row_bytes(single)
        data, edges = single.tobytes(), 4 * bounds(counts)
    else:
        matrix, sizes = _varints(numbers)
        if counts is None:  # NumPy takes the zeros off the end of each, and so all of the number 0
            return [one or b"\0" for one in matrix.view(f"S{matrix.shape[1]}").ravel().tolist()]
        data, edges = matrix[np.arange(matrix.shape[1]) < sizes[:, None]].tobytes(), bounds(sizes)[bounds(counts)]
    return spans(data, edges[:-1], edges[1:])


def _spread(pieces: list[bytes], rows: Array, count: int) -> list[bytes]:
    """Give `count` rows nothing, but for some that get the pieces."""
    column = np.full(count, b"", object)
    column[rows] = np.fromiter(pieces, object, len(pieces))
    spread: list[bytes] = column.tolist()
    return spread


def _pieces(key: str, feature: Feature, count: int) -> list[list[bytes]]:
    """Return columns of pieces that, joined, make the feature for each of `count` rows."""
    values, kind = feature.values, BYTES_LIST
    if isinstance(values, np.ndarray):
        kind = FLOAT_LIST if values.dtype.kind == "f" else INT64_LIST
        values = _packed(values, feature.counts)
    columns = [_prefixes(key, kind).of(map(len, values)), values]
    return columns if feature.rows is None else [_spread(column, feature.rows, count) for column in columns]


@Memo
def _shape_features(shape: bytes) -> bytes:
    image_format, *sides = shape_of(shape)
    features = [_entry("image/format", BYTES_LIST, FORMAT_NAMES[image_format].encode())]
    for name, side in zip(("height", "width", "channels"), sides, strict=True):
        features.append(_entry(f"image/{name}", INT64_LIST, _varint(side)))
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
    columns = [_shape_features.of(row_bytes(block.shapes))]
    columns += _pieces("image/filename", Feature(block.encoded("path")), len(block))
    offsets = {}  # from the start of the features
    for field in schema.fields:
        for key, feature in field.features(block).items():
            columns += _pieces(key, feature, len(block))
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
