"""The size that images have in a batch, and how they are put there."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.images import pixels
from shardkit.images.common import RAW
from shardkit.loading.failures import TooWide
from shardkit.runtime.arrays import Array
from shardkit.runtime.display import human_size

Allocate = Callable[[tuple[int, ...], Any], Array]  # as `np.empty`
# A batch is refused if it is this large only because one image is this many times as wide as the typical one.
_LARGE_BATCH_BYTES, _FAR_WIDER = 250_000_000, 20
_IMAGE_TYPES = np.dtype(np.uint8), np.dtype(np.float32)


@lru_cache(maxsize=4096)
def _scaled_width(height: int, width: int, target_height: int) -> int:
    return int(pixels.scaled_width(height, width, target_height))


@dataclass(frozen=True)
class Geometry:
    size: tuple[int, int | None] | None
    channels: int
    max_width: int | None = None
    padded_width: int | None = None
    pad_value: Any = 0  # a number, or one for each channel

    def __post_init__(self) -> None:
        if self.padded_width and not (self.size and self.size[1] is None):
            raise UsageError("padded_width goes with a size that keeps the aspect ratio, as in size=(32, None)")
        if self.padded_width and (self.max_width or 0) > self.padded_width:
            raise UsageError(f"max_width={self.max_width} is wider than padded_width={self.padded_width}")
        values = np.asarray(self.pad_value)
        if values.dtype.kind not in "iuf" or values.shape not in ((), (self.channels,)):
            raise UsageError(
                f"pad_value is a number, or one for each of {self.channels} channels; got {self.pad_value!r}"
            )

    @property
    def _widest(self) -> int:
        return self.max_width or self.padded_width or 2**31

    def widths(self, heights: Array, widths: Array) -> Array:
        """Return the width that each image has in a batch, before padding."""
        if self.size is None:
            return widths
        if self.size[1]:
            return np.full(len(widths), self.size[1])
        squeezed: Array = np.minimum(pixels.scaled_width(heights, widths, self.size[0]), self._widest)
        return squeezed

    def height(self, heights: Array) -> int:
        if self.size is None and heights.min() != heights.max():
            raise UsageError(
                f"the images are from {heights.min()} to {heights.max()} pixels high. Give a size, as in "
                "size=(32, 100), or size=(32, None) to keep their aspect ratio. With batch_size=1 each keeps its own."
            )
        return self.size[0] if self.size else int(heights[0])

    def resized(self, image: Array) -> Array:
        """Return a new array with the image as a batch has it, before padding."""
        if self.size is None:
            return image.copy()
        height, width = self.size
        if width is None:
            width = min(_scaled_width(*image.shape[:2], height), self._widest)
        target = np.empty((height, width, self.channels), image.dtype)
        pixels.resize_into(image, target)
        return target

    def check_pad_value(self, dtype: Any) -> None:
        if dtype == np.uint8 and not all(value in range(256) for value in np.ravel(self.pad_value).tolist()):
            raise UsageError(f"the images are uint8, so pad_value takes whole numbers to 255; got {self.pad_value!r}")

    def check_padding(self, count: int, height: int, widths: Array, dtype: Any, position: int | None = None) -> None:
        """Refuse a batch of `count` images that the widest one blows up. `position` is where a request has that."""
        widest = int(widths.max())
        size = count * height * widest * self.channels * np.dtype(dtype).itemsize
        if size > _LARGE_BATCH_BYTES and not self.padded_width and widest >= _FAR_WIDER * np.median(widths):
            raise TooWide(
                int(widths.argmax()) if position is None else position,
                f"is {widest:,} pixels wide in a batch, where a typical image has {np.median(widths):,.0f}. Padding "
                f"the others to that would take {human_size(size)}. To squeeze such images, give max_width= with "
                f"size=({height}, None).",
            )

    def fill(self, images: Array, channels_first: bool) -> None:
        """Fill images with the padding."""
        self.check_pad_value(images.dtype)
        if np.ndim(self.pad_value) == 0:
            images.fill(self.pad_value)
        else:
            images[...] = np.reshape(self.pad_value, (-1, 1, 1) if channels_first else -1)


class Canvas:
    """A batch's image array. Images are resized straight into their place, and padded on the right."""

    def __init__(
        self, geometry: Geometry, heights: Array, widths: Array, dtype: Any, channels_first: bool, allocate: Allocate
    ) -> None:
        self.widths = geometry.widths(heights, widths)
        self.height, self.width = geometry.height(heights), geometry.padded_width or int(self.widths.max())
        self.is_padded = self.widths.min() < self.width
        count, channels = len(widths), geometry.channels
        self._shape = self.height, self.width, channels
        self._is_planar = channels_first and channels > 1
        if self.is_padded:
            geometry.check_padding(count, self.height, self.widths, dtype)
        self.batch = allocate((count, channels, *self._shape[:2]) if channels_first else (count, *self._shape), dtype)
        if self.is_padded:
            geometry.fill(self.batch, channels_first)

    def draw(self, images: Iterable[Array], first: int = 0) -> None:
        widths = self.widths.tolist()
        if not self._is_planar:
            places = self.batch.reshape(-1, *self._shape)
            for at, image in enumerate(images, first):
                pixels.resize_into(image, places[at, :, : widths[at]] if self.is_padded else places[at])
            return
        scratch = np.empty(self._shape, self.batch.dtype)
        for at, image in enumerate(images, first):
            if image.shape[:2] != (len(scratch), widths[at]):
                pixels.resize_into(image, scratch[:, : widths[at]])
                image = scratch[:, : widths[at]]
            pixels.split_into(image, self.batch[at, :, :, : widths[at]])

    def copy_raw(self, files: list[bytes], entries: Array, first: int) -> bool:
        """Copy raw images straight in, if all of them are stored just as the batch has them. Say whether they were."""
        height, width, channels = self._shape
        fitting = {"format": RAW, "height": height, "width": width, "channels": channels}
        if self._is_planar or self.is_padded or not all((entries[key] == own).all() for key, own in fitting.items()):
            return False
        memory, size = self.batch[first : first + len(files)].data.cast("B"), len(files[0])
        for start, data in zip(range(0, len(memory), size), files, strict=True):
            memory[start : start + size] = data
        return True


def as_image(array: Array) -> Array:
    image = array[:, :, None] if array.ndim == 2 else array
    if image.ndim != 3 or image.shape[2] not in (1, 3) or not image.size or image.dtype not in _IMAGE_TYPES:
        raise UsageError(
            f"an image is height x width x 1 or 3 channels, of uint8 or float32; got {array.dtype} {array.shape}"
        )
    return np.ascontiguousarray(image)
