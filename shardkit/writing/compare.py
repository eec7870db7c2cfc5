"""What a dataset's images have in common, for the summary of a run: with other splits, and under other labels."""

from dataclasses import dataclass

import numpy as np

from shardkit.dataset.hashes import Form, field_hashes
from shardkit.dataset.index import Index
from shardkit.dataset.paths import Roots
from shardkit.runtime.arrays import Array, among, repeated, sorted_together
from shardkit.schema.field import Schema
from shardkit.schema.sidecar import Sidecar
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


def _ranked_labels(twice: Array, sidecar: Sidecar, form: Form, schema: Schema) -> Array:
    """For the rows whose image is among `twice`, return its place there and half of the label's hash, as one number."""
    order = np.argsort(form["image_hash"])  # which spares the cache
    images, labels = form["image_hash"][order], field_hashes(sidecar, form, schema.label)[order]
    places = twice.searchsorted(images)
    is_twice = twice.take(places, mode="clip") == images
    ranked: Array = places[is_twice].astype(np.uint64) << np.uint64(32) | labels[is_twice] >> np.uint64(32)
    return ranked


class Comparison:
    """Compares the splits that a run wrote with themselves and with all others. It holds two splits' hashes at most."""

    def __init__(self, store: Store, index: Index, written: list[str], quiet: bool) -> None:
        self._store, self._index, self._quiet, self._roots = store, index, quiet, Roots(index.roots)
        self.overlaps: list[Overlap] = []
        self.conflicts: list[Conflict] = []
        compared = [split for split in index.splits if split not in written]
        for split in written:
            images = sorted_together(self._contents(split).images())
            for other in compared:
                self._note_overlap(split, images, other)
            compared.append(split)
            twice = repeated(images)
            del images
            self._note_conflict(split, twice)

    def _contents(self, split: str) -> StoredContents:
        return StoredContents(self._store, self._index, [split], self._quiet)

    def _rows_with(self, split: str, images: Array) -> tuple[int, str]:
        """Count the rows that have one of some images, and return the address of the first too."""
        count, firsts = 0, []
        for sidecar, forms in self._contents(split).by_shard():
            if len(found := np.flatnonzero(np.any([among(form["image_hash"], images) for form in forms], axis=0))):
                count += len(found)
                at = int(found[sidecar["row"][found].argmin()])
                firsts.append((int(sidecar["row"][at]), sidecar.cells("path")[at]))
        row, path = min(firsts)
        return count, self._roots.absolute(np.array([row]), [path])[0]

    def _note_overlap(self, split: str, images: Array, other: str) -> None:
        shared = sorted_together(own[among(own, images)] for own in self._contents(other).images())
        if len(shared):
            self.overlaps.append(Overlap(other, *self._rows_with(split, shared), split))

    def _note_conflict(self, split: str, twice: Array) -> None:
        if not len(twice) or self._index.schema.pictures:  # an image may be in many pairs
            return
        shards, schema = self._contents(split).by_shard(), self._index.schema
        ranked = sorted_together(_ranked_labels(twice, sidecar, forms[0], schema) for sidecar, forms in shards)
        differences = ranked[1:] ^ ranked[:-1]
        has_other_label = (differences > 0) & (differences < 2**32)
        if len(places := np.unique(ranked[1:][has_other_label] >> np.uint64(32))):
            _, example = self._rows_with(split, twice[places])
            self.conflicts.append(Conflict(split, len(places), example))
