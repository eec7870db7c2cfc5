"""Which split each row of a run goes to, and which rows a dataset holds already."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from google_crc32c import value as crc32c

from shardkit.arrays import Array, hashes, scramble
from shardkit.catalog import Index
from shardkit.errors import Fault, OutputError
from shardkit.manifest.places import origins_of, spell, tidied
from shardkit.options import Holdout
from shardkit.shards import ShardSet
from shardkit.sidecar import strings
from shardkit.storage import Store
from shardkit.text import excerpt
from shardkit.writing.spool import Selection, Spool

logger = logging.getLogger("shardkit")
_LEFT_OUT = 128  # added to a row's side


@dataclass(frozen=True)
class Share:
    """The rows of a run that are for one split."""

    split: str
    is_chosen: Array  # for each row of the run
    count: int  # of the chosen ones
    filtered: int


@dataclass(frozen=True)
class Overlap:
    """Rows whose image another split has too."""

    split: str
    rows: int
    example: str


def _among(values: Array, ordered: Array) -> Array:
    if not len(ordered):
        return np.zeros(len(values), bool)
    order = np.argsort(values)  # which spares the cache
    found = np.empty(len(values), bool)
    found[order] = ordered.take(ordered.searchsorted(values[order]), mode="clip") == values[order]
    return found


class _Stored:
    """The images of some splits, known by 64-bit hashes of their addresses, and on request with their labels."""

    def __init__(self, store: Store, index: Index, splits: list[str], with_labels: bool) -> None:
        self._shards = ShardSet(store, [shard for split in splits for shard in index.shards(split)], index.labels)
        self._origins = origins_of(index)
        self.images = np.empty(len(self._shards), np.int64)
        self.samples = np.empty(len(self._shards) * with_labels, np.int64)
        for start, (places, labels) in zip(self._shards.starts, self._columns(with_labels), strict=False):
            self.images[start : start + len(places)] = hashes(places)
            if with_labels:
                self.samples[start : start + len(places)] = self.paired(
                    self.images[start : start + len(places)], labels
                )
        self.images.sort()
        self.samples.sort()

    def _columns(self, with_labels: bool) -> Iterator[tuple[list[str], list[str]]]:
        for columns in self._shards.sidecars():
            places = spell(self._origins, columns["row"], strings(columns, "path"), is_whole=True)
            yield places, strings(columns, "label") if with_labels else []

    def label_of(self, place: str) -> str:
        return next(labels[places.index(place)] for places, labels in self._columns(True) if place in places)

    def paired(self, images: Array, labels: list[str]) -> Array:
        paired: Array = images * 1_000_003 + hashes(tidied(labels) if self._shards.has_masks else labels)
        return paired

    def has_elsewhere(self, names: list[str], labels: list[str]) -> bool:
        """Say whether most of some rows are stored with the same label, if under another root."""
        lacking = set(zip(names, labels, strict=True))
        wanted = len(lacking)
        for columns in self._shards.sidecars():
            stored = spell(self._origins, columns["row"], strings(columns, "path"), is_whole=False)
            lacking.difference_update(zip(stored, strings(columns, "label"), strict=True))
        return 2 * len(lacking) < wanted


def _held_out(names: list[str], holdout: Holdout, splits: list[str], sides: Array) -> Array:
    """Move some rows of the first split. Each share has a draw of its own, so adding one moves no other's rows."""
    numbers, left = np.fromiter(map(crc32c, map(str.encode, names)), np.uint64), 1.0
    for name, share in holdout.shares:
        is_drawn = scramble(numbers, "holdout", name) / 2.0**64 < share / left
        sides, left = np.where((sides == 0) & is_drawn, splits.index(name), sides), left - share
    return sides


class Division:
    """`splits` are the run's. Rows go to the first, unless the holdout or a dataset's own splits say otherwise."""

    def __init__(self, spool: Spool, splits: list[str], holdout: Holdout, store: Store, base: Index | None) -> None:
        self._spool = spool
        self._sides = sides = np.zeros(len(spool), np.uint8)
        for manifest, start in zip(spool.manifests, spool.starts, strict=False):
            for name, count in manifest.stored.counts.items() if manifest.stored else ():
                sides[start : (start := start + count)] = splits.index(name)
        self.skipped = 0  # rows that are stored already
        self.overlaps: dict[str, Overlap] = {}
        held = list(base.splits) if base else []
        # An append skips what any split has, or a grown manifest would bring held-out rows back.
        compared = held if set(held) & set(splits) else []
        self._own = _Stored(store, base, compared, True) if base and compared else None
        self._others = {name: _Stored(store, base, [name], False) for name in held if base and not compared}
        for selection in spool.sweep() if holdout.shares or base or spool.filtered else ():
            own = slice(selection.rows[0], selection.rows[-1] + 1)
            paths, labels = selection.texts()
            if holdout.shares:
                sides[own] = _held_out(
                    spell(spool.origins, selection.numbers, paths, False), holdout, splits, sides[own]
                )
            is_left_out = selection.faults == Fault.FILTERED
            if base:
                is_left_out |= self._compare(selection, spell(spool.origins, selection.numbers, paths, True), labels)
            sides[own][is_left_out] += _LEFT_OUT
        if self._own and not self.skipped:
            first = next(spool.sweep())
            if self._own.has_elsewhere(spell(spool.origins, first.numbers, first.texts()[0], False), first.texts()[1]):
                logger.warning(
                    "shardkit: the dataset has these paths and labels under another root. If the images have only "
                    "moved, this stores them twice: stop, and link the old root to the new one."
                )
        del self._own, self._others
        counts = np.sum([np.bincount(sides[at : at + 2**20], minlength=256) for at in range(0, len(sides), 2**20)], 0)
        self.shares = [
            Share(name, sides == side, int(counts[side]), int(counts[side + _LEFT_OUT]))
            for side, name in enumerate(splits)
        ]

    @property
    def count(self) -> int:
        """The rows that are chosen for any split."""
        return sum(share.count for share in self.shares)

    @property
    def is_chosen(self) -> Array:
        return self._sides < _LEFT_OUT

    def _compare(self, selection: Selection, places: list[str], labels: list[str]) -> Array:
        """Return which rows are stored already, and note those that other splits have."""
        images, is_fit = hashes(places), selection.faults == 0
        is_stored = np.zeros(len(places), bool)
        if self._own:
            is_stored = is_fit & _among(self._own.paired(images, labels), self._own.samples)
            self.skipped += int(is_stored.sum())
            for at in np.flatnonzero(is_fit & ~is_stored & _among(images, self._own.images))[:1]:
                raise OutputError(
                    f"{self._spool.manifests[selection.source].name}, line {selection.lines[at]}: {places[at]} is "
                    f"stored as {excerpt(self._own.label_of(places[at]))}, and here it is {excerpt(labels[at])}. "
                    "Nothing was added. To change stored labels, write the dataset anew with --relabel."
                )
        for name, other in self._others.items():
            if len(both := np.flatnonzero(is_fit & ~is_stored & _among(images, other.images))):
                before = self.overlaps.get(name, Overlap(name, 0, places[both[0]]))
                self.overlaps[name] = Overlap(name, before.rows + len(both), before.example)
        return is_stored
