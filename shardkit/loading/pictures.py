"""A sample's further images in a batch. Each column has a canvas of its own, since its sizes are its own."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from shardkit.errors import UsageError
from shardkit.loading.geometry import Canvas, Geometry, as_image
from shardkit.runtime.arrays import Array
from shardkit.schema.field import PictureField, Spec
from shardkit.schema.sidecar import Sidecar


class PictureColumn:
    """Without `channels` in the options, it has colour if any of its images has."""

    def __init__(
        self, field: PictureField, geometry: Geometry, channels: int | None, sidecars: Iterable[Sidecar]
    ) -> None:
        self.field = field
        self.channels = channels or max(int(sidecar[field.channels_name].max(initial=1)) for sidecar in sidecars)
        is_one_colour = np.ndim(geometry.pad_value) == 0 or self.channels == geometry.channels
        pad_value = geometry.pad_value if is_one_colour else round(float(np.mean(geometry.pad_value)))
        self.geometry = replace(geometry, channels=self.channels, pad_value=pad_value)

    @property
    def spec(self) -> Spec:
        height, width = self.geometry.size or (None, None)
        return Spec(np.uint8, (height, width or self.geometry.padded_width, self.channels))

    def decode(self, data: bytes) -> Array:
        return self.field.decode(data, self.channels)

    def resized(self, value: Array) -> Array:
        image = as_image(np.asarray(value))
        if image.shape[2] != self.channels:
            raise UsageError(f"expected {self.channels} channels in {self.field.title}; got {image.shape[2]}")
        return self.geometry.resized(image)

    def stacked(self, images: list[Array], channels_first: bool) -> Array:
        """Make a batch of images that are resized already."""
        heights, widths = np.array([image.shape[:2] for image in images]).T
        canvas = Canvas(self.geometry, heights, widths, images[0].dtype, channels_first, np.empty)
        canvas.draw(images)
        return canvas.batch
