"""The field type `multilabel`: any number of classes. A batch has a 0 or a 1 for each class."""

import ast
import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, Self

import numpy as np

from shardkit.errors import ManifestError
from shardkit.runtime.arrays import Array, lengths
from shardkit.runtime.display import excerpt
from shardkit.schema.block import Block
from shardkit.schema.cells import JSON, as_json, unmarked
from shardkit.schema.class_columns import CLASS_ID, NumberedNames, class_name
from shardkit.schema.field import Batch, Feature, Field, LabelStats, Spec
from shardkit.schema.sidecar import Sidecar

_SEPARATORS = "|;,"
_MOST_IDS = 100_000
_FLAGS = {"-1", "0", "1"}


def _is_bracketed(text: str) -> bool:
    return text[:1] + text[-1:] in ("[]", "()", "{}")


def _separator(text: str) -> str | None:
    """Return what seems to be between the classes of a cell that has no brackets."""
    return next((one for one in _SEPARATORS + " " if one in text), None)


def _listed(text: str) -> list[Any]:
    """Read a list as JSON has it, or as Python prints it."""
    with suppress(ValueError):
        if isinstance(items := JSON.decode(text), list):
            return items
    with suppress(SyntaxError, TypeError, MemoryError):
        # NumPy prints no commas, and Python would join such names into one.
        if not re.search(r"""['"]\s+['"]""", text) and isinstance(items := ast.literal_eval(text), list | tuple | set):
            return sorted(items) if isinstance(items, set) else list(items)
    raise ValueError


def _names(cells: list[str]) -> tuple[list[str], Array]:
    """Return the classes of some stored cells end to end, and each one's count of them."""
    lists = json.loads(f"[{','.join(cells)}]")
    return list(chain.from_iterable(lists)), lengths(lists)


class MultilabelField(NumberedNames):
    """A stored cell is a JSON list of names."""

    type_name = description = "multilabel"
    expected = "list of the classes that apply (a 0 or a 1 for each class is of the type ints)"
    dtype = np.float32
    takes_several = takes_flags = True
    empty_cell = "[]"

    def spell(self, cell: str) -> str:
        text = unmarked(cell).strip()
        if _is_bracketed(text):
            items = _listed(text)
        else:
            separator = _separator(text)
            are_ids = all(map(CLASS_ID.fullmatch, text.split()))
            items = text.split(separator) if separator and (separator != " " or are_ids) else [text]
        if any(isinstance(item, bool) or not isinstance(item, str | int) for item in items):
            raise ValueError
        names = list(filter(None, (class_name(str(item)) for item in items)))
        if set(names) <= _FLAGS and len(set(names)) < len(names):
            raise ValueError
        stored = as_json(list(dict.fromkeys(names)))
        stored.encode()  # which refuses half a surrogate pair
        return stored

    def needing_ids(self, cells: list[str]) -> set[str]:
        return set(_names(list(filter(None, cells)))[0])

    def note(self, cells: list[str], stats: LabelStats) -> None:
        super().note(cells, stats)
        for text in (unmarked(cell).strip() for cell in dict.fromkeys(cells)):
            is_settled = _is_bracketed(text) or all(map(CLASS_ID.fullmatch, text.split()))
            if not is_settled and (separator := _separator(text)):
                stats.separators.setdefault(separator, text)

    @classmethod
    def for_labels(cls, stats: list[LabelStats], stored: Field | None) -> Self:
        for one in stats:
            _refuse_unclear(one, stored)
        values = {value for one in stats for value in one.values}
        are_ids = all(map(CLASS_ID.fullmatch, values)) and not any(one.listed for one in stats)
        if values and are_ids and (greatest := max(map(int, values))) < _MOST_IDS:
            return cls(names=tuple(map(str, range(greatest + 1))))  # so that each has the place that it names
        return cls()

    def grown(self, values: set[str]) -> Self:
        """Where each class so far has the place that it names, so does a new one."""
        are_ids = self.names and all(name == str(at) for at, name in enumerate(self.names))
        if are_ids and all(map(CLASS_ID.fullmatch, values)) and max(map(int, values), default=0) < _MOST_IDS:
            count = max([len(self.names or ()), *(int(value) + 1 for value in values)])
            return type(self)(self.column, tuple(map(str, range(count))))
        return super().grown(values)

    def features(self, block: Block) -> dict[str, Feature]:
        cells, rows = self.present(block)
        names, counts = _names(cells)
        ids, texts = Feature(self.ids(names), counts, rows), Feature(block.encoded(self.name))
        return {self.feature_name: ids, f"{self.feature_name}/text": texts}

    def identities(self, cells: list[str]) -> list[bytes]:
        return [str(sorted(self.value(cell))).encode() if cell else b"" for cell in cells]

    def as_label(self, cell: str) -> Any:
        return self.ids(self.value(cell)).tolist()

    def specs(self, image: Spec, max_length: int | None) -> dict[str, Spec]:
        return {self.key: Spec(np.float32, (len(self.names or ()),))}

    def collate(self, cells: list[str], max_length: int | None) -> Batch:
        names, counts = _names(cells)
        flags = np.zeros((len(cells), len(self.names or ())), np.float32)
        flags[np.arange(len(cells)).repeat(counts), self.ids(names)] = 1
        return {self.key: flags}

    def to_json(self, cell: str) -> str:
        return f'"label": {self.as_label(cell)}, "classes": {cell}'

    def count(self, sidecar: Sidecar) -> Mapping[str, int]:
        return Counter(_names(self.filled(sidecar))[0])


def _refuse_unclear(stats: LabelStats, stored: Field | None) -> None:
    """A space is part of a name only where something else separates the classes, or the dataset has that name."""
    seen = dict(stats.separators)
    new = [name for name in stats.values.difference((stored and stored.classes) or ()) if " " in name]
    if len(seen) > 1 or not new:
        seen.pop(" ", None)
    elif " " in seen:
        seen[" "] = min(new)
    if len(seen) > 1 or " " in seen:
        examples = " and ".join(map(excerpt, list(seen.values())[:2]))
        raise ManifestError(
            f"{stats.manifest}: cannot tell what separates the classes in {examples}. For the label, give "
            f"--label-separator {next(iter(seen))!r}, or '|' if the spaces are part of the names. "
            'In another column, save the classes as JSON, as in ["red fox", "fern"].'
        )
