"""Turn any other image into the upright, opaque, 8-bit pixels that a person sees."""

import io
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from shardkit.arrays import Array
from shardkit.errors import BadImage, Fault
from shardkit.images.common import MAX_PIXELS, check_pixels

# Named, because Pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_GREY = ("1", "L", "LA", "La", "I", "F")


def _is_grey(image: Image.Image) -> bool:
    return image.mode.split(";")[0] in _GREY


def load(data: bytes) -> Image.Image:
    """Return the first frame upright, or raise `BadImage`."""
    Image.init()
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
            check_pixels(image.height, image.width, 1 if _is_grey(image) else 3)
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
        raise BadImage(Fault.TRUNCATED if "truncated" in str(error).lower() else Fault.DAMAGED) from None
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def _narrow(image: Image.Image) -> Image.Image:
    """Bring deep grey to 8 bits. Pillow's own conversion would clip it to white."""
    values = np.asarray(image)
    values = np.nan_to_num(values)
    top = float(values.max())
    if image.mode == "F" and top <= 2:
        levels = np.rint(values * 255)
    elif top < 256:  # 8-bit levels in a deeper file, which the high byte would turn black
        levels = values
    else:
        levels = values >> 8 if image.mode != "F" and top < 65536 else values * (255 / top)
    narrow = Image.fromarray(np.clip(levels, 0, 255).astype(np.uint8))
    if "transparency" in image.info:
        narrow.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return narrow


def _flatten(image: Image.Image, mode: str) -> Image.Image:
    """Lay a transparent image on white; or on black if all of its ink is light and would vanish."""
    image = image.convert("RGBA")
    alpha = image.getchannel("A")
    ink = np.asarray(image.convert("L"))[np.asarray(alpha) >= 128]
    is_light = 0 < ink.size < image.width * image.height and ink.min() >= 200
    ground = Image.new(mode, image.size, "black" if is_light else "white")
    ground.paste(image.convert(mode), mask=alpha)
    return ground


def visible_pixels(data: bytes) -> Array:
    """Return the first frame as height x width x (1 or 3), or raise `BadImage`."""
    with warnings.catch_warnings(action="ignore"):
        image = load(data)
        mode = "L" if _is_grey(image) else "RGB"
        if image.mode[0] in "IF":
            image = _narrow(image)
        try:
            image = _flatten(image, mode) if image.has_transparency_data else image.convert(mode)
        except ValueError:
            raise BadImage(Fault.NOT_AN_IMAGE) from None
    return np.array(image).reshape(image.height, image.width, -1)
