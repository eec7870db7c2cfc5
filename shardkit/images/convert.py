"""Turn any other image into the upright, opaque, 8-bit pixels that a person sees."""

import io
import math
import warnings
from typing import TYPE_CHECKING

import cv2
import numpy as np

from shardkit.errors import BadImage, Fault
from shardkit.images import depth, exif, pixels, png
from shardkit.images.common import MAX_PIXELS, Picture, check_memory, check_pixels, distinct_values, is_out_of_memory
from shardkit.images.depth import WhiteLevel
from shardkit.runtime.arrays import Array

if TYPE_CHECKING:
    from PIL import Image

_TIFF_STARTS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_ZERO_IS_WHITE, _ZERO_IS_BLACK, _RGB = range(3)  # the photometric interpretations of a TIFF
_NO_ALPHA, _PREMULTIPLIED_ALPHA = 0, 1  # the meanings of a further sample
_COPIES = 4  # of the samples, at the peak of a conversion
_LIGHT_INK = 200


def _upright(samples: Array, orientation: object) -> Array:
    if orientation in (5, 6, 7, 8):
        samples = samples.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        samples = samples[:, ::-1]
    if orientation in (3, 4, 7, 8):
        samples = samples[::-1]
    return samples


def _opacity(alpha: Array) -> Array:
    """Return 8-bit alpha. Programs that keep 12-bit values in a 16-bit file do the same with their alpha."""
    level = depth.least_white(alpha)
    return depth.to_8_bits(alpha, level if 0 < level < depth.NO_LEVEL else max(1, float(alpha.max())))


def _from_deep_png(contents: png.Contents) -> Picture:
    has_colour, has_alpha = contents.colour in (png.RGB, png.RGBA), contents.colour in (png.GREY_ALPHA, png.RGBA)
    check_memory(_COPIES * 2 * contents.height * contents.width * (4 if has_alpha else 3 if has_colour else 1))
    samples = _upright(np.atleast_3d(pixels.png_samples(contents)), contents.read_exif().orientation)
    values = samples[:, :, 2::-1] if has_colour else samples[:, :, :1]  # OpenCV gives BGR
    if has_alpha:
        return Picture(values, _opacity(samples[:, :, 3]))
    if transparent_colour := contents.body(b"tRNS"):
        is_opaque = (values != np.frombuffer(transparent_colour, ">u2")).any(axis=2)
        return Picture(values, is_opaque * np.uint8(255))
    return Picture(values)


def _from_deep_tiff(data: bytes) -> Picture | None:
    import tifffile

    try:
        page = tifffile.TiffFile(io.BytesIO(data)).pages.first
        if page.bitspersample <= 8 or page.photometric not in (_ZERO_IS_WHITE, _ZERO_IS_BLACK, _RGB):
            return None
    except Exception:  # Pillow may still read it, and else says what is wrong
        return None
    channels = 3 if page.photometric == _RGB else 1
    is_picture = page.samplesperpixel in (channels, channels + 1) and page.imagedepth == 1
    if not is_picture or page.dtype is None or page.dtype.kind not in "uif":
        raise BadImage(Fault.NOT_AN_IMAGE)
    check_pixels(page.imagelength, page.imagewidth, channels)
    if math.prod(page.chunks) > 4 * MAX_PIXELS:  # a tile may claim to be larger than its image
        raise BadImage(Fault.TOO_MANY_PIXELS)
    ends = [start + size for start, size in zip(page.dataoffsets, page.databytecounts, strict=True)]
    if len(ends) < math.prod(page.chunked) or max(ends) > len(data):  # tifffile would fill the gap with zeros
        raise BadImage(Fault.TRUNCATED)
    check_memory(_COPIES * page.nbytes)
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # planes x height x width x interleaved samples
    samples = np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)
    samples = _upright(np.nan_to_num(samples, copy=False), page.tags.valueof("Orientation", exif.UPRIGHT))
    values, alpha = samples[:, :, :channels], None
    if page.samplesperpixel > channels and page.extrasamples != (_NO_ALPHA,):
        alpha = _opacity(samples[:, :, channels])
        if page.extrasamples == (_PREMULTIPLIED_ALPHA,):
            straight = values * (np.float32(255) / alpha.clip(min=1))[:, :, None]
            values = straight.clip(max=float(samples.max())).astype(values.dtype)
    return Picture(values, alpha, is_inverted=page.tags.valueof("PhotometricInterpretation") == _ZERO_IS_WHITE)


def read_deep(data: bytes) -> Picture | None:
    """Decode a checked PNG or a TIFF's first page, or raise `BadImage`. Return None for any file that is not deep.

    Pillow would keep only the top 8 bits of a colour.
    """
    if data.startswith(png.SIGNATURE):
        return _from_deep_png(png.parse(data)) if png.is_deep(data) else None
    if not data.startswith(_TIFF_STARTS):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return _from_deep_tiff(data)
    except Exception as error:  # tifffile and its codecs have no one type for bad data
        if isinstance(error, BadImage | ImportError) or is_out_of_memory(error):
            raise
        raise BadImage(Fault.DAMAGED) from None


def palette_indices(contents: png.Contents) -> Array:
    """Return the samples of a checked PNG that has one of up to 8 bits for each pixel, and is not interlaced."""
    rows = png.rows_of(contents)
    packed = rows[:, 1:]
    if rows[:, 0].any():  # the filters work on whole bytes, so they are those of an 8-bit grey image
        packed = pixels.png_samples(contents._replace(width=packed.shape[1], bits=8, colour=png.GREY))
    if contents.bits == 8:
        return packed
    shifts = range(8 - contents.bits, -1, -contents.bits)
    planes = [packed >> shift & (1 << contents.bits) - 1 for shift in shifts]
    return cv2.merge(planes).reshape(contents.height, -1)[:, : contents.width]


def _from_png(data: bytes) -> Picture | None:
    """Decode the common kinds of PNG, several times as fast as by way of Pillow. Return None for the rest."""
    contents = png.parse(data)
    if contents.interlaced or contents.body(b"eXIf"):
        return None
    count, transparency = contents.height * contents.width, contents.body(b"tRNS")
    if contents.colour == png.PALETTE:
        check_memory(6 * count)
        colours = np.frombuffer((contents.body(b"PLTE") or b"").ljust(3 * 256, b"\0"), np.uint8).reshape(1, 256, 3)
        alpha = np.frombuffer(transparency[:256].ljust(256, b"\xff"), np.uint8)[None] if transparency else None
        return Picture(colours, alpha, palette_indices(contents))
    if transparency:
        return None
    if contents.colour in (png.GREY, png.RGB):
        check_memory(2 * count)
        return Picture(pixels.decode_png(contents))
    check_memory(14 * count)
    bgra = pixels.png_samples(contents)
    values = cv2.cvtColor(bgra, cv2.COLOR_BGRA2RGB) if contents.colour == png.RGBA else bgra[:, :, :1].copy()
    return Picture(values, cv2.extractChannel(bgra, 3))


def deep_colours(data: bytes, shown: Array, largest: int) -> Array:
    """Return the samples of a deep colour PNM or JPEG 2000, of which Pillow has shown the top 8 bits."""
    check_memory(6 * shown.size)
    values = pixels.with_opencv(data, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR_RGB)
    is_same = values.dtype == np.uint16 and values.shape == shown.shape
    if not is_same or cv2.absdiff(depth.to_8_bits(values, largest), shown).max() > 1:
        raise BadImage(Fault.NOT_AN_IMAGE)  # a layout that OpenCV does not know
    return values


def _from_pillow(data: bytes, image: Image.Image) -> Picture:
    from shardkit.images import pillow

    largest = pillow.largest_value(data, image)
    # A PNM's maximum or a JPEG 2000's precision says what white is, unless it is the container's own.
    says_white = image.format in ("PPM", "JPEG2000") and largest < depth.FULL_RANGE and image.mode != "F"
    if image.mode[0] in "IF":
        values = np.nan_to_num(np.asarray(image))
        return Picture((depth.to_8_bits(values, depth.FULL_RANGE) if says_white else values)[:, :, None])
    alpha, mode = None, "L" if pillow.is_grey(image) else "RGB"
    is_deep = largest > 255 and not says_white and image.mode in ("RGB", "RGBA")
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        alpha = np.asarray(image.getchannel("A"))
    values = np.array(image if image.mode == mode else image.convert(mode)).reshape(image.height, image.width, -1)
    return Picture(deep_colours(data, values, largest) if is_deep else values, alpha)


def read(data: bytes) -> Picture:
    """Decode the first frame of a file that has been through its format's check, or raise `BadImage`."""
    if picture := read_deep(data):
        return picture
    if data.startswith(png.SIGNATURE) and (picture := _from_png(data)):
        return picture
    from shardkit.images import pillow

    image = pillow.load(data)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _from_pillow(data, image)
    except ValueError:  # a colour space that Pillow cannot convert
        raise BadImage(Fault.NOT_AN_IMAGE) from None


def _has_light_ink(values: Array, alpha: Array) -> bool:
    ink = pixels.with_channels(values, 1)[:, :, 0][alpha >= 128]
    return 0 < ink.size < alpha.size and bool(ink.min() >= _LIGHT_INK)


def _flattened(values: Array, alpha: Array, indices: Array | None) -> Array:
    """Lay a transparent image on white; or on black if all of its ink is light and would vanish."""
    shown = slice(None) if indices is None else distinct_values(indices)
    opacity = pixels.with_channels(alpha[:, :, None], values.shape[2])
    if _has_light_ink(np.ascontiguousarray(values[:, shown]), alpha[:, shown]):
        return cv2.multiply(values, opacity, scale=1 / 255).reshape(values.shape)
    return np.invert(cv2.multiply(np.invert(values), opacity, scale=1 / 255)).reshape(values.shape)


def _painted(indices: Array, palette: Array) -> Array:
    if (palette == palette[:, :, :1]).all():  # as of a scan or a rendered page, and three times as fast
        return pixels.with_channels(cv2.LUT(indices, palette[:, :, 0].copy())[:, :, None], palette.shape[2])
    return cv2.LUT(cv2.cvtColor(indices, cv2.COLOR_GRAY2RGB), palette)


def visible_pixels(picture: Picture, white: WhiteLevel, channels: int | None = None) -> Array:
    """Return height x width x channels, which by default are the picture's own."""
    values, alpha, indices, is_inverted = picture
    if values.dtype != np.uint8:
        values = white.apply(values)
    if is_inverted:
        values = np.invert(values)
    if alpha is not None and alpha.min() < 255:
        values = _flattened(values, alpha, indices)
    values = pixels.with_channels(values, channels or values.shape[2])
    return values if indices is None else _painted(indices, values)
