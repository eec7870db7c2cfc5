"""The type `class` as a column, and what it shares with `multilabel`: names that are numbered."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from shardkit.errors import LabelError
from shardkit.runtime.arrays import Array
from shardkit.runtime.display import excerpt, json_string
from shardkit.schema.block import Block
from shardkit.schema.cells import MARKS, means_missing, unmarked
from shardkit.schema.class_names import FieldOfClasses, refuse_two_spellings
from shardkit.schema.field import Feature, Field, LabelStats, Spec
from shardkit.schema.sidecar import Sidecar
from shardkit.schema.values import ValueField

CLASS_ID = re.compile(r"0|[1-9][0-9]{0,8}")
_ID_AS_FLOAT = re.compile(rf"({CLASS_ID.pattern})\.0+")  # as pandas writes it
_USUAL_NAME = rf"(?![0-9]+\.0)[^\s\0{''.join(MARKS)}][^\0]*+(?<!\s)"


def without_zero_fraction(text: str) -> str:
    return found[1] if (found := _ID_AS_FLOAT.fullmatch(text)) else text


def class_name(text: str) -> str:
    """Return a class as it is stored."""
    name = text.strip()
    if name.startswith(MARKS):
        raise ValueError
    return without_zero_fraction(name)


@dataclass(frozen=True)
class NumberedNames(FieldOfClasses, ValueField):
    repeats = True

    names: tuple[str, ...] | None = ()  # an empty column takes any name

    def ids(self, names: list[str]) -> Array:
        try:
            return np.fromiter(map(int if self.names is None else self._ids.__getitem__, names), np.int32, len(names))
        except KeyError as error:
            raise LabelError(f"{excerpt(error.args[0])} is not one of the classes of {self.title}") from None

    def note(self, cells: list[str], stats: LabelStats) -> None:
        stats.values |= self.needing_ids(self.stored(list(set(cells))))


class ClassColumn(NumberedNames):
    """A stored cell is the name, or the id where there are no names."""

    type_name = "class"
    dtype = np.int32

    @property
    def expected(self) -> str:  # type: ignore[override]
        return "class id, as its other values are" if self.names is None else "class name"

    @property
    def usual(self) -> str:  # type: ignore[override]
        return CLASS_ID.pattern if self.names is None else _USUAL_NAME

    def spell(self, cell: str) -> str:
        name = class_name(unmarked(cell))
        if self.names is None and means_missing(name):
            return ""
        if self.names is None and not CLASS_ID.fullmatch(name):
            raise ValueError
        return name

    def needing_ids(self, cells: list[str]) -> set[str]:
        return set(cells) - {""}

    @classmethod
    def for_labels(cls, stats: list[LabelStats], stored: Field | None) -> Self:
        values = {value for one in stats for value in one.values if not means_missing(value)}
        are_ids = bool(values) and all(map(CLASS_ID.fullmatch, values))
        if (stored and stored.classes is None) or (not stored and are_ids):
            return cls(names=None)
        refuse_two_spellings(stats, (stored and stored.classes) or [], "keep the column as text")
        return cls()

    def note(self, cells: list[str], stats: LabelStats) -> None:
        """Among ids, NA is a missing value."""
        distinct = set(cells)
        stats.needs_spelling |= any(map(means_missing, distinct - stats.values - {""}))
        super().note(list(distinct), stats)

    def features(self, block: Block) -> dict[str, Feature]:
        cells, rows = self.present(block)
        names = Feature(block.encoded(self.name))
        return {self.feature_name: Feature(self.array(cells), rows=rows), f"{self.feature_name}/text": names}

    def json_texts(self, cells: list[str]) -> list[str]:
        return super().json_texts(cells if self.names is None else [cell and json_string(cell) for cell in cells])

    def value(self, cell: str) -> str | int:
        return int(cell) if self.names is None else cell

    def array(self, cells: list[str]) -> Array:
        return self.ids(cells)

    def specs(self, image: Spec, max_length: int | None) -> dict[str, Spec]:
        return {self.key: Spec(np.int32, torch_dtype=np.int64)}

    def count(self, sidecar: Sidecar) -> Mapping[str, int]:
        return Counter(self.filled(sidecar))
