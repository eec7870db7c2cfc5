"""Images in, checked and plain images out. Only this package knows the codecs."""

from dataclasses import dataclass

import numpy as np

from shardkit.arrays import Array
from shardkit.errors import BadImage, Fault
from shardkit.images import jpeg, png
from shardkit.images.common import FORMAT_NAMES, JPEG, PNG, Stored, check_pixels


def _inspect(data: bytes) -> tuple[int, jpeg.Header | png.Header | None]:
    """Check what can be checked without the general decoder. The format comes from the bytes."""
    if data.startswith(b"\xff\xd8\xff"):
        return JPEG, jpeg.check(data)
    if not data:
        raise BadImage(Fault.EMPTY)
    return PNG, png.check(data) if data.startswith(png.SIGNATURE) else None


def _decode(data: bytes, form: int, header: jpeg.Header | png.Header | None, channels: int | None) -> Array:
    # OpenCV and Pillow load on first need: plain crops that keep their bytes need neither.
    from shardkit.images import pixels

    if header and header.plain:
        return pixels.decode(data, form, header.height, header.width, channels or header.channels)
    from shardkit.images.convert import visible_pixels

    visible = visible_pixels(data)
    return pixels.with_channels(visible, channels or visible.shape[2])


def load(data: bytes, channels: int | None) -> Array:
    """Check and decode an image file of any format."""
    return _decode(data, *_inspect(data), channels)


@dataclass(frozen=True)
class Recipe:
    """How images are stored."""

    size: tuple[int, int | None] | None = None
    channels: int | None = None
    store: str = "original"

    def apply(self, data: bytes) -> Stored:
        """Check an image file in full, and return it as a plain JPEG, a plain PNG or raw pixels.

        A plain file that already fits keeps its bytes. Raises `BadImage`.
        """
        form, header = _inspect(data)
        target = form if self.store == "original" else FORMAT_NAMES.index(self.store)
        if header and header.plain and target == form:
            height, width, channels = header[:3]
            if self.channels in (None, channels) and self.size in (None, (height, width), (height, None)):
                return data, form, height, width, channels
        from shardkit.images import pixels

        image = _decode(data, form, header, self.channels)
        if self.size:
            height, width, channels = image.shape
            shape = self.size[0], self.size[1] or int(pixels.scaled_width(height, width, self.size[0])), channels
            check_pixels(*shape)
            source, image = image, np.empty(shape, np.uint8)
            pixels.resize_into(source, image)
        return pixels.encode(image, target)
