"""A reader for each kind of manifest. Its `sniff` settles the dialect, and returns the rows as a `RowStream`.

`sources.manifest.Manifest.open` chooses among them.
"""

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from shardkit.schema.block import Block

COLUMN_OPTIONS = ("path_column", "label_column", "split_column")


class RowStream(NamedTuple):
    """The rows of a manifest whose dialect is settled."""

    dialect: str
    description: str
    blocks: Iterator[Block]
    label_kind: str | None = None  # where the dialect says it
    folder: str | None = None  # where the dialect keeps its images, beside the manifest
    remarks: Sequence[str] = ()  # for the user; those that count rows are added when the blocks run out
    unit: str = "line"  # what `Block.lines` counts
    titles: Mapping[int, str] = MappingProxyType({})  # the lines that are no rows, by number; whole when blocks run out
    column_options: Sequence[str] = ()  # those of `COLUMN_OPTIONS` that the reader goes by
    label_heading: str = ""
    split_option: str = ""  # that names the column of splits, if there is one
    columns: Sequence[str] = ()  # the stored names of those that are kept
    label_classes: Sequence[str] = ()  # where the label has a column for each
    label_numbers: Sequence[str] = ()  # their headings, where the label has a column for each
    has_labels: bool = True
    cells_are: str = "as typed"  # as in a table; or "values", as in JSON; or "stored", as in a dataset
    has_decimal_commas: bool = False  # it may have them, as a table with semicolons does
    unused_splits: Sequence[str] = ()  # keys of splits that the first records lack; added as the blocks meet them
