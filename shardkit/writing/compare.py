"""What a dataset's images have in common, for the summary of a run: with other splits, and under other labels."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from shardkit.dataset.hashes import label_hashes
from shardkit.dataset.index import Index
from shardkit.dataset.paths import Roots
from shardkit.runtime.arrays import Array, among, repeated, sorted_together
from shardkit.schema.block import Block
from shardkit.schema.field import Schema
from shardkit.storage import Store
from shardkit.writing.stored import StoredContents


@dataclass(frozen=True)
class Overlap:
    """The samples of a split that a run wrote, `of_split`, whose images the other `split` has too."""

    split: str
    rows: int
    example: str
    of_split: str


@dataclass(frozen=True)
class Conflict:
    """The images that a split has under more than one label."""

    split: str
    images: int
    example: str


def _ranked_labels(twice: Array, block: Block, schema: Schema) -> Array:
    """For the rows whose image is among `twice`, return its place there and half of the label's hash, as one number."""
    rows = block.where(among(block.numbers["image_hash"], twice))
    places = twice.searchsorted(rows.numbers["image_hash"]).astype(np.uint64)
    ranked: Array = places << np.uint64(32) | label_hashes(rows, schema) >> np.uint64(32)
    return ranked


class Comparison:
    """Compares the splits that a run wrote with themselves and with all others. It holds two splits' hashes at most."""

    def __init__(self, store: Store, index: Index, written: list[str], quiet: bool) -> None:
        self._store, self._index, self._quiet, self._roots = store, index, quiet, Roots(index.roots)
        self.overlaps: list[Overlap] = []
        self.conflicts: list[Conflict] = []
        compared = [split for split in index.splits if split not in written]
        for split in written:
            images = self._contents(split).sorted_images()
            for other in compared:
                self._note_overlap(split, images, other)
            compared.append(split)
            twice = repeated(images)
            del images
            self._note_conflict(split, twice)

    def _contents(self, split: str, every_form: bool = False) -> StoredContents:
        return StoredContents(self._store, self._index, [split], self._quiet, every_form)

    def _example(self, split: str, images: Array) -> str:
        """Return the address of the first row that has one of some images."""
        firsts = []
        for sidecar, columns in self._contents(split).by_shard():
            if len(found := np.flatnonzero(among(columns["image_hash"], images))):
                at = int(found[sidecar["row"][found].argmin()])
                firsts.append((int(sidecar["row"][at]), sidecar.cells("path")[at]))
        row, path = min(firsts)
        return self._roots.absolute(np.array([row]), [path])[0]

    def _note_overlap(self, split: str, images: Array, other: str) -> None:
        shared = sorted_together(own[among(own, images)] for own in self._contents(other, every_form=True).images())
        if len(shared):
            rows = int(np.count_nonzero(among(images, shared)))
            self.overlaps.append(Overlap(other, rows, self._example(split, shared), split))

    def _note_conflict(self, split: str, twice: Array) -> None:
        if not len(twice):
            return
        ranked = sorted_together(self._contents(split).of_rows(partial(_ranked_labels, twice)))
        differences = ranked[1:] ^ ranked[:-1]
        has_other_label = (differences > 0) & (differences < 2**32)
        if len(places := np.unique(ranked[1:][has_other_label] >> np.uint64(32))):
            self.conflicts.append(Conflict(split, len(places), self._example(split, twice[places])))
