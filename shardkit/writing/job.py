"""What all tasks for one split share."""

from typing import NamedTuple

import numpy as np

from shardkit.images.recipe import Recipe
from shardkit.runtime.arrays import Array, scramble
from shardkit.schema.field import Schema
from shardkit.storage import PRIVATE, Store
from shardkit.storage.lease import Lease
from shardkit.writing.settings import Layout

KEY_END = 2**64


def work_folder(split: str) -> str:
    return f"{PRIVATE}/work-{split}"


def order_keys(positions: Array, layout: Layout) -> Array:
    """Return the key, below `KEY_END`, of the rows at some positions in the spool. Samples are stored in key order."""
    return scramble(positions, "write", int(layout.seed)) if layout.shuffle else positions.astype(np.uint64)


def count_below(keys: Array, key: int) -> int:
    """Count the sorted keys that are below `key`."""
    return len(keys) if key >= KEY_END else int(np.searchsorted(keys, np.uint64(key)))


class Job(NamedTuple):
    lease: Lease
    split: str
    layout: Layout
    recipe: Recipe
    image_extension: str
    first_row: int
    first_shard: int  # the split has this many already
    schema: Schema
    is_staged: bool  # shards wait in the work folder for a swap

    @property
    def out(self) -> Store:
        return self.lease.store

    def work(self, name: str) -> str:
        return f"{work_folder(self.split)}/{name}"

    def place(self, name: str) -> str:
        """Return where a file of the dataset is written."""
        return self.work(name.rpartition("/")[2]) if self.is_staged else name
