"""A batch's image array, and the ways to fill it."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from shardkit.arrays import Array
from shardkit.images import masks, pixels
from shardkit.images.common import RAW
from shardkit.reading.geometry import Geometry

Allocate = Callable[[tuple[int, ...], Any], Array]


class Canvas:
    """Images are resized straight into their place, and padded on the right with zeros."""

    def __init__(
        self, geometry: Geometry, heights: Array, widths: Array, kind: Any, channels_first: bool, allocate: Allocate
    ) -> None:
        self.widths = geometry.widths(heights, widths)
        count, channels = len(widths), geometry.channels
        self._shape = height, width, _ = geometry.height(heights), int(self.widths.max()), channels
        self.batch = allocate((count, channels, height, width) if channels_first else (count, *self._shape), kind)
        self._is_planar = channels_first and channels > 1
        self._is_padded = self.widths.min() < width
        if self._is_padded:
            self.batch.fill(0)

    def draw(self, images: Iterable[Array]) -> None:
        widths = self.widths.tolist()
        if not self._is_planar:
            places = self.batch.reshape(-1, *self._shape)
            for at, image in enumerate(images):
                pixels.resize_into(image, places[at, :, : widths[at]] if self._is_padded else places[at])
            return
        scratch = np.empty(self._shape, self.batch.dtype)
        for at, image in enumerate(images):
            if image.shape[:2] != (len(scratch), widths[at]):
                pixels.resize_into(image, image := scratch[:, : widths[at]])
            pixels.split_into(image, self.batch[at, :, :, : widths[at]])

    def masks(self, sources: Iterable[Array]) -> Array:
        """Return the images' masks, resized and padded as they are."""
        height, width, _ = self._shape
        batch = np.zeros((len(self.widths), height, width), np.uint8)
        for place, mask, own in zip(batch, sources, self.widths.tolist(), strict=True):
            place[:, :own] = masks.resized(mask, height, own)
        return batch

    def copy_raw(self, files: list[bytes], entries: Array) -> bool:
        """Copy raw images straight in, if all of them are stored just as the batch has them. Say whether they were."""
        height, width, channels = self._shape
        fitting = {"format": RAW, "height": height, "width": width, "channels": channels}
        if self._is_planar or not all((entries[name] == value).all() for name, value in fitting.items()):
            return False
        memory, size = self.batch.data.cast("B"), len(files[0])
        for start, data in zip(range(0, len(memory), size), files, strict=True):
            memory[start : start + size] = data
        return True
