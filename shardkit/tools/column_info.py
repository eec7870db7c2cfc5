"""What a split has in a column, for `info`, `ls` and `preview`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardkit.runtime.display import counted, excerpt, json_string
from shardkit.schema.field import Field, Schema
from shardkit.schema.sidecar import Sidecar

_MOST_VALUES, _SHOWN = 100_000, 5


@dataclass
class ColumnInfo:
    type: str
    missing: int = 0
    min: float | None = None  # of its finite numbers
    max: float | None = None
    frequencies: dict[str, int] | None = None  # None where there are too many values to count

    @classmethod
    def of(cls, field: Field, sidecar: Sidecar, counts: bool = True) -> ColumnInfo:
        missing = int(np.count_nonzero(sidecar[f"{field.name}_length"] == 0))
        info = cls(field.type_name, missing, frequencies=dict(field.count(sidecar)) if counts else {})
        if (numbers := field.numbers(sidecar)) is not None and len(finite := numbers[np.isfinite(numbers)]):
            info.min, info.max = finite.min().item(), finite.max().item()
        return info

    def add(self, other: ColumnInfo) -> None:
        """Take in the next shard's."""
        self.missing += other.missing
        if ends := [end for end in (self.min, self.max, other.min, other.max) if end is not None]:
            self.min, self.max = min(ends), max(ends)
        if self.frequencies is None or other.frequencies is None:
            return
        for value, count in other.frequencies.items():
            self.frequencies[value] = self.frequencies.get(value, 0) + count
        if len(self.frequencies) > _MOST_VALUES:
            self.frequencies = None

    def __str__(self) -> str:
        parts = [self.type]
        if self.min is not None:
            parts.append(f"{self.min} to {self.max}")
        if self.frequencies is None:
            parts.append(f"over {_MOST_VALUES:,} values")
        elif self.frequencies:
            commonest = Counter(self.frequencies).most_common(_SHOWN)
            listed = ", ".join(f"{excerpt(value, 30)} {count:,}" for value, count in commonest)
            parts.append(f"{counted(len(self.frequencies), 'value')}, the commonest: {listed}")
        if self.missing:
            parts.append(f"{self.missing:,} missing")
        return "; ".join(parts)


def json_keys(schema: Schema, sidecar: Sidecar) -> Iterator[str]:
    """Yield the columns of each sample as they follow its label in a line of `ls`. A file shows as its path."""
    if not schema.columns:
        yield from [""] * len(sidecar)
        return
    names = [f"{json_string(name)}: " for name in schema.columns]
    for row in zip(*(own.json_texts(sidecar.texts(own.name)) for own in schema.columns.values()), strict=True):
        yield f', "columns": {{{", ".join(map(str.__add__, names, row, strict=True))}}}'
