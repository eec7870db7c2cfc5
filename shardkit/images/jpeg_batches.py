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

from shardkit.arrays import Array, bounds, lengths, pick
from shardkit.images import jpeg
from shardkit.images.common import JPEG, OTHER, SHAPE

_START_OF_IMAGE, _HUFFMAN_TABLE, _QUANTISATION_TABLE, _RESTART_INTERVAL = 0xFFD8, 0xC4, 0xDB, 0xDD
_MOST_SEGMENTS = 16
_MOST_PIXELS = 50_000_000

_ODD, _PASS, _JFIF, _FRAME, _SCAN = range(5)
_ROLES = np.full(1 << 16, _ODD, np.uint8)  # of each two bytes, as a marker
_ROLES[0xFF00:][[_HUFFMAN_TABLE, _QUANTISATION_TABLE, _RESTART_INTERVAL, jpeg.COMMENT]] = _PASS
_ROLES[0xFF00:][[jpeg.APP0, jpeg.BASELINE, jpeg.SCAN]] = _JFIF, _FRAME, _SCAN
# The lengths with which a segment of each role is stepped over.
_LEAST_LENGTH = np.array([1, 2, jpeg.JFIF_LENGTH, 2, 1])
_MOST_LENGTH = np.array([0, 0xFFFF, jpeg.JFIF_LENGTH, 0xFFFF, 0])


def _ordinary(files: Sequence[bytes]) -> Array:
    """Return the shapes of the files whose header is ordinary."""
    joined, edges = b"".join([*files, bytes(16)]), bounds(lengths(files))
    four_bytes_at = np.ndarray(len(joined) - 3, "V4", joined, strides=1)

    def words(places: Array) -> Array:
        """Return two big-endian numbers of 16 bits from each place."""
        pairs: Array = four_bytes_at[places].view(">u2").astype(np.int64).reshape(-1, 2).T
        return pairs

    starts, ends = edges[:-1], edges[1:]
    at = np.where(words(starts)[0] == _START_OF_IMAGE, starts + 2, edges[-1])  # each file's next segment
    frames = np.zeros(len(files), np.int64)
    for _ in range(_MOST_SEGMENTS):
        markers, sizes = words(at)
        roles, following = _ROLES[markers], at + sizes + 2
        moves_on = (_LEAST_LENGTH[roles] <= sizes) & (sizes <= _MOST_LENGTH[roles]) & (following < ends)
        if not moves_on.any():
            break
        frames = np.where(roles == _FRAME, at, frames)
        at = np.where(moves_on, following, at)
    heights, widths = words(frames + 5)
    byte_at = np.frombuffer(joined, np.uint8)
    bits, channels, scanned_channels = byte_at[frames + 4], byte_at[frames + 9], byte_at[at + 4]
    is_ordinary = (frames > 0) & (_ROLES[words(at)[0]] == _SCAN) & (scanned_channels == channels)
    is_ordinary &= (bits == 8) & ((channels == 1) | (channels == 3)) & (heights * widths <= _MOST_PIXELS)
    shapes = np.empty(len(files), SHAPE)
    shapes["format"] = np.where(is_ordinary, JPEG, OTHER)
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
