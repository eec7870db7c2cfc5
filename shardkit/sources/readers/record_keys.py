"""Choose the keys of a manifest's records, and make rows of records."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import msgspec

from shardkit.errors import Fault, ManifestError
from shardkit.names import IMAGE_PATH
from shardkit.runtime.display import excerpt, shell_word
from shardkit.schema.block import Block
from shardkit.schema.cells import UNFIT_MARK, Number, cell_of, unmarked
from shardkit.schema.column_names import cell_name, heading_of, is_same_column
from shardkit.schema.field import field_type
from shardkit.schema.values import ValueField
from shardkit.sources.options import LABEL_TYPES, Parsing
from shardkit.sources.readers import RowStream, headings
from shardkit.sources.readers.columns import ColumnChoice, ColumnHead, choose
from shardkit.sources.readers.split_columns import SplitColumn

Row = tuple[Any, ...]  # a path and a label, which may be anything, and the split if a key names it
NO_KEY = "(no label)"  # stands for the label's key with --labels none
_SAMPLED_WIDTH = 2000
_AS_LIST = "If it lists classes, give --labels multilabel, and for numbers --labels floats."
_AS_RECORDS = "Save one record for each image; from pandas, with orient='records'."
_NEEDS_ESCAPE = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')
_SPLIT_KEYS = ("split", "Split", "SPLIT")


class _NoValue:
    """A type that no JSON value has."""


def _label(value: Any) -> str | None:
    if isinstance(value, list) and all(re.fullmatch("[0-9]+", str(item)) for item in value):
        return " ".join(map(str, value))
    is_plain = type(value) in (str, Number, int) or (type(value) is float and math.isfinite(value))
    return str(value) if is_plain else None


def _text(value: Any) -> str:
    """Spell a value as the cell of a table would have it."""
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(one, dict | list) for one in value))


def _sampled(value: Any) -> str:
    """Spell a value for the choice of columns, where a list of paths counts as its first."""
    is_path_list = isinstance(value, list) and value and IMAGE_PATH.search(str(value[0]))
    return _text(value[0] if is_path_list else value)[:_SAMPLED_WIDTH]


def _refuse_other_records(name: str, record: dict[str, Any]) -> None:
    if isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list):
        raise ManifestError(f"{name} is Label Studio's full export. Export the project as JSON-MIN or CSV instead.")
    for key, value in record.items():
        is_embedded = isinstance(value.get("bytes") if isinstance(value, dict) else value, bytes)
        if is_embedded and headings.PATH.fullmatch(key.removesuffix("bytes")):
            raise ManifestError(
                f"{name} holds the images themselves, in {excerpt(key)}. shardkit reads images by their paths, "
                "so save them as files, and list those."
            )


def _cells(further: Mapping[str, Iterable[Any]]) -> dict[str, list[str]]:
    return {name: list(map(cell_of, values)) for name, values in further.items()}


def block_of(
    rows: Sequence[Row],
    numbers: Sequence[int],
    split: SplitColumn | None = None,
    further: Mapping[str, list[Any]] | None = None,
) -> Block:
    """`further` has values for more cells. The label is among them where it is no text."""
    block, cells = Block.of(list(map(itemgetter(0), rows)), [], numbers), _cells(further or {})
    if "label" in cells:
        rows = [(row[0], cell if row[0] else row[1], *row[2:]) for row, cell in zip(rows, cells["label"], strict=True)]
    block.cells |= cells | {"label": list(map(itemgetter(1), rows))}
    if split:
        split.fill(block, [_text(row[2]) if row[0] else "" for row in rows])
    if set(map(type, chain(block.paths, block.labels))) == {str}:
        return block.storable()
    several = {}
    for at, (path, value, *_) in enumerate(rows):
        if isinstance(path, list) and path and all(isinstance(one, str) for one in path):
            several[at] = path
        elif not isinstance(path, str):
            block.paths[at], block.faults[at] = str(value)[:200], Fault.BAD_ROW
            value = ""  # it is the whole record or line
        label = _label(value)
        block.labels[at] = label or ""
        if label is None:
            block.reject(at, Fault.NO_LABEL if value is None else Fault.BAD_LABEL)
    return block.with_several_paths(several).storable()


class RecordKeys:
    """The keys that matter, chosen from the first records."""

    label_type: Any = str | int

    def __init__(self, name: str, sample: list[Any], parsing: Parsing, has_all_keys: bool = False) -> None:
        records = [record for record in sample if isinstance(record, dict)]
        if not records:
            raise ManifestError(f"{name} has no rows that can be read. It needs a record for each image.")
        if not parsing.names_columns:
            _refuse_other_records(name, records[0])
        keys = list(dict.fromkeys(chain.from_iterable(records)))[:1000]
        self._name, self.unused_splits = name, list[str]()
        # Lists often mark only their last rows, which are for evaluation.
        unseen = [] if has_all_keys or "split" in map(str.lower, keys) else list(_SPLIT_KEYS)
        self._awaited = str(parsing.split_column) if parsing.split_column in unseen else None
        keys += [self._awaited] if self._awaited else []
        # A column may be missing from the first records, as from any others.
        late = [name for name in parsing.kept.types if not any(is_same_column(name, key.strip()) for key in keys)]
        self._late = [] if has_all_keys else late
        keys += map(heading_of, self._late)
        self._may_lack, self._all_keys = parsing.kept.may_lack, set(keys) if parsing.kept.keeps_all else None
        columns = [ColumnHead(key.strip(), [_sampled(record.get(key)) for record in records]) for key in keys]
        self.choice: ColumnChoice = choose(name, columns, parsing)
        self.keys = {"path": keys[self.choice.path], "label": NO_KEY}
        types: list[Any] = [("path", str), ("label", str, "")]
        self.further = {name: keys[at] for name, at in self.choice.further.items()}
        is_value = parsing.labels in LABEL_TYPES and issubclass(field_type(parsing.labels), ValueField)
        if self.choice.label is not None and (is_value or self.choice.label_columns):
            self.further["label"] = keys[self.choice.label]
        elif self.choice.label is not None and parsing.labels != "none":
            self.keys["label"], types[1] = keys[self.choice.label], ("label", self.label_type)
        self._refuse_nested(name, records)
        self._refuse_unfit(name, records)
        if self.choice.split:
            self.keys["split"] = keys[self.choice.split.position]
            types.append(("split", str | int | bool | None, None))
        # A record with a value for one of these is not regular, so it is found at no cost to those that are.
        self._watched = [] if self.choice.split else unseen
        types += [(key, None, None) for key in self._watched]
        # With --keep-columns all, a record with a new key is not regular either.
        self._attributes = {key: name for name, key in self.keys.items()} | {key: key for key in self._watched}
        for key in keys if self._all_keys else self.further.values():
            if key not in self._attributes:
                self._attributes[key] = f"key{len(self._attributes)}"
                types.append((self._attributes[key], Any, None))
        renamed = {name: key for key, name in self._attributes.items()}
        if any(map(_NEEDS_ESCAPE.search, renamed.values())):  # msgspec takes no such key, so no record is regular
            types, renamed = [("path", _NoValue)], {}
        self.kind = msgspec.defstruct(
            "Row", types, rename=renamed, gc=False, forbid_unknown_fields=bool(self._all_keys)
        )

    def _refuse_nested(self, name: str, records: list[dict[str, Any]]) -> None:
        for what, key in self.keys.items():
            values = [record[key] for record in records if record.get(key) is not None]
            nested = [value for value in values if _is_nested(value) or (what == "label" and _label(value) is None)]
            if 2 * len(nested) > len(records):
                is_list = what == "label" and isinstance(nested[0], list) and not _is_nested(nested[0])
                raise ManifestError(
                    f"{name}: {excerpt(key)} would be the {what}, but it holds {excerpt(_text(nested[0]), 60)}, which "
                    f"is no single text or number. {_AS_LIST if is_list else _AS_RECORDS}"
                )

    def _refuse_unfit(self, name: str, records: list[dict[str, Any]]) -> None:
        """Every row would be rejected for such a column."""
        for key in self.further.values():
            cells = [cell_of(record[key]) for record in records if record.get(key) is not None]
            if cells and all(cell.startswith(f"{UNFIT_MARK}a value of the type") for cell in cells):
                raise ManifestError(
                    f"{name}: {excerpt(key)} has {unmarked(cells[0])}, which no column can hold. "
                    "Name the other columns in --keep-columns."
                )

    def checked(self, blocks: Iterator[Block], found: list[str]) -> Iterator[Block]:
        """Pass the blocks on. A key that was named, and that the first records lack, must come up in one of them.

        Where it need not, and does not, it is taken out of the columns that are `found`.
        """
        awaited, late = self._awaited, self._late
        for block in blocks:
            if awaited and any(block.cells["split"]):
                awaited = None
            late = [name for name in late if not any(block.cells[cell_name(name)])]
            yield block
        found[:] = [name for name in found if name not in late]
        if late and not self._may_lack:
            raise ManifestError(
                f"{self._name} has no value for the key {excerpt(heading_of(late[0]))}, which the dataset is to have. "
                "To leave its values missing in these rows, give --allow-missing-columns."
            )
        if awaited:
            raise ManifestError(f"{self._name} has no record with the key {awaited!r}. Leave out --split-column.")

    def stream(self, dialect: str, kind: str, blocks: Iterator[Block], unit: str = "entry") -> RowStream:
        found = list(self.choice.kept)
        stream = self.choice.stream(dialect, kind, self.checked(blocks, found))
        return stream._replace(columns=found, unit=unit, unused_splits=self.unused_splits, cells_are="values")

    def _row(self, record: Any) -> Row:
        is_row = isinstance(record, dict) and record.get(self.keys["path"])
        if is_row and not self.unused_splits:
            self.unused_splits += [key for key in self._watched if record.get(key) not in (None, "")]
        if is_row and self._all_keys and (new := record.keys() - self._all_keys - set(self._watched)):
            raise ManifestError(
                f"{self._name}: its first records have no key {excerpt(min(new))}, and later ones do. "
                f"Name it too, as in --keep-columns {shell_word(f'all,{min(new)}')}."
            )
        return tuple(map(record.get, self.keys.values())) if is_row else (None, record)

    def _labels(self, records: list[Any]) -> list[str]:
        return list(map(str, map(attrgetter("label"), records)))

    def regular_block(self, records: list[Any], first: int) -> Block:
        """Make rows of records that were decoded straight to `kind`."""
        paths = list(map(attrgetter("path"), records))
        block = Block.of(paths, self._labels(records), range(first, first + len(records)))
        block.cells |= _cells(
            {name: map(attrgetter(self._attributes[key]), records) for name, key in self.further.items()}
        )
        if self.choice.split:
            self.choice.split.fill(block, list(map(_text, map(attrgetter("split"), records))))
        return block.storable()

    def block(self, records: list[Any], numbers: Sequence[int]) -> Block:
        """Make rows of records that may be anything."""
        keyed = [record if isinstance(record, dict) else {} for record in records]
        further = {name: [record.get(key) for record in keyed] for name, key in self.further.items()}
        return block_of(list(map(self._row, records)), numbers, self.choice.split, further)


class _Instance(msgspec.Struct, gc=False):
    text: str


class MmocrKeys(RecordKeys):
    """An entry's label is the text of its only instance."""

    label_type = tuple[_Instance]

    def __init__(self, name: str, sample: list[Any], parsing: Parsing) -> None:
        entries = [entry | {"img_path": "", "instances": ""} for entry in sample or [{}]]
        super().__init__(
            name, entries, replace(parsing, path_column="img_path", label_column="instances", labels="text")
        )

    def _row(self, record: Any) -> Row:
        path, instances, *split = super()._row(record)
        match instances:
            case _ if path is None:
                return path, instances
            case [{"text": label}]:
                return path, label, *split
            case [_, _, *_]:
                return path, {}, *split
        return path, None, *split

    def _labels(self, records: list[Any]) -> list[str]:
        return [record.label[0].text for record in records]
