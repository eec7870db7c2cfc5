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
from shardkit.images import png
from shardkit.images.common import MAX_PIXELS, check_memory, check_pixels, is_out_of_memory

# Named, because Pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_CODEC_BYTES = 32  # a pixel; more than any codec needs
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


def has_inverted(image: Image.Image) -> bool:
    """Say whether Pillow has inverted a grey image's samples, because its file takes 0 for white."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return False
    return bool(image.tag_v2.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION, 0) == 0)


def _webp_pixels(data: bytes) -> int:
    """Pillow takes a WebP's memory as it opens the file, before it has told the size."""
    if data.startswith(b"VP8X", 12):
        return (1 + int.from_bytes(data[24:27], "little")) * (1 + int.from_bytes(data[27:30], "little"))
    if data.startswith(b"VP8L", 12):
        sides = int.from_bytes(data[21:25], "little")
        return (1 + sides % 2**14) * (1 + (sides >> 14) % 2**14)
    if data.startswith(b"VP8 ", 12):
        return (int.from_bytes(data[26:28], "little") % 2**14) * (int.from_bytes(data[28:30], "little") % 2**14)
    return 0


def load(data: bytes) -> Image.Image:
    """Return the first frame upright, or raise `BadImage`."""
    Image.init()
    if (pixel_count := _webp_pixels(data)) > MAX_PIXELS:
        raise BadImage(Fault.TOO_MANY_PIXELS)
    try:
        with _own_settings(), warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
            check_pixels(image.height, image.width, 1 if is_grey(image) else 3)
            pixel_count = image.height * image.width
            check_memory(pixel_count * (3 if image.mode in ("1", "L") else 14))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
        return image
    except BadImage, MemoryError:
        raise
    except UnidentifiedImageError:
        raise BadImage(Fault.NOT_AN_IMAGE) from None
    except Image.DecompressionBombError:
        raise BadImage(Fault.TOO_MANY_PIXELS) from None
    except Exception as error:  # Pillow has no one type for bad data
        if is_out_of_memory(error):
            raise MemoryError from None
        if "truncated" in str(error).lower():
            raise BadImage(Fault.TRUNCATED) from None
        check_memory(_CODEC_BYTES * pixel_count)  # some codecs report a lack of memory as damage
        raise BadImage(Fault.DAMAGED) from None


def largest_value(data: bytes, image: Image.Image) -> int:
    """Return the largest value that a file's samples can have. Pillow hides it: it stretches some, and cuts others."""
    if image.mode == "1":
        return 1
    if image.format == "PPM" and (header := _PNM_MAXIMUM.match(data)):
        return int(header[1])
    bits = 8
    if image.format == "PNG":
        bits = data[png.BITS_AT]
    elif isinstance(image, TiffImagePlugin.TiffImageFile):
        bits = max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (8,)))
    elif image.format == "JPEG2000":
        bits = max(8, 1 + (data[data.find(b"\xff\x4f\xff\x51") + 42] & 127))  # of the first component
    return (1 << bits) - 1
