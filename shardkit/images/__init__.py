"""Images in, checked and plain images out. Only this package knows the codecs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardkit.arrays import Array
from shardkit.errors import BadImage, Fault
from shardkit.images import jpeg, png, stacks
from shardkit.images.common import FORMAT_NAMES, JPEG, PNG, Checked, Stored, check_pixels


def _check(data: bytes) -> Checked:
    """Check what can be checked without the general decoder. The format comes from the bytes."""
    if data[:3] == jpeg.START:
        return jpeg.check(data)
    if not data:
        raise BadImage(Fault.EMPTY)
    return png.check(data) if data.startswith(png.SIGNATURE) else None


def _decode(data: bytes, shape: Checked, channels: int | None) -> Array:
    # OpenCV and Pillow load on first need: plain crops that keep their bytes need neither.
    from shardkit.images import pixels

    if shape:
        return pixels.decode(data, *shape[:3], channels or shape[3])
    from shardkit.images.convert import visible_pixels

    visible = visible_pixels(data)
    return pixels.with_channels(visible, channels or visible.shape[2])


@dataclass(frozen=True)
class Recipe:
    """How images are stored."""

    size: tuple[int, int | None] | None = None
    channels: int | None = None
    store: str = "original"

    def apply(self, files: list[bytes]) -> Iterator[Stored | Fault]:
        """Check image files in full, and yield each as a plain JPEG, a plain PNG or raw pixels.

        A plain file that already fits keeps its bytes.
        """
        shapes: list[Checked] = [None] * len(files)
        for positions, shape in stacks.cleared(files):
            for position in positions:
                shapes[position] = shape
        fitting = set(filter(self._fits, set(shapes)))
        return (
            (data, shape) if shape and shape in fitting else self._store(data, shape)
            for data, shape in zip(files, shapes, strict=True)
        )

    def _store(self, data: bytes, shape: Checked) -> Stored | Fault:
        try:
            shape = shape or _check(data)
            return (data, shape) if shape and self._fits(shape) else self._remake(data, shape)
        except BadImage as error:
            return error.fault

    def _fits(self, shape: Checked) -> bool:
        if shape is None:
            return False
        form, height, width, channels = shape
        sizes = None, (height, width), (height, None)
        return (
            self.store in ("original", FORMAT_NAMES[form]) and self.channels in (None, channels) and self.size in sizes
        )

    def _remake(self, data: bytes, shape: Checked) -> Stored:
        from shardkit.images import pixels

        image = _decode(data, shape, self.channels)
        if self.size:
            height, width, channels = image.shape
            sides = self.size[0], self.size[1] or int(pixels.scaled_width(height, width, self.size[0])), channels
            check_pixels(*sides)
            source, image = image, np.empty(sides, np.uint8)
            pixels.resize_into(source, image)
        if self.store == "original":
            return pixels.encode(image, JPEG if data.startswith(jpeg.START) else PNG)
        return pixels.encode(image, FORMAT_NAMES.index(self.store))
