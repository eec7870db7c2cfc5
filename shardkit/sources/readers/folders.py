"""Folders that need no list: images with `.gt.txt` files, a folder per class, and images beside their masks."""

import pickle
import re
import tempfile
from bisect import bisect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from typing import IO

from shardkit.dataset.paths import file_names
from shardkit.errors import Fault, ManifestError
from shardkit.names import IMAGE_EXTENSION, SPLIT_WORDS, split_words
from shardkit.runtime.arrays import any_has, batched, lengths
from shardkit.runtime.display import counted, excerpt
from shardkit.schema.block import Block
from shardkit.sources.options import Parsing
from shardkit.sources.readers import RowStream
from shardkit.sources.readers.lines import MAX_LINE, decode_whole
from shardkit.storage import PRIVATE, Root, Store

LISTS = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "labels.json")
_BLOCK, _SORTED_AT_ONCE, _SAMPLE, _MAX_DEPTH = 4096, 100_000, 5000, 32
_IMAGE = re.compile(IMAGE_EXTENSION + "$")
_HIDDEN = (".", "__MACOSX/", "@eaDir/")
_IMAGES = re.compile(r"(?i)(?:jpeg)?images?/|imgs?/")
_IMAGES_WORD = re.compile(r"(?:jpeg)?images?|imgs?")
_MASKS_WORD = re.compile(
    r"segmentationclass(?:aug)?|(?:seg(?:mentation)?)?(?:masks?|labels?|maps?)|segmentations?|segs?"
    r"|annotations?|annots?|anns?|groundtruths?|gts?"
)
_LIST = re.compile(
    r"(?i)(?!readme|licen[cs]e|class|source|.*\.gt\.txt).*\.(?:txt|csv|tsv|jsonl?|lst|odgt|parquet|mdb)(?:\.gz)?"
)


def _merged(files: list[IO[bytes]]) -> Iterator[list[str]]:
    """Merge sorted runs a batch at a time: all that is up to the least of the batches' ends can go."""
    heads = {file: pickle.load(file) for file in files}
    while heads:
        last, merged = min(head[-1] for head in heads.values()), list[str]()
        for file, head in list(heads.items()):
            merged += head[: (cut := bisect(head, last))]
            heads[file] = head[cut:] or pickle.load(file)
            if not heads[file]:
                del heads[file]
        yield sorted(merged)


def _sorted(names: Iterator[str]) -> Iterator[list[str]]:
    """Sort in bounded memory: one folder may hold millions of files."""
    with ExitStack() as stack:
        files: list[IO[bytes]] = []
        for run in map(sorted, batched(names, _SORTED_AT_ONCE)):
            if not files and len(run) < _SORTED_AT_ONCE:
                yield run
                return
            files.append(stack.enter_context(tempfile.TemporaryFile()))
            for batch in chain(batched(run, 2048), [[]]):
                pickle.dump(batch, files[-1])
            files[-1].seek(0)
            run.clear()
        yield from _merged(files)


def _walk(store: Store, folder: str) -> Iterator[list[str]]:
    if folder.count("/") > _MAX_DEPTH:
        raise ManifestError(f"{store.locate(folder)} is over the limit of {_MAX_DEPTH} folders deep. Is it a loop?")
    for names in _sorted(store.scan(folder)):
        if folder and f"{PRIVATE}/" in names:  # a dataset, such as the one that this run writes
            return
        if not any_has(names, "/") and not any_has(["", *names], "\n."):  # no folder, and nothing hidden
            yield list(map(folder.__add__, names))
            continue
        for name in names:
            if not name.startswith(_HIDDEN):
                yield from _walk(store, folder + name) if name.endswith("/") else [[folder + name]]


def walk(store: Store, folder: str = "") -> Iterator[str]:
    """Yield the files below a folder in code-point order, less hidden ones and those of datasets."""
    return chain.from_iterable(_walk(store, folder))


def _unlabelled(paths: Iterable[str], first: int = 1) -> Iterator[Block]:
    for batch in batched(paths, _BLOCK):
        images = list(filter(_IMAGE.search, batch))
        yield Block.of(images, [""] * len(images), range(first, first + len(images))).storable()
        first += len(images)


def _label_file(image: str) -> str:
    return _IMAGE.sub("", image).removesuffix(".bin").removesuffix(".nrm") + ".gt.txt"


def with_label_files(blocks: Iterable[Block], root: Root, parsing: Parsing) -> Iterator[Block]:
    """Give each image the one line of the `.gt.txt` file beside it."""
    known_good: list[str] = []
    for block in blocks:
        names = list(map(_label_file, file_names(block.paths, parsing.drop_prefix)))
        for at, data in root.read(names, tuple(known_good)):
            if isinstance(data, Fault):
                block.reject(at, Fault.NO_LABEL)
                continue
            known_good = known_good or [names[at]]
            label = decode_whole(data, names[at], parsing.encoding).removesuffix("\n").removesuffix("\r")
            if "\n" in label or len(data) > MAX_LINE:
                block.reject(at, Fault.BAD_LABEL)
            else:
                block.labels[at] = label
        yield block


def _text_files(store: Store, root: Root, parsing: Parsing, remarks: list[str]) -> Iterator[Block]:
    found = used = 0

    def counting() -> Iterator[str]:
        nonlocal found
        for path in walk(store):
            found += path.endswith(".gt.txt")
            yield path

    for block in with_label_files(_unlabelled(counting()), root, parsing):
        used += len(set(map(_label_file, block.where(block.faults != Fault.NO_LABEL).paths)))
        yield block
    if found > used:
        remarks.append(f"{counted(found - used, '.gt.txt file')} with no image, and so not stored")


def _classes(store: Store) -> Iterator[Block]:
    for block in _unlabelled(walk(store)):
        block.labels[:] = [path.partition("/")[0] if "/" in path else "" for path in block.paths]
        if "" in block.labels:
            block.reject(lengths(block.labels) == 0, Fault.NO_LABEL)
        yield block


def _pairs(store: Store, pairs: list[tuple[str, str]]) -> Iterator[Block]:
    """A mask has its image's name, with the extension that the masks have."""
    count = 0
    for images, masks in pairs:
        first = next(filter(_IMAGE.search, walk(store, masks)), ".png")
        extension = first[first.rfind(".") :]
        for block in _unlabelled(walk(store, images), count + 1):
            block.labels[:] = [masks + path[len(images) : path.rfind(".")] + extension for path in block.paths]
            count += len(block)
            yield block


def _without(word: re.Pattern[str], folder: str) -> set[str]:
    """Return what is left of a folder's name, in small letters and digits, for each place where it has a word."""
    name = re.sub(r"[\W_]", "", folder.lower())
    places = (word.match(name, at) for at in range(len(name)))
    return {name[: found.start()] + name[found.end() :] for found in places if found}


def mask_pairs(top: list[str]) -> list[tuple[str, str]]:
    """Return each folder of images among a folder's names with its one folder of masks.

    Their names differ only in a word, as `train_images/` and `train_masks/` do, or `train/` and `trainannot/`.
    """
    folders = [name for name in top if name.endswith("/") and not name.startswith(_HIDDEN)]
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


def lists_among(names: list[str]) -> list[str]:
    """Return the names or paths that could be a manifest."""
    files = ((name, name.rpartition("/")[2]) for name in names)
    return [name for name, file in files if _LIST.fullmatch(file) and not file.startswith(_HIDDEN)]


def _is_dataset(store: Store, folder: str) -> bool:
    return next(store.scan(f"{folder}{PRIVATE}/"), None) is not None


def _doubt(folders: list[str], loose: list[str], sample: list[str]) -> str:
    """Say why a folder may not be one of classes."""
    if lists := lists_among(loose + sample):
        return f"it holds {excerpt(lists[0])}, which may be the manifest to give"
    if len(folders) < 2:
        return "it has no .gt.txt files, and under two folders of images"
    if named := [name for name in folders if name[:-1].lower() in SPLIT_WORDS or _IMAGES.fullmatch(name)]:
        return f"{excerpt(named[0])} looks like no class, so you may mean that folder itself"
    deep = [path for path in sample if path.count("/") > 1 and _IMAGE.search(path)]
    return f"{excerpt(deep[0])} is more than one folder down" if deep else ""


def sniff(store: Store, top: list[str], root: Root, parsing: Parsing) -> RowStream:
    """`top` holds the names in the folder, other than those of images."""
    folders = [name for name in top if name[-1] == "/" and not name.startswith(_HIDDEN)]
    # Each look costs a request, and only a few names or a name such as train/ can sway the choice.
    folders = [name for name in folders if not ((len(folders) < 10 or split_words(name)) and _is_dataset(store, name))]
    sample = [] if parsing.dialect else list(islice(walk(store), _SAMPLE))
    if parsing.dialect == "gt-txt" or any(path.endswith(".gt.txt") for path in sample):
        remarks: list[str] = []
        blocks = _text_files(store, root, parsing, remarks)
        return RowStream("gt-txt", "images with .gt.txt files", blocks, "text", remarks=remarks, unit="file")
    if parsing.dialect != "class-folders" and (pairs := mask_pairs(folders)):
        description = ", and ".join(f"the images in {images} with the masks in {masks}" for images, masks in pairs)
        return RowStream("mask-folders", description, _pairs(store, pairs), "mask", unit="file")
    if parsing.dialect == "mask-folders":
        raise ManifestError(f"{store} needs one folder named like images/ and one like masks/. Else list the pairs.")
    if not parsing.dialect and (doubt := _doubt(folders, [name for name in top if name[-1] != "/"], sample)):
        raise ManifestError(
            f"cannot tell where the labels of the folder {store} are: {doubt}. "
            "If each folder in it is a class, give --dialect class-folders."
        )
    return RowStream("class-folders", "a folder per class", _classes(store), "class", unit="file")
