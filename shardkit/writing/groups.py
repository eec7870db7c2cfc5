"""`--holdout-by`: rows with the same value in a column are a group, and a group is on one side of a holdout."""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from shardkit.dataset.hashes import content_hashes
from shardkit.dataset.shards import ShardReader
from shardkit.errors import UsageError
from shardkit.runtime.arrays import Array, among, lengths, sorted_together
from shardkit.runtime.display import counted, excerpt, remark
from shardkit.schema.block import Block
from shardkit.schema.cells import unmarked
from shardkit.schema.class_columns import without_zero_fraction
from shardkit.sources.spool import Spool
from shardkit.storage import Store
from shardkit.writing.plan import Plan


class Groups:
    """A group that the dataset has already keeps its side. A row with no value is never held out."""

    def __init__(self, plan: Plan, out: Store, name: str, sides: list[str]) -> None:
        base, self._settings = plan.base, plan.settings
        self._field = base.schema.columns.get(name, base.schema.label)
        stored = [side for side in sides if side in base.splits]
        self._stored = {side: sorted_together(self._of_shards(ShardReader.of(out, base, side))) for side in stored}
        self._added = {side: [np.empty(0, np.uint64)] for side in sides if side in self._settings.splits}
        self._without_value = 0

    @classmethod
    def of(cls, plan: Plan, out: Store) -> Groups | None:
        """Return the groups of the holdout that a run draws, copies or adds to, if it goes by groups."""
        base, settings = plan.base, plan.settings
        for split in settings.splits:
            whole = plan.drawn_from(split) or split
            recorded = [run.settings for run in base.runs_of(whole)[-1:]]
            recorded += [settings.recorded(whole)] if whole in settings.splits else []
            if name := next(filter(None, (own.get("holdout_by") for own in recorded)), None):
                return cls(plan, out, name, plan.sides_of(split))
        return None

    def _values(self, cells: list[str]) -> list[bytes]:
        """Values that differ only as `Ada` and `ada ` do, or `5` and `5.0`, are one group."""
        return [
            without_zero_fraction(own.decode().strip().casefold()).encode() for own in self._field.identities(cells)
        ]

    def _of_shards(self, shards: ShardReader) -> Iterator[Array]:
        for sidecar in shards.sidecars():
            yield content_hashes(self._values(list(set(sidecar.texts(self._field.name)))))

    def keys(self, block: Block) -> tuple[Array, Array]:
        """Return the hash of each row's value, and whether it has one."""
        cells = block.cells[self._field.name]
        distinct = list(set(block.good_cells(self._field.name)))
        values = self._values(self._field.stored(distinct))
        places = {cell: at for at, cell in enumerate(distinct, 1)}
        chosen = np.array([places.get(cell, 0) for cell in cells])
        return content_hashes([b"", *values])[chosen], lengths([b"", *values])[chosen] > 0

    def keep_sides(self, keys: Array, numbers: Array, is_free: Array) -> None:
        """Send the rows that a holdout may move to the side that has their group."""
        for side, stored in self._stored.items():
            if side in self._settings.splits:
                numbers[is_free & among(keys, stored)] = self._settings.splits.index(side)

    def note(self, block: Block, numbers: Array, keys: Array, has_value: Array) -> None:
        """Note the side that each of some rows goes to in the end."""
        is_good = block.faults == 0
        for side, added in self._added.items():
            is_there = is_good & (numbers == self._settings.splits.index(side))
            added.append(np.unique(keys[is_there & has_value]))
            self._without_value += int(np.count_nonzero(is_there & ~has_value))

    def conclude(self, spool: Spool, counts: dict[str, int]) -> None:
        self._refuse_parted(spool)
        if not self._settings.holdout.by:
            return
        self._refuse_empty(counts)
        if self._without_value:
            rows = counted(self._without_value, "row")
            remark(f"No value in {self._field.title}, and so not held out: {rows}.", self._settings.quiet)

    def _refuse_parted(self, spool: Spool) -> None:
        """A row that names its own split is not drawn, and another type may make two values one."""
        added = {side: sorted_together(own) for side, own in self._added.items()}
        for side, other in permutations(dict.fromkeys([*added, *self._stored]), 2):
            for taken in (own[other] for own in (self._stored, added) if side in added and other in own):
                if len(shared := added[side][among(added[side], taken)]):
                    raise UsageError(
                        f"the dataset is held out by {self._field.title}, and {self._value_among(spool, shared)} would "
                        f"be in both '{side}' and '{other}'. Give --ignore-splits and no --split, so that the holdout "
                        "chooses the sides; to divide a copy anew, add --holdout and --holdout-by."
                    )

    def _value_among(self, spool: Spool, keys: Array) -> str:
        found = (
            block.cells[self._field.name][at]
            for _, block in spool.sweep()
            for at in np.flatnonzero(among(self.keys(block)[0], keys))
        )
        return excerpt(unmarked(next(found)))

    def _refuse_empty(self, counts: dict[str, int]) -> None:
        """With few groups, the draw may miss a side."""
        if self._settings.append or not any(counts.values()):
            return
        wanted = [self._settings.splits[0], *(name for name, share in self._settings.holdout.fractions if share)]
        if empty := [name for name in wanted if not counts[name]]:
            raise UsageError(
                f"no value of {self._field.title} was drawn for '{empty[0]}', since there are few. Give --holdout "
                "another share or another name for the split, or choose the sides in a column called split."
            )
