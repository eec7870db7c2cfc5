"""What the checks of all image formats share."""

import warnings
from typing import NamedTuple

from shardkit.errors import BadImage, Fault

# OTHER is for adopted shards: an image that `write` would have converted.
JPEG, PNG, RAW, OTHER = range(4)
FORMAT_NAMES = ("jpeg", "png", "raw", "other")
MAX_PIXELS = 200_000_000

Shape = tuple[int, int, int, int]  # format, height, width, channels
Stored = tuple[bytes, Shape]
# What a check finds. The shape is None unless the image is plain: one that every decoder shows alike, as it is.
Checked = Shape | None

_ORIENTATION = 0x0112


class Mask(NamedTuple):
    file: bytes
    values: bytes  # a bit for each of 256 values, set if a pixel has it


def check_pixels(height: int, width: int, channels: int) -> None:
    # TensorFlow decodes less than 2**29 bytes, and libpng a million pixels a side.
    if height * width > MAX_PIXELS or height * width * min(channels, 3) >= 2**29 or max(height, width) > 10**6:
        raise BadImage(Fault.TOO_MANY_PIXELS)
    if not height or not width:
        raise BadImage(Fault.DAMAGED)


def orientation(exif: bytes) -> int:
    """Return the EXIF orientation, from 1 to 8. Viewers take an unreadable one as upright."""
    from PIL import Image

    tags = Image.Exif()
    with warnings.catch_warnings(action="ignore"):
        try:
            tags.load(exif)
            value = tags.get(_ORIENTATION)
        except Exception:  # Pillow has no one type for bad data
            return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def is_upright(exif: bytes) -> bool:
    return orientation(exif) == 1
