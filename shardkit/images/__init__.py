"""Images in, checked and plain images out. Only this package knows the codecs.

OpenCV and Pillow load on first need: plain crops that keep their bytes need neither.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardkit.arrays import Array
from shardkit.errors import BadImage, Fault
from shardkit.images import depth, jpeg, jpeg_batches, png
from shardkit.images.checking import check
from shardkit.images.common import (
    FORMAT_NAMES,
    JPEG,
    MAX_STORED_PIXELS,
    OTHER,
    PNG,
    RAW,
    Mask,
    Shape,
    Stored,
    check_memory,
    check_pixels,
    is_out_of_memory,
)
from shardkit.images.depth import WhiteLevel
from shardkit.images.mask_rule import MaskRule

# Raised whenever the check comes to refuse or repair files that it kept before. A copy then checks them again.
CHECK_VERSION = 2


def inspect(data: bytes) -> tuple[Shape, float]:
    """Check an image in full. Return the shape that it has upright, and its `least_white`, or 0 if it is not deep."""
    checked, shape = check(data)
    if shape:  # the loaders repair a file that needs it
        return shape, 0
    from shardkit.images import convert

    values, _, indices, _ = convert.read(checked)
    height, width = values.shape[:2] if indices is None else indices.shape
    return (OTHER, height, width, values.shape[2]), 0 if values.dtype == np.uint8 else depth.least_white(values)


def needed_level(data: bytes) -> float:
    """Return a file's `least_white`, or 0 if it is bad or not deep. JPEGs and other PNGs are not even decoded."""
    if data.startswith(jpeg.START) or (data.startswith(png.SIGNATURE) and not png.is_deep(data)):
        return 0
    try:
        return inspect(data)[1]
    except Exception as error:
        fault_of(error)  # the run itself reports it
        return 0


@dataclass(frozen=True)
class Recipe:
    """How images are stored."""

    size: tuple[int, int | None] | None = None
    channels: int | None = None
    store: str = "original"
    mask_rule: MaskRule = field(default_factory=MaskRule)
    white: WhiteLevel = field(default_factory=WhiteLevel)

    def keeps(self, form: Any, height: Any, width: Any, channels: Any) -> Any:
        """Say whether a checked image of this shape is stored as it is. It takes numbers, or columns of them."""
        is_kept = (form == JPEG) | (form == PNG) if self.store == "original" else form == FORMAT_NAMES.index(self.store)
        if self.channels:
            is_kept = is_kept & (channels == self.channels)
        if self.size:
            is_kept = is_kept & (height == self.size[0]) & (width == (self.size[1] or width))
        return is_kept & (height * width <= MAX_STORED_PIXELS)

    def apply(self, files: list[bytes], shapes: Array | None = None) -> Iterator[Stored | Fault]:
        """Check image files in full, and yield each as a plain JPEG, a plain PNG or raw pixels.

        A plain file that already fits keeps its bytes. `shapes` are given for files that were checked before.
        """
        for data, shape in zip(
            files, (jpeg_batches.cleared(files) if shapes is None else shapes).tolist(), strict=True
        ):
            try:
                yield self._make(data, shape)[0]
            except Exception as error:
                yield fault_of(error)

    def with_masks(
        self, files: list[bytes], shapes: Array, mask_files: list[bytes]
    ) -> Iterator[tuple[bytes, Shape, Mask] | Fault]:
        """As `apply`, for images that each have a mask."""
        from shardkit.images import masks

        for data, shape, mask in zip(files, shapes.tolist(), mask_files, strict=True):
            try:
                (image, stored), upright_size = self._make(data, shape)
                yield image, stored, masks.store(mask, self.mask_rule, upright_size, stored[1:3])
            except Exception as error:
                yield fault_of(error)

    def _make(self, data: bytes, known: Shape) -> tuple[Stored, tuple[int, int]]:
        """Return an image as it is stored, and its upright size before any resizing."""
        data, shape = check(data) if known[0] == OTHER else (data, known)
        if shape and self.keeps(*shape):
            return (data, shape), shape[1:3]
        from shardkit.images import convert, pixels

        if shape:
            form, height, width, channels = shape
            check_memory(height * width * channels)
            image = pixels.decode(data, form, height, width, self.channels or channels)
        else:
            image = convert.visible_pixels(convert.read(data), self.white, self.channels)
        if self.store != "original":
            form = FORMAT_NAMES.index(self.store)
        else:
            form = JPEG if data.startswith(jpeg.START) and not (shape and shape[0] == RAW) else PNG
        return pixels.encode(self._resized(image), form), (image.shape[0], image.shape[1])

    def _resized(self, image: Array) -> Array:
        from shardkit.images import pixels

        height, width, channels = image.shape
        if self.size:
            height, width = self.size[0], self.size[1] or int(pixels.scaled_width(height, width, self.size[0]))
            check_pixels(height, width, channels)
        if height * width > MAX_STORED_PIXELS:
            raise BadImage(Fault.TOO_MANY_PIXELS)
        if (height, width) == image.shape[:2]:
            return image
        resized = np.empty((height, width, channels), np.uint8)
        pixels.resize_into(image, resized)
        return resized


def fault_of(error: Exception) -> Fault:
    """Say why an image could not be stored. An error that is not the image's doing is raised again."""
    if isinstance(error, BadImage):
        return error.fault
    if is_out_of_memory(error):
        return Fault.OUT_OF_MEMORY
    raise error
