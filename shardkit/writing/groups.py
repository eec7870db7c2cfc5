"""`--holdout-by`: rows with the same value in a column are a group, and a group is on one side of a holdout."""

from collections.abc import Iterator

import numpy as np

from shardkit.dataset.hashes import content_hashes
from shardkit.dataset.shards import ShardReader
from shardkit.errors import UsageError
from shardkit.runtime.arrays import Array, among, lengths, sorted_together
from shardkit.schema.block import Block
from shardkit.storage import Store
from shardkit.writing.plan import Plan


class Groups:
    """A group that the dataset has already keeps its side. A row with no value is never held out."""

    def __init__(self, plan: Plan, out: Store, name: str) -> None:
        base, self._settings = plan.base, plan.settings
        self._field = base.schema.columns.get(name, base.schema.label)
        drawn = [split for split, own in self._settings.by_split.items() if own.drawn_from]
        sides = [split for split in dict.fromkeys([self._settings.splits[0], *drawn]) if split in base.splits]
        self._stored = {side: sorted_together(self._of_shards(ShardReader.of(out, base, side))) for side in sides}

    def _of_shards(self, shards: ShardReader) -> Iterator[Array]:
        for sidecar in shards.sidecars():
            yield content_hashes(self._field.identities(list(set(sidecar.texts(self._field.name)))))

    def keys(self, block: Block) -> tuple[Array, Array]:
        """Return the hash of each row's value, and whether it has one."""
        cells = block.cells[self._field.name]
        distinct = list(set(block.good_cells(self._field.name)))
        values = self._field.identities(self._field.stored(distinct))
        places = {cell: at for at, cell in enumerate(distinct, 1)}
        chosen = np.array([places.get(cell, 0) for cell in cells])
        return content_hashes([b"", *values])[chosen], lengths([b"", *values])[chosen] > 0

    def keep_sides(self, keys: Array, numbers: Array, is_free: Array) -> None:
        """Send the rows that a holdout may move to the side that has their group."""
        for side, stored in self._stored.items():
            numbers[is_free & among(keys, stored)] = self._settings.splits.index(side)

    def refuse_empty(self, counts: dict[str, int]) -> None:
        """With few groups, the draw may miss a side."""
        if self._settings.append or not any(counts.values()):
            return
        wanted = [self._settings.splits[0], *(name for name, share in self._settings.holdout.fractions if share)]
        if empty := [name for name in wanted if not counts[name]]:
            raise UsageError(
                f"no value of {self._field.title} was drawn for '{empty[0]}', since there are few. Give --holdout "
                "another share or another name for the split, or choose the sides in a column called split."
            )
