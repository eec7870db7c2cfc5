"""List the files below a folder in one order, and make rows of its images."""

import pickle
import re
import tempfile
from bisect import bisect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import batched, chain
from typing import IO

from shardkit.errors import Fault, ManifestError
from shardkit.names import IMAGE_EXTENSION
from shardkit.runtime.arrays import any_has
from shardkit.runtime.display import counted, excerpt
from shardkit.schema.block import Block
from shardkit.storage import PRIVATE, Store

IMAGE = re.compile(IMAGE_EXTENSION + "$")
HIDDEN = (".", "__MACOSX/", "@eaDir/")
_BLOCK, _SORTED_AT_ONCE, _MAX_DEPTH = 4096, 100_000, 32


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
        for run in map(sorted, batched(names, _SORTED_AT_ONCE, strict=False)):
            if not files and len(run) < _SORTED_AT_ONCE:
                yield run
                return
            files.append(stack.enter_context(tempfile.TemporaryFile()))
            for batch in chain(batched(run, 2048, strict=False), [()]):
                pickle.dump(batch, files[-1])
            files[-1].seek(0)
            run.clear()
        yield from _merged(files)


def _refuse_images_in_dataset(store: Store, folder: str, names: list[str]) -> None:
    """A dataset's folder is passed over, which must not hide any images."""
    inner = [name for name in names if name.endswith("/") and not name.startswith((*HIDDEN, PRIVATE))]
    paths = chain(map(folder.__add__, store.scan(folder)), *(walk(store, folder + name) for name in inner))
    if image := next(filter(IMAGE.search, paths), None):
        raise ManifestError(
            f"{store.locate(folder)} is OUT or holds a dataset, so its images, such as {excerpt(image)}, would not be "
            "read. Keep datasets in folders of their own."
        )


def _walk(store: Store, folder: str) -> Iterator[list[str]]:
    if folder.count("/") > _MAX_DEPTH:
        raise ManifestError(f"{store.locate(folder)} is over the limit of {_MAX_DEPTH} folders deep. Is it a loop?")
    for names in _sorted(store.scan(folder)):
        if folder and f"{PRIVATE}/" in names:  # a dataset, such as the one that this run writes
            _refuse_images_in_dataset(store, folder, names)
            return
        if not any_has(names, "/") and not any_has(["", *names], "\n."):  # no folder, and nothing hidden
            yield list(map(folder.__add__, names))
            continue
        for name in names:
            if not name.startswith(HIDDEN):
                yield from _walk(store, folder + name) if name.endswith("/") else [[folder + name]]


def walk(store: Store, folder: str = "") -> Iterator[str]:
    """Yield the files below a folder in code-point order, less hidden ones and those of datasets."""
    return chain.from_iterable(_walk(store, folder))


def is_dataset(store: Store, folder: str) -> bool:
    return next(store.scan(f"{folder}{PRIVATE}/"), None) is not None


class ImageRows:
    """Makes rows, with no labels yet, of the images among some files. It counts the other files."""

    def __init__(self) -> None:
        self.images = self.others = 0
        self.first_other = ""

    def blocks(self, paths: Iterable[str]) -> Iterator[Block]:
        for batch in batched(paths, _BLOCK, strict=False):
            images = list(filter(IMAGE.search, batch))
            if len(images) < len(batch):
                self.others += len(batch) - len(images)
                self.first_other = self.first_other or next(path for path in batch if not IMAGE.search(path))
            block = Block.of(images, [""] * len(images), range(self.images + 1, self.images + 1 + len(images)))
            self.images += len(images)
            # Python gives the bytes of a name that are not UTF-8 as surrogates, which cannot be stored.
            block.faults[block.storable().faults > 0] = Fault.BAD_NAME
            yield block

    def remarks(self) -> list[str]:
        if not self.others:
            return []
        return [
            f"{counted(self.others, 'file')} with no image's extension, such as {excerpt(self.first_other)}, not read"
        ]
