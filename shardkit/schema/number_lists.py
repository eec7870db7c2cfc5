"""The field types `ints` and `floats`: lists of numbers, all of one length or not."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from shardkit.errors import ManifestError
from shardkit.runtime.arrays import Array, padded
from shardkit.runtime.display import excerpt
from shardkit.schema.block import Block
from shardkit.schema.cells import JSON, cell_of, means_missing, unmarked
from shardkit.schema.field import Batch, Feature, Field, LabelStats, Spec
from shardkit.schema.numbers import FloatField, IntField
from shardkit.schema.sidecar import Sidecar
from shardkit.schema.values import ValueField

_MAYBE_DECIMAL_COMMAS = re.compile(r"(?=.*,)-?[0-9]++(?:,[0-9]++)?(?: ++-?[0-9]++(?:,[0-9]++)?)++")  # as in 1,5 2,5
_BETWEEN = re.compile(r"\s*[,;|]\s*|\s+")


def _list_of(item: str) -> str:
    return rf"\[(?:(?:{item})(?:, ?(?:{item}))*+)?\]"


def _items(text: str) -> list[str]:
    """Split a list as JSON, Python or NumPy prints it, or with no brackets."""
    if '"' in text:
        if not isinstance(items := JSON.decode(text), list):
            raise ValueError
        return list(map(cell_of, items))
    if text[0] + text[-1] in ("[]", "()"):
        text = text[1:-1].strip().removesuffix(",")
    # Where semicolons are between the numbers, a comma is a decimal point.
    return (text.split(";") if ";" in text else _BETWEEN.split(text)) if text else []


def _counts(cells: list[str]) -> Array:
    return np.array([0 if cell in ("[]", "") else cell.count(",") + 1 for cell in cells], np.int32)


@dataclass(frozen=True)
class ListField(ValueField):
    item: ClassVar[ValueField]
    takes_several = True

    # The least and the greatest length, which decide the shape of a batch. None until there is a list.
    extent: tuple[int, int] | None = None
    headings: tuple[str, ...] = ()  # of the numbers, where each came from a column of its own

    @classmethod
    def from_index(cls, keys: Mapping[str, Any]) -> Self:
        return cls(extent=tuple(keys["lengths"]) if keys["lengths"] else None, headings=tuple(keys.get("headings", ())))

    def to_index(self) -> dict[str, Any]:
        return {"lengths": self.extent} | ({"headings": self.headings} if self.headings else {})

    @classmethod
    def for_labels(cls, stats: list[LabelStats], stored: Field | None) -> Self:
        """Refuse columns that would put a number in another's place."""
        first = stored.headings if isinstance(stored, ListField) else ()
        for one in stats:
            first = first or tuple(one.headings)
            earlier, own = (list(map(str.casefold, headings)) for headings in (first, one.headings))
            is_moved = any(name != other and name in earlier for name, other in zip(own, earlier, strict=False))
            if own and (is_moved or len(own) != len(earlier)):
                raise ManifestError(
                    f"{one.manifest} has the label in {excerpt(','.join(one.headings))}, and the other samples in "
                    f"{excerpt(','.join(first))}. Name those columns, in that order, with --label-column."
                )
        return cls(headings=first)

    def spell(self, cell: str) -> str:
        if means_missing(text := unmarked(cell).strip()):
            return ""
        items = [self.item.spell(one) for one in _items(text)]
        if "" in items and self.item.needs_value:
            raise ValueError
        return f"[{', '.join([one or 'null' for one in items])}]"

    def needing_ids(self, cells: list[str]) -> set[str]:
        return set(map(str, set(_counts(list(filter(None, cells))).tolist())))

    def note(self, cells: list[str], stats: LabelStats) -> None:
        stats.values |= self.needing_ids(self.stored(cells))

    def grown(self, values: set[str]) -> Self:
        counts = [*map(int, values), *(self.extent or ())]
        return replace(self, extent=(min(counts), max(counts))) if counts else self

    @classmethod
    def unified(cls, mixed: list[Self]) -> list[Self]:
        counts = {str(count) for one in mixed for count in one.extent or ()}
        return [one.grown(counts) for one in mixed]

    def array(self, cells: list[str]) -> Array:
        """Return the numbers of all lists, end to end."""
        numbers = ",".join([cell[1:-1] for cell in cells if cell != "[]"])
        return np.array(json.loads(f"[{numbers}]"), self.dtype)

    def features(self, block: Block) -> dict[str, Feature]:
        cells, rows = self.present(block)
        return {self.feature_name: Feature(self.array(cells), _counts(cells), rows)}

    def value(self, cell: str) -> Any:
        return self.array([cell]).tolist()

    @property
    def _length(self) -> int | None:
        return self.extent[0] if self.extent and self.extent[0] == self.extent[1] else None

    def specs(self, image: Spec, max_length: int | None) -> dict[str, Spec]:
        if self._length:
            return {self.key: Spec(self.dtype, (self._length,))}
        length_name = f"{self.key}_length"
        return {self.key: Spec(self.dtype, (None,), length_name=length_name), length_name: Spec(np.int32)}

    def collate(self, cells: list[str], max_length: int | None) -> Batch:
        counts = _counts(cells)
        if self._length and (counts != self._length).any():
            raise ValueError(f"{self.title} has {self._length} numbers in every sample, and must keep as many")
        matrix = padded(self.array(cells), counts, int(counts.max(initial=1)), 0, self.dtype)
        return {self.key: matrix, f"{self.key}_length": counts}

    def trim(self, batch: Batch) -> None:
        if self.key in batch and not self._length:
            batch[self.key] = batch[self.key][:, : batch[f"{self.key}_length"].max(initial=1)].copy()

    def numbers(self, sidecar: Sidecar) -> Array:
        return self.array(self.filled(sidecar))

    def without_ids(self, sidecar: Sidecar) -> set[str]:
        counts = self.needing_ids(self.filled(sidecar))
        return {f"lists of {count}" for count in counts if self.grown({count}) != self}


class IntsField(ListField):
    type_name = "ints"
    expected = "list of whole numbers of 64 bits"
    dtype = np.int64
    item = IntField()
    usual = _list_of(IntField.usual)
    sign = r"\[\s*+(?:(?:-?[1-9][0-9]*+|0)(?:[\s,]++|(?=\])))*+\]"


class FloatsField(ListField):
    type_name = "floats"
    expected = "list of numbers that floats of 64 bits hold"
    dtype = np.float64
    item = FloatField()
    usual = _list_of(FloatField.usual)
    sign = r'(?!.*[\[\s,]-?(?:0[0-9]|[0-9]{16,}[\]\s,]))\[[^"\[]*\]'  # with no 007, and no long id

    def spell(self, cell: str) -> str:
        if _MAYBE_DECIMAL_COMMAS.fullmatch(unmarked(cell).strip()):
            raise ValueError
        return super().spell(cell)

    def features(self, block: Block) -> dict[str, Feature]:
        """A feature's floats have 32 bits, so the exact numbers go beside them as JSON."""
        return super().features(block) | {f"{self.feature_name}/text": Feature(block.encoded(self.name))}

    def json_texts(self, cells: list[str]) -> list[str]:
        """As for one float, each number has a point or an exponent."""
        return [re.sub(r"(?<=[\[, ])(-?[0-9]++)(?=[,\]])", r"\1.0", cell) or "null" for cell in cells]
