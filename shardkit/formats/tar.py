"""Frame a sample as two USTAR members, from cached header templates."""

import io
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from shardkit.images.common import RAW, Stored

FOOTER = bytes(1024)
_KEY_DIGITS = 10
_AFTER_CHECKSUM = (b"0" + bytes(100) + b"ustar\x0000").ljust(512 - 156, b"\0")
_ZEROS = [bytes(size) for size in range(512)]


@lru_cache(maxsize=1 << 14)
def _template(extension: bytes, size: int) -> tuple[bytes, int]:
    """Return the fields between the key and the checksum, and the checksum of a header with no key."""
    name = (b"." + extension).ljust(100 - _KEY_DIGITS, b"\0")
    fields = name + b"0000444\0" + b"0000000\0" * 2 + b"%011o\0" % size + b"00000000000\0"
    return fields, sum(fields + b" " * 8 + _AFTER_CHECKSUM)


@lru_cache(maxsize=1 << 12)
def _tail(checksum: int) -> bytes:
    return b"%06o\0 " % checksum + _AFTER_CHECKSUM


@lru_cache(maxsize=1 << 12)
def _npy_header(*shape: int) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": shape})
    return header.getvalue()


def framer(extension: str) -> Callable[[int, bytes, bytes, int | None, Stored], tuple[bytes, int]]:
    image_extension = extension.encode()

    def frame(row: int, path: bytes, label: bytes, class_id: int | None, image: Stored) -> tuple[bytes, int]:
        data = image[0]
        if image[1] == RAW:
            data = _npy_header(*image[2:]) + data
        if class_id is not None:
            label = b"%d" % class_id
        key = b"%010d" % row
        key_sum = sum(key)
        image_head, image_sum = _template(image_extension, len(data))
        label_head, label_sum = _template(b"txt" if class_id is None else b"cls", len(label))
        record = b"".join(
            (
                key,
                image_head,
                _tail(key_sum + image_sum),
                data,
                _ZEROS[-len(data) & 511],
                key,
                label_head,
                _tail(key_sum + label_sum),
                label,
                _ZEROS[-len(label) & 511],
            )
        )
        return record, 512 + len(data) - len(image[0])

    return frame
