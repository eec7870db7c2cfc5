"""The loaders' pixels for a single image, as inference needs them."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardkit.dataset.sample import StoredImage
from shardkit.errors import BadImage, Fault, UsageError
from shardkit.images import pixels
from shardkit.images.checking import needed_level
from shardkit.images.common import Stored
from shardkit.images.depth import FULL_RANGE, WhiteLevel
from shardkit.images.recipe import Recipe
from shardkit.loading.geometry import Canvas, Geometry, as_image
from shardkit.runtime.arrays import Array
from shardkit.runtime.validation import one_of, parse_size, whole_number
from shardkit.storage import connect_parent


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
    *,
    padded_width: int | None = None,
    pad_value: float | Sequence[float] = 0,
) -> Array:
    """Return the pixels that the loaders would give, as height x width x channels.

    `image` is a file's bytes, its path or URL, a sample's `image`, or a grey or RGB array. `white_level` is the
    dataset's, for a file with more than 8 bits.
    """
    one_of("channels", channels, (None, 1, 3))
    if getattr(image, "mode", "L") not in ("L", "RGB"):  # a Pillow image, whose array may be palette indices
        raise UsageError(f"give the file's bytes or path, not an image of mode {image.mode!r}")
    if isinstance(image, str | os.PathLike):
        folder, name = connect_parent(image)
        if (image := folder.get(name)) is None:
            raise UsageError(f"{folder.locate(name)}: no such file")
    if isinstance(image, StoredImage):
        source = image.array(channels, white_level)
    elif isinstance(image, bytes | bytearray | memoryview):
        # By way of the stored form, so that even a converted image has the loaders' very pixels.
        stored = _stored(bytes(image), WhiteLevel.given(white_level, "white_level"))
        source = pixels.decode(stored[0], *stored[1][:3], channels or stored[1][3])
    else:
        source = as_image(np.asarray(image))
        source = pixels.with_channels(source, channels or source.shape[2])
    max_width = max_width and whole_number("max_width", max_width, 1)
    padded_width = padded_width and whole_number("padded_width", padded_width, 1)
    geometry = Geometry(parse_size(size), source.shape[2], max_width, padded_width, pad_value)
    heights, widths = np.array([source.shape[0]]), np.array([source.shape[1]])
    canvas = Canvas(geometry, heights, widths, source.dtype, channels_first=False, allocate=np.empty)
    canvas.draw([source])
    result: Array = canvas.batch[0]
    return result
