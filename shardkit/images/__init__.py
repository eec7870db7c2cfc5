"""Images in, checked and plain images out. Only this package knows the codecs."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from shardkit.errors import BadImage, Fault
from shardkit.images import jpeg, png, stacks
from shardkit.images.common import FORMAT_NAMES, JPEG, OTHER, PNG, RAW, Checked, Mask, Shape, Stored, check_pixels
from shardkit.images.mask_rule import MaskRule


def _check(data: bytes) -> Checked:
    """Check what can be checked without the general decoder. The format comes from the bytes."""
    if data[:3] == jpeg.START:
        return jpeg.check(data)
    if not data:
        raise BadImage(Fault.EMPTY)
    return png.check(data) if data.startswith(png.SIGNATURE) else None


def shapes_of(files: list[bytes]) -> list[Checked]:
    """Return the shapes of those files that can be checked in bulk, and None for the others."""
    shapes: list[Checked] = [None] * len(files)
    for positions, shape in stacks.cleared(files):
        for position in positions:
            shapes[position] = shape
    return shapes


def inspect(data: bytes) -> Shape:
    """Check an image in full, and return the shape that it has upright."""
    if shape := _check(data):
        return shape
    from shardkit.images.convert import visible_pixels

    height, width, channels = visible_pixels(data).shape
    return OTHER, height, width, channels


@dataclass(frozen=True)
class Recipe:
    """How images are stored."""

    size: tuple[int, int | None] | None = None
    channels: int | None = None
    store: str = "original"
    mask_rule: MaskRule = field(default_factory=MaskRule)

    def apply(self, files: list[bytes], shapes: list[Checked] | None = None) -> Iterator[Stored | Fault]:
        """Check image files in full, and yield each as a plain JPEG, a plain PNG or raw pixels.

        A plain file that already fits keeps its bytes. `shapes` are given for files that were checked before.
        """
        shapes = shapes or shapes_of(files)
        fitting = set(filter(self._fits, set(shapes)))
        return (
            (data, shape) if shape and shape in fitting else self._store(data, shape)
            for data, shape in zip(files, shapes, strict=True)
        )

    def with_mask(self, data: bytes, shape: Checked, mask: bytes) -> tuple[bytes, Shape, Mask] | Fault:
        from shardkit.images import masks

        try:
            shape = shape or inspect(data)
            image, stored = (data, shape) if self._fits(shape) else self._remake(data, shape)
            return image, stored, masks.store(mask, self.mask_rule, shape[1:3], stored[1:3])
        except BadImage as error:
            return error.fault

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
        is_kept = self.store == FORMAT_NAMES[form] or (self.store == "original" and form not in (RAW, OTHER))
        return is_kept and self.channels in (None, channels) and self.size in sizes

    def _remake(self, data: bytes, shape: Checked) -> Stored:
        # OpenCV and Pillow load on first need: plain crops that keep their bytes need neither.
        from shardkit.images import pixels

        form, height, width, channels = shape or (OTHER, 0, 0, 0)
        image = pixels.decode(data, form, height, width, self.channels or channels)
        if self.size:
            height, width, channels = image.shape
            sides = self.size[0], self.size[1] or int(pixels.scaled_width(height, width, self.size[0])), channels
            check_pixels(*sides)
            source, image = image, np.empty(sides, np.uint8)
            pixels.resize_into(source, image)
        if self.store == "original":
            return pixels.encode(image, JPEG if form != RAW and data.startswith(jpeg.START) else PNG)
        return pixels.encode(image, FORMAT_NAMES.index(self.store))
