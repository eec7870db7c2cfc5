"""What the field types have in common whose values are in their cells, such as numbers and lists."""

import json
import re
from abc import abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import numpy as np

from shardkit.errors import Fault, UsageError
from shardkit.runtime.arrays import Array, lengths
from shardkit.runtime.display import excerpt
from shardkit.schema.block import Block
from shardkit.schema.cells import MAX_CELL, UNFIT_MARK, cell_of, means_missing, unmarked
from shardkit.schema.field import Batch, Feature, Field, LabelStats, Spec
from shardkit.schema.sidecar import Sidecar

_PEEKED = 64  # cells, to see whether they repeat


@cache
def _finder(usual: str) -> re.Pattern[str]:
    """Return a search, among cells with a NUL round each, for those that are neither usual nor empty."""
    return re.compile(rf"\0(?!(?:{usual})?\0)([^\0]++)")


@dataclass(frozen=True)
class ValueField(Field):
    """A new type needs `type_name`, `expected`, `dtype` and `spell`. Its stored cells are JSON, unless it says more.

    Reading a manifest only checks the cells, since a column's type may not be known until the last row. The workers
    bring them into their stored form.
    """

    expected: ClassVar[str]  # ends the sentence "which is no ..."
    dtype: ClassVar[type]  # in a batch; `np.object_` for what is no tensor
    usual: ClassVar[str] = ""  # a pattern of cells that are in their stored form already, and need no closer look
    sign: ClassVar[str] = ""  # a pattern of further cells that show this type, if it is ever taken unasked
    repeats: ClassVar[bool] = False  # many rows have the same cell, whatever the first ones show

    # Parsing

    @abstractmethod
    def spell(self, cell: str) -> str:
        """Return the stored form of a cell, which is empty for a missing value. Raises `ValueError`.

        A copy of a dataset spells its stored cells again, so those must fit too.
        """

    def stored_cell(self, cell: str) -> str | None:
        """As `spell`, with None for a cell that does not fit."""
        if cell.startswith(UNFIT_MARK) or len(cell) > MAX_CELL:
            return None
        try:
            return cell and self.spell(cell)
        except ValueError, RecursionError:
            return None

    def _unusual(self, cells: list[str]) -> set[str]:
        """One search of all cells takes a fifth of the time of a loop."""
        if self.repeats or len(set(cells[:_PEEKED])) < _PEEKED / 2:
            cells = list(set(cells))
        whole = "\0".join(["", *cells, ""])
        if not self.usual or (len(whole) > MAX_CELL and max(map(len, cells)) > MAX_CELL):
            return set(cells)
        return set() if self.are_usual(cells, whole) else set(_finder(self.usual).findall(whole))

    def are_usual(self, cells: list[str], whole: str) -> bool:
        """Say so if a quicker test than the pattern shows it. `whole` has the cells with a NUL round each."""
        return False

    def stored(self, cells: list[str]) -> list[str]:
        respelled = {cell: self.stored_cell(cell) or "" for cell in self._unusual(cells)}
        return list(map(respelled.get, cells, cells, strict=True)) if respelled else cells

    def parse(self, block: Block, stats: LabelStats) -> None:
        cells = block.cells[self.name]
        unusual = self._unusual(cells)
        stats.needs_spelling |= bool(unusual)
        if misfits := {cell for cell in unusual if self.stored_cell(cell) is None}:
            block.reject(np.array([cell in misfits for cell in cells]), Fault.BAD_VALUE)
        if self.column is None:
            block.reject(lengths(self.stored(cells)) == 0, Fault.NO_LABEL)
        self.note(block.good_cells(self.name), stats)

    def note(self, cells: list[str], stats: LabelStats) -> None:
        """Add to `stats` what the index must know of some cells that fit."""

    def is_shown_by(self, cells: list[str], stats: LabelStats) -> bool:
        """Say whether each cell is missing, or plainly of this type. If so, note them."""
        for cell in self._unusual(cells):
            stats.needs_spelling = True
            is_plain = re.fullmatch(self.sign, cell.strip(), re.DOTALL) or (self.is_tensor and means_missing(cell))
            if cell and (not is_plain or self.stored_cell(cell) is None):
                return False
        self.note(cells, stats)
        return True

    def explain(self, fault: Fault, cell: str) -> str | None:
        if fault is not Fault.BAD_VALUE or self.stored_cell(cell) is not None:
            return None
        if cell.startswith(UNFIT_MARK):
            return f"{self.title} has {excerpt(unmarked(cell))[1:-1]}, which it cannot hold"
        problem = f"over the limit of {MAX_CELL:,} characters" if len(cell) > MAX_CELL else f"no {self.expected}"
        return f"{self.title} has {excerpt(unmarked(cell))}, which is {problem}"

    def cell_for(self, value: Any) -> str:
        """Return the stored cell for a value that a transform has made."""
        cell = cell_of(value)
        if (stored := self.stored_cell(cell)) is None:
            raise UsageError(f"{self.explain(Fault.BAD_VALUE, cell)}. Add the value under another name.")
        return stored

    # Storing

    @property
    def feature_name(self) -> str:
        return self.column or "image/label"

    def present(self, block: Block) -> tuple[list[str], Array | None]:
        """Return the cells that have a value and, unless they are all, their positions."""
        cells = block.cells[self.name]
        return (cells, None) if all(cells) else (list(filter(None, cells)), np.flatnonzero(lengths(cells)))

    def features(self, block: Block) -> dict[str, Feature]:
        cells, rows = self.present(block)
        return {self.feature_name: Feature(self.array(cells), rows=rows)}

    def member(self, block: Block) -> tuple[str, list[bytes]]:
        return "label.json", list(map(str.encode, self.json_texts(block.cells[self.name])))

    def json_texts(self, cells: list[str]) -> list[str]:
        return cells if all(cells) else [cell or "null" for cell in cells]

    def identities(self, cells: list[str]) -> list[bytes]:
        return [str(self.value(cell)).encode() if cell else b"" for cell in cells]

    # Loading

    @property
    def is_tensor(self) -> bool:
        return self.dtype is not np.object_

    def value(self, cell: str) -> Any:
        return json.loads(cell)

    def array(self, cells: list[str]) -> Array:
        """Return the values of some cells, none of which is missing."""
        return np.array(json.loads(f"[{','.join(cells)}]"), self.dtype)

    def specs(self, image: Spec, max_length: int | None) -> dict[str, Spec]:
        return {self.key: Spec(self.dtype)}

    def collate(self, cells: list[str], max_length: int | None) -> Batch:
        return {self.key: self.array(cells)}

    # Summing up

    def to_json(self, cell: str) -> str:
        return f'"label": {self.json_texts([cell])[0]}'

    def filled(self, sidecar: Sidecar) -> list[str]:
        """Return a shard's cells, less the missing ones."""
        return list(filter(None, sidecar.texts(self.name)))
