"""Decode, resize and encode plain images. The writer and the loaders get their pixels here."""

import cv2
import numpy as np
import simplejpeg

from shardkit.errors import BadImage, Fault
from shardkit.images import depth, png
from shardkit.images.checking import check
from shardkit.images.common import JPEG, PNG, RAW, Stored
from shardkit.images.depth import WhiteLevel
from shardkit.runtime.arrays import Array

_JPEG_MAX_SIDE = 65500
_MOST_TO_INFLATE = 16_000_000  # bytes, of which there are three copies for a moment


def with_channels(pixels: Array, channels: int) -> Array:
    if pixels.shape[2] == channels:
        return pixels
    if channels == 3:
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[:, :, None]


def with_opencv(data: bytes, flags: int = cv2.IMREAD_UNCHANGED) -> Array:
    decoded = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if decoded is None:
        raise BadImage(Fault.DAMAGED)
    return decoded


def png_samples(contents: png.Contents) -> Array:
    """Return a PNG that has no palette as OpenCV does: grey, BGR or BGRA.

    OpenCV's own zlib is slow. Inflating for it saves a tenth on real crops, and over half on pages.
    """
    if contents.height * contents.stride(contents.width) > _MOST_TO_INFLATE:
        return with_opencv(png.build(contents._replace(extras=[])))
    return with_opencv(png.uncompressed(contents))


def decode_png(contents: png.Contents) -> Array:
    """Return a grey or RGB PNG with its own channels."""
    decoded = png_samples(contents)
    return decoded[:, :, None] if decoded.ndim == 2 else cv2.cvtColor(decoded, cv2.COLOR_BGR2RGB)


def _own_white_level(values: Array) -> float:
    """Return the level of a deep image in adopted shards whose index names none. Format version 1 allows that."""
    highest = float(values.max())
    if values.dtype.kind == "f":
        return 1 if highest <= 2 else max(255, highest)
    return 255 if highest <= 255 else max(depth.FULL_RANGE, highest)


def _decode_other(data: bytes, channels: int, white_level: float | None) -> Array:
    from shardkit.images import convert

    picture = convert.read(check(data)[0])
    if white_level is None and picture.values.dtype != np.uint8:
        white_level = _own_white_level(picture.values)
    return convert.visible_pixels(picture, WhiteLevel(white_level, is_given=True), channels)


def decode(
    data: bytes, image_format: int, height: int, width: int, channels: int, white_level: float | None = None
) -> Array:
    """Return a stored image as height x width x channels, grey or RGB. Raw pixels come read-only."""
    try:
        if image_format == JPEG:
            pixels: Array = simplejpeg.decode_jpeg(data, "GRAY" if channels == 1 else "RGB", strict=False)
            return pixels
        if image_format == PNG:
            return with_channels(decode_png(png.parse(data)), channels)
    except ValueError, cv2.error:
        # Adopted shards, and those that an earlier check let through, hold files as they were before any repair.
        repaired, _ = check(data)
        if repaired == data:
            raise
        return decode(repaired, image_format, height, width, channels)
    if image_format == RAW:
        return with_channels(np.frombuffer(data, np.uint8).reshape(height, width, -1), channels)
    return _decode_other(data, channels, white_level)


def scaled_width(height: Array | int, width: Array | int, target_height: int) -> Array:
    """Return the width that keeps the aspect ratio at another height."""
    widths = (2 * np.asarray(width, np.int64) * target_height + height) // (2 * np.asarray(height, np.int64))
    at_least_one: Array = np.maximum(widths, 1)
    return at_least_one


def resize_into(pixels: Array, target: Array) -> None:
    """Resize bilinearly into `target`. A side that shrinks over threefold is halved first, so that strokes survive."""
    height, width = pixels.shape[:2]
    rows, columns = target.shape[:2]
    if height == rows and width == columns:
        target[...] = pixels
        return
    while height > 3 * rows or width > 3 * columns:
        height = (height + 1) // 2 if height > 3 * rows else height
        width = (width + 1) // 2 if width > 3 * columns else width
        pixels = cv2.resize(pixels, (width, height))
    cv2.resize(pixels, (columns, rows), target)


def split_into(pixels: Array, planes: Array) -> None:
    """Copy height x width x channels into channels x height x width."""
    cv2.split(pixels, list(planes))


def encode(pixels: Array, image_format: int) -> Stored:
    height, width, channels = pixels.shape
    if image_format == RAW:
        return pixels.tobytes(), (RAW, height, width, channels)
    if image_format == JPEG and max(height, width) <= _JPEG_MAX_SIDE:
        space, sampling = ("GRAY", "Gray") if channels == 1 else ("RGB", "444")
        data = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 95, space, sampling, False)
        return data, (JPEG, height, width, channels)
    return png.encode(pixels), (PNG, height, width, channels)
