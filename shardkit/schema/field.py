"""What a field type must say, and the schema that lists a dataset's fields.

The rest of shardkit asks a field what to do, and of its type only whether it is a `FileField`.
"""

import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from shardkit.alphabet import Alphabet
from shardkit.errors import Fault, UsageError
from shardkit.images.common import Size
from shardkit.runtime.arrays import Array, lengths
from shardkit.runtime.display import json_string
from shardkit.schema import FIELD_TYPES
from shardkit.schema.block import Block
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


class TextOptions(NamedTuple):
    """The options of `shardkit.open`."""

    alphabet: Alphabet | None = None
    fold_case: bool = False
    normalize: Form | None = None
    unknown: str = "error"


class LabelStats:
    """What one manifest's labels hold. `Field.parse` adds each block to it."""

    def __init__(self, manifest: str, field_type: type[Field], are_names: bool = False, is_typed: bool = False) -> None:
        self.manifest, self.field_type = manifest, field_type
        self.are_names = are_names  # the user has said that they are no ids
        self.is_typed = is_typed  # they come from a manifest, whose spelling can still be mended
        self.values: set[str] = set()  # those that need ids, such as characters or classes
        self.has_character = np.zeros(0x110000, bool)  # by code point, as `values` is too slow to ask for each
        self.empty = self.outer_spaces = 0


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
    row's way: parsed, stored, loaded, and summed up. A new type needs `features`, `member`, `specs`, `collate` and
    `count`; one whose values are no text also needs `parse` and `value`.
    """

    type_name: ClassVar[str]  # as in `FIELD_TYPES`
    counted_noun: ClassVar[str]  # what `count` counts, as in "characters"
    sidecar_columns: ClassVar[dict[str, str]] = {}  # any that it adds, with their NumPy types

    name: str = "label"  # of its cells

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
    def features(self, block: Block) -> dict[str, list[bytes] | Array]:
        """Return the features of a `tf.train.Example`: for each row, bytes or a whole number from 0."""

    @abstractmethod
    def member(self, block: Block) -> tuple[str, list[bytes]]:
        """Return the extension of a tar member, and its contents for each row."""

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
        """Return the value of one `Sample`."""
        return cell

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

    @abstractmethod
    def count(self, sidecar: Sidecar) -> Mapping[str, int]:
        """Count how often a shard has each value."""

    def in_order(self, values: Iterable[str]) -> Iterable[str]:
        """Order the values of `count` for a report."""
        return values

    def lengths(self, sidecar: Sidecar) -> Array | None:
        """Return each value's length, if values have one."""
        return None

    def overview(self) -> list[str]:
        """Return lines for the top of `shardkit info`."""
        return []

    def without_ids(self, sidecar: Sidecar) -> set[str]:
        """Return the values that a shard has and the index lacks."""
        return set()


class FileField(Field):
    """A field whose cell is the path of a file, which is stored in the record and follows the image's geometry."""

    file: ClassVar[str]  # its name in `Block.files`, in a `Sample`, in a transform and in a batch
    extension: ClassVar[str]  # in a tar
    missing: ClassVar[Fault]
    needs_fill: ClassVar[str]  # the message for padding where there is no `default_fill`

    @abstractmethod
    def encode(self, data: bytes, recipe: Recipe, size: Size, stored_size: Size) -> tuple[bytes, dict[str, Array]]:
        """Check a file whose image has `size`, or raise `BadImage`. Return it as stored, and its sidecar values."""

    def member(self, block: Block) -> tuple[str, list[bytes]]:
        return self.extension, block.files[self.file]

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


def field_type(name: str) -> type[Field]:
    found: type[Field] = resolve_name(FIELD_TYPES[name])
    return found


def with_new_ids(known: Iterable[str], values: set[str]) -> list[str]:
    """New values join at the end, so that no id changes."""
    return [*known, *sorted(values.difference(known))]


class Schema:
    """The fields that a dataset's samples have beside their image. The first is the label."""

    def __init__(self, fields: list[Field]) -> None:
        self.fields, self.label = fields, fields[0]
        self.file_fields = [field for field in fields if isinstance(field, FileField)]
        self.cells = ["path", *(field.name for field in fields)]  # the names of a row's cells
        # The names of a row's files, each with the cell that holds its path.
        self.files = {"image": "path"} | {field.file: field.name for field in self.file_fields}

    def encode_files(self, block: Block, at: int, recipe: Recipe, size: Size, stored_size: Size) -> None:
        """Check and encode what a row's fields have in files, or raise `BadImage`."""
        for field in self.file_fields:
            files = block.files[field.file]
            files[at], values = field.encode(files[at], recipe, size, stored_size)
            for name, value in values.items():
                if name not in block.numbers:
                    block.numbers[name] = np.zeros(len(block), field.sidecar_columns[name])
                block.numbers[name][at] = value

    def to_index(self) -> dict[str, Any]:
        """Format version 1 has one field, whose keys stand at the top of the index. Unused ones are there too."""
        unused = {"alphabet": [], "blank": "first", "is_closed": False, "classes": None}
        return {"labels": self.label.type_name, **unused, **self.label.to_index()}

    @classmethod
    def from_index(cls, keys: Mapping[str, Any]) -> Schema:
        return cls([field_type(keys["labels"]).from_index(keys)])
