"""Leave out the rows whose images turn out, once they are read, to be stored already or on another side of a holdout.

Stored samples always win. Among a run's own rows the held-out splits do, since they are written first.
"""

from functools import cached_property
from itertools import chain

import numpy as np

from shardkit.dataset.hashes import forms_of, images_among
from shardkit.errors import Fault
from shardkit.runtime.arrays import Array, among, narrowed, sorted_together
from shardkit.storage import Store
from shardkit.writing.parts import ITEM
from shardkit.writing.plan import Plan
from shardkit.writing.resume import SplitProgress
from shardkit.writing.stored import StoredContents

_NONE = np.empty(0, np.uint64)


class Screen:
    """Screens the rows of one split. Both arrays are sorted hashes."""

    def __init__(self, stored_samples: Array, other_sides: Array) -> None:
        self._stored_samples, self._other_sides = stored_samples, other_sides

    def applied(self, receipt: Array) -> Array:
        """Return a part's items, with a fault for each row that is left out."""
        items = narrowed(receipt, ITEM)
        for hashes in receipt["sample_hashes"].T:
            items["fault"][among(hashes, self._stored_samples) & (items["fault"] == 0)] = Fault.STORED
        for hashes in receipt["image_hashes"].T:
            items["fault"][among(hashes, self._other_sides) & (items["fault"] == 0)] = Fault.OTHER_SIDE
        return items


class Screens:
    """Says in which order a run's splits are written, and makes the screen of each."""

    def __init__(self, plan: Plan, out: Store) -> None:
        self._plan, self._out = plan, out

    def in_order(self, splits: list[SplitProgress]) -> list[SplitProgress]:
        return sorted(splits, key=lambda progress: self._plan.drawn_from(progress.job.split) is None)

    def other_sides(self, split: str) -> list[str]:
        return [] if self._plan.is_copy else [name for name in self._plan.sides_of(split) if name != split]

    @cached_property
    def _stored_samples(self) -> Array:
        base, settings = self._plan.base, self._plan.settings
        if not self._plan.adds_to_splits:
            return _NONE
        return StoredContents(self._out, base, list(base.splits), settings.quiet).sorted_samples(self._plan.compared)

    def of(self, split: str, finished: list[SplitProgress]) -> Screen:
        """`finished` are the splits that the run has written before this one."""
        sides = self.other_sides(split)
        stored = StoredContents(self._out, self._plan.base, sides, self._plan.settings.quiet)
        earlier = [progress for progress in finished if progress.job.split in sides]
        sidecars = (sidecar for progress in earlier for sidecar in progress.sidecars())
        written = (images_among(forms_of(sidecar, ["image"])) for sidecar in sidecars)
        return Screen(self._stored_samples, sorted_together(chain(stored.images(), written)))
