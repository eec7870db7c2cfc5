"""One sample as it is stored. The codecs are imported only when it is decoded."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shardkit.errors import UsageError
from shardkit.images.common import FORMAT_NAMES, Shape
from shardkit.runtime.arrays import Array
from shardkit.runtime.validation import one_of

if TYPE_CHECKING:
    from PIL import Image


def _decoded(data: bytes, shape: Shape, channels: int | None, white_level: float | None) -> Array:
    from shardkit.images import pixels

    one_of("channels", channels, (None, 1, 3))
    image = pixels.decode(data, *shape[:3], channels or shape[3], white_level)
    return image if image.flags.writeable else image.copy()


class StoredImage(bytes):
    """Bytes that do not tell their own picture: raw pixels, or an adopted file that may be on the dataset's scale."""

    shape: Shape
    white_level: float | None

    @classmethod
    def of(cls, data: bytes, shape: Shape, white_level: float | None) -> StoredImage:
        image = cls(data)
        image.shape, image.white_level = shape, white_level
        return image

    def array(self, channels: int | None, white_level: float | None = None) -> Array:
        return _decoded(bytes(self), self.shape, channels, white_level or self.white_level)


@dataclass(frozen=True, slots=True)
class Sample:
    """One sample as it is stored."""

    image: bytes = field(repr=False)
    label: Any  # the text, the class id or ids, the number or numbers, or the mask's path
    text: str  # the label as it is spelled; for classes, by their names
    path: str
    row: int
    height: int
    width: int
    channels: int
    format: str
    mask: bytes | None = field(default=None, repr=False)  # a PNG of class indices
    # Each column's value, or None where that is missing. A further image or a mask is its file's bytes.
    columns: dict[str, Any] = field(default_factory=dict, repr=False, hash=False)

    def array(self, channels: int | None = None) -> Array:
        """Return the loaders' pixels at full size: uint8, height x width x channels, grey or RGB."""
        if isinstance(self.image, StoredImage):
            return self.image.array(channels)
        shape = FORMAT_NAMES.index(self.format), self.height, self.width, self.channels
        return _decoded(self.image, shape, channels, None)

    def pil(self, channels: int | None = None) -> Image.Image:
        """Return the same pixels as a Pillow image of mode "L" or "RGB"."""
        from PIL import Image

        image = self.array(channels)
        return Image.fromarray(image[:, :, 0] if image.shape[2] == 1 else image)

    def mask_array(self) -> Array:
        """Return the mask's class indices: uint8, height x width."""
        from shardkit.images import masks

        if self.mask is None:
            raise UsageError("this sample has no mask")
        return masks.decode(self.mask)
