"""Folders of images beside folders of their masks."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice, product
from posixpath import splitext

import numpy as np

from shardkit.errors import ManifestError
from shardkit.names import split_words
from shardkit.runtime.display import counted, excerpt
from shardkit.schema.block import Block
from shardkit.sources.readers import RowStream
from shardkit.sources.readers.headings import has_word
from shardkit.sources.readers.walking import HIDDEN, IMAGE, ImageRows, walk
from shardkit.storage import Store

LIST_THE_PAIRS = "Give a list that has an image and its mask on each line."
_IMAGES_WORD = re.compile(r"(?:jpeg)?images?|imgs?")
_MASKS_WORD = re.compile(
    r"segmentationclass(?:aug)?|(?:seg(?:mentation)?)?(?:masks?|labels?)|seg(?:mentation)?maps?|segmentations?|segs?"
    r"|annotations?|annots?|anns?|groundtruths?|gts?"
)
_MASK_SUFFIX = re.compile(rf"[ _.-](?:{_MASKS_WORD.pattern})(?:[_-]?[0-9]+)?$", re.IGNORECASE)
_JPEG = re.compile(r"(?i)\.jpe?g$")
_NAMES, _PICTURES, _ROWS, _MAX_FOLDERS = 200, 3, 64, 8  # that are compared
_MASK_VALUES = 32  # at most, where a picture has hundreds

Measure = Callable[[str], tuple[tuple[int, ...], int]]  # `_size_and_values`, for one store


def _without(word: re.Pattern[str], folder: str) -> set[str]:
    """Return what is left of a folder's name, in small letters and digits, for each place where it has a word."""
    name = re.sub(r"[\W_]", "", folder.lower())
    places = (word.match(name, at) for at in range(len(name)))
    return {name[: found.start()] + name[found.end() :] for found in places if found}


def mask_pairs(top: list[str]) -> list[tuple[str, str]]:
    """Return each folder of images among a folder's names with its one folder of masks.

    Their names differ only in a word, as `train_images/` and `train_masks/` do, or `train/` and `trainannot/`.
    """
    folders = [name for name in top if name.endswith("/") and not name.startswith(HIDDEN)]
    masks = {name: rests for name in folders if (rests := _without(_MASKS_WORD, name))}
    pairs = []
    for images in folders:
        rests = _without(_IMAGES_WORD, images)
        if not rests and split_words(images):
            rests = {re.sub(r"[\W_]", "", images.lower())}
        partners = [name for name in masks if name != images and masks[name] & rests]
        if len(partners) == 1:
            pairs.append((images, partners[0]))
    return pairs


def names_mask(path: str) -> bool:
    """Say whether a path has a word such as "masks" in it."""
    return has_word(_MASKS_WORD, path)


def names_images(path: str) -> bool:
    return has_word(_IMAGES_WORD, path)


def mask_beside_image(paths: list[str]) -> tuple[str, str] | None:
    """Return an image and its mask that lie in one folder, as a.jpg and a_mask.png do, if there are such."""
    stems = {splitext(path)[0]: path for path in paths if IMAGE.search(path)}
    found = ((stems.get(_MASK_SUFFIX.sub("", stem)), path) for stem, path in stems.items())
    return next(((image, mask) for image, mask in found if image and image != mask), None)


def _first_images(store: Store, folder: str) -> dict[str, str]:
    """Return a folder's first images by their names in it, less the extension."""
    paths = filter(IMAGE.search, islice(walk(store, folder), _NAMES))
    return {splitext(path[len(folder) :])[0]: path for path in paths}


def _size_and_values(store: Store, path: str) -> tuple[tuple[int, ...], int]:
    """Return a picture's size, and how many values it has."""
    from shardkit.images import convert  # which loads the codecs

    data = store.get(path) or b""
    with suppress(Exception):  # a bad image is no evidence, and is rejected later
        picture = convert.read(data)
        values = picture.values if picture.indices is None else picture.indices
        return values.shape[:2], len(np.unique(values[:: len(values) // _ROWS + 1]))
    return (), 0


def _could_be_mask(path: str, measure: Measure) -> bool:
    return names_mask(path) or (not _JPEG.search(path) and 0 < measure(path)[1] <= _MASK_VALUES)


def _shows_mask(image: str, mask: str, measure: Measure) -> bool:
    if names_mask(mask) and not names_mask(image):
        return True
    if not _could_be_mask(mask, measure):
        return False
    (size, values), (mask_size, mask_values) = measure(image), measure(mask)
    return size == mask_size and mask_values <= _MASK_VALUES < values


def _may_hold_masks(store: Store, folder: str, measure: Measure) -> bool:
    """Look at any few images, which spares a folder of photos from being listed whole and sorted."""
    some = list(islice(filter(IMAGE.search, store.scan(folder)), _PICTURES))
    return not some or any(_could_be_mask(folder + name, measure) for name in some)


def _twins(own: dict[str, str], other: dict[str, str]) -> list[tuple[str, str]]:
    """Pair the files whose names are the same but for a suffix such as _mask, if most are."""
    plain = {_MASK_SUFFIX.sub("", stem): path for stem, path in other.items()} | other
    pairs = [(path, plain[stem]) for stem, path in own.items() if stem in plain]
    return pairs if 2 * len(pairs) > min(len(own), len(other)) else []


def pair_by_contents(store: Store, folders: list[str]) -> tuple[str, str] | None:
    """Return a folder of images and one that seems to hold their masks, whatever the two are called.

    Classes often have the same file names too, so a word in a name or the pixels must speak for masks.
    """
    if len(folders) > _MAX_FOLDERS:
        return None
    firsts, measure = cache(partial(_first_images, store)), cache(partial(_size_and_values, store))
    suspects = [folder for folder in folders if _may_hold_masks(store, folder, measure)]
    for masks, images in product(suspects, folders):
        pairs = _twins(firsts(images), firsts(masks))[:_PICTURES] if images != masks else []
        if pairs and all(_shows_mask(image, mask, measure) for image, mask in pairs):
            return images, masks
    return None


def have_same_names(store: Store, images: str, masks: str) -> bool:
    return not _first_images(store, images).keys().isdisjoint(_first_images(store, masks))


def _mask_extension(store: Store, images: str, masks: str) -> str:
    """Return the extension of the masks, having seen that they are named as their images are."""
    own, other = _first_images(store, images), _first_images(store, masks)
    if not other:
        first = next(walk(store, masks), None)
        raise ManifestError(
            f"{store.locate(masks)} holds no masks{f', but files such as {excerpt(first)}' if first else ''}. "
            "Give a list that has an image and its label on each line."
        )
    mask = next(iter(other.values()))
    # The first names of a large folder may just be those that have no mask.
    is_telling = len(own) < _NAMES or any(stem.startswith(tuple(own)) for stem in other)
    if own and own.keys().isdisjoint(other) and is_telling:
        raise ManifestError(
            f"in {store}, the mask {excerpt(mask)} does not have the name of an image such as "
            f"{excerpt(next(iter(own.values())))}. {LIST_THE_PAIRS}"
        )
    return splitext(mask)[1]


def _blocks(store: Store, extensions: dict[tuple[str, str], str], remarks: list[str]) -> Iterator[Block]:
    rows, mask_count = ImageRows(), 0
    for (images, masks), extension in extensions.items():
        mask_count += sum(1 for _ in filter(IMAGE.search, walk(store, masks)))
        for block in rows.blocks(walk(store, images)):
            block.labels[:] = [masks + path[len(images) : path.rfind(".")] + extension for path in block.paths]
            yield block
    remarks += rows.remarks()
    if mask_count > rows.images:
        remarks.append(f"{counted(mask_count - rows.images, 'mask')} more than there are images, and so not stored")


def stream(store: Store, pairs: list[tuple[str, str]], folders: list[str]) -> RowStream:
    extensions = {pair: _mask_extension(store, *pair) for pair in pairs}
    description = ", and ".join(f"the images in {images} with the masks in {masks}" for images, masks in pairs)
    if unused := [name for name in folders if not any(name in pair for pair in pairs)]:
        description += f"; not used: {', '.join(map(excerpt, unused[:12]))}"
    remarks: list[str] = []
    return RowStream(
        "mask-folders", description, _blocks(store, extensions, remarks), "mask", remarks=remarks, unit="file"
    )
