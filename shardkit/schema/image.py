"""The field type `image`: a further picture of a sample, with a size and channels of its own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from shardkit.errors import FATAL, BadImage, Fault
from shardkit.images import jpeg
from shardkit.images.common import JPEG, OTHER, PNG, Size
from shardkit.images.recipe import Recipe
from shardkit.runtime.arrays import Array
from shardkit.schema.field import PictureField


@dataclass(frozen=True)
class ImageField(PictureField):
    type_name = "image"
    missing = Fault.COLUMN_FILE_MISSING
    faults = (Fault.COLUMN_FILE_MISSING, Fault.COLUMN_FILE_BAD)

    # In a tar. Readers need the same in every sample, and go by the bytes to tell JPEG from PNG.
    suffix: str = ""

    @classmethod
    def from_index(cls, keys: Mapping[str, Any]) -> Self:
        return cls(suffix=keys["suffix"])

    def to_index(self) -> dict[str, Any]:
        return {"suffix": self.suffix}

    @property
    def extension(self) -> str:
        return f"{self.member_name}.{self.suffix or 'png'}"

    def needing_ids(self, cells: list[str]) -> set[str]:
        return {"jpg"} if re.search(r"(?i)\.jpe?g\b", "\n".join(cells)) else set()

    def grown(self, values: set[str]) -> Self:
        return replace(self, suffix=self.suffix or min(values, default="png"))

    def encode(self, data: bytes, recipe: Recipe, size: Size, stored_size: Size) -> tuple[bytes, dict[str, Array]]:
        if recipe.store == "raw":  # raw pixels do not tell their own shape
            recipe = replace(recipe, store="png")
        try:
            (data, shape), _ = recipe.make(data, (OTHER, 0, 0, 0))
        except BadImage as error:
            raise error if error.fault in FATAL else BadImage(Fault.COLUMN_FILE_BAD) from None
        return data, {self.channels_name: np.array(shape[3])}

    def decode(self, data: bytes, channels: int) -> Array:
        from shardkit.images import pixels

        return pixels.decode(data, JPEG if data.startswith(jpeg.START) else PNG, 0, 0, channels)
