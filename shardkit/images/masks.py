"""Read a segmentation mask of any format as class indices."""

from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np

from shardkit.errors import BadImage, Fault
from shardkit.images import convert, depth, pixels, png
from shardkit.images.checking import check
from shardkit.images.common import PNG, check_memory, distinct_values
from shardkit.images.recipe import MaskRule
from shardkit.runtime.arrays import Array

_NEAR = 64  # how far lossy coding may have moved a level that a map with `*` names
_SORTING_BYTES = 44  # a pixel, at the peak of `np.unique`
_LEVELS = np.arange(256)
_GREYS = _LEVELS.repeat(3).reshape(-1, 3)


class _Shades(NamedTuple):
    """A mask as a table of shades, and each pixel's place in it."""

    places: Array
    colours: Array  # what each place shows, as 8-bit RGB
    numbers: Array  # the value that each place stands for; -1 for a colour
    is_lossy: bool = False
    is_ambiguous: bool = False  # programs differ on whether its numbers or its colours are meant


def _of_numbers(plane: Array) -> _Shades:
    """Return a mask whose samples are deeper than 8 bits."""
    check_memory(_SORTING_BYTES * plane.size)
    values, places = np.unique(plane, return_inverse=True)
    values = values.astype(np.float64)
    is_class = (values >= 0) & (values == np.floor(values)) & (values < 2**31)
    numbers = np.where(is_class, values, -1).astype(np.int64)
    return _Shades(places.reshape(plane.shape), np.nan_to_num(values).repeat(3).reshape(-1, 3), numbers)


def _unstretched(values: Array, largest: int, stretched_to: int = 255) -> Array:
    """Return a file's own values, where Pillow has stretched their range."""
    own: Array = (2 * values.astype(np.int64) * largest + stretched_to) // (2 * stretched_to)
    return own


def _of_colours(rgba: Array, largest: int = 255, is_lossy: bool = False) -> _Shades:
    check_memory(_SORTING_BYTES * rgba.size // 4)
    packed, places = np.unique(rgba.view("<u4"), return_inverse=True)
    distinct = packed.view(np.uint8).reshape(-1, 4).astype(np.int64)
    colours, alpha = distinct[:, :3], distinct[:, 3:]
    if (alpha < 255).any():  # painted on a transparent ground
        colours = colours * alpha // 255 if colours[alpha[:, 0] > 0].any() else alpha.repeat(3, 1)
    is_grey = (colours == colours[:, :1]).all(axis=1) & (alpha[:, 0] == 255).all()
    numbers = np.where(is_grey, _unstretched(colours[:, 0], largest), -1)
    return _Shades(places.reshape(rgba.shape[:2]), colours, numbers, is_lossy)


def _of_deep(values: Array, alpha: Array | None, largest: int = depth.FULL_RANGE) -> _Shades:
    """A grey mask's transparency is ignored, since it only marks one of the classes."""
    is_opaque = alpha is None or alpha.min() == 255
    if values.shape[2] == 1 or (is_opaque and (values == values[:, :, :1]).all()):
        return _of_numbers(values[:, :, 0])
    rgba = np.full((*values.shape[:2], 4), 255, np.uint8)
    rgba[:, :, :3] = depth.to_8_bits(values, 255 if values.max() <= 255 else largest)
    if alpha is not None:
        rgba[:, :, 3] = alpha
    return _of_colours(rgba)


def _decoded(data: bytes) -> _Shades:
    if deep := convert.read_deep(data):
        return _of_deep(deep.values, deep.alpha)
    from shardkit.images import pillow

    image = pillow.load(data)
    largest = pillow.largest_value(data, image)
    is_lossy = image.format in ("JPEG", "MPO", "AVIF") or (image.format == "WEBP" and b"VP8L" not in data[:4096])
    is_lossy |= "jpeg" in str(image.info.get("compression"))
    if image.mode == "P":
        palette = np.array([*(image.getpalette() or []), *[0] * 768][:768])
        return _Shades(np.asarray(image), palette.reshape(-1, 3), _LEVELS)
    if image.mode in ("1", "L"):
        is_inverted = pillow.has_inverted(image)
        numbers = _unstretched(255 - _LEVELS if is_inverted else _LEVELS, min(largest, 255))
        return _Shades(np.asarray(image.convert("L")), _GREYS, numbers, is_lossy, is_inverted and largest == 1)
    if image.mode[0] in "IF":
        is_stretched = image.format == "PPM" and image.mode == "I"
        return _of_numbers(_unstretched(np.asarray(image), largest, 65535) if is_stretched else np.asarray(image))
    rgba = np.array(image.convert("RGBA"))
    if largest > 255 and image.mode in ("RGB", "RGBA"):
        return _of_deep(convert.deep_colours(data, rgba[:, :, :3].copy(), largest), rgba[:, :, 3], largest)
    return _of_colours(rgba, min(largest, 255), is_lossy)


def _mapped(shades: _Shades, rule: MaskRule) -> Array:
    classes = np.full(len(shades.numbers), -1 if rule.rest is None else rule.rest)
    keys = np.array([key if isinstance(key, tuple) else (key,) * 3 for key, _ in rule.pairs]).reshape(-1, 3)
    if shades.is_lossy and rule.pairs:
        nearest = np.full(len(classes), 256**3 if rule.rest is None else 3 * _NEAR**2)
        for colour, (_, value) in zip(keys, rule.pairs, strict=True):
            distances = ((shades.colours - colour) ** 2).sum(axis=1)
            classes[distances < nearest], nearest = value, np.minimum(nearest, distances)
        return classes
    names_colours = any(isinstance(key, tuple) for key, _ in rule.pairs)
    for colour, (_, value) in zip(keys, rule.pairs, strict=True):
        classes[(shades.colours == colour).all(axis=1) & (names_colours | (shades.numbers < 0))] = value
    for key, value in rule.pairs:
        if isinstance(key, int):
            classes[shades.numbers == key] = value
    return classes


def _classes(shades: _Shades, rule: MaskRule, used: Array) -> Array:
    """Return the class of each place, or -1."""
    if rule.threshold is not None:
        return np.where(shades.colours.max(axis=1) >= rule.threshold, 1, 0)
    if rule.pairs or rule.rest is not None:
        # A number names a palette's index, except that 0 and 255 name the colours of a black and white one.
        numbers = {key for key, _ in rule.pairs if isinstance(key, int)}
        if numbers - {0} == {255} and np.isin(shades.colours[used].sum(axis=1), (0, 765)).all():
            shades = shades._replace(numbers=shades.colours[:, 0])
        return _mapped(shades, rule)
    if shades.is_lossy or shades.is_ambiguous or (shades.numbers[used] < 0).any():
        raise BadImage(Fault.MASK_NOT_INDEXED)
    return shades.numbers


def _as_grey(data: bytes) -> bytes:
    """Return an 8-bit palette PNG as a grey one of its indices, which are coded alike. Any other stays as it is."""
    contents = png.parse(data)
    if (contents.bits, contents.colour) != (8, png.PALETTE) or contents.body(b"eXIf"):
        return data
    return png.build(contents._replace(colour=png.GREY, extras=[]))


def _indices(contents: png.Contents) -> Array:
    """Return the values of a plain grey PNG."""
    return pixels.png_samples(contents) if contents.interlaced else convert.palette_indices(contents)


def read(data: bytes, rule: MaskRule) -> tuple[Array, Array, bytes | None]:
    """Return a mask's classes, the distinct ones, and a plain PNG of them if the file already is one."""
    try:
        data, shape = check(_as_grey(data) if data.startswith(png.SIGNATURE) and not rule.is_given else data)
        plain = data if shape and (shape[0], shape[3]) == (PNG, 1) else None
        shades = _Shades(_indices(png.parse(plain)), _GREYS, _LEVELS) if plain else _decoded(data)
    except BadImage:
        raise BadImage(Fault.MASK_UNREADABLE) from None
    used = distinct_values(shades.places) if shades.places.dtype == np.uint8 else np.arange(len(shades.numbers))
    classes = _classes(shades, rule, used)
    if classes[used].min() < 0 or classes[used].max() > 255:
        raise BadImage(Fault.MASK_VALUE)
    if plain and (classes[used] == used).all():
        return shades.places, used, plain
    table = classes.astype(np.uint8)
    mask = cv2.LUT(shades.places, table) if shades.places.dtype == np.uint8 else table[shades.places]
    return mask, classes[used], None


def decode(data: bytes) -> Array:
    """Return a stored mask as height x width."""
    if data.startswith(png.SIGNATURE):
        contents = png.parse(data)
        if (contents.bits, contents.colour, contents.interlaced, contents.extras) == (8, png.GREY, 0, []):
            with suppress(BadImage):
                return _indices(contents).copy()
    return read(data, MaskRule())[0].copy()  # shards that others wrote may hold any mask, even a rotated one
