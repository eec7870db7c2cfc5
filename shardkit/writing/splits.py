"""Which split each row of a run goes to, and which rows a dataset has at the same address already."""

from dataclasses import dataclass

import numpy as np
from google_crc32c import value as crc32c

from shardkit.dataset.paths import Roots
from shardkit.errors import Fault, OutputError
from shardkit.runtime.arrays import Array, among, repeated, scramble
from shardkit.runtime.display import excerpt, shell_word
from shardkit.schema.block import Block
from shardkit.schema.cells import unmarked
from shardkit.schema.field import Field
from shardkit.sources.destinations import UNWANTED
from shardkit.sources.spool import Spool
from shardkit.storage import Store
from shardkit.writing.columns import compared_fields
from shardkit.writing.groups import Groups
from shardkit.writing.plan import Plan
from shardkit.writing.stored import Addressed, StoredAddresses

_LEFT_OUT = 128  # added to the number of a row's split; a run has at most 100


@dataclass(frozen=True)
class SplitRows:
    """The rows of a run that are for one split."""

    split: str
    is_chosen: Array  # for each row of the spool
    count: int  # of the chosen ones
    filtered: int


class SplitAssigner:
    """Rows go where the data sends them, unless the holdout draws them from the first split."""

    def __init__(self, spool: Spool, plan: Plan, row_splits: Array, out: Store) -> None:
        self._spool, self._plan, self._roots = spool, plan, Roots(spool.roots)
        self._numbers = np.where(row_splits == UNWANTED, np.uint8(_LEFT_OUT), row_splits)  # of each row's split
        self.skipped = 0  # rows that are stored already
        self._groups = Groups.of(plan, out)
        if plan.settings.holdout.fractions or plan.adds_to_splits or spool.has_filtered or self._groups:
            self._go_through_rows(out)
        self.splits = []
        for number, split in enumerate(plan.settings.splits):
            is_chosen, filtered = self._numbers == number, np.count_nonzero(self._numbers == number + _LEFT_OUT)
            self.splits.append(SplitRows(split, is_chosen, int(np.count_nonzero(is_chosen)), int(filtered)))
        self.count = sum(rows.count for rows in self.splits)
        if self._groups:
            self._groups.conclude(spool, {rows.split: rows.count for rows in self.splits})

    @property
    def is_chosen(self) -> Array:
        """Whether each row is for any split."""
        return self._numbers < _LEFT_OUT

    def _addressed(self, block: Block, fields: list[Field]) -> Addressed:
        return Addressed(block, block.numbers["row"], self._roots, fields)

    def _go_through_rows(self, out: Store) -> None:
        plan, spool, holdout = self._plan, self._spool, self._plan.settings.holdout
        # An append skips what any split has, or a grown manifest would bring held-out rows back.
        compared = [compared_fields([one], plan.base.schema) for one in spool.manifests]
        stored = StoredAddresses(out, plan.base, compared[0]) if plan.adds_to_splits else None
        told_by_query = self._told_by_query(stored) if holdout.fractions and spool.has_queries else None
        for manifest, block in spool.sweep():
            first = block.numbers["position"][0]
            numbers = self._numbers[first : first + len(block)]
            if self._groups:
                keys, has_value = self._groups.keys(block)
                self._hold_out_groups(self._groups, numbers, keys, has_value)
            elif holdout.fractions:
                self._hold_out(numbers, self._path_keys(block, told_by_query), numbers == 0)
            is_wanted = numbers < _LEFT_OUT
            is_left_out = is_wanted & (block.faults == Fault.FILTERED)
            if stored:
                if stored.fields != compared[manifest]:
                    stored = StoredAddresses(out, plan.base, compared[manifest])
                is_left_out |= self._is_stored(stored, block, is_wanted, spool.manifests[manifest].manifest.name)
            numbers[is_left_out] += _LEFT_OUT
            if self._groups:
                self._groups.note(block, numbers, keys, has_value)

    def _told_by_query(self, stored: StoredAddresses | None) -> Array:
        """Return the shown addresses that come with several queries, which are then ids and no signatures."""
        pairs = list(stored.queried) if stored else []
        for _, block in self._spool.sweep():
            own = self._addressed(block, [])
            pairs.append(np.c_[own.shown, own.queries][own.queries > 0])
        return repeated(np.unique(np.concatenate(pairs), axis=0)[:, 0])

    def _hold_out_groups(self, groups: Groups, numbers: Array, keys: Array, has_value: Array) -> None:
        if self._plan.settings.holdout.fractions:
            is_free = (numbers == 0) & has_value
            self._hold_out(numbers, keys, is_free)
            groups.keep_sides(keys, numbers, is_free)

    def _hold_out(self, numbers: Array, keys: Array, is_free: Array) -> None:
        """Move some rows out of split number 0. Each split has its own draw, so a new one moves no other's rows."""
        settings, left = self._plan.settings, 1.0
        for split, fraction in settings.holdout.fractions:
            is_drawn = scramble(keys, "holdout", split) / 2.0**64 < fraction / left
            numbers[is_drawn & is_free & (numbers == 0)] = settings.splits.index(split)
            left -= fraction

    def _path_keys(self, block: Block, told_by_query: Array | None) -> Array:
        paths = self._roots.relative(block.numbers["row"], block.paths)
        keys = np.fromiter(map(crc32c, map(str.encode, paths)), np.uint64)
        if told_by_query is not None and len(told_by_query):
            own = self._addressed(block, [])
            keys ^= np.where(among(own.shown, told_by_query), own.queries, 0)
        return keys

    def _is_stored(self, stored: StoredAddresses, block: Block, is_wanted: Array, manifest: str) -> Array:
        own = self._addressed(block, stored.fields)
        is_known = is_wanted & (block.faults == 0) & among(own.addresses, stored.addresses)
        if self._spool.has_queries:
            # Where samples differ only in what passes for a signature, the address tells nothing, and the images will.
            is_known &= ~(among(own.addresses, stored.repeated) & np.array(["?" in path for path in block.paths]))
        is_stored: Array = is_known & among(own.with_values, stored.with_values)
        if (is_relabelled := is_known & ~is_stored).any():
            at = int(is_relabelled.argmax())
            field, cell = stored.difference(own, at)
            where = f" in {field.title}" if field.column else ""
            option = f" --keep-columns {shell_word(field.column)}" if field.column else ""
            raise OutputError(
                f"{manifest}, line {block.lines[at]}: {own.paths[at]} is stored as "
                f"{excerpt(unmarked(cell))}{where}, and here it is {excerpt(unmarked(own.cells[field][at]))}. "
                "Nothing was added. If the stored value is right, mend the list or the options for its labels. "
                f"If not, first write the dataset onto itself with --relabel FILE{option} --overwrite."
            )
        self.skipped += int(is_stored.sum())
        return is_stored
