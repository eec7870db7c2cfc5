"""The size that images have in a batch, how they are put there, and the same pixels for inference."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardkit.errors import BadImage, Fault, UsageError
from shardkit.images import pixels
from shardkit.images.checking import needed_level
from shardkit.images.common import RAW, Stored
from shardkit.images.depth import FULL_RANGE, WhiteLevel
from shardkit.images.recipe import Recipe
from shardkit.runtime.arrays import Array
from shardkit.runtime.validation import one_of, parse_size, whole_number
from shardkit.storage import connect_parent

Allocate = Callable[[tuple[int, ...], Any], Array]  # as `np.empty`


@dataclass(frozen=True)
class Geometry:
    size: tuple[int, int | None] | None
    max_width: int | None
    channels: int

    def widths(self, heights: Array, widths: Array) -> Array:
        """Return the width that each image has in a batch, before padding."""
        if self.size is None:
            return widths
        if self.size[1]:
            return np.full(np.shape(widths), self.size[1])
        return pixels.scaled_width(heights, widths, self.size[0]).clip(max=self.max_width or 2**31)

    def height(self, heights: Array) -> int:
        if self.size is None and heights.min() != heights.max():
            raise UsageError(
                f"the images are from {heights.min()} to {heights.max()} pixels high. Give a size, "
                "as in size=(32, 100), or size=(32, None) to keep their aspect ratio."
            )
        return self.size[0] if self.size else int(heights[0])


class Canvas:
    """A batch's image array. Images are resized straight into their place, and padded on the right with zeros."""

    def __init__(
        self, geometry: Geometry, heights: Array, widths: Array, kind: Any, channels_first: bool, allocate: Allocate
    ) -> None:
        self.widths = geometry.widths(heights, widths)
        count, channels = len(widths), geometry.channels
        self._shape = height, width, _ = geometry.height(heights), int(self.widths.max()), channels
        self.batch = allocate((count, channels, height, width) if channels_first else (count, *self._shape), kind)
        self.height = height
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
                pixels.resize_into(image, scratch[:, : widths[at]])
                image = scratch[:, : widths[at]]
            pixels.split_into(image, self.batch[at, :, :, : widths[at]])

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


def _stored(data: bytes, white: WhiteLevel) -> Stored:
    if not white.is_given:
        # One image tells its scale only at either end: in between, it may be a dark one on a larger scale.
        least = needed_level(data)
        white = WhiteLevel(least if least in (1, 255, FULL_RANGE) else None)
    [stored] = Recipe(white=white).apply([data])
    if stored is Fault.UNCLEAR_DEPTH:
        raise UsageError(f"{stored.detail}. Give the dataset's, as in white_level=data.white_level.")
    if isinstance(stored, Fault):
        raise BadImage(stored)
    return stored


def preprocess(
    image: Any,
    size: int | tuple[int, int | None] | None = None,
    channels: int | None = None,
    max_width: int | None = None,
    white_level: float | None = None,
) -> Array:
    """Return the pixels that the loaders would give, as height x width x channels.

    `image` is a file's bytes, its path or URL, or a grey or RGB array. `white_level` is the
    dataset's, for a file with more than 8 bits.
    """
    one_of("channels", channels, (None, 1, 3))
    if getattr(image, "mode", "L") not in ("L", "RGB"):  # a Pillow image, whose array may be palette indices
        raise UsageError(f"give the file's bytes or path, not an image of mode {image.mode!r}")
    if isinstance(image, str | os.PathLike):
        folder, name = connect_parent(image)
        if (image := folder.get(name)) is None:
            raise UsageError(f"{folder.locate(name)}: no such file")
    if isinstance(image, bytes | bytearray | memoryview):
        # By way of the stored form, so that even a converted image has the loaders' very pixels.
        stored = _stored(bytes(image), WhiteLevel.given(white_level, "white_level"))
        source = pixels.decode(stored[0], *stored[1][:3], channels or stored[1][3])
    else:
        source = as_image(np.asarray(image))
        source = pixels.with_channels(source, channels or source.shape[2])
    geometry = Geometry(parse_size(size), max_width and whole_number("max_width", max_width, 1), source.shape[2])
    heights, widths = np.array([source.shape[0]]), np.array([source.shape[1]])
    canvas = Canvas(geometry, heights, widths, source.dtype, channels_first=False, allocate=np.empty)
    canvas.draw([source])
    result: Array = canvas.batch[0]
    return result


def as_image(array: Array) -> Array:
    image = array[:, :, None] if array.ndim == 2 else array
    if image.ndim != 3 or image.shape[2] not in (1, 3) or not image.size or image.dtype not in (np.uint8, np.float32):
        raise UsageError(
            f"an image is height x width x 1 or 3 channels, of uint8 or float32; got {array.dtype} {array.shape}"
        )
    return np.ascontiguousarray(image)
