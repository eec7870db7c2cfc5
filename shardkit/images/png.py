"""Check a PNG: every chunk's CRC, and all of its compressed data.

A file that some reader would refuse, or show otherwise than the rest do, is rebuilt without loss
from the chunks that decide its picture.
"""

import re
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from zlib_ng import zlib_ng as zlib  # faster than zlib, and unlike ISA-L and libdeflate it refuses the same streams

from shardkit.errors import BadImage, Fault
from shardkit.images import exif
from shardkit.images.common import PNG, Checked, check_pixels
from shardkit.runtime.arrays import Array

SIGNATURE = b"\x89PNG\r\n\x1a\n"
BITS_AT = 24  # where a file gives its bits a sample
GREY, RGB, PALETTE, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6  # the colour types

_CHUNK, _CRC, _HEADER = struct.Struct(">I4s"), struct.Struct(">I"), struct.Struct(">IIBBHB")
_FIRST_CHUNK = SIGNATURE + _CHUNK.pack(_HEADER.size, b"IHDR")
_FILTERS, _SUB_FILTER = bytes(range(5)), 1
_SAMPLES = {GREY: 1, RGB: 3, PALETTE: 1, GREY_ALPHA: 2, RGBA: 4}
_BITS = {GREY: (1, 2, 4, 8, 16), RGB: (8, 16), PALETTE: (1, 2, 4, 8), GREY_ALPHA: (8, 16), RGBA: (8, 16)}
# The first column, first row and steps of each interlacing pass.
_ADAM7 = ((0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2))
_ZLIB_HEADER = b"\x78\x01"  # with the largest window
_SMALL_WINDOWS = {bytes([power << 4 | zlib.DEFLATED]): 256 << power for power in range(7)}  # by a stream's first byte
_PIECE_BYTES = 1 << 18  # inflated or deflated at a time, so that a page stays in the CPU's cache
_MAX_CHUNK_BYTES = 7_000_000  # libpng and OpenCV refuse some chunks from 8 MB on
_MAX_EXTRA_CHUNKS = 32

# The further chunks that every reader opens and none acts on, as their type and body. Pillow takes a text whose
# keyword is a plain lower-case word for a setting of its own, and refuses one that inflates to over 1 MB.
_KEYWORD = rb"(?![a-z_]+\0)[ -~]{1,79}\0"
_IGNORED = (
    rb"pHYs.{9}|oFFs.{9}|tIME.{7}|eXIf.{0,200000}|(?!acTL|fcTL|fdAT)[a-z][a-z][A-Z][A-Za-z].{0,200000}"
    rb"|(?:tEXt%b|iTXt%b\0\0).{0,200000}|(?:zTXt%b\0|iTXt%b\x01\0).{0,900}" % ((_KEYWORD,) * 4)
)
# TensorFlow heeds the gamma and the colour space when it turns colour into grey, and no other reader does.
_HARMLESS = {
    GREY: re.compile(_IGNORED + rb"|bKGD.{2}|sBIT.|gAMA.{4}|cHRM.{32}|sRGB.", re.S),
    RGB: re.compile(_IGNORED + rb"|bKGD.{6}|sBIT.{3}", re.S),
}


class Contents(NamedTuple):
    width: int
    height: int
    bits: int
    colour: int
    interlaced: int
    stream: bytes  # the compressed rows
    extras: list[bytes]  # the type and body of each further chunk
    is_well_framed: bool

    def stride(self, columns: int) -> int:
        """Return the bytes in a row, with the one that names its filter."""
        return 1 + (columns * _SAMPLES[self.colour] * self.bits + 7) // 8

    def body(self, kind: bytes) -> bytes | None:
        return next((chunk[4:] for chunk in self.extras if chunk.startswith(kind)), None)

    def read_exif(self) -> exif.Exif:
        found = [exif.read(chunk[4:]) for chunk in self.extras if chunk.startswith(b"eXIf")]
        return exif.Exif(found[0].orientation, found[0].is_well_formed and len(found) == 1) if found else exif.Exif()


def is_deep(data: bytes) -> bool:
    return data.startswith(b"\x10", BITS_AT)


def parse(data: bytes) -> Contents:
    """Take a PNG apart, or raise `BadImage`."""
    pieces: list[bytes] = []
    chunks: list[bytes] = []
    at, previous, is_well_framed = len(SIGNATURE), b"", True
    while at + 12 <= len(data):
        size, kind = _CHUNK.unpack_from(data, at)
        end = at + 8 + size
        if end + 4 > len(data):
            break
        chunk = data[at + 4 : end]
        if zlib.crc32(chunk) != _CRC.unpack_from(data, end)[0]:
            raise BadImage(Fault.DAMAGED)
        if kind == b"IDAT":
            if pieces and previous != kind:
                raise BadImage(Fault.DAMAGED)
            pieces.append(chunk[4:])
            is_well_framed = is_well_framed and 0 < size <= _MAX_CHUNK_BYTES
        elif kind == b"IEND":
            if not data.startswith(_FIRST_CHUNK):
                raise BadImage(Fault.DAMAGED)
            width, height, bits, colour, methods, interlaced = _HEADER.unpack_from(chunks[0], 4)
            if bits not in _BITS.get(colour, ()) or methods or interlaced > 1:
                raise BadImage(Fault.DAMAGED)
            stream = b"".join(pieces)
            return Contents(width, height, bits, colour, interlaced, stream, chunks[1:], is_well_framed and not size)
        else:
            chunks.append(chunk)
        at, previous = end + 4, kind
    raise BadImage(Fault.TRUNCATED)


def _passes(png: Contents) -> list[range]:
    """Return where each row starts in the inflated stream: for each interlacing pass, or for the whole image."""
    sizes = [(png.height, png.width)]
    if png.interlaced:
        sizes = [(-((y - png.height) // dy), -((x - png.width) // dx)) for x, y, dx, dy in _ADAM7]
    passes, start = [], 0
    for rows, columns in sizes:
        if rows and columns:
            stride = png.stride(columns)
            passes.append(range(start, start + rows * stride, stride))
            start += rows * stride
    return passes


def _inflated(inflater: Any, stream: bytes, limit: int) -> Iterator[bytes]:
    """Yield a stream's contents in pieces, up to `limit` bytes in all."""
    for start in range(0, len(stream), _PIECE_BYTES):
        rest = stream[start : start + _PIECE_BYTES]
        while limit and (piece := inflater.decompress(rest, min(limit, _PIECE_BYTES))):
            yield piece
            rest, limit = inflater.unconsumed_tail, limit - len(piece)
            if inflater.eof:
                break


def _check_rows(stream: bytes, passes: list[range]) -> bool:
    """Raise `BadImage` unless all rows are there. Say whether the stream ends with them, as it should.

    Undoing the row filters cannot fail, so inflating all rows and seeing their filter types is a full check.
    """
    inflater, size, done = zlib.decompressobj(), passes[-1].stop, 0
    try:
        for piece in _inflated(inflater, stream, size + 1):
            for rows in passes:
                first = rows.start - done if rows.start >= done else (rows.start - done) % rows.step
                if piece[first : max(0, rows.stop - done) : rows.step].translate(None, _FILTERS):
                    raise BadImage(Fault.DAMAGED)
            done += len(piece)
    except zlib.error:  # type: ignore[misc]
        raise BadImage(Fault.DAMAGED) from None
    if done < size:
        raise BadImage(Fault.TRUNCATED)
    return done == size and inflater.eof and not inflater.unused_data


def _chunk(kind_and_body: bytes) -> bytes:
    return b"".join([_CRC.pack(len(kind_and_body) - 4), kind_and_body, _CRC.pack(zlib.crc32(kind_and_body))])


def build(png: Contents) -> bytes:
    header = b"IHDR" + _HEADER.pack(png.width, png.height, png.bits, png.colour, 0, png.interlaced)
    starts = range(0, len(png.stream), _MAX_CHUNK_BYTES)
    pieces = (b"IDAT" + png.stream[start : start + _MAX_CHUNK_BYTES] for start in starts)
    return SIGNATURE + b"".join(map(_chunk, [header, *png.extras, *pieces, b"IEND"]))


def _deciding_chunks(png: Contents, orientation: int) -> list[bytes]:
    """Return the further chunks that change the picture. Of an animation, that is the still image."""
    chunks, palette, transparency = [], png.body(b"PLTE"), png.body(b"tRNS")
    if png.colour == PALETTE:
        if not palette or len(palette) % 3 or len(palette) > 3 * 256:
            raise BadImage(Fault.DAMAGED)
        chunks.append(b"PLTE" + palette)
    if transparency and (png.colour == PALETTE or (png.colour, len(transparency)) in ((GREY, 2), (RGB, 6))):
        chunks.append(b"tRNS" + transparency)
    if orientation != exif.UPRIGHT:
        chunks.append(b"eXIf" + exif.holding(orientation))
    return chunks


def check(data: bytes) -> Checked:
    """Raise `BadImage` unless a PNG is sound."""
    png = parse(data)
    channels = 1 if png.colour in (GREY, GREY_ALPHA) else 3
    check_pixels(png.height, png.width, channels)
    passes = _passes(png)
    size = passes[-1].stop
    # libpng holds a stream to the window that it declares, and some encoders declare too small a one.
    window = _SMALL_WINDOWS.get(png.stream[:1])
    if window and window < size:
        png = png._replace(stream=_ZLIB_HEADER + png.stream[2:], is_well_framed=False)
    if not _check_rows(png.stream, passes):
        png = png._replace(stream=_deflated(_inflated(zlib.decompressobj(), png.stream, size)), is_well_framed=False)
    shape = (PNG, png.height, png.width, channels) if png.bits == 8 and png.colour in _HARMLESS else None
    if shape and png.is_well_framed and not png.extras:
        return data, shape
    tags = png.read_exif()
    is_safe = png.is_well_framed and tags == exif.Exif() and len(png.extras) <= _MAX_EXTRA_CHUNKS
    if shape and is_safe and all(map(_HARMLESS[png.colour].fullmatch, png.extras)):
        return data, shape
    extras = _deciding_chunks(png, tags.orientation)
    return build(png._replace(extras=extras)), None if extras else shape


def _all_rows(png: Contents) -> bytes:
    size = _passes(png)[-1].stop
    try:
        rows = zlib.decompressobj().decompress(png.stream, size)
    except zlib.error:  # type: ignore[misc]
        raise BadImage(Fault.DAMAGED) from None
    if len(rows) < size:
        raise BadImage(Fault.TRUNCATED)
    return rows


def rows_of(png: Contents) -> Array:
    """Return the filtered rows of a PNG that is not interlaced."""
    return np.frombuffer(_all_rows(png), np.uint8).reshape(png.height, -1)


def uncompressed(png: Contents) -> bytes:
    """Return the PNG with no compression and no further chunks."""
    return build(png._replace(stream=zlib.compress(_all_rows(png), 0), extras=[]))


def _deflated(pieces: Iterable[bytes | Array]) -> bytes:
    # Run lengths alone: the fastest way, and one whose output depends on no hash function of the CPU.
    deflater = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return b"".join([*map(deflater.compress, pieces), deflater.flush()])


def _filtered(pixels: Array) -> Array:
    """Return rows in which each sample is the difference from that of the pixel to its left."""
    height, width, channels = pixels.shape
    samples, rows = pixels.reshape(height, -1), np.empty((height, 1 + width * channels), np.uint8)
    rows[:, 0] = _SUB_FILTER
    rows[:, 1 : 1 + channels] = samples[:, :channels]
    np.subtract(samples[:, channels:], samples[:, :-channels], out=rows[:, 1 + channels :])
    return rows


def encode(pixels: Array) -> bytes:
    """Return grey or RGB pixels as a plain PNG, eight times as fast as OpenCV does on a page, and as small."""
    height, width, channels = pixels.shape
    step = max(1, _PIECE_BYTES // (width * channels))
    stream = _deflated(_filtered(pixels[first : first + step]) for first in range(0, height, step))
    return build(Contents(width, height, 8, GREY if channels == 1 else RGB, 0, stream, [], True))
