"""Check a batch of ordinary JPEGs with no Python for each file, which halves the cost of checking a crop.

A JPEG is ordinary if it has one baseline scan, and before it nothing but a JFIF segment, comments,
tables and the frame. NumPy steps through the headers of all files at once. This only ever clears
a file: whatever it does not clear goes to `jpeg.check`, which would pass these unchanged too.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import repeat

import numpy as np
import simplejpeg

from shardkit.images import jpeg
from shardkit.images.common import JPEG, OTHER, SHAPE
from shardkit.runtime.arrays import Array, bounds, lengths, pick

_START_OF_IMAGE, _FRAME, _SCAN, _APP0 = 0xFFD8, 0xFF00 | jpeg.BASELINE, 0xFF00 | jpeg.SCAN, 0xFF00 | jpeg.APP0
_HUFFMAN_TABLE, _QUANTISATION_TABLE, _RESTART_INTERVAL, _COMMENT = 0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE
_IS_ORDINARY = np.zeros(1 << 16, bool)  # of each two bytes, as the marker of a segment before the scan
_IS_ORDINARY[[_FRAME, _HUFFMAN_TABLE, _QUANTISATION_TABLE, _RESTART_INTERVAL, _COMMENT]] = True
_MOST_SEGMENTS = 16
_MOST_PIXELS = 50_000_000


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
    has_jfif = (markers == _APP0) & (sizes == jpeg.JFIF_LENGTH)
    at = starts + np.where(has_jfif, 4 + jpeg.JFIF_LENGTH, 2)  # each file's next segment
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
    decodings = map(len, map(simplejpeg.decode_jpeg, files, *map(repeat, jpeg.CHECK_OPTIONS)))
    done: list[int] = []
    failed: list[int] = []
    while True:
        with suppress(ValueError, MemoryError):
            done.extend(decodings)
            return failed
        failed.append(len(done) + len(failed))


def cleared(files: Sequence[bytes]) -> Array:
    """Return the shape of each file that is a sound, ordinary JPEG. Any other gets the format OTHER."""
    shapes = _ordinary(files)
    positions = np.flatnonzero(shapes["format"] == JPEG)
    shapes["format"][positions[_complained_of(pick(files, positions.tolist()))]] = OTHER
    return shapes
