"""Frame a sample as a `tf.train.Example` in a TFRecord, from cached byte prefixes.

Protobuf objects would cost more than checking the image does.
"""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache, partial
from operator import itemgetter
from typing import Any

import numpy as np
from google_crc32c import extend as extend_crc
from google_crc32c import value as crc32c

from shardkit.arrays import lengths
from shardkit.formats.common import Framed, Memo, Samples, joined, packed, unpacked
from shardkit.images.common import FORMAT_NAMES


@lru_cache(maxsize=1 << 14)
def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _field(number: int, head: bytes, rest: int = 0) -> bytes:
    """Start a length-delimited field that holds `head` and `rest` more bytes."""
    return b"%c%b%b" % (number << 3 | 2, _varint(len(head) + rest), head)


def _entry(key: bytes, kind: int, head: bytes, rest: int = 0) -> bytes:
    feature = _field(kind, _field(1, head, rest), rest)
    return _field(1, _field(1, key) + _field(2, feature, rest), rest)


@cache
def _prefix_by_size(key: bytes) -> Memo[int, bytes]:
    return Memo(partial(_entry, key, 1, b""))


def _prefixes(key: bytes, values: Sequence[bytes]) -> list[bytes]:
    return _prefix_by_size(key).of(map(len, values))


def _integer(key: bytes, value: int) -> bytes:
    return _entry(key, 3, _varint(value))


@Memo
def _class_label(class_id: int) -> bytes:
    return _integer(b"image/class/label", class_id)


@Memo
def _description(shape: bytes) -> bytes:
    form, *sides = unpacked(shape)
    keys = b"image/height", b"image/width", b"image/channels"
    return _entry(b"image/format", 1, FORMAT_NAMES[form].encode()) + b"".join(map(_integer, keys, sides))


def _mask(crc: Any) -> Any:
    """TFRecord's rotation of a CRC, or of an array of them."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def masked(crcs: Iterable[int]) -> list[bytes]:
    fields: list[bytes] = _mask(np.fromiter(crcs, np.uint32)).astype("<u4").view("V4").tolist()
    return fields


@Memo
def _envelope(size: int) -> tuple[bytes, int]:
    """Return what precedes `size` bytes of features: the record's header and the start of the Example.

    Also return the CRC of the payload so far.
    """
    example = _field(1, b"", size)
    length = (len(example) + size).to_bytes(8, "little")
    return length + _mask(crc32c(length)).to_bytes(4, "little") + example, crc32c(example)


def frame(samples: Samples, image_extension: str) -> Framed:
    columns = [_description.of(packed(samples.shapes)), _prefixes(b"image/filename", samples.paths), samples.paths]
    last = samples.labels
    if samples.masks is not None:
        last = list(samples.masks)
        columns.append([_entry(b"image/segmentation/class/format", 1, b"png")] * len(last))
        columns += [_prefixes(b"image/segmentation/class/filename", samples.labels), samples.labels]
        columns.append(_prefixes(b"image/segmentation/class/encoded", last))
    elif samples.class_ids is None:
        columns.append(_prefixes(b"image/text", samples.labels))
    else:
        columns.append(_class_label.of(samples.class_ids))
        columns.append(_prefixes(b"image/class/text", samples.labels))
    before_images = _prefixes(b"image/encoded", samples.images)
    features = list(joined(*columns, last, before_images))
    sizes = lengths(features)
    envelopes = _envelope.of((sizes + lengths(samples.images)).tolist())
    heads = list(map(itemgetter(0), envelopes))
    crcs = map(extend_crc, map(extend_crc, map(itemgetter(1), envelopes), features), samples.images)
    starts = lengths(heads) + sizes
    mask_starts = starts - lengths(before_images) - lengths(last) if samples.masks else None
    return Framed(list(joined(heads, features, samples.images, masked(crcs))), starts, mask_starts)
