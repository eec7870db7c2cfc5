"""Segmentation masks. They are stored as 8-bit grey PNGs of class indices, which every decoder reads alike."""

from typing import NamedTuple

import cv2
import numpy as np

from shardkit.arrays import Array
from shardkit.errors import BadImage, Fault
from shardkit.images import convert, jpeg, pixels, png
from shardkit.images.common import PNG, Mask
from shardkit.images.mask_rule import MaskRule

_NEAR = 64  # how far lossy coding may have moved a level that a map with `*` names
_GREYS = np.arange(256).repeat(3).reshape(-1, 3)


class _Picture(NamedTuple):
    """A mask as a table of shades, and each pixel's place in it."""

    places: Array
    colours: Array  # what each place shows, as 8-bit RGB
    numbers: Array  # the value that each place stands for; -1 for a colour
    is_lossy: bool = False


def _decoded(data: bytes) -> _Picture:
    image = convert.load(data)
    is_lossy = image.format in ("JPEG", "MPO", "AVIF") or (image.format == "WEBP" and b"VP8L" not in data[:4096])
    is_lossy |= "jpeg" in str(image.info.get("compression"))
    levels = np.arange(256)
    if image.mode == "P":
        palette = np.array([*(image.getpalette() or []), *[0] * 768][:768])
        return _Picture(np.asarray(image), palette.reshape(-1, 3), levels)
    if image.mode in ("1", "L"):
        # Pillow stretches 1, 2 and 4 bits to the range of 8.
        bits = 1 if image.mode == "1" else data[24] if image.format == "PNG" else 8
        return _Picture(np.asarray(image.convert("L")), _GREYS, levels // (255 // (2**bits - 1)), is_lossy)
    if image.mode[0] in "IF":
        values, places = np.unique(np.asarray(image), return_inverse=True)
        values = values.astype(np.float64)
        numbers = np.where((values >= 0) & (values == np.floor(values)) & (values < 2**31), values, -1).astype(np.int64)
        return _Picture(places.reshape(image.size[::-1]), np.nan_to_num(values).repeat(3).reshape(-1, 3), numbers)
    rgba = np.asarray(image.convert("RGBA"))
    codes, places = np.unique(rgba.view("<u4"), return_inverse=True)
    shades = codes.view(np.uint8).reshape(-1, 4).astype(np.int64)
    colours, alpha = shades[:, :3], shades[:, 3:]
    if (alpha < 255).any():  # painted on a transparent ground
        colours = colours * alpha // 255 if colours[alpha[:, 0] > 0].any() else alpha.repeat(3, 1)
    is_grey = (colours == colours[:, :1]).all(axis=1) & (alpha[:, 0] == 255).all()
    return _Picture(places.reshape(rgba.shape[:2]), colours, np.where(is_grey, colours[:, 0], -1), is_lossy)


def _mapped(picture: _Picture, rule: MaskRule) -> Array:
    classes = np.full(len(picture.numbers), -1 if rule.rest is None else rule.rest)
    keys = np.array([key if isinstance(key, tuple) else (key,) * 3 for key, _ in rule.pairs]).reshape(-1, 3)
    if picture.is_lossy and rule.pairs:
        nearest = np.full(len(classes), 256**3 if rule.rest is None else 3 * _NEAR**2)
        for colour, (_, value) in zip(keys, rule.pairs, strict=True):
            distances = ((picture.colours - colour) ** 2).sum(axis=1)
            classes[distances < nearest], nearest = value, np.minimum(nearest, distances)
        return classes
    for colour, (_, value) in zip(keys, rule.pairs, strict=True):
        classes[(picture.colours == colour).all(axis=1) & (rule.names_colours | (picture.numbers < 0))] = value
    for key, value in rule.pairs:
        if isinstance(key, int):
            classes[picture.numbers == key] = value
    return classes


def _classes(picture: _Picture, rule: MaskRule, used: Array) -> Array:
    """Return the class of each place, or -1."""
    if rule.threshold is not None:
        return np.where(picture.colours.max(axis=1) >= rule.threshold, 1, 0)
    if rule.pairs or rule.rest is not None:
        # A number names a palette's index, except that 0 and 255 name the colours of a black and white one.
        numbers = {key for key, _ in rule.pairs if isinstance(key, int)}
        if numbers - {0} == {255} and np.isin(picture.colours[used].sum(axis=1), (0, 765)).all():
            picture = picture._replace(numbers=picture.colours[:, 0])
        return _mapped(picture, rule)
    if picture.is_lossy or (picture.numbers[used] < 0).any():
        raise BadImage(Fault.MASK_NOT_INDEXED)
    return picture.numbers


def _used(places: Array, count: int) -> Array:
    if places.dtype != np.uint8:
        return np.arange(count)
    # Most rows of a mask add nothing to the row above, so only the pixels that differ from it are counted.
    changed = places[1:][places[1:] != places[:-1]]
    return np.flatnonzero(np.bincount(np.concatenate([places[0], changed])))


def resized(mask: Array, height: int, width: int) -> Array:
    """Take the pixel nearest to each centre, so that no value appears that was not there."""
    if mask.shape == (height, width):
        return mask
    # In whole numbers, since OpenCV's releases round a centre on an edge differently.
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(mask.shape, (height, width), strict=True)
    )
    picked: Array = mask.take(rows, 0).take(columns, 1)
    return picked


def _indices(data: bytes, lines: bytes) -> Array:
    indices = png.unfiltered(lines, int.from_bytes(data[20:24], "big"))
    return pixels.decode(data, PNG, 0, 0, 1)[:, :, 0] if indices is None else indices


def _read(data: bytes, rule: MaskRule) -> tuple[Array, Array, bytes | None]:
    """Return a mask's classes, the distinct ones, and a plain PNG of them if the file already is one."""
    plain = indices = None
    try:
        if data.startswith(jpeg.START):
            jpeg.check(data)
        elif data.startswith(png.SIGNATURE):
            plain = png.without_palette(data) if rule == MaskRule() else data
            shape, lines = png.inflated(plain)
            indices = _indices(plain, lines) if shape and shape[3] == 1 else None
        plain = None if indices is None else plain
        picture = _decoded(data) if indices is None else _Picture(indices, _GREYS, _GREYS[:, 0])
    except BadImage:
        raise BadImage(Fault.MASK_UNREADABLE) from None
    used = _used(picture.places, len(picture.numbers))
    classes = _classes(picture, rule, used)
    if classes[used].min() < 0 or classes[used].max() > 255:
        raise BadImage(Fault.MASK_VALUE)
    if plain and (classes[used] == used).all():
        return picture.places, used, plain
    table = classes.astype(np.uint8)
    return (
        cv2.LUT(picture.places, table) if picture.places.dtype == np.uint8 else table[picture.places],
        classes[used],
        None,
    )


def store(data: bytes, rule: MaskRule, source: tuple[int, int], target: tuple[int, int]) -> Mask:
    """Check a mask against its image's upright size, and bring it to the size that the image is stored in."""
    mask, values, file = _read(data, rule)
    if mask.shape != source:
        raise BadImage(Fault.MASK_SIZE)
    if source != target:
        mask, file = resized(mask, *target), None
        values = _used(mask, 256)
    present = np.zeros(256, bool)
    present[values] = True
    return Mask(file or pixels.encode(mask[:, :, None], PNG)[0], np.packbits(present).tobytes())


def decode(data: bytes) -> Array:
    """Return a stored mask as height x width."""
    # Shards that others wrote may hold any mask, even a rotated one.
    if data[24:26] != b"\x08\x00" or not data.startswith(png.SIGNATURE) or b"eXIf" in data or b"tRNS" in data:
        return _read(data, MaskRule())[0].copy()
    return _indices(data, b"" if data[png.INTERLACED] else png.lines(data)).copy()
