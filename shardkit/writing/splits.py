"""Which split each row of a run goes to, and which rows a dataset holds already."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from google_crc32c import value as crc32c

from shardkit.dataset.index import Index
from shardkit.dataset.paths import RecordedRoot, by_root, canonical
from shardkit.dataset.shards import ShardReader
from shardkit.errors import Fault, OutputError
from shardkit.runtime.arrays import Array, hashes, scramble
from shardkit.runtime.display import excerpt, logger
from shardkit.schema.block import Block, PackedTexts
from shardkit.schema.field import FileField
from shardkit.sources.spool import Spool
from shardkit.storage import Store
from shardkit.writing.settings import Settings

_LEFT_OUT = 128  # added to the number of a row's split; a run has at most 100


@dataclass(frozen=True)
class SplitRows:
    """The rows of a run that are for one split."""

    split: str
    is_chosen: Array  # for each row of the spool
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


class _StoredImages:
    """The images of some splits, known by 64-bit hashes of their addresses, and on request with their labels."""

    def __init__(self, store: Store, index: Index, splits: list[str], with_labels: bool) -> None:
        self._shards, self._index = ShardReader.of(store, index, *splits), index
        self.images = np.empty(len(self._shards), np.int64)
        self.samples = np.empty(len(self._shards) if with_labels else 0, np.int64)
        for start, (addresses, labels) in zip(self._shards.starts, self._by_shard(RecordedRoot.absolute), strict=False):
            own = slice(start, start + len(addresses))
            self.images[own] = hashes(addresses)
            if with_labels:
                self.samples[own] = self.with_labels(self.images[own], labels.tolist())
        self.images.sort()
        self.samples.sort()

    def _by_shard(
        self, spell: Callable[[RecordedRoot, list[str]], list[str]]
    ) -> Iterator[tuple[list[str], PackedTexts]]:
        for sidecar in self._shards.sidecars():
            paths = by_root(spell, self._index.roots, sidecar["row"], sidecar.cells("path").tolist())
            yield paths, sidecar.cells("label")

    def label_of(self, address: str) -> str:
        return next(
            labels[own.index(address)] for own, labels in self._by_shard(RecordedRoot.absolute) if address in own
        )

    def with_labels(self, images: Array, labels: list[str]) -> Array:
        """Return a hash of each image's hash and its label."""
        are_paths = isinstance(self._index.schema.label, FileField)
        both: Array = images * 1_000_003 + hashes(canonical(labels) if are_paths else labels)
        return both

    def has_elsewhere(self, paths: list[str], labels: list[str]) -> bool:
        """Say whether most of some rows are stored with the same label, if under another root."""
        lacking = set(zip(paths, labels, strict=True))
        wanted = len(lacking)
        for stored_paths, stored_labels in self._by_shard(RecordedRoot.relative):
            lacking.difference_update(zip(stored_paths, stored_labels.tolist(), strict=True))
        return 2 * len(lacking) < wanted


def _hold_out(paths: list[str], settings: Settings, numbers: Array) -> None:
    """Move some rows out of split number 0. Each split has a draw of its own, so a new one moves no other's rows."""
    path_hashes, left = np.fromiter(map(crc32c, map(str.encode, paths)), np.uint64), 1.0
    for split, fraction in settings.holdout.fractions:
        is_drawn = scramble(path_hashes, "holdout", split) / 2.0**64 < fraction / left
        numbers[is_drawn & (numbers == 0)] = settings.splits.index(split)
        left -= fraction


class SplitAssigner:
    """Rows go to the run's first split, unless the holdout or a copied dataset's own splits say otherwise."""

    def __init__(self, spool: Spool, settings: Settings, store: Store, base: Index) -> None:
        self._spool = spool
        self._numbers = np.zeros(len(spool), np.uint8)  # of each row's split
        self.skipped = 0  # rows that are stored already
        self.overlaps: dict[str, Overlap] = {}
        for spooled in spool.manifests:
            if dataset := spooled.manifest.dataset:
                own = np.array([settings.splits.index(split) for split in dataset.counts], np.uint8)
                self._numbers[spooled.positions.start : spooled.positions.stop] = own.repeat([*dataset.counts.values()])
        if settings.holdout.fractions or base.splits or spool.has_filtered:
            self._go_through_rows(settings, store, base)
        self.splits = []
        for number, split in enumerate(settings.splits):
            is_chosen, filtered = self._numbers == number, np.count_nonzero(self._numbers == number + _LEFT_OUT)
            self.splits.append(SplitRows(split, is_chosen, int(np.count_nonzero(is_chosen)), int(filtered)))
        self.count = sum(rows.count for rows in self.splits)

    @property
    def is_chosen(self) -> Array:
        """Whether each row is for any split."""
        return self._numbers < _LEFT_OUT

    def _go_through_rows(self, settings: Settings, store: Store, base: Index) -> None:
        spool, stored, others = self._spool, None, {}
        if base.splits.keys() & settings.splits:
            # An append skips what any split has, or a grown manifest would bring held-out rows back.
            stored = _StoredImages(store, base, list(base.splits), with_labels=True)
        else:
            others = {split: _StoredImages(store, base, [split], with_labels=False) for split in base.splits}
        for manifest, block in spool.sweep():
            first = block.numbers["position"][0]
            numbers = self._numbers[first : first + len(block)]
            if settings.holdout.fractions:
                _hold_out(self._spelled(RecordedRoot.relative, block), settings, numbers)
            is_left_out = block.faults == Fault.FILTERED
            if stored:
                is_left_out |= self._is_stored(stored, block, spool.manifests[manifest].manifest.name)
            elif others:
                self._note_overlaps(others, block.good())
            numbers[is_left_out] += _LEFT_OUT
        if stored and not self.skipped:
            _, block = next(spool.sweep())
            if stored.has_elsewhere(self._spelled(RecordedRoot.relative, block), block.labels):
                logger.warning(
                    "shardkit: the dataset has these paths and labels under another root. If the images have only "
                    "moved, this stores them twice: stop, and link the old root to the new one."
                )

    def _spelled(self, spell: Callable[[RecordedRoot, list[str]], list[str]], block: Block) -> list[str]:
        return by_root(spell, self._spool.roots, block.numbers["row"], block.paths)

    def _is_stored(self, stored: _StoredImages, block: Block, manifest: str) -> Array:
        addresses, is_good = self._spelled(RecordedRoot.absolute, block), block.faults == 0
        images = hashes(addresses)
        is_stored: Array = is_good & _among(stored.with_labels(images, block.labels), stored.samples)
        if (is_relabelled := is_good & ~is_stored & _among(images, stored.images)).any():
            at = is_relabelled.argmax()
            raise OutputError(
                f"{manifest}, line {block.lines[at]}: {addresses[at]} is stored as "
                f"{excerpt(stored.label_of(addresses[at]))}, and here it is {excerpt(block.labels[at])}. "
                "Nothing was added. To change stored labels, write the dataset anew with --relabel."
            )
        self.skipped += int(is_stored.sum())
        return is_stored

    def _note_overlaps(self, others: dict[str, _StoredImages], block: Block) -> None:
        addresses = self._spelled(RecordedRoot.absolute, block)
        images = hashes(addresses)
        for split, other in others.items():
            if len(both := np.flatnonzero(_among(images, other.images))):
                before = self.overlaps.get(split, Overlap(split, 0, addresses[both[0]]))
                self.overlaps[split] = replace(before, rows=before.rows + len(both))
