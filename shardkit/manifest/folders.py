"""Folders that need no list: images with `.gt.txt` files, a folder per class, and images beside their masks."""

import pickle
import re
import tempfile
from bisect import bisect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from typing import IO

from shardkit.errors import Fault, ManifestError
from shardkit.manifest import lines
from shardkit.manifest.places import file_names
from shardkit.manifest.rows import Listing, Rows
from shardkit.options import Parsing
from shardkit.storage import Root, Store
from shardkit.text import IMAGE_EXTENSION, counted, excerpt

LISTS = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "labels.json")
_BLOCK, _SORTED_AT_ONCE, _SAMPLE, _MAX_DEPTH = 4096, 100_000, 5000, 32
_IMAGE = re.compile(IMAGE_EXTENSION + "$")
_EXTENSION = re.compile(rf"{IMAGE_EXTENSION}(?=\0)")
_HIDDEN = (".", "__MACOSX/", "@eaDir/")
_IMAGES = re.compile(r"(?i)(?:jpeg)?images?/|imgs?/")
_MASKS = re.compile(r"(?i)(?:masks?|labels?|annotations?|segmentationclass(?:aug)?|gt)/")
_SPLIT = re.compile(r"(?i)(?:train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval)/")
_LIST = re.compile(r"(?i)(?!readme|licen[cs]e|class|source).*\.(?:txt|csv|tsv|jsonl?|lst|odgt|parquet|mdb)(?:\.gz)?")


def _batches(names: Iterable[str], size: int = _BLOCK) -> Iterator[list[str]]:
    rest = iter(names)
    while batch := list(islice(rest, size)):
        yield batch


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
        for run in map(sorted, _batches(names, _SORTED_AT_ONCE)):
            if not files and len(run) < _SORTED_AT_ONCE:
                yield run
                return
            files.append(stack.enter_context(tempfile.TemporaryFile()))
            for batch in chain(_batches(run, 2048), [[]]):
                pickle.dump(batch, files[-1])
            files[-1].seek(0)
            run.clear()
        yield from _merged(files)


def _walk(store: Store, folder: str) -> Iterator[list[str]]:
    if folder.count("/") > _MAX_DEPTH:
        raise ManifestError(f"{store.locate(folder)} is over the limit of {_MAX_DEPTH} folders deep. Is it a loop?")
    for names in _sorted(store.scan(folder)):
        if "/" not in (joined := "\0" + "\0".join(names)) and "\0." not in joined:
            yield list(map(folder.__add__, names))
            continue
        for name in (name for name in names if not name.startswith(_HIDDEN)):
            yield from _walk(store, folder + name) if name[-1] == "/" else [[folder + name]]


def walk(store: Store, folder: str = "") -> Iterator[str]:
    """Yield the files below a folder in code-point order, less hidden ones."""
    return chain.from_iterable(_walk(store, folder))


def _unlabelled(paths: Iterable[str]) -> Iterator[Rows]:
    first = 1
    for batch in _batches(paths):
        if len(_EXTENSION.findall("\0".join([*batch, ""]))) < len(batch):
            batch = list(filter(_IMAGE.search, batch))
        yield Rows(batch, [""] * len(batch), range(first, first := first + len(batch))).storable()


def _label_files(images: list[str]) -> list[str]:
    stems = _EXTENSION.sub("", "\0".join([*images, ""])).replace(".bin\0", "\0").replace(".nrm\0", "\0")
    return stems.replace("\0", ".gt.txt\0").split("\0")[:-1]


def with_label_files(blocks: Iterable[Rows], root: Root, parsing: Parsing) -> Iterator[Rows]:
    """Give each image the one line of the `.gt.txt` file beside it."""
    witnesses: list[str] = []
    for rows in blocks:
        names = _label_files(file_names(rows.paths, parsing.drop_prefix))
        for at, data in root.read(names, tuple(witnesses)):
            if isinstance(data, Fault):
                rows.reject(at, Fault.NO_LABEL)
                continue
            witnesses = witnesses or [names[at]]
            text = lines.decode_whole(data, names[at], parsing.encoding)
            rows.labels[at] = label = text.removesuffix("\n").removesuffix("\r")
            if "\n" in label or len(data) > lines.MAX_LINE:
                rows.labels[at] = ""
                rows.reject(at, Fault.BAD_LABEL)
        yield rows


def _text_files(store: Store, root: Root, parsing: Parsing, remarks: list[str]) -> Iterator[Rows]:
    found = used = 0

    def counting() -> Iterator[str]:
        nonlocal found
        for path in walk(store):
            found += path.endswith(".gt.txt")
            yield path

    for rows in with_label_files(_unlabelled(counting()), root, parsing):
        used += len(
            set(_label_files([path for at, path in enumerate(rows.paths) if rows.faults.get(at) is not Fault.NO_LABEL]))
        )
        yield rows
    if found > used:
        remarks.append(f"{counted(found - used, '.gt.txt file')} with no image, and so not stored")


def _classes(store: Store) -> Iterator[Rows]:
    for rows in _unlabelled(walk(store)):
        rows.labels = [path.partition("/")[0] if "/" in path else "" for path in rows.paths]
        for at, label in enumerate(rows.labels) if "" in rows.labels else ():
            if not label:
                rows.reject(at, Fault.NO_LABEL)
        yield rows


def _pairs(store: Store, images: str, masks: str) -> Iterator[Rows]:
    """A mask has its image's name, with the extension that the masks have."""
    first = next(filter(_IMAGE.search, walk(store, masks)), ".png")
    extension = first[first.rfind(".") :]
    for rows in _unlabelled(walk(store, images)):
        rows.labels = [masks + path[len(images) : path.rfind(".")] + extension for path in rows.paths]
        yield rows


def _doubt(folders: list[str], loose: list[str], sample: list[str]) -> str:
    """Say why a folder may not be one of classes."""
    if lists := [path for path in loose + sample if _LIST.fullmatch(path.rpartition("/")[2])]:
        return f"it holds {excerpt(lists[0])}, which may be the manifest to give"
    if len(folders) < 2:
        return "it has no .gt.txt files, and under two folders of images"
    if named := [name for name in folders if _SPLIT.fullmatch(name) or _IMAGES.fullmatch(name)]:
        return f"{excerpt(named[0])} looks like no class, so you may mean that folder itself"
    deep = [path for path in sample if path.count("/") > 1 and _IMAGE.search(path)]
    return f"{excerpt(deep[0])} is more than one folder down" if deep else ""


def read(store: Store, top: list[str], root: Root, parsing: Parsing) -> Listing:
    """`top` holds the names in the folder, other than those of images."""
    folders = [name for name in top if name[-1] == "/" and not name.startswith(_HIDDEN)]
    images, masks = (list(filter(pattern.fullmatch, folders)) for pattern in (_IMAGES, _MASKS))
    sample = [] if parsing.dialect else list(islice(walk(store), _SAMPLE))
    if parsing.dialect == "gt-txt" or any(path.endswith(".gt.txt") for path in sample):
        remarks: list[str] = []
        blocks = _text_files(store, root, parsing, remarks)
        return Listing("gt-txt", "images with .gt.txt files", blocks, "text", remarks=remarks, unit="file")
    if parsing.dialect != "class-folders" and len(images) == len(masks) == 1:
        description = f"the images in {images[0]} with the masks in {masks[0]}"
        return Listing("mask-folders", description, _pairs(store, images[0], masks[0]), "mask", unit="file")
    if parsing.dialect == "mask-folders":
        raise ManifestError(f"{store} needs one folder named like images/ and one like masks/. Else list the pairs.")
    if not parsing.dialect and (doubt := _doubt(folders, [name for name in top if name[-1] != "/"], sample)):
        raise ManifestError(
            f"cannot tell where the labels of the folder {store} are: {doubt}. "
            "If each folder in it is a class, give --dialect class-folders."
        )
    return Listing("class-folders", "a folder per class", _classes(store), "class", unit="file")
