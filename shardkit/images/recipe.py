"""Turn an image file into the bytes that are stored."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardkit.errors import BadImage, Fault
from shardkit.images import jpeg, jpeg_batches
from shardkit.images.checking import check, fault_of
from shardkit.images.common import (
    FORMAT_NAMES,
    JPEG,
    MAX_STORED_PIXELS,
    OTHER,
    PNG,
    RAW,
    Shape,
    Size,
    Stored,
    check_memory,
    check_pixels,
)
from shardkit.images.depth import WhiteLevel
from shardkit.images.mask_rule import MaskRule
from shardkit.runtime.arrays import Array


@dataclass(frozen=True)
class Recipe:
    """How images are stored."""

    size: tuple[int, int | None] | None = None
    channels: int | None = None
    store: str = "original"
    mask_rule: MaskRule = field(default_factory=MaskRule)
    white: WhiteLevel = field(default_factory=WhiteLevel)

    def keeps(self, image_format: Any, height: Any, width: Any, channels: Any) -> Any:
        """Say whether a checked image of this shape is stored as it is. It takes numbers, or columns of them."""
        if self.store == "original":
            is_kept = (image_format == JPEG) | (image_format == PNG)
        else:
            is_kept = image_format == FORMAT_NAMES.index(self.store)
        if self.channels:
            is_kept = is_kept & (channels == self.channels)
        if self.size:
            is_kept = is_kept & (height == self.size[0]) & (width == (self.size[1] or width))
        return is_kept & (height * width <= MAX_STORED_PIXELS)

    def apply(self, files: list[bytes]) -> Iterator[Stored | Fault]:
        """Yield each file as it is stored, or why it cannot be."""
        for data, shape in zip(files, jpeg_batches.cleared(files).tolist(), strict=True):
            try:
                yield self.make(data, shape)[0]
            except Exception as error:
                yield fault_of(error)

    def make(self, data: bytes, known: Shape) -> tuple[Stored, Size]:
        """Return a file as a plain JPEG, a plain PNG or raw pixels, and its upright size before any resizing.

        It is checked in full, unless its shape is `known` already. A plain file that fits keeps its bytes.
        """
        data, shape = check(data) if known[0] == OTHER else (data, known)
        if shape and self.keeps(*shape):
            return (data, shape), shape[1:3]
        from shardkit.images import convert, pixels

        if shape:
            image_format, height, width, channels = shape
            check_memory(height * width * channels)
            image = pixels.decode(data, image_format, height, width, self.channels or channels)
        else:
            image = convert.visible_pixels(convert.read(data), self.white, self.channels)
        if self.store != "original":
            image_format = FORMAT_NAMES.index(self.store)
        else:
            image_format = JPEG if data.startswith(jpeg.START) and not (shape and shape[0] == RAW) else PNG
        return pixels.encode(self._resized(image), image_format), (image.shape[0], image.shape[1])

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
