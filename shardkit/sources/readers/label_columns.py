"""A label that is spread over several columns: a list of numbers, or a 0 or a 1 for each class."""

from collections.abc import Sequence
from itertools import chain, compress
from typing import NamedTuple

from shardkit.errors import Fault
from shardkit.names import TRUTHS
from shardkit.schema.block import Block
from shardkit.schema.cells import UNFIT_MARK, as_json, means_missing, unmarked


def truth(cell: str) -> bool | None:
    return TRUTHS.get(unmarked(cell).strip().lower())


def sign(cell: str) -> bool | None:
    return {"1": True, "-1": False}.get(unmarked(cell).strip())


class LabelColumns(NamedTuple):
    """A reader puts the first column in a block's labels, and each other in one of the `cell_names`."""

    positions: Sequence[int]
    titles: Sequence[str]  # which are the classes, where the columns are flags
    are_flags: bool
    is_list: bool  # or else the label is one class
    are_signs: bool  # the flags are -1 and 1, as CelebA's are
    has_headings: bool

    @property
    def cell_names(self) -> dict[str, int]:
        return {f"label/{at}": at for at in self.positions[1:]}

    def _of_flags(self, row: tuple[str, ...]) -> str:
        flags = list(map(sign if self.are_signs else truth, row))
        if None in flags:
            at, no = flags.index(None), "-1" if self.are_signs else "0"
            return f"{UNFIT_MARK}{unmarked(row[at]) or 'nothing'} in place of a {no} or a 1 for {self.titles[at]}"
        classes = list(compress(self.titles, flags))
        if self.is_list:
            return as_json(classes)
        return classes[0] if len(classes) == 1 else f"{UNFIT_MARK}a 1 for {' and '.join(classes) or 'no class'}"

    def joined(self, block: Block) -> Block:
        columns = [block.labels, *(block.cells.pop(name) for name in self.cell_names)]
        rows = list(zip(*columns, strict=True))
        if self.are_flags:
            labels = {row: self._of_flags(row) for row in set(rows)}
            block.labels[:] = map(labels.__getitem__, rows)
            block.reject([at for at, label in enumerate(block.labels) if label[0] == UNFIT_MARK], Fault.BAD_VALUE)
        elif set("".join(chain.from_iterable(columns))) <= set("0123456789+-.eE") and all(map(all, columns)):
            block.labels[:] = (f"[{', '.join(row)}]" for row in rows)
        else:  # in quotes, so that a decimal comma or an empty cell moves no number
            texts = (list(map(unmarked, row)) for row in rows)
            block.labels[:] = ("" if all(map(means_missing, map(str.strip, row))) else as_json(row) for row in texts)
        return block
