"""Check a JPEG: all of its entropy data is decoded, and any sign of damage counts."""

import re
import struct
from functools import lru_cache
from typing import NamedTuple

import simplejpeg

from shardkit.errors import BadImage, Fault
from shardkit.images.common import check_pixels, is_upright

_SCAN, _END = b"\xff\xda", b"\xff\xd9"
_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_STRAY_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0xd9")


class Header(NamedTuple):
    height: int
    width: int
    channels: int
    plain: bool  # every decoder shows it alike, as it is
    progressive: bool
    tables: bytes  # the segments that decoding needs
    scan: int  # where the first scan's marker is


def _walk(data: bytes) -> Header | None:
    """Read the segments before the first scan. Return None if the data ends first."""
    at, frame, upright, tables = 2, None, True, [data[:2]]
    while found := _MARKER.search(data, at):
        marker, start = found[1][0], found.start()
        if marker == _SCAN[1]:
            if frame is None:
                raise BadImage(Fault.DAMAGED)
            kind, bits, height, width, channels = frame
            check_pixels(height, width, channels)
            plain = upright and kind in _HUFFMAN_FRAMES and bits == 8 and channels in (1, 3)
            return Header(height, width, channels, plain, kind == 0xC2, b"".join(tables), start)
        at = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4], "big"))
        segment = data[start:at]
        if marker in _FRAMES and len(segment) >= 10:
            frame = (marker, *struct.unpack_from(">BHHB", segment, 4))
        if marker == 0xE1 and segment.startswith(b"Exif\0\0", 4):
            upright = upright and is_upright(segment[4:])
        if marker < 0xE0 or marker == 0xEE:  # EE is Adobe's colour transform
            tables.append(segment)
    return None


# Crops from one source share their whole header, width by width.
_walk_short = lru_cache(maxsize=4096)(_walk)


def _complaint(data: bytes) -> str:
    try:
        # At the smallest scale all coded data is still read; only the inverse DCT is spared.
        simplejpeg.decode_jpeg(data, "GRAY", True, True, 1, 1)
    except ValueError as error:
        return str(error)
    return ""


def _recheck(data: bytes, header: Header) -> str:
    """Decode again without the oddities that harm nothing: the decoder reports only its first complaint."""
    scan = bytearray(data[header.scan :])
    size = 2 + int.from_bytes(scan[2:4], "big")
    if not header.progressive and size <= len(scan):
        scan[size - 3 : size] = b"\x00\x3f\x00"  # some cameras leave these fixed fields empty
    tidy = header.tables + scan
    complaint = _complaint(tidy)
    if not (stray := _STRAY_BYTES.search(complaint)):
        return complaint
    if int(stray[1]) <= 2:
        return ""
    # Padding can go without the picture missing it. A zeroed end of the scan cannot.
    body = tidy[: tidy.find(_END, len(header.tables))]
    end = len(body.rstrip(b"\x00\xff"))
    return complaint if all(_complaint(body[: end + kept] + _END) for kept in range(5)) else ""


def check(data: bytes) -> Header:
    """Return the header of a sound JPEG, or raise `BadImage`."""
    header = _walk_short(data[: data.find(_SCAN, 0, 2048) + 2]) or _walk(data)
    if header is None:
        raise BadImage(Fault.TRUNCATED)
    if _complaint(data) and (complaint := _recheck(data, header).lower()):
        if "premature end" in complaint or data.find(_END, header.scan) < 0:
            raise BadImage(Fault.TRUNCATED)
        if "unsupported" in complaint or "subsampling" in complaint:
            return header._replace(plain=False)  # left to the general decoder
        raise BadImage(Fault.DAMAGED)
    return header
