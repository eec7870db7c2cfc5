"""How images and masks are stored: the options for it, and from a file to its stored bytes."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardkit.errors import BadImage, Fault, UsageError
from shardkit.images import common, jpeg
from shardkit.images.checking import check, fault_of
from shardkit.images.common import FORMAT_NAMES, JPEG, MAX_STORED_PIXELS, OTHER, PNG, RAW, Shape, Size, Stored
from shardkit.images.depth import WhiteLevel
from shardkit.runtime.arrays import Array
from shardkit.runtime.validation import whole_number

_PAIR = re.compile(
    r"[\s,;]*(?:#([0-9a-fA-F]{6})|\(?([0-9]{1,3}), ?([0-9]{1,3}), ?([0-9]{1,3})\)?|([0-9]{1,9})|\*)"
    r" ?[=:] ?([0-9]{1,9})[\s,;]*"
)
Shade = int | tuple[int, ...]


@dataclass(frozen=True)
class MaskRule:
    """`--mask-threshold` and `--mask-map`: how a mask's pixels become class indices."""

    threshold: int | None = None
    pairs: tuple[tuple[Shade, int], ...] = ()  # a value or an RGB colour, and its class
    rest: int | None = None  # the class of anything else

    @property
    def is_given(self) -> bool:
        return self != MaskRule()

    @classmethod
    def parse(cls, threshold: int | None, mapping: str | Mapping[Any, int] | None) -> MaskRule:
        if mapping is None:
            return cls(None if threshold is None else whole_number("--mask-threshold", threshold, 1))
        if threshold is not None:
            raise UsageError("give --mask-threshold or --mask-map, not both")
        text = ",".join(f"{key}={value}" for key, value in mapping.items()) if isinstance(mapping, Mapping) else mapping
        found: dict[Shade | None, int] = {}
        for pair in _PAIR.finditer(text := str(text)):
            colour = tuple(bytes.fromhex(pair[1]) if pair[1] else map(int, filter(None, pair.group(2, 3, 4))))
            key, value = colour or (int(pair[5]) if pair[5] else None), int(pair[6])
            if found.setdefault(key, value) != value or max((value, *colour)) > 255:
                raise UsageError(
                    f"--mask-map gives each value or colour one class from 0 to 255; got {pair[0].strip(' ,;')!r}"
                )
        if not found or _PAIR.sub("", text):
            raise UsageError(
                f"--mask-map takes pairs, as in 0=0,255=1 or '#000000=0,#800000=1,*=255'; got {text[:100]!r}"
            )
        return cls(None, tuple((key, value) for key, value in found.items() if key is not None), found.get(None))


@dataclass(frozen=True)
class Recipe:
    """How images are stored."""

    size: tuple[int, int | None] | None = None
    channels: int | None = None
    store: str = "original"
    mask_rule: MaskRule = field(default_factory=MaskRule)
    white: WhiteLevel = field(default_factory=WhiteLevel)

    def keeps(self, image_format: Any, height: Any, width: Any, channels: Any) -> Any:
        """Say whether a checked image of this shape is stored as it is. It takes numbers, or columns of them."""
        if self.store == "original":
            is_kept = (image_format == JPEG) | (image_format == PNG)
        else:
            is_kept = image_format == FORMAT_NAMES.index(self.store)
        if self.channels:
            is_kept = is_kept & (channels == self.channels)
        if self.size:
            is_kept = is_kept & (height == self.size[0]) & (width == (self.size[1] or width))
        return is_kept & (height * width <= MAX_STORED_PIXELS)

    def apply(self, files: list[bytes]) -> Iterator[Stored | Fault]:
        """Yield each file as it is stored, or why it cannot be."""
        for data, shape in zip(files, jpeg.ordinary_shapes(files).tolist(), strict=True):
            try:
                yield self.make(data, shape)[0]
            except Exception as error:
                yield fault_of(error)

    def make(self, data: bytes, known: Shape) -> tuple[Stored, Size]:
        """Return a file as a plain JPEG, a plain PNG or raw pixels, and its upright size before any resizing.

        It is checked in full, unless its shape is `known` already. A plain file that fits keeps its bytes.
        """
        data, shape = check(data) if known[0] == OTHER else (data, known)
        if shape and self.keeps(*shape):
            return (data, shape), shape[1:3]
        from shardkit.images import convert, pixels

        if shape:
            image_format, height, width, channels = shape
            common.check_memory(height * width * channels)
            image = pixels.decode(data, image_format, height, width, self.channels or channels)
        else:
            image = convert.visible_pixels(convert.read(data), self.white, self.channels)
        if self.store != "original":
            image_format = FORMAT_NAMES.index(self.store)
        else:
            image_format = JPEG if data.startswith(jpeg.START) and not (shape and shape[0] == RAW) else PNG
        return pixels.encode(self._resized(image), image_format), (image.shape[0], image.shape[1])

    def _resized(self, image: Array) -> Array:
        from shardkit.images import pixels

        height, width, channels = image.shape
        if self.size:
            height, width = self.size[0], self.size[1] or int(pixels.scaled_width(height, width, self.size[0]))
            common.check_pixels(height, width, channels)
        if height * width > MAX_STORED_PIXELS:
            raise BadImage(Fault.TOO_MANY_PIXELS)
        if (height, width) == image.shape[:2]:
            return image
        resized = np.empty((height, width, channels), np.uint8)
        pixels.resize_into(image, resized)
        return resized
