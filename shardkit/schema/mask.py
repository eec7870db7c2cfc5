"""The field type `mask`: a class index for each pixel, stored as an 8-bit grey PNG.

OpenCV is imported where it is used, since opening or describing a dataset does not need it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shardkit.errors import BadImage, Fault, UsageError
from shardkit.images import png
from shardkit.images.common import Size, distinct_values
from shardkit.images.recipe import Recipe
from shardkit.runtime.arrays import Array
from shardkit.schema.block import Block
from shardkit.schema.field import Feature, OverlayField, Spec
from shardkit.schema.sidecar import Sidecar


def _resized(mask: Array, height: int, width: int) -> Array:
    """Take the pixel nearest to each centre, so that no value appears that was not there."""
    if mask.shape == (height, width):
        return mask
    # In whole numbers, since OpenCV's releases round a centre on an edge differently.
    rows = (2 * np.arange(height) + 1) * mask.shape[0] // (2 * height)
    columns = (2 * np.arange(width) + 1) * mask.shape[1] // (2 * width)
    picked: Array = mask.take(rows, 0).take(columns, 1)
    return picked


class MaskField(OverlayField):
    type_name = "mask"
    description = "masks"
    counted_noun = "mask values"
    missing = Fault.MASK_MISSING
    faults = tuple(fault for fault in Fault if fault.reason.startswith("mask_"))
    needs_fill = (
        "the masks have at most two values, so their padding could pass for a class. Give mask_fill=: a value that "
        "your loss ignores, or 0 to count it as background. A fixed size, or batch_size=1, needs no padding."
    )

    @property
    def _values_name(self) -> str:
        return f"{self.file}_values"

    @property
    def sidecar_columns(self) -> dict[str, str]:
        """A bit for each of the 256 values, set if a pixel has it."""
        return {self._values_name: "(32,)u1"}

    def check_recipe(self, recipe: Recipe, is_in_place: bool) -> None:
        if is_in_place:  # a repeat of the command would apply the rule twice
            super().check_recipe(recipe, is_in_place)

    def encode(self, data: bytes, recipe: Recipe, size: Size, stored_size: Size) -> tuple[bytes, dict[str, Array]]:
        from shardkit.images import masks

        mask, values, plain_file = masks.read(data, recipe.mask_rule)
        if mask.shape != size:
            raise BadImage(Fault.MASK_SIZE)
        if size != stored_size:
            mask, plain_file = _resized(mask, *stored_size), None
            values = distinct_values(mask)
        is_present = np.zeros(256, bool)
        is_present[values] = True
        return plain_file or png.encode(mask[:, :, None]), {self._values_name: np.packbits(is_present)}

    def features(self, block: Block) -> dict[str, Feature]:
        if self.column:
            return super().features(block)
        return {
            "image/segmentation/class/format": Feature([b"png"] * len(block)),
            "image/segmentation/class/filename": Feature(block.encoded(self.name)),
            "image/segmentation/class/encoded": Feature(block.files[self.file]),
        }

    def run_values(self, sidecars: Iterable[Sidecar]) -> list[int]:
        return sorted({int(value) for sidecar in sidecars for value in self.count(sidecar)})

    def specs(self, image: Spec, max_length: int | None) -> dict[str, Spec]:
        return {self.key: Spec(np.uint8, image.shape[:2])}

    def decode(self, data: bytes) -> Array:
        from shardkit.images import masks

        return masks.decode(data)

    def checked(self, value: Any, image: Array) -> Array:
        mask = np.asarray(value)
        if mask.shape[2:] == (1,):
            mask = mask[:, :, 0]
        if mask.shape != image.shape[:2]:
            raise UsageError(f"the mask must have its image's size, {image.shape[:2]}; got {mask.shape}")
        if mask.dtype != np.uint8 and (mask.dtype.kind not in "biu" or mask.min() < 0 or mask.max() > 255):
            raise UsageError(
                f"a mask holds whole numbers from 0 to 255; got {mask.dtype} from {mask.min()} to {mask.max()}"
            )
        return np.ascontiguousarray(mask, np.uint8)

    def resized(self, array: Array, height: int, width: int) -> Array:
        return _resized(array, height, width)

    def default_fill(self, sidecars: Iterable[Sidecar]) -> int | None:
        """Among several classes, 255 is the usual index to ignore. With two values it is a class, or looks like one."""
        values = set[str]()
        for sidecar in sidecars:
            values.update(self.count(sidecar))
            if len(values) > 2:
                return 255
        return None

    def count(self, sidecar: Sidecar) -> Mapping[str, int]:
        """Count the masks that have each value."""
        counts = np.unpackbits(sidecar[self._values_name]).reshape(-1, 256).sum(axis=0)
        return {str(value): times for value, times in enumerate(counts.tolist()) if times}

    def drawn_over(self, image: Array, data: bytes) -> tuple[Array, str]:
        import cv2

        hues = (np.arange(256) * 111 % 180).astype(np.uint8)
        bright = np.dstack([hues, np.full_like(hues, 230), np.full_like(hues, 255)])
        colours, mask = cv2.cvtColor(bright, cv2.COLOR_HSV2RGB).reshape(-1, 3), self.decode(data)
        legend = " ".join(
            f'<span style="color: #{colours[value].tobytes().hex()}">■</span>{value}' if value else "0"
            for value in np.unique(mask).tolist()
        )
        mask = _resized(mask, *image.shape[:2])
        return np.where(mask[:, :, None] > 0, image // 2 + colours[mask] // 2, image), legend
