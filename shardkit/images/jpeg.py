"""Check a JPEG: all of its coded data is decoded, and the decoder must find nothing to say about it.

A file with a harmless oddity is repaired without loss, and the repaired bytes are checked in its place.
"""

import io
import re
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np
import simplejpeg

from shardkit.errors import BadImage, Fault
from shardkit.images import exif
from shardkit.images.common import JPEG, OTHER, SHAPE, Checked, check_memory, check_pixels, is_out_of_memory
from shardkit.runtime.arrays import Array, as_slice, bounds, lengths, pick

START, END = b"\xff\xd8\xff", b"\xff\xd9"
BASELINE, EXTENDED, PROGRESSIVE = 0xC0, 0xC1, 0xC2  # the kinds of frame that every reader decodes
SCAN, APP0 = 0xDA, 0xE0
JFIF_LENGTH = 16
MAX_SCANS = 500  # each costs a pass over the whole image; encoders write about ten
# At the smallest scale all coded data is still read; only the inverse DCT is spared.
CHECK_OPTIONS = "GRAY", True, True, 1, 1  # colour space, fast DCT, fast upsampling, least height and width

_APP1, _ADOBE, _APP15 = 0xE1, 0xEE, 0xEF
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_FRAMES = (PROGRESSIVE, 0xCA)
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_STRAY_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
_CUT = re.compile("premature end|marker 0xd9 instead of RST", re.I)
_ALL_COEFFICIENTS = 2**64 - 1
_CACHED_BYTES = 70_000
_START_OF_IMAGE, _FRAME, _SCAN, _APP0 = 0xFFD8, 0xFF00 | BASELINE, 0xFF00 | SCAN, 0xFF00 | APP0
_HUFFMAN_TABLE, _QUANTISATION_TABLE, _RESTART_INTERVAL, _COMMENT = 0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE
_IS_ORDINARY = np.zeros(1 << 16, bool)  # of each two bytes, as the marker of a segment before the scan
_IS_ORDINARY[[_FRAME, _HUFFMAN_TABLE, _QUANTISATION_TABLE, _RESTART_INTERVAL, _COMMENT]] = True
_MOST_SEGMENTS = 16
_MOST_PIXELS = 50_000_000


def _segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


_JFIF = _segment(APP0, b"JFIF\0\1\1\0\0\1\0\1\0\0")
_ONE_PIXEL = _segment(BASELINE, b"\x08\0\1\0\1\1\1\x11\0") + _segment(SCAN, b"\1\1\0\0\x3f\0")


class _Header(NamedTuple):
    frame: bytes
    tables: list[bytes]  # the segments that decoding needs, the frame among them
    metadata: list[bytes]
    scan: int  # where the first scan's marker is
    has_stray_bytes: bool


def _segments(data: bytes, at: int) -> Iterator[tuple[int, bytes]]:
    """Yield the place and the bytes of each segment up to the end marker. Coded data and stray bytes are skipped."""
    while (found := _MARKER.search(data, at)) and found[0] != END:
        start = found.start()
        at = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4]))
        if at > len(data):
            return
        yield start, data[start:at]


def _header(data: bytes) -> _Header:
    frame, tables, metadata, known_bytes = b"", list[bytes](), list[bytes](), 2
    for start, segment in _segments(data, 2):
        marker = segment[1]
        if marker == SCAN:
            if len(frame) < 10:
                raise BadImage(Fault.DAMAGED)
            return _Header(frame, tables, metadata, start, has_stray_bytes=known_bytes != start)
        known_bytes += len(segment)
        if marker in _FRAMES:
            frame = segment
        if marker < APP0:
            tables.append(segment)
        elif marker <= _APP15:
            metadata.append(segment)
    raise BadImage(Fault.TRUNCATED)


def _check_scans(data: bytes, header: _Header) -> None:
    """Make sure that the scans give every coefficient in full. The decoder does not miss a scan that was cut off."""
    is_progressive, components = header.frame[1] in _PROGRESSIVE_FRAMES, header.frame[10::3]
    if not is_progressive and data[header.scan + 4 : header.scan + 5] == bytes([len(components)]):
        return
    finished = dict.fromkeys(components, 0)  # a bit for each coefficient
    scans = (segment for _, segment in _segments(data, header.scan) if segment[1] == SCAN)
    for count, scan in enumerate(scans, 1):
        if count > MAX_SCANS:
            raise BadImage(Fault.DAMAGED)
        first, last, approximation = scan[-3:] if is_progressive else (0, 63, 0)
        if approximation & 15 == 0:  # no lower bits are left for a later scan
            for component in scan[5:-3:2]:
                finished[component] = finished.get(component, 0) | ((2 << last) - 1) >> first << first
    if any(bits & _ALL_COEFFICIENTS != _ALL_COEFFICIENTS for bits in finished.values()):
        raise BadImage(Fault.TRUNCATED)


@lru_cache(maxsize=64)  # images from one program share them
def _pillow_opens(segments: bytes) -> bool:
    """Pillow parses JFIF, ICC, MPF, Adobe and Photoshop segments as it opens a file, and fails on some."""
    from PIL.JpegImagePlugin import jpeg_factory

    with warnings.catch_warnings(action="ignore"):
        try:
            jpeg_factory(io.BytesIO(START[:2] + segments + _ONE_PIXEL))
        except Exception:  # Pillow has no one type for bad data
            return False
    return True


def _read_metadata(header: _Header) -> tuple[int, bool]:
    """Return the orientation, and whether every reader takes these segments, and in the same way."""
    exifs, others = [], []
    for segment in header.metadata:
        if segment[1] == _APP1 and segment.startswith(exif.PREFIX, 4):
            exifs.append(exif.read(segment[4:]))
        elif segment[1] != _APP1 and (segment[1], len(segment)) != (APP0, 2 + JFIF_LENGTH):
            others.append(segment)
    orientation, is_safe = exifs[0] if exifs else exif.Exif()
    is_safe = is_safe and len(set(exifs)) <= 1
    if others and is_safe:
        opens = _pillow_opens if sum(map(len, others)) < _CACHED_BYTES else _pillow_opens.__wrapped__
        is_safe = opens(b"".join(others))
    return orientation, is_safe


def _complaint(data: bytes) -> str:
    """Return the decoder's first complaint, if it has one."""
    try:
        simplejpeg.decode_jpeg(data, *CHECK_OPTIONS)
    except ValueError as error:
        if is_out_of_memory(error):
            raise MemoryError from None
        return str(error)
    return ""


def _with_clean_header(data: bytes, header: _Header, orientation: int) -> bytes:
    """Keep of the header only what decides the picture. JFIF and Adobe segments say how the colours are coded."""
    pieces = [START[:2]]
    if any(one[1] == APP0 and one.startswith(b"JFIF\0", 4) and len(one) >= 18 for one in header.metadata):
        pieces.append(_JFIF)
    adobe = [one for one in header.metadata if one[1] == _ADOBE and one.startswith(b"Adobe", 4) and len(one) >= 16]
    pieces += adobe[-1:]
    if orientation != exif.UPRIGHT:
        pieces.append(_segment(_APP1, exif.PREFIX + exif.holding(orientation)))
    scans = bytearray(data[header.scan :])
    if header.frame[1] in (BASELINE, EXTENDED):
        end = 2 + int.from_bytes(scans[2:4])
        scans[end - 3 : end] = b"\x00\x3f\x00"  # some cameras leave these fixed fields empty
    return b"".join(chain(pieces, header.tables, [scans]))


def _end_marker(data: bytes) -> int:
    """Return where the end marker is, or -1. Those of a thumbnail or of a second picture do not count."""
    *_, (start, segment) = _segments(data, 2)
    return data.find(END, start + len(segment))


def _without_padding(data: bytes, stray_bytes: int) -> bytes:
    """Take off what follows the coded data. Padding can go without the picture missing it; a zeroed end cannot."""
    body = data[: _end_marker(data)]
    coded = len(body.rstrip(b"\xff")) - stray_bytes if stray_bytes <= 2 else len(body.rstrip(b"\x00\xff"))
    for kept in range(5):  # the coded data may itself end in such bytes
        if not _complaint(shorter := body[: coded + kept] + END):
            return shorter
    raise BadImage(Fault.DAMAGED)


def _check_with_pillow(data: bytes) -> None:
    """For a rare subsampling that our decoder refuses. Pillow hides a cut, but then reads on into what follows it."""
    from shardkit.images.pillow import load

    end = _end_marker(data)
    if load(data).tobytes() != load(data[:end] + b"\x55" * 64 + END).tobytes():
        raise BadImage(Fault.TRUNCATED)


def check(data: bytes) -> Checked:
    """Raise `BadImage` unless a JPEG is sound."""
    header = _header(data)
    kind, (bits, height, width, channels) = header.frame[1], struct.unpack_from(">BHHB", header.frame, 4)
    check_pixels(height, width, channels)
    _check_scans(data, header)
    if kind == PROGRESSIVE:
        check_memory(2 * height * width)  # the decoder holds every coefficient
    orientation, is_metadata_safe = _read_metadata(header)
    is_usual = kind in (BASELINE, EXTENDED, PROGRESSIVE) and bits == 8 and channels in (1, 3)
    shape = (JPEG, height, width, channels) if is_usual and orientation == exif.UPRIGHT else None
    if shape and is_metadata_safe and not header.has_stray_bytes and not _complaint(data):
        return data, shape
    data = _with_clean_header(data, header, orientation)
    complaint = _complaint(data)
    if not complaint:
        return data, shape
    if _CUT.search(complaint) or _end_marker(data) < 0:
        raise BadImage(Fault.TRUNCATED)
    if stray := _STRAY_BYTES.search(complaint):
        return _without_padding(data, int(stray[1])), shape
    if "unsupported" not in complaint.lower() and "subsampling" not in complaint:
        raise BadImage(Fault.DAMAGED)
    _check_with_pillow(data)
    return data, None


def _ordinary(files: Sequence[bytes]) -> Array:
    """Return the shapes of the files whose header is ordinary."""
    joined, edges = b"".join([*files, bytes(32)]), bounds(lengths(files))
    four_bytes_at = np.ndarray(len(joined) - 3, np.uint32, joined, strides=1)

    def words(places: Array) -> tuple[Array, Array]:
        """Return the two numbers of 16 bits at each place, such as a segment's marker and its length."""
        both = four_bytes_at[places].view(">u4").astype(np.int64)
        return both >> 16, both & 0xFFFF

    starts, ends = edges[:-1], edges[1:]
    markers, sizes = words(starts + 2)
    has_jfif = (markers == _APP0) & (sizes == JFIF_LENGTH)
    at = starts + np.where(has_jfif, 4 + JFIF_LENGTH, 2)  # each file's next segment
    frames = np.zeros(len(files), np.int64)
    for _ in range(_MOST_SEGMENTS):
        markers, sizes = words(at)
        moves_on = _IS_ORDINARY[markers]
        if not moves_on.any():
            break
        frames = np.where(markers == _FRAME, at, frames)
        at = np.minimum(at + (sizes + 2) * moves_on, ends)
    heights, widths = words(frames + 5)
    byte_at = np.frombuffer(joined, np.uint8)
    bits, channels, scanned_channels = byte_at[frames + 4], byte_at[frames + 9], byte_at[at + 4]
    is_ordinary = (words(starts)[0] == _START_OF_IMAGE) & (frames > 0) & (words(at)[0] == _SCAN) & (at + 4 < ends)
    is_ordinary &= (bits == 8) & ((channels == 1) | (channels == 3)) & (scanned_channels == channels)
    shapes = np.empty(len(files), SHAPE)
    shapes["format"] = np.where(is_ordinary & (heights * widths <= _MOST_PIXELS), JPEG, OTHER)
    shapes["height"], shapes["width"], shapes["channels"] = heights, widths, channels
    return shapes


def _complained_of(files: list[bytes]) -> list[int]:
    """Return the positions of the files that the decoder has something to say about."""
    decodings = map(len, map(simplejpeg.decode_jpeg, files, *map(repeat, CHECK_OPTIONS), strict=False))
    done: list[int] = []
    failed: list[int] = []
    while True:
        with suppress(ValueError, MemoryError):
            done.extend(decodings)
            return failed
        failed.append(len(done) + len(failed))


def ordinary_shapes(files: Sequence[bytes]) -> Array:
    """Return the shape of each file that is a sound, ordinary JPEG. Any other gets the format OTHER.

    An ordinary JPEG has one baseline scan, and before it nothing but a JFIF segment, comments, tables and the frame.
    NumPy steps through all headers at once, which halves the cost of a crop. `check` would pass these unchanged too.
    """
    shapes = _ordinary(files)
    positions = np.flatnonzero(shapes["format"] == JPEG)
    shapes["format"][positions[_complained_of(pick(files, as_slice(positions) or positions.tolist()))]] = OTHER
    return shapes
