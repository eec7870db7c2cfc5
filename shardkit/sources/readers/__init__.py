"""A reader for each kind of manifest. Its `sniff` settles the dialect, and returns the rows as a `RowStream`.

`sources.manifest.Manifest.open` chooses among them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardkit.schema.block import Block


class RowStream(NamedTuple):
    """The rows of a manifest whose dialect is settled."""

    dialect: str
    description: str
    blocks: Iterator[Block]
    label_kind: str | None = None  # where the dialect says it
    folder: str | None = None  # where the dialect keeps its images, beside the manifest
    remarks: Sequence[str] = ()  # for the user; those that count rows are added when the blocks run out
    unit: str = "line"  # what `Block.lines` counts
