"""The field type `class`: ids, which are kept as they are, or names, which get numbered."""

import re
import string
from collections import Counter
from collections.abc import Mapping
from typing import Self

import numpy as np

from shardkit.errors import Fault, LabelError, ManifestError
from shardkit.runtime.arrays import any_has
from shardkit.runtime.display import excerpt, json_string
from shardkit.schema.block import Block
from shardkit.schema.cells import UNFIT_MARK, unmarked
from shardkit.schema.class_names import FieldOfClasses, refuse_two_spellings
from shardkit.schema.field import Batch, Feature, Field, LabelStats, Spec
from shardkit.schema.sidecar import Sidecar

_ID = re.compile(r"[0-9]{1,9}")
_ID_AS_FLOAT = re.compile(r"^([0-9]+)\.0+$")  # as pandas writes it
_ANY_NUMBER = re.compile(r"[-+]?[0-9][0-9., ]*")


def _are_ids(values: set[str]) -> bool:
    names = [value for value in values if not _ID.fullmatch(value)]
    if names and (len(names) < len(values) / 2 or all(map(_ANY_NUMBER.fullmatch, names))):
        raise ManifestError(
            f"the class labels look like ids, but {excerpt(min(names))} is not a whole number from 0 to 999,999,999. "
            "Mend the rows that have it or, if the classes are all names, give --labels class-names."
        )
    return not names


class ClassField(FieldOfClasses):
    type_name = "class"
    takes_flags = True

    @classmethod
    def column_type(cls) -> type[Field]:
        from shardkit.schema.class_columns import ClassColumn

        return ClassColumn

    def parse(self, block: Block, stats: LabelStats) -> None:
        super().parse(block, stats)
        if not stats.are_names and any_has(block.cells[self.name], ".0"):
            block.cells[self.name] = [_ID_AS_FLOAT.sub(r"\1", cell) for cell in block.cells[self.name]]
        stats.values |= self.needing_ids(block.good().cells[self.name])

    def explain(self, fault: Fault, cell: str) -> str | None:
        is_unfit = fault is Fault.BAD_VALUE and cell.startswith(UNFIT_MARK)
        return f"the label has {excerpt(unmarked(cell))[1:-1]}, which is no single class" if is_unfit else None

    def adopt(self, cell: str) -> str | Fault:
        if re.fullmatch(r"-[0-9]+\s*", cell, re.ASCII):  # test sets often give every sample the class -1
            return Fault.NO_LABEL
        return cell.strip(string.whitespace) or Fault.BAD_LABEL

    def needing_ids(self, cells: list[str]) -> set[str]:
        return set(cells)

    @classmethod
    def for_labels(cls, stats: list[LabelStats], stored: Field | None) -> Self:
        refuse_two_spellings(stats, (stored and stored.classes) or [], "give --labels class-names")
        if stored is None or stored.classes is None:
            are_names = any(one.are_names for one in stats)
            are_names = are_names or not _are_ids({value for one in stats for value in one.values})
            return cls(names=() if are_names else None)
        for one in stats:
            numbers = list(filter(_ID.fullmatch, one.values.difference(stored.classes)))
            if numbers and not one.are_names:
                raise ManifestError(
                    f"{one.manifest} has the class {min(numbers)}, which looks like an id, and the dataset's classes "
                    "have names. Give their names or, if this is a new class's name, --labels class-names."
                )
        return cls(names=())

    def features(self, block: Block) -> dict[str, Feature]:
        ids = np.fromiter(map(self.value, block.cells[self.name]), np.int64)
        return {"image/class/label": Feature(ids), "image/class/text": Feature(block.encoded(self.name))}

    def member(self, block: Block) -> tuple[str, list[bytes]]:
        return "cls", [b"%d" % self.value(cell) for cell in block.cells[self.name]]

    def value(self, cell: str) -> int:
        try:
            return int(cell) if self.names is None else self._ids[cell]
        except ValueError, KeyError:
            raise LabelError(f"{excerpt(cell)} is not one of the classes") from None

    def specs(self, image: Spec, max_length: int | None) -> dict[str, Spec]:
        return {"text": Spec(np.object_), "label": Spec(np.int32, torch_dtype=np.int64)}

    def collate(self, cells: list[str], max_length: int | None) -> Batch:
        return {"text": cells, "label": np.fromiter(map(self.value, cells), np.int32)}

    def to_json(self, cell: str) -> str:
        return f'"{self.name}": {self.value(cell)}, "class": {json_string(cell)}'

    def count(self, sidecar: Sidecar) -> Mapping[str, int]:
        return Counter(sidecar.texts(self.name))
