"""What all tasks of a run share."""

from typing import NamedTuple

import numpy as np

from shardkit.arrays import Array, scramble
from shardkit.formats import FORMATS
from shardkit.images import Recipe
from shardkit.options import Layout
from shardkit.storage import PRIVATE, LocalStore, Store
from shardkit.storage.lease import Lease

KEY_END = 2**64


def work_folder(split: str) -> str:
    return f"{PRIVATE}/work-{split}"


def shard_name(split: str, number: int, format: str) -> str:
    return f"{split}-{number:05d}{FORMATS[format].suffix}"


def scratch_folder(out: Store) -> str | None:
    """Where nameless temporary files go. The system's folder may be memory, so it is the second choice."""
    return out.path(PRIVATE) if isinstance(out, LocalStore) else None


def order_keys(rows: Array, layout: Layout) -> Array:
    """Return each row's own key, below `KEY_END`. Samples are stored in key order."""
    return scramble(rows, "write", int(layout.seed)) if layout.shuffle else rows.astype(np.uint64)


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
    labels: str
    classes: dict[str, int] | None
    staged: bool  # shards wait in the work folder for a swap

    @property
    def out(self) -> Store:
        return self.lease.store

    def work(self, name: str) -> str:
        return f"{work_folder(self.split)}/{name}"

    def place(self, name: str) -> str:
        """Return where a file of the dataset is written."""
        return self.work(name.rpartition("/")[2]) if self.staged else name
