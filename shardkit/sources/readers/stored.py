"""A shardkit dataset as a manifest."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardkit.dataset.index import Run, choose_split, load_index
from shardkit.dataset.paths import Roots
from shardkit.dataset.shards import ShardReader
from shardkit.images.checking import CHECK_VERSION
from shardkit.runtime.display import excerpt
from shardkit.schema.block import Block
from shardkit.schema.field import Schema
from shardkit.sources.fixes import Fixes
from shardkit.sources.kept_columns import KeptColumns
from shardkit.sources.readers import RowStream
from shardkit.sources.splits import SplitChoice
from shardkit.storage import Store

_BLOCK = 8192
_IMAGE_SETTINGS = ("size", "channels", "store")


class StoredRows:
    """The samples of one split or of all, in stored order. A row's line is its number in the dataset."""

    def __init__(self, store: Store, choice: SplitChoice) -> None:
        self.store, self.index = store, load_index(store)
        index, taken = self.index, choice.only
        # --split names the split to take. One that the source lacks is the name that its only split is to get.
        if choice.split and not taken and not choice.ignore and (choice.split in index.splits or len(index.splits) > 1):
            taken = choice.split
        names = [choose_split(store, index, taken)] if taken else list(index.splits)
        # The split that each of those goes to.
        self.destinations = {name: choice.split or ("train" if choice.ignore else name) for name in names}
        self.shards = ShardReader.of(store, index, *names)
        self.is_checked = all(run.settings.get("check") == CHECK_VERSION for run in index.runs)
        self.fixes: Fixes | None = None

    def sources_of(self, split: str) -> list[str]:
        """Return the splits that go to one."""
        return [name for name, destination in self.destinations.items() if destination == split]

    def runs_of(self, split: str) -> list[Run]:
        return [run for name in self.sources_of(split) for run in self.index.runs_of(name)]

    def settings_of(self, split: str) -> dict[str, Any]:
        """Return the settings of the samples that go to a split; none if no samples do."""
        latest = [self.index.runs_of(name)[-1].settings for name in self.sources_of(split)]
        if len({repr([settings[key] for key in _IMAGE_SETTINGS]) for settings in latest}) > 1:
            # One split's resizing must not reach another's samples.
            return {key: value for key, value in latest[0].items() if key not in _IMAGE_SETTINGS}
        return latest[0] if latest else {}

    def drawn_from(self, split: str) -> str | None:
        """Return the split that a holdout took the samples from that go to `split`, if they all are held out."""
        drawn = {self.index.splits[name].drawn_from for name in self.sources_of(split)}
        return drawn.pop() if len(drawn) == 1 and split not in drawn else None

    @property
    def group_column(self) -> str | None:
        """The column that the samples are held out by, if they stay on their sides."""
        return next(filter(None, (self.settings_of(name).get("holdout_by") for name in self._unmerged())), None)

    def _unmerged(self) -> list[str]:
        return [split for split in self.destinations.values() if len(self.sources_of(split)) == 1]

    def _blocks(self, columns: list[str], remarks: list[str]) -> Iterator[Block]:
        self.shards.confirm_present()
        roots, stored = Roots(self.index.roots), self.index.schema
        schema = Schema([stored.label, *(stored.columns[name] for name in columns if name in stored.columns)])
        splits = [to for name, to in self.destinations.items() for _ in self.index.shards(name)]
        for shard, sidecar in enumerate(self.shards.sidecars()):
            whole = sidecar.block(schema)
            whole.numbers["entry"] = self.shards.entries(shard, sidecar)
            for positions in np.split(np.arange(len(whole)), range(_BLOCK, len(whole), _BLOCK)):
                block = whole.take(positions)
                block.cells["split"] = [splits[shard]] * len(block)
                if self.fixes:
                    self.fixes.apply(block, roots)
                yield block
        if self.fixes:
            self.fixes.conclude()
            remarks += self.fixes.remarks()

    def stream(self, kept: KeptColumns) -> RowStream:
        remarks: list[str] = []
        names = dict.fromkeys([*self.index.schema.columns, *(self.fixes.columns if self.fixes else ())])
        columns = [name for name in names if kept.keeps_all or name in kept.types]
        description = f"a shardkit dataset: {', '.join(self.destinations)}"
        labels = self.index.schema.label.type_name
        if names:
            description += f", with the columns {', '.join(map(excerpt, names))}"
        blocks, cells_are = (
            self._blocks(columns, remarks),
            "values" if self.fixes and self.fixes.are_values else "stored",
        )
        return RowStream(
            "dataset", description, blocks, labels, remarks=remarks, unit="row", columns=columns, cells_are=cells_are
        )
