"""Check a PNG: every chunk's CRC, and all of its compressed data."""

import struct

import numpy as np
from isal import isal_zlib as zlib  # twice as fast

from shardkit.arrays import Array
from shardkit.errors import BadImage, Fault
from shardkit.images.common import PNG, Checked, check_pixels, is_upright

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK = struct.Struct(">I4s")
_FILTERS = bytes(range(5))
_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
# The first column, first row and steps of each interlacing pass.
_ADAM7 = ((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2))


def _chunks(data: bytes) -> tuple[list[bytes], bool]:
    """Return the compressed pixels, and whether no other chunk changes what they show."""
    pixels: list[bytes] = []
    at, plain, previous = len(SIGNATURE), True, b""
    while at + 12 <= len(data):
        size, kind = _CHUNK.unpack_from(data, at)
        end = at + 8 + size
        if end + 4 > len(data):
            break
        if zlib.crc32(data[at + 4 : end]) != int.from_bytes(data[end : end + 4], "big"):
            raise BadImage(Fault.DAMAGED)
        if kind == b"IDAT":
            if pixels and previous != kind:
                raise BadImage(Fault.DAMAGED)
            pixels.append(data[at + 8 : end])
        elif kind == b"IEND":
            return pixels, plain
        elif kind == b"eXIf":
            plain = plain and is_upright(data[at + 8 : end])
        elif previous and (kind in (b"tRNS", b"acTL") or not kind[:1].islower() or not kind.isalpha()):
            plain = False
        at, previous = end + 4, kind
    raise BadImage(Fault.TRUNCATED)


def check(data: bytes) -> Checked:
    return inflated(data)[0]


def inflated(data: bytes) -> tuple[Checked, bytes]:
    """Raise `BadImage` unless a PNG is sound. Also return its filtered rows, unless it is interlaced.

    Undoing the row filters cannot fail, so inflating all rows and seeing their filter types is a full check.
    """
    pixels, plain = _chunks(data)
    if not data.startswith(b"\0\0\0\rIHDR", 8):
        raise BadImage(Fault.DAMAGED)
    width, height, bits, colour, methods, interlaced = struct.unpack_from(">IIBBHB", data, 16)
    if colour not in _SAMPLES or bits not in (1, 2, 4, 8, 16) or methods or interlaced > 1:
        raise BadImage(Fault.DAMAGED)
    channels = 3 if colour & 2 else 1
    check_pixels(height, width, channels)
    passes = [(-((y - height) // dy), -((x - width) // dx)) for x, y, dx, dy in _ADAM7] if interlaced else None
    inflater, rest = zlib.decompressobj(), b"".join(pixels)
    try:
        for rows, columns in passes or [(height, width)]:
            if rows and columns:
                stride = 1 + (columns * _SAMPLES[colour] * bits + 7) // 8
                lines, rest = inflater.decompress(rest, rows * stride), inflater.unconsumed_tail
                if len(lines) < rows * stride:
                    raise BadImage(Fault.TRUNCATED)
                if lines[::stride].translate(None, _FILTERS):
                    raise BadImage(Fault.DAMAGED)
        exact = not inflater.decompress(rest, 1) and inflater.eof
    except zlib.error:  # type: ignore[misc]
        raise BadImage(Fault.DAMAGED) from None
    is_plain = plain and exact and bits == 8 and colour in (0, 2)
    return (PNG, height, width, channels) if is_plain else None, b"" if interlaced else lines


def unfiltered(lines: bytes, height: int) -> Array | None:
    """Return the samples of rows that have no filter, as a palette's indices seldom do."""
    rows = np.frombuffer(lines, np.uint8).reshape(height, -1) if lines else None
    return None if rows is None or rows[:, 0].any() else rows[:, 1:]


def _chunk(kind: bytes, body: bytes) -> bytes:
    return _CHUNK.pack(len(body), kind) + body + zlib.crc32(kind + body).to_bytes(4, "big")


def without_palette(data: bytes) -> bytes:
    """Return an 8-bit palette PNG as a grey one of its indices, which are coded alike. Any other stays as it is."""
    if data[24:26] != b"\x08\x03" or b"eXIf" in data:
        return data
    header = _chunk(b"IHDR", data[16:25] + b"\0" + data[26:29])
    return SIGNATURE + header + _chunk(b"IDAT", b"".join(_chunks(data)[0])) + _chunk(b"IEND", b"")
