"""What the checks of all image formats share."""

from typing import NamedTuple

import numpy as np

from shardkit.errors import BadImage, Fault
from shardkit.runtime import machine
from shardkit.runtime.arrays import Array

# OTHER is for adopted shards: an image that `write` would have converted.
JPEG, PNG, RAW, OTHER = range(4)
FORMAT_NAMES = ("jpeg", "png", "raw", "other")
MAX_PIXELS = 200_000_000
MAX_STORED_PIXELS = 2**29 // 3  # the most that Pillow opens, and that TensorFlow decodes in colour
_MAX_SIDE = 10**6  # libpng's limit
_LARGE_BYTES = 100_000_000

Shape = tuple[int, int, int, int]  # format, height, width, channels
# The shapes of a block. One that is still to be found has the format OTHER.
SHAPE = np.dtype([("format", "u1"), ("height", "<u4"), ("width", "<u4"), ("channels", "u1")])
SHAPE_COLUMNS = SHAPE.names or ()
Size = tuple[int, int]  # height, width
Stored = tuple[bytes, Shape]
# What a check gives: the bytes that passed, which are the file's own unless it needed a lossless repair. With them
# comes their shape if the image is plain: one that every decoder shows alike, as it is. Any other is converted.
Checked = tuple[bytes, Shape | None]


class Picture(NamedTuple):
    """A decoded image, upright. With `indices`, the values and alpha are its palette, as an image one pixel high."""

    values: Array  # height x width x 1 or 3; of uint8 unless the image is deep
    alpha: Array | None = None  # of uint8
    indices: Array | None = None
    is_inverted: bool = False  # a deep image whose 0 is white


def check_pixels(height: int, width: int, channels: int) -> None:
    if height * width > (MAX_PIXELS if channels == 1 else MAX_STORED_PIXELS) or max(height, width) > _MAX_SIDE:
        raise BadImage(Fault.TOO_MANY_PIXELS)
    if not height or not width:
        raise BadImage(Fault.DAMAGED)


def check_memory(needed: int) -> None:
    """Raise `MemoryError` while we still can: a container that runs out of memory kills the process without a word."""
    if needed > _LARGE_BYTES and needed > machine.memory_at_hand():
        raise MemoryError


def is_out_of_memory(error: Exception) -> bool:
    # OpenCV, libjpeg, Pillow's codecs and the loader of shared libraries have errors of their own for it.
    signs = "insufficient memory", "out of memory", "std::bad_alloc", "failed to map segment"
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


def distinct_values(values: Array) -> Array:
    """Return the values that occur in a plane of 8-bit indices, in order."""
    # Most rows of a mask or a page add nothing to the row above, so only the pixels that differ from it are counted.
    changed = values[1:][values[1:] != values[:-1]]
    return np.flatnonzero(np.bincount(np.concatenate([values[0], changed])))
