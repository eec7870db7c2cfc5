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
from shardkit.images.common import JPEG, Shape

_START_OF_IMAGE, _HUFFMAN_TABLE, _QUANTISATION_TABLE, _RESTART_INTERVAL = 0xFFD8, 0xC4, 0xDB, 0xDD
_MOST_SEGMENTS = 16
_MOST_PIXELS = 50_000_000

_ODD, _PASS, _JFIF, _FRAME, _SCAN = range(5)
_ROLES = np.full(1 << 16, _ODD, np.uint8)  # of each two bytes, as a marker
_ROLES[0xFF00:][[_HUFFMAN_TABLE, _QUANTISATION_TABLE, _RESTART_INTERVAL, jpeg.COMMENT]] = _PASS
_ROLES[0xFF00:][[jpeg.APP0, jpeg.BASELINE, jpeg.SCAN]] = _JFIF, _FRAME, _SCAN


def _ordinary(files: Sequence[bytes]) -> tuple[Array, Array, Array, Array]:
    """Return the positions of the files whose header is ordinary, and their heights, widths and channels."""
    joined, edges = b"".join([*files, bytes(16)]), bounds(lengths(files))
    byte_at = np.frombuffer(joined, np.uint8)
    word_at = np.ndarray(len(joined) - 1, ">u2", joined, strides=1)
    starts, ends = edges[:-1], edges[1:]
    at = starts + 2  # each file's next segment
    frames = np.zeros(len(files), np.int64)
    is_walking = word_at[starts] == _START_OF_IMAGE
    for _ in range(_MOST_SEGMENTS):
        roles, sizes = _ROLES[word_at[at]], word_at[at + 2]
        np.copyto(frames, at, where=is_walking & (roles == _FRAME))
        is_walking &= (roles == _PASS) | (roles == _FRAME) | ((roles == _JFIF) & (sizes == jpeg.JFIF_LENGTH))
        is_walking &= (sizes >= 2) & (at + sizes + 2 < ends)
        if not is_walking.any():
            break
        np.copyto(at, at + sizes + 2, where=is_walking)
    heights, widths, channels = word_at[frames + 5].astype(np.int64), word_at[frames + 7], byte_at[frames + 9]
    is_ordinary = (frames > 0) & (_ROLES[word_at[at]] == _SCAN) & (byte_at[at + 4] == channels)
    is_ordinary &= (byte_at[frames + 4] == 8) & ((channels == 1) | (channels == 3)) & (heights * widths <= _MOST_PIXELS)
    positions = np.flatnonzero(is_ordinary)
    return positions, heights[positions], widths[positions], channels[positions]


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


def cleared(files: Sequence[bytes]) -> list[Shape | None]:
    """Return the shape of each file that is a sound, ordinary JPEG, and None for any other."""
    positions, heights, widths, channels = (column.tolist() for column in _ordinary(files))
    shapes: dict[int, Shape] = dict(zip(positions, zip(repeat(JPEG), heights, widths, channels), strict=True))
    for at in _complained_of(pick(files, positions)):
        del shapes[positions[at]]
    return list(map(shapes.get, range(len(files))))
