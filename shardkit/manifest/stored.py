"""A shardkit dataset as a manifest, with labels mended on request."""

from collections.abc import Iterator

import numpy as np

from shardkit.catalog import choose_split, load_index
from shardkit.errors import ManifestError
from shardkit.images import CHECK_VERSION
from shardkit.manifest.places import Origin, origins_of, spell, tidied
from shardkit.manifest.rows import Listing, Rows
from shardkit.shards import ShardSet, entries_of
from shardkit.sidecar import strings
from shardkit.storage import Store
from shardkit.text import counted, excerpt

_BLOCK = 8192
_FORM = ("size", "channels", "store")


class Fixes:
    """New labels by path. Each must name exactly one stored image."""

    def __init__(self, name: str, blocks: Iterator[Rows]) -> None:
        self._name = name
        self._labels: dict[str, tuple[str, int]] = {}
        self._images: dict[str, str] = {}  # the whole address that each fix has met
        self.changed = 0
        for rows in blocks:
            for at, path in enumerate(tidied(rows.paths)):
                place = f"{name}, line {rows.lines[at]}"
                if at in rows.faults:
                    raise ManifestError(f"{place}: {rows.faults[at].detail}. Every row of --relabel must be usable.")
                if self._labels.setdefault(path, (rows.labels[at], rows.lines[at]))[0] != rows.labels[at]:
                    raise ManifestError(f"{place}: {excerpt(path)} has another label on line {self._labels[path][1]}.")

    def apply(self, rows: Rows, origins: list[Origin]) -> None:
        below, whole = (spell(origins, np.array(rows.lines), rows.paths, is_whole) for is_whole in (False, True))
        for names in (below, whole) if not self._labels.keys().isdisjoint(below + whole) else ():
            for at, name in enumerate(names):
                if name not in self._labels:
                    continue
                label, line = self._labels[name]
                if self._images.setdefault(name, whole[at]) != whole[at]:
                    raise ManifestError(
                        f"{self._name}, line {line}: {excerpt(name)} could be {self._images[name]} or {whole[at]}. "
                        "Give its whole path."
                    )
                self.changed += rows.labels[at] != label
                rows.labels[at] = label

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
        self.shards = ShardSet(store, [shard for name in names for shard in index.splits[name].shards], index.labels)
        self.origins = origins_of(index)
        latest = {run.split: run.settings for run in index.runs}
        self.settings = latest["train" if "train" in names else names[0]]
        # One split's resizing must not reach another.
        if len({repr([latest[name][key] for key in _FORM]) for name in names}) > 1:
            self.settings = {key: value for key, value in self.settings.items() if key not in _FORM}
        self.holdouts: dict[str, str] = {split or name: latest[name].get("holdout", "") for name in names}
        self.labels = index.labels
        self.is_checked = all(run.settings.get("check") == CHECK_VERSION for run in index.runs)
        self.fixes: Fixes | None = None

    def _blocks(self, remarks: list[str]) -> Iterator[Rows]:
        self.shards.confirm_present()
        for shard, columns in enumerate(self.shards.sidecars()):
            entries = entries_of(self.shards, shard, columns)
            paths, labels = strings(columns, "path"), strings(columns, "label")
            for own in (slice(start, start + _BLOCK) for start in range(0, len(entries), _BLOCK)):
                keys = entries[own].tobytes().hex(" ", entries.itemsize).split()
                rows = Rows(paths[own], labels[own], columns["row"][own].tolist(), keys=keys)
                if self.fixes:
                    self.fixes.apply(rows, self.origins)
                yield rows
        if self.fixes:
            self.fixes.conclude()
            remarks.append(f"{counted(self.fixes.changed, 'label')} changed")

    def listing(self) -> Listing:
        remarks: list[str] = []
        description = f"a shardkit dataset: {', '.join(self.counts)}"
        return Listing("dataset", description, self._blocks(remarks), self.labels, remarks=remarks, unit="row")
