"""Decode any known format with Pillow, whatever the caller has set there."""

import io
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from PIL import BmpImagePlugin, GifImagePlugin, Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError

from shardkit.errors import BadImage, Fault
from shardkit.images.common import MAX_PIXELS, check_memory, check_pixels

# Named, because Pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_GREY = ("1", "L", "LA", "La", "I", "F")
_PNM_MAXIMUM = re.compile(rb"P[2356](?:(?:\s|#[^\r\n]*+)++([0-9]++)){3}")
# Pillow's settings are global. These are the ones that change what a file decodes to.
_SETTINGS: list[tuple[Any, str, object]] = [
    (Image, "MAX_IMAGE_PIXELS", MAX_PIXELS),
    (ImageFile, "LOAD_TRUNCATED_IMAGES", False),
    (BmpImagePlugin, "USE_RAW_ALPHA", False),
    (GifImagePlugin, "LOADING_STRATEGY", GifImagePlugin.LoadingStrategy.RGB_AFTER_FIRST),
    (TiffImagePlugin, "READ_LIBTIFF", False),
]
_lock = threading.Lock()
_callers_settings: list[list[object]] = []  # as each thread that is decoding found them; the first are the caller's


@contextmanager
def _own_settings() -> Iterator[None]:
    with _lock:
        _callers_settings.append([getattr(module, name, None) for module, name, _ in _SETTINGS])
        for module, name, value in _SETTINGS:
            setattr(module, name, value)
    try:
        yield
    finally:
        with _lock:
            for (module, name, _), before in zip(_SETTINGS, _callers_settings.pop(), strict=True):
                setattr(module, name, before)


def is_grey(image: Image.Image) -> bool:
    return image.mode.split(";")[0] in _GREY


def load(data: bytes) -> Image.Image:
    """Return the first frame upright, or raise `BadImage`."""
    Image.init()
    try:
        with _own_settings(), warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
            check_pixels(image.height, image.width, 1 if is_grey(image) else 3)
            check_memory(image.height * image.width * (2 if image.mode in ("1", "L") else 8))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
        return image
    except (BadImage, MemoryError):
        raise
    except UnidentifiedImageError:
        raise BadImage(Fault.NOT_AN_IMAGE) from None
    except Image.DecompressionBombError:
        raise BadImage(Fault.TOO_MANY_PIXELS) from None
    except Exception as error:  # Pillow has no one type for bad data
        message = str(error).lower()
        if "out of memory" in message:
            raise MemoryError from None
        raise BadImage(Fault.TRUNCATED if "truncated" in message else Fault.DAMAGED) from None


def largest_value(data: bytes, image: Image.Image) -> int:
    """Return the largest value that a file's samples can have. Pillow hides it: it stretches some, and cuts others."""
    if image.mode == "1":
        return 1
    if image.format == "PPM" and (header := _PNM_MAXIMUM.match(data)):
        return int(header[1])
    bits = 8
    if image.format == "PNG":
        bits = data[24]
    elif isinstance(image, TiffImagePlugin.TiffImageFile):
        bits = max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (8,)))
    elif image.format == "JPEG2000":
        bits = max(8, 1 + (data[data.find(b"\xff\x4f\xff\x51") + 42] & 127))  # of the first component
    return (1 << bits) - 1
