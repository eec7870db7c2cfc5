"""Decode, resize and encode plain images. The writer and the loaders get their pixels here."""

import cv2
import numpy as np
import simplejpeg

from shardkit.arrays import Array
from shardkit.errors import BadImage, Fault
from shardkit.images import jpeg
from shardkit.images.common import JPEG, OTHER, PNG, RAW, Stored

_JPEG_MAX_SIDE = 65500


def with_channels(pixels: Array, channels: int) -> Array:
    if pixels.shape[2] == channels:
        return pixels
    if channels == 3:
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[:, :, None]


def decode(data: bytes, form: int, height: int, width: int, channels: int) -> Array:
    """Return a checked image as height x width x channels, grey or RGB. Raw pixels come read-only.

    An image of the format OTHER may be unchecked, and with 0 channels it keeps its own.
    """
    if form == JPEG:
        space = "GRAY" if channels == 1 else "RGB"
        try:
            pixels: Array = simplejpeg.decode_jpeg(data, space, strict=False)
        except ValueError:  # it is strict about the header all the same
            if (header := jpeg.walk(data)) is None:
                raise BadImage(Fault.DAMAGED) from None
            pixels = simplejpeg.decode_jpeg(jpeg.tidied(data, header), space, strict=False)
        return pixels
    if form == RAW:
        return with_channels(np.frombuffer(data, np.uint8).reshape(height, width, -1), channels)
    if form == OTHER:
        from shardkit.images.convert import visible_pixels

        visible = visible_pixels(data)
        return with_channels(visible, channels or visible.shape[2])
    decoded = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if decoded is None:
        raise BadImage(Fault.DAMAGED)
    return with_channels(
        decoded[:, :, None] if decoded.ndim == 2 else cv2.cvtColor(decoded, cv2.COLOR_BGR2RGB), channels
    )


def scaled_width(height: Array | int, width: Array | int, target_height: int) -> Array:
    """Return the width that keeps the aspect ratio at another height."""
    widths: Array = (2 * np.asarray(width, np.int64) * target_height + height) // (2 * np.asarray(height, np.int64))
    return widths.clip(min=1)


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


def resize_each_into(crops: Array, batch: Array, positions: list[int]) -> None:
    """Do as `resize_into` does for grey crops of one size, each into its place in a batch."""
    _, height, width = crops.shape
    _, rows, columns = batch.shape
    if (height, width) == (rows, columns):
        batch[positions] = crops
        return
    together = len(crops) // 4 * 4 if height == rows and len(crops) >= 8 else 0
    if together:
        # No row mixes with another, so the crops can be one tall image; and OpenCV is fastest on four channels.
        resized = np.empty((together // 4 * rows, columns, 4), np.uint8)
        resize_into(cv2.merge(list(np.ascontiguousarray(crops[:together]).reshape(4, -1, width))), resized)
        planes = np.empty((4, *resized.shape[:2]), np.uint8)
        split_into(resized, planes)
        batch[positions[:together]] = planes.reshape(together, rows, columns)
    for crop, position in zip(crops[together:], positions[together:], strict=True):
        resize_into(crop, batch[position])


def split_into(pixels: Array, planes: Array) -> None:
    """Copy height x width x channels into channels x height x width."""
    cv2.split(pixels, list(planes))


def encode(pixels: Array, form: int) -> Stored:
    height, width, channels = pixels.shape
    if form == RAW:
        return pixels.tobytes(), (RAW, height, width, channels)
    if form == JPEG and max(height, width) <= _JPEG_MAX_SIDE:
        space, sampling = ("GRAY", "Gray") if channels == 1 else ("RGB", "444")
        data = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 95, space, sampling, False)
        return data, (JPEG, height, width, channels)
    _, packed = cv2.imencode(".png", pixels if channels == 1 else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
    return packed.tobytes(), (PNG, height, width, channels)
