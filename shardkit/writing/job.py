"""What all tasks for one split share."""

import numpy as np

from shardkit.runtime.arrays import Array, scramble
from shardkit.storage import PRIVATE
from shardkit.storage.lease import Lease
from shardkit.writing.plan import Plan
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


class Job:
    def __init__(self, plan: Plan, lease: Lease, split: str) -> None:
        self.lease, self.out, self.split, self.schema = lease, lease.store, split, plan.base.schema
        self.layout, self.recipe = plan.settings.layout, plan.settings.recipe
        self.first_row, self.is_staged = plan.first_row, plan.is_staged
        self.first_shard = len(plan.base.shards(split))
        self.image_extension = plan.base.splits[split].image_extension if self.first_shard else ""

    def work(self, name: str) -> str:
        return f"{work_folder(self.split)}/{name}"

    def place(self, name: str) -> str:
        """Return where a file of the dataset is written."""
        return self.work(name.rpartition("/")[2]) if self.is_staged else name
