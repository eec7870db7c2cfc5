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
INTERLACED = 28  # the byte that says so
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
                found, rest = inflater.decompress(rest, rows * stride), inflater.unconsumed_tail
                if len(found) < rows * stride:
                    raise BadImage(Fault.TRUNCATED)
                if found[::stride].translate(None, _FILTERS):
                    raise BadImage(Fault.DAMAGED)
        exact = not inflater.decompress(rest, 1) and inflater.eof
    except zlib.error:  # type: ignore[misc]
        raise BadImage(Fault.DAMAGED) from None
    is_plain = plain and exact and bits == 8 and colour in (0, 2)
    return (PNG, height, width, channels) if is_plain else None, b"" if interlaced else found


def unfiltered(filtered: bytes, height: int) -> Array | None:
    """Return the samples of rows that have no filter, as a palette's indices seldom do."""
    rows = np.frombuffer(filtered, np.uint8).reshape(height, -1) if filtered else None
    return None if rows is None or rows[:, 0].any() else rows[:, 1:]


def _chunk(kind: bytes, body: bytes) -> bytes:
    return b"".join([_CHUNK.pack(len(body), kind), body, zlib.crc32(body, zlib.crc32(kind)).to_bytes(4, "big")])


def _file(width: int, height: int, colour: int, interlaced: int, compressed: bytes) -> bytes:
    header = struct.pack(">IIBBHB", width, height, 8, colour, 0, interlaced)
    return b"".join([SIGNATURE, _chunk(b"IHDR", header), _chunk(b"IDAT", compressed), _chunk(b"IEND", b"")])


def lines(data: bytes) -> bytes:
    """Return the filtered rows of a PNG that was checked before."""
    is_bare = data[37:41] == b"IDAT" and int.from_bytes(data[33:37], "big") + 57 == len(data)
    return zlib.decompress(data[41:-16] if is_bare else b"".join(_chunks(data)[0]))


def of_lines(rows: Array, channels: int) -> bytes:
    """Return filtered rows as a PNG with no compression."""
    data, blocks = rows.tobytes(), [b"\x78\x01"]
    for start in range(0, len(data), 0xFFFF):
        block = data[start : start + 0xFFFF]
        blocks += [struct.pack("<?HH", start + 0xFFFF >= len(data), len(block), len(block) ^ 0xFFFF), block]
    stream = b"".join([*blocks, zlib.adler32(data).to_bytes(4, "big")])
    return _file((rows.shape[1] - 1) // channels, len(rows), 0 if channels == 1 else 2, 0, stream)


def without_palette(data: bytes) -> bytes:
    """Return an 8-bit palette PNG as a grey one of its indices, which are coded alike. Any other stays as it is."""
    if data[24:26] != b"\x08\x03" or b"eXIf" in data:
        return data
    compressed, (width, height) = b"".join(_chunks(data)[0]), struct.unpack_from(">II", data, 16)
    return _file(width, height, 0, data[INTERLACED], compressed)
