"""The one EXIF tag that changes what an image shows: its orientation."""

import struct
import warnings

UPRIGHT = 1
PREFIX = b"Exif\0\0"
_ORIENTATION, _SHORT = 0x0112, 3


def orientation(exif: bytes) -> int | None:
    """Return the orientation, from 1 to 8. Return None for EXIF data so odd that readers may differ on it."""
    from PIL import Image

    tags = Image.Exif()
    with warnings.catch_warnings(action="ignore"):
        try:
            tags.load(exif)
            value = tags.get(_ORIENTATION, UPRIGHT)
        except Exception:  # Pillow has no one type for bad data
            return None
    if not isinstance(value, int):
        return None
    return value if 1 <= value <= 8 else UPRIGHT


def holding(orientation: int) -> bytes:
    """Return EXIF data that says nothing else."""
    return b"MM\0*" + struct.pack(">IHHHIHHI", 8, 1, _ORIENTATION, _SHORT, 1, orientation, 0, 0)
