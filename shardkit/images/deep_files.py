"""Decode PNGs and TIFFs of more than 8 bits a sample, with all their bits. Pillow keeps only the top 8 of a colour."""

import io
import math
import warnings

import numpy as np

from shardkit.errors import BadImage, Fault
from shardkit.images import depth, exif, pixels, png
from shardkit.images.common import MAX_PIXELS, Picture, check_memory, check_pixels, is_out_of_memory
from shardkit.runtime.arrays import Array

_TIFF_STARTS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
ZERO_IS_WHITE, _ZERO_IS_BLACK, _RGB = range(3)  # the photometric interpretations of a TIFF
_NO_ALPHA, _PREMULTIPLIED_ALPHA = 0, 1  # the meanings of a further sample
_COPIES = 4  # of the samples, at the peak of a conversion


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


def _from_png(contents: png.Contents) -> Picture:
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


def _from_tiff(data: bytes) -> Picture | None:
    import tifffile

    try:
        page = tifffile.TiffFile(io.BytesIO(data)).pages.first
        if page.bitspersample <= 8 or page.photometric not in (ZERO_IS_WHITE, _ZERO_IS_BLACK, _RGB):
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
    return Picture(values, alpha, is_inverted=page.tags.valueof("PhotometricInterpretation") == ZERO_IS_WHITE)


def read(data: bytes) -> Picture | None:
    """Decode a checked PNG or a TIFF's first page, or raise `BadImage`. Return None for any file that is not deep."""
    if data.startswith(png.SIGNATURE):
        return _from_png(png.parse(data)) if png.is_deep(data) else None
    if not data.startswith(_TIFF_STARTS):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return _from_tiff(data)
    except Exception as error:  # tifffile and its codecs have no one type for bad data
        if isinstance(error, BadImage | ImportError) or is_out_of_memory(error):
            raise
        raise BadImage(Fault.DAMAGED) from None
