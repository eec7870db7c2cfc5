"""A shardkit dataset as a manifest, with labels mended on request."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from shardkit.dataset.index import choose_split, load_index
from shardkit.dataset.paths import RecordedRoot, by_root, canonical
from shardkit.dataset.shards import ShardReader
from shardkit.errors import ManifestError
from shardkit.images.checking import CHECK_VERSION
from shardkit.runtime.display import counted, excerpt
from shardkit.schema.block import Block
from shardkit.sources.readers import RowStream
from shardkit.storage import Store

_BLOCK = 8192
_IMAGE_SETTINGS = ("size", "channels", "store")


class Fixes:
    """New labels by path. Each must name exactly one stored image."""

    def __init__(self, name: str, blocks: Iterator[Block]) -> None:
        self._name = name
        self._labels: dict[str, tuple[str, int]] = {}
        self._images: dict[str, str] = {}  # the whole address that each fix has met
        self.changed = 0
        for block in blocks:
            for at, fault in block.rejected():
                raise ManifestError(
                    f"{name}, line {block.lines[at]}: {fault.detail}. Every row of --relabel must be usable."
                )
            for path, label, line in zip(canonical(block.paths), block.labels, block.lines.tolist(), strict=True):
                first_label, first_line = self._labels.setdefault(path, (label, line))
                if label != first_label:
                    raise ManifestError(f"{name}, line {line}: {excerpt(path)} has another label on line {first_line}.")

    def apply(self, block: Block, roots: list[RecordedRoot]) -> None:
        relative = by_root(RecordedRoot.relative, roots, block.lines, block.paths)
        absolute = by_root(RecordedRoot.absolute, roots, block.lines, block.paths)
        for at, path in chain(enumerate(relative), enumerate(absolute)):
            if path not in self._labels:
                continue
            label, line = self._labels[path]
            if self._images.setdefault(path, absolute[at]) != absolute[at]:
                raise ManifestError(
                    f"{self._name}, line {line}: {excerpt(path)} could be {self._images[path]} or {absolute[at]}. "
                    "Give its whole path."
                )
            if block.labels[at] != label:
                block.labels[at], self.changed = label, self.changed + 1

    def conclude(self) -> None:
        if unused := [path for path in self._labels if path not in self._images]:
            raise ManifestError(
                f"{self._name}, line {self._labels[unused[0]][1]}: the dataset has no image {excerpt(unused[0])} "
                f"({counted(len(unused), 'such row')}). Spell each path as `shardkit ls` does."
            )


class StoredRows:
    """The samples of one split or of all, in stored order. A row's line is its number in the dataset."""

    def __init__(self, store: Store, split: str | None) -> None:
        self.index = index = load_index(store)
        # A split that the source lacks is the name that its only split is to get.
        is_renamed = len(index.splits) == 1 and split not in index.splits
        names = [choose_split(store, index, split)] if split and not is_renamed else list(index.splits)
        self.counts = {split or name: index.splits[name].count for name in names}
        self.shards = ShardReader.of(store, index, *names)
        latest = {run.split: run.settings for run in index.runs}
        self.settings = latest["train" if "train" in names else names[0]]
        # One split's resizing must not reach another.
        if len({repr([latest[name][key] for key in _IMAGE_SETTINGS]) for name in names}) > 1:
            self.settings = {key: value for key, value in self.settings.items() if key not in _IMAGE_SETTINGS}
        self.holdouts: dict[str, str] = {split or name: latest[name].get("holdout", "") for name in names}
        self.is_checked = all(run.settings.get("check") == CHECK_VERSION for run in index.runs)
        self.fixes: Fixes | None = None

    def _blocks(self, remarks: list[str]) -> Iterator[Block]:
        self.shards.confirm_present()
        for shard, sidecar in enumerate(self.shards.sidecars()):
            whole = sidecar.block(self.index.schema)
            whole.numbers["entry"] = self.shards.entries(shard, sidecar)
            for positions in np.split(np.arange(len(whole)), range(_BLOCK, len(whole), _BLOCK)):
                block = whole.take(positions)
                if self.fixes:
                    self.fixes.apply(block, self.index.roots)
                yield block
        if self.fixes:
            self.fixes.conclude()
            remarks.append(f"{counted(self.fixes.changed, 'label')} changed")

    def stream(self) -> RowStream:
        remarks: list[str] = []
        description = f"a shardkit dataset: {', '.join(self.counts)}"
        labels = self.index.schema.label.type_name
        return RowStream("dataset", description, self._blocks(remarks), labels, remarks=remarks, unit="row")
