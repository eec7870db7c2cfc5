"""What a field type must say, and the schema that lists a dataset's fields.

The rest of shardkit asks a field what to do, and of its type only whether it holds values or files, and of which sort.
"""

import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from shardkit.alphabet import Alphabet
from shardkit.errors import Fault, UsageError
from shardkit.images.common import Size
from shardkit.runtime.arrays import Array, lengths
from shardkit.runtime.display import excerpt, json_string
from shardkit.schema import FIELD_TYPES
from shardkit.schema.block import Block
from shardkit.schema.cells import UNFIT_MARK, unmarked
from shardkit.schema.column_names import cell_name
from shardkit.schema.spelling import Form

if TYPE_CHECKING:
    from shardkit.images.recipe import Recipe
    from shardkit.schema.sidecar import Sidecar

Batch = dict[str, Any]  # arrays, or lists of text, with a row for each sample


class Spec(NamedTuple):
    """What a batch has for one sample under some name. A side that varies is None."""

    dtype: type  # `np.object_` for text
    shape: tuple[int | None, ...] = ()
    torch_dtype: type | None = None  # where torch's losses need another
    # For a sequence:
    length_name: str | None = None  # under which the batch has its length
    padding: int = 0


class Feature(NamedTuple):
    """What the rows of a block have under one key of a `tf.train.Example`."""

    values: list[bytes] | Array  # end to end
    counts: Array | None = None  # of each row's numbers, unless that is always one
    rows: Array | None = None  # the positions of those that have the feature, unless all do


class TextOptions(NamedTuple):
    """The options of `shardkit.open`."""

    alphabet: Alphabet | None = None
    fold_case: bool = False
    normalize: Form | None = None
    unknown: str = "error"


class LabelStats:
    """What one manifest holds as its labels, or in one column. `Field.parse` adds each block to it."""

    def __init__(self, manifest: str, field_type: type[Field], are_names: bool = False, is_typed: bool = False) -> None:
        self.manifest, self.field_type = manifest, field_type
        self.are_names = are_names  # the user has said that they are no ids
        self.is_typed = is_typed  # they come from a manifest, whose spelling can still be mended
        self.values: set[str] = set()  # those that the index must know: characters, classes, the lengths of lists
        self.listed: Sequence[str] = ()  # the classes in the manifest's own order, where each has a column
        self.headings: Sequence[str] = ()  # of a label's numbers, where each has a column
        self.separators: dict[str, str] = {}  # what seems to be between several classes, with a cell that has it
        self.needs_spelling = False  # some cell is not in its stored form yet
        self.empty = self.outer_spaces = 0

    @cached_property
    def has_character(self) -> Array:
        """By code point, as `values` is too slow to ask for each."""
        return np.zeros(0x110000, bool)


class LabelLimits:
    """Which labels a loader leaves out, and how many those are. `Field.usable` counts them."""

    def __init__(self, max_length: int | None, time_steps: Callable[[Sidecar], Array | int] | None) -> None:
        self.max_length, self.time_steps = max_length, time_steps
        self.left_out: Counter[str] = Counter()  # by reason
        self.stripped: Counter[str] = Counter()  # by character


@dataclass(frozen=True)
class Field(ABC):
    """One value of every sample. It starts as a cell of a manifest, which is text, and the sidecar keeps that cell.

    An instance holds what all of a dataset's splits share, such as an alphabet. The methods are in the order of a
    row's way: parsed, stored, loaded, and summed up. Most types get them from `values.ValueField`.
    """

    type_name: ClassVar[str]  # as in `FIELD_TYPES`
    counted_noun: ClassVar[str] = "values"  # what `count` counts, as in "characters"
    takes_several: ClassVar[bool] = False  # a label may come from several columns, or have --label-separator in it
    takes_flags: ClassVar[bool] = False  # a label may come from a column of 0 and 1 for each class
    needs_value: ClassVar[bool] = True  # a batch has no way to show a missing value
    empty_cell: ClassVar[str] = ""  # what a table's empty cell stands for

    column: str | None = None  # the column's name; None for the label

    @classmethod
    def column_type(cls) -> type[Field]:
        """Return the class that columns of this type have."""
        return cls

    @cached_property
    def name(self) -> str:
        """That of its cells."""
        return cell_name(self.column) if self.column else "label"

    @property
    def key(self) -> str:
        """Its name in a batch and in a transform."""
        return self.column or "label"

    @property
    def title(self) -> str:
        """For messages."""
        return f"the column {excerpt(self.column)}" if self.column else "the label"

    @property
    def sidecar_columns(self) -> dict[str, str]:
        """Any numbers that it adds to a sidecar, with their NumPy types."""
        return {}

    # In the index

    @classmethod
    def from_index(cls, keys: Mapping[str, Any]) -> Self:
        return cls()

    def to_index(self) -> dict[str, Any]:
        return {}

    @property
    def description(self) -> str:
        """What the samples are "labelled with". Splits and mixes need fields with one description."""
        return self.type_name

    @property
    def alphabet(self) -> Alphabet | None:
        """What numbers the characters, if there are any."""
        return None

    @property
    def classes(self) -> list[str] | None:
        """The class names by id, if there are any."""
        return None

    # Parsing

    def parse(self, block: Block, stats: LabelStats) -> None:
        """Bring a block's cells into their stored form, reject the rows whose cell cannot be, and note the others."""
        block.cells[self.name] = cells = list(map(str.strip, block.cells[self.name]))
        if "" in cells:
            block.reject(lengths(cells) == 0, Fault.BAD_LABEL)

    def stored(self, cells: list[str]) -> list[str]:
        """Return the stored form of cells that `parse` has passed, where it left them as they were."""
        return cells

    def explain(self, fault: Fault, cell: str) -> str | None:
        """Say what is wrong with a cell, if that may be what gave its row the fault."""
        return None

    def adopt(self, cell: str) -> str | Fault:
        """Return the stored form of a cell in a shard that others wrote, which is taken more literally."""
        return cell

    def needing_ids(self, cells: list[str]) -> set[str]:
        """Return the values in some stored cells, as in `LabelStats.values`."""
        return set()

    @classmethod
    def for_labels(cls, stats: list[LabelStats], stored: Field | None) -> Self:
        """Return an empty field that suits a run's labels. `stored` is the field that the run adds to."""
        return cls()

    def grown(self, values: set[str]) -> Self:
        """Return the field with ids for the new ones among a run's `LabelStats.values`. No id may change."""
        return self

    # Storing

    def check_recipe(self, recipe: Recipe, is_in_place: bool) -> None:
        """Refuse options that do not apply."""
        if recipe.mask_rule.is_given:
            raise UsageError("--mask-threshold and --mask-map need masks, and an OUT other than their source")

    @abstractmethod
    def features(self, block: Block) -> dict[str, Feature]:
        """Return the features of a `tf.train.Example`."""

    @abstractmethod
    def member(self, block: Block) -> tuple[str, list[bytes]]:
        """Return the extension of a tar member, and its contents for each row. Columns of values share one."""

    def json_texts(self, cells: list[str]) -> list[str]:
        """Return each value as JSON."""
        return [json_string(cell) if cell else "null" for cell in cells]

    def identities(self, cells: list[str]) -> list[bytes]:
        """Return bytes that are equal where the values of some stored cells are."""
        return list(map(str.encode, cells))

    def run_values(self, sidecars: Iterable[Sidecar]) -> list[int] | None:
        """Return the values that the index lists for a run's shards, as its `mask_values`."""
        return None

    # Loading

    def opened(self, place: str, options: TextOptions) -> Self:
        """Return the field with the options of `shardkit.open`."""
        if options.alphabet is not None or options.fold_case or options.normalize:
            raise UsageError(f"{place} is not labelled with text, so alphabet, fold_case and normalize do not apply")
        return self

    @classmethod
    def unified(cls, mixed: list[Self]) -> list[Self]:
        """Give the fields of a mix's datasets the same ids. The first one's stay."""
        return mixed

    def value(self, cell: str) -> Any:
        """Return the value of a stored cell that is not missing."""
        return cell

    def as_label(self, cell: str) -> Any:
        """Return the `label` of a `Sample`."""
        return self.value(cell)

    def lacked_by(self, sample: str) -> str:
        """Return the message for a missing value that a batch cannot show."""
        return (
            f"{sample} has no value in {self.title}, and only a float can be missing from a tensor. To leave such "
            "samples out, give skip_missing=True. To leave the column out, name the others in fields=."
        )

    def usable(self, sidecar: Sidecar, limits: LabelLimits) -> Array | None:
        """Return the records of a shard that a loader can use, or None for all of them."""
        if limits.max_length or limits.time_steps:
            raise UsageError("time_steps and max_label_length are for text, and this dataset has none")
        return None

    @abstractmethod
    def specs(self, image: Spec, max_length: int | None) -> dict[str, Spec]:
        """Say what the field adds to a batch."""

    def normalise(self, cells: list[str]) -> list[str]:
        """Apply the options of `opened`. In a mix, each dataset does so for its own samples."""
        return cells

    def collate(self, cells: list[str], max_length: int | None) -> Batch:
        """Return the arrays of `specs` for some normalised cells."""
        return {}

    def trim(self, batch: Batch) -> None:  # noqa: B027
        """Take off the padding that a batch has only because it was collated together with others."""

    # Summing up

    def to_json(self, cell: str) -> str:
        """Return a sample's keys in a line of `shardkit ls`."""
        value = self.value(cell)
        return f'"{self.name}": {json_string(value) if isinstance(value, str) else json.dumps(value)}'

    def count(self, sidecar: Sidecar) -> Mapping[str, int]:
        """Count how often a shard has each value, if the values are worth counting."""
        return {}

    def in_order(self, values: Iterable[str]) -> Iterable[str]:
        """Order the values of `count` for a report."""
        return values

    def lengths(self, sidecar: Sidecar) -> Array | None:
        """Return each value's length, if values have one."""
        return None

    def numbers(self, sidecar: Sidecar) -> Array | None:
        """Return all of a shard's numbers, if the values are numbers."""
        return None

    def overview(self) -> list[str]:
        """Return lines for the top of `shardkit info`."""
        return []

    def without_ids(self, sidecar: Sidecar) -> set[str]:
        """Return the values that a shard has and the index lacks."""
        return set()


class FileField(Field):
    """A field whose cell is the path of a file, which is stored in the record. A missing one is stored empty."""

    missing: ClassVar[Fault]
    faults: ClassVar[tuple[Fault, ...]]  # all that its files can have

    @property
    def file(self) -> str:
        """Its name in `Block.files`, and the start of its numbers' names."""
        return f"{self.name}/file" if self.column else self.type_name

    @property
    def key(self) -> str:
        return self.column or self.type_name

    @property
    def member_name(self) -> str:
        return re.sub(r"[^a-z0-9_-]", "_", self.key.lower())

    @property
    def extension(self) -> str:
        """That of its member in a tar."""
        return f"{self.member_name}.png"

    def parse(self, block: Block, stats: LabelStats) -> None:
        if self.column is None:
            super().parse(block, stats)
            return
        cells = block.cells[self.name]
        block.reject([at for at, cell in enumerate(cells) if cell.startswith(UNFIT_MARK)], Fault.BAD_VALUE)
        block.cells[self.name] = [unmarked(cell).strip() for cell in cells]
        stats.values |= self.needing_ids(block.good_cells(self.name))

    def explain(self, fault: Fault, cell: str) -> str | None:
        is_its_own = self.column and cell and fault in self.faults
        return f"{fault.detail} ({self.title} has {excerpt(cell)})" if is_its_own else None

    @abstractmethod
    def encode(self, data: bytes, recipe: Recipe, size: Size, stored_size: Size) -> tuple[bytes, dict[str, Array]]:
        """Check a file whose image has `size`, or raise `BadImage`. Return it as stored, and its sidecar values."""

    def features(self, block: Block) -> dict[str, Feature]:
        """The file is the last."""
        return {f"{self.key}/filename": Feature(block.encoded(self.name)), self.key: Feature(block.files[self.file])}

    def member(self, block: Block) -> tuple[str, list[bytes]]:
        return self.extension, block.files[self.file]


class OverlayField(FileField):
    """A file with a value for each pixel of the image, whose size it has in every batch."""

    needs_fill: ClassVar[str]  # the message for padding where there is no `default_fill`

    @abstractmethod
    def decode(self, data: bytes) -> Array: ...

    @abstractmethod
    def checked(self, value: Any, image: Array) -> Array:
        """Return what a transform has made of the array, or raise `UsageError`."""

    @abstractmethod
    def resized(self, array: Array, height: int, width: int) -> Array: ...

    @abstractmethod
    def default_fill(self, sidecars: Iterable[Sidecar]) -> int | None:
        """Return what the arrays of some shards are padded with, or None if the user must say."""

    @abstractmethod
    def drawn_over(self, image: Array, data: bytes) -> tuple[Array, str]:
        """Return an RGB picture with the file shown on it, and a legend in HTML."""


class PictureField(FileField):
    """A further image. The loaders resize it by the same rule as the first, and so from its own size."""

    @property
    def channels_name(self) -> str:
        return f"{self.file}_channels"

    @property
    def sidecar_columns(self) -> dict[str, str]:
        return {self.channels_name: "u1"}

    def specs(self, image: Spec, max_length: int | None) -> dict[str, Spec]:
        """The decoder knows the shape."""
        return {self.key: Spec(np.uint8, (None, None, None))}

    @abstractmethod
    def decode(self, data: bytes, channels: int) -> Array: ...


def field_type(name: str) -> type[Field]:
    found: type[Field] = resolve_name(FIELD_TYPES[name])
    return found


def with_new_ids(known: Iterable[str], values: set[str]) -> list[str]:
    """New values join at the end, so that no id changes."""
    return [*known, *sorted(values.difference(known))]


def new_column(name: str, type_name: str, keys: Mapping[str, Any] | None = None) -> Field:
    """Return a column's field: an empty one, or the one that an index describes by `keys`."""
    kind = field_type(type_name).column_type()
    return replace(kind() if keys is None else kind.from_index(keys), column=name)


def settled(field: Field, stats: list[LabelStats]) -> Field:
    """Return a field with the ids that it has, and with more for all that a run's rows hold."""
    for name in (name for one in stats for name in one.listed):
        field = field.grown({name})
    return field.grown({value for one in stats for value in one.values})


class Schema:
    """The fields that a dataset's samples have beside their image. The first is the label, and the rest are columns."""

    def __init__(self, fields: list[Field]) -> None:
        self.fields, self.label = fields, fields[0]
        self.columns = {field.key: field for field in fields[1:]}
        self.column_types = {name: field.type_name for name, field in self.columns.items()}
        self.file_fields = [field for field in fields if isinstance(field, FileField)]
        self.overlays = [field for field in fields if isinstance(field, OverlayField)]
        self.mask = next((field for field in self.overlays if field.key == "mask"), None)  # a label or a column
        self.pictures = [field for field in fields if isinstance(field, PictureField)]
        self.cells = ["path", *(field.name for field in fields)]  # the names of a row's cells
        # The names of a row's files, each with the cell that holds its path.
        self.files = {"image": "path"} | {field.file: field.name for field in self.file_fields}

    def paths_to_read(self, block: Block, cell: str) -> list[str]:
        """Return the paths of one of the rows' files. Where a column has none, the image stands in."""
        paths = block.cells[cell]
        if cell == "path" or "" not in paths:
            return paths
        return [path or image for path, image in zip(paths, block.paths, strict=True)]

    def encode_files(self, block: Block, at: int, recipe: Recipe, size: Size, stored_size: Size) -> None:
        """Check and encode what a row's fields have in files, or raise `BadImage`."""
        for field in self.file_fields:
            files = block.files[field.file]
            for name in field.sidecar_columns.keys() - block.numbers.keys():
                block.numbers[name] = np.zeros(len(block), field.sidecar_columns[name])
            if not block.cells[field.name][at]:
                files[at] = b""
                continue
            files[at], values = field.encode(files[at], recipe, size, stored_size)
            for name, value in values.items():
                block.numbers[name][at] = value

    def to_index(self) -> dict[str, Any]:
        """The label's keys stand at the top of the index. Those that it has no use for are there too."""
        unused = {"alphabet": [], "blank": "first", "is_closed": False, "classes": None}
        keys = {"labels": self.label.type_name, **unused, **self.label.to_index()}
        columns = [{"name": name, "type": own.type_name, **own.to_index()} for name, own in self.columns.items()]
        return keys | {"columns": columns} if columns else keys

    @classmethod
    def from_index(cls, keys: Mapping[str, Any]) -> Schema:
        columns = (new_column(one["name"], one["type"], one) for one in keys.get("columns", ()))
        return cls([field_type(keys["labels"]).from_index(keys), *columns])


def explained(fields: Iterable[Field], block: Block, at: int, fault: Fault) -> str:
    """Say what is wrong with a row, by the field and the value where those are known."""
    details = (field.explain(fault, block.cells[field.name][at]) for field in fields)
    return "; or ".join(islice(filter(None, details), 1 if fault is Fault.BAD_VALUE else None)) or fault.detail
