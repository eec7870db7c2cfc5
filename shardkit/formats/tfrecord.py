"""Frame a sample as a `tf.train.Example` in a TFRecord, from cached byte prefixes.

Protobuf objects would cost more than checking the image does.
"""

import struct
from functools import lru_cache

from google_crc32c import value as crc32c

from shardkit.images.common import FORMAT_NAMES, Stored

_uint32 = struct.Struct("<I").pack
_cached = lru_cache(maxsize=1 << 14)


def _varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def _field(number: int, head: bytes, rest: int = 0) -> bytes:
    """Start a length-delimited field that holds `head` and `rest` more bytes."""
    return bytes([number << 3 | 2]) + _varint(len(head) + rest) + head


def _entry(key: bytes, kind: int, head: bytes, rest: int = 0) -> bytes:
    feature = _field(kind, _field(1, head, rest), rest)
    return _field(1, _field(1, key) + _field(2, feature, rest), rest)


@_cached
def _bytes_prefix(key: bytes, size: int) -> bytes:
    return _entry(key, 1, b"", size)


@_cached
def _integer(key: bytes, value: int) -> bytes:
    return _entry(key, 3, _varint(value))


@_cached
def _description(form: int, height: int, width: int, channels: int) -> bytes:
    return (
        _entry(b"image/format", 1, FORMAT_NAMES[form].encode())
        + _integer(b"image/height", height)
        + _integer(b"image/width", width)
        + _integer(b"image/channels", channels)
    )


def _masked_crc(data: bytes) -> bytes:
    crc = crc32c(data)
    return _uint32(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@_cached
def _envelope(size: int) -> tuple[bytes, bytes]:
    """Return the record header and the start of the Example around `size` bytes of features."""
    example = _field(1, b"", size)
    length = struct.pack("<Q", len(example) + size)
    return length + _masked_crc(length), example


def frame(row: int, path: bytes, label: bytes, class_id: int | None, image: Stored) -> tuple[bytes, int]:
    data, form, height, width, channels = image
    if class_id is None:
        target = _bytes_prefix(b"image/text", len(label))
    else:
        target = _integer(b"image/class/label", class_id) + _bytes_prefix(b"image/class/text", len(label))
    features = b"".join(
        (
            _description(form, height, width, channels),
            _bytes_prefix(b"image/filename", len(path)),
            path,
            target,
            label,
            _bytes_prefix(b"image/encoded", len(data)),
        )
    )
    header, example = _envelope(len(features) + len(data))
    payload = b"".join((example, features, data))
    return b"".join((header, payload, _masked_crc(payload))), 12 + len(payload) - len(data)
