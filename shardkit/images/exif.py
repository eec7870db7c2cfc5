"""The one EXIF tag that changes what an image shows: its orientation. Pillow would take five times a crop's check."""

import struct
from typing import NamedTuple

UPRIGHT = 1
PREFIX = b"Exif\0\0"
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_ORIENTATION, _X_RESOLUTION, _RESOLUTION_UNIT = 0x0112, 0x011A, 0x0128
_SHORT, _LONG, _RATIONAL = 3, 4, 5
_WHOLE_NUMBERS = {_SHORT: "H", _LONG: "I"}
# The tags that Pillow or OpenCV read as they open a file, with the type that each should have.
_TYPES = {_ORIENTATION: _SHORT, _X_RESOLUTION: _RATIONAL, _RESOLUTION_UNIT: _SHORT}


class Exif(NamedTuple):
    orientation: int = UPRIGHT  # from 1 to 8. Viewers take one that they cannot read as upright.
    is_well_formed: bool = True  # else readers may fail on it, or differ


def read(data: bytes) -> Exif:
    """Read EXIF data, which is a TIFF header and its first table of tags."""
    data = data.removeprefix(PREFIX)
    order = _BYTE_ORDERS.get(data[:2])
    if order is None or len(data) < 8:
        return Exif(is_well_formed=False)
    magic, start = struct.unpack_from(order + "HI", data, 2)
    count = int.from_bytes(data[start : start + 2], "little" if order == "<" else "big")
    table = data[start + 2 : start + 2 + 12 * count]
    orientation, unseen = UPRIGHT, dict(_TYPES)
    is_well_formed = magic == 42 and start + 2 + 12 * count <= len(data)
    for tag, kind, values, value in struct.iter_unpack(order + "HHI4s", table[: len(table) // 12 * 12]):
        if tag in _TYPES and (kind, values) != (unseen.pop(tag, None), 1):
            is_well_formed = False
        if tag == _ORIENTATION and kind in _WHOLE_NUMBERS and values == 1:
            [orientation] = struct.unpack_from(order + _WHOLE_NUMBERS[kind], value)
    return Exif(orientation if 1 <= orientation <= 8 else UPRIGHT, is_well_formed)


def holding(orientation: int) -> bytes:
    """Return EXIF data that says nothing else."""
    return b"MM\0*" + struct.pack(">IHHHIHHI", 8, 1, _ORIENTATION, _SHORT, 1, orientation, 0, 0)
