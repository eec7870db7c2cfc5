"""Check a JPEG: all of its entropy data is decoded, and any sign of damage counts."""

import re
import struct
from functools import lru_cache
from typing import NamedTuple

import simplejpeg

from shardkit.errors import BadImage, Fault
from shardkit.images.common import JPEG, Checked, check_pixels, is_upright

START, SCAN, END = b"\xff\xd8\xff", b"\xff\xda", b"\xff\xd9"
_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_STRAY_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0xd9")


class Header(NamedTuple):
    shape: Checked
    progressive: bool
    tables: bytes  # the segments that decoding needs
    frame: int  # where the frame's marker is in `tables`
    scan: int  # where the first scan's marker is


def walk(data: bytes) -> Header | None:
    """Read the segments before the first scan. Return None if the data ends first."""
    at, frame, upright, tables = 2, None, True, [data[:2]]
    while found := _MARKER.search(data, at):
        marker, start = found[1][0], found.start()
        if marker == SCAN[1]:
            if frame is None:
                raise BadImage(Fault.DAMAGED)
            place, kind, bits, height, width, channels = frame
            check_pixels(height, width, channels)
            plain = upright and kind in _HUFFMAN_FRAMES and bits == 8 and channels in (1, 3)
            return Header(
                (JPEG, height, width, channels) if plain else None, kind == 0xC2, b"".join(tables), place, start
            )
        at = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4], "big"))
        segment = data[start:at]
        if marker in _FRAMES and len(segment) >= 10:
            frame = (sum(map(len, tables)), marker, *struct.unpack_from(">BHHB", segment, 4))
        if marker == 0xE1 and segment.startswith(b"Exif\0\0", 4):
            upright = upright and is_upright(segment[4:])
        if marker < 0xE0 or marker == 0xEE:  # EE is Adobe's colour transform
            tables.append(segment)
    return None


# Crops from one source share their whole header, width by width.
_walk_short = lru_cache(maxsize=4096)(walk)


def complaint(data: bytes) -> str:
    try:
        # At the smallest scale all coded data is still read; only the inverse DCT is spared.
        simplejpeg.decode_jpeg(data, "GRAY", True, True, 1, 1)
    except ValueError as error:
        return str(error)
    return ""


def tidied(data: bytes, header: Header) -> bytes:
    """Return a JPEG without the oddities in its header, which harm nothing."""
    scan = bytearray(data[header.scan :])
    size = 2 + int.from_bytes(scan[2:4], "big")
    if not header.progressive and size <= len(scan):
        scan[size - 3 : size] = b"\x00\x3f\x00"  # some cameras leave these fixed fields empty
    return header.tables + scan


def _recheck(data: bytes, header: Header) -> str:
    """Decode again without harmless oddities, since the decoder reports only its first complaint."""
    tidy = tidied(data, header)
    said = complaint(tidy)
    if not (stray := _STRAY_BYTES.search(said)):
        return said
    if int(stray[1]) <= 2:
        return ""
    # Padding can go without the picture missing it. A zeroed end of the scan cannot.
    body = tidy[: tidy.find(END, len(header.tables))]
    end = len(body.rstrip(b"\x00\xff"))
    return said if all(complaint(body[: end + kept] + END) for kept in range(5)) else ""


def check(data: bytes) -> Checked:
    """Raise `BadImage` unless a JPEG is sound."""
    header = _walk_short(data[: data.find(SCAN, 0, 2048) + 2]) or walk(data)
    if header is None:
        raise BadImage(Fault.TRUNCATED)
    if complaint(data) and (said := _recheck(data, header).lower()):
        if "premature end" in said or data.find(END, header.scan) < 0:
            raise BadImage(Fault.TRUNCATED)
        if "unsupported" in said or "subsampling" in said:
            return None  # left to the general decoder
        raise BadImage(Fault.DAMAGED)
    return header.shape
