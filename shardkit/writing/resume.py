"""How far a split has come: what an interrupted attempt left that this one can keep, and what this one has added."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from shardkit import __version__
from shardkit.dataset.index import Index, Run, Shard, is_shard_name, sidecar_name
from shardkit.errors import Fault, OutputError
from shardkit.images.checking import CHECK_VERSION
from shardkit.images.recipe import Recipe
from shardkit.runtime.arrays import Array
from shardkit.runtime.display import logger
from shardkit.sources.rejects import all_bad_rows
from shardkit.sources.spool import Spool
from shardkit.storage import PRIVATE, Store
from shardkit.storage.lease import Lease
from shardkit.writing.fetch import FileFetcher
from shardkit.writing.gather import FinishedGroup
from shardkit.writing.parts import any_is_mended
from shardkit.writing.plan import Job, Plan, work_folder
from shardkit.writing.schedule import Schedule
from shardkit.writing.splits import SplitRows

_STATE = "run.json"


class RunIdentity(NamedTuple):
    """Work is kept only by a run that agrees in all of this."""

    fingerprint: str
    is_staged: bool = False
    next_row: int = -1
    code_and_ids: str = ""


class SavedState(NamedTuple):
    """What an attempt at a split notes before it starts."""

    identity: RunIdentity
    overwrite: bool = False
    schedule: Schedule | None = None
    white_level: float | None = None

    def save(self, store: Store, split: str) -> None:
        keys = self._asdict() | {"identity": self.identity._asdict()}
        store.put(f"{work_folder(split)}/{_STATE}", json.dumps(keys).encode())

    @classmethod
    def load(cls, store: Store, split: str) -> "SavedState | None":
        if not (keys := json.loads(store.get(f"{work_folder(split)}/{_STATE}") or "{}")):
            return None
        with suppress(KeyError, TypeError):
            return cls(**keys | {"identity": RunIdentity(**keys["identity"]), "schedule": Schedule(*keys["schedule"])})
        return cls(RunIdentity(keys["identity"]["fingerprint"]))  # of another release's state, no more is understood


def discard_work(store: Store, splits: list[str]) -> None:
    for folder in map(work_folder, splits):
        store.remove([f"{folder}/{_STATE}"])  # first, so that half a folder is never resumed
        store.clear(folder)


class SplitProgress:
    """Making one changes nothing, and refuses to spoil shards that are not this run's."""

    schedule: Schedule

    def __init__(self, plan: Plan, lease: Lease, existing: Index | None, rows: SplitRows) -> None:
        base, split = plan.base, rows.split
        self.rows, self.job = rows, Job(plan, lease, split)
        self._out, self._overwrite = lease.store, plan.settings.overwrite
        code_and_ids = json.dumps([__version__, CHECK_VERSION, base.schema.to_index()])
        self._identity = RunIdentity(plan.fingerprint, plan.is_staged, base.next_row, code_and_ids)
        self._indexed = set(existing.files(split)) if existing else set()
        self.groups: list[FinishedGroup] = []  # an unbroken series, which grows until it has all of the split's rows
        self.parts: set[str] = set()  # that an earlier attempt made
        unindexed = self._unindexed(self._out.list())
        if foreign := unindexed - self._own_unindexed():
            raise OutputError(
                f"{self._out.locate(min(foreign))} was not written by shardkit, which never replaces such a file. "
                "Move it away, or choose another folder or --split."
            )
        state = SavedState.load(self._out, split)
        # Adding --overwrite to a command asks for the images to be read again.
        is_same = state and state.identity == self._identity and (state.overwrite or not self._overwrite)
        self.saved = state if is_same else None
        if not is_same and not self._overwrite:
            self._before_starting_afresh(state, existing.runs_of(split) if existing else [], unindexed)

    def _before_starting_afresh(self, state: SavedState | None, runs: list[Run], own_shards: set[str]) -> None:
        if state and state.identity.fingerprint == self._identity.fingerprint:
            if state.identity.next_row not in (run.first_row for run in runs):  # else it was committed
                logger.warning("Starting afresh: the dataset or shardkit has changed since this run was interrupted")
        elif own_shards:
            if not self.job.first_shard:
                raise OutputError(
                    f"{self._out} holds shards of split '{self.job.split}' from an unfinished run with other "
                    "manifests or options. Repeat that command to finish it, or give --overwrite to discard it."
                )
            logger.warning("Discarding the shards of another append, which was never finished")

    @property
    def shards(self) -> list[Shard]:
        return [shard for group in self.groups for shard in group.shards]

    @property
    def bad(self) -> Array:
        return all_bad_rows(group.bad for group in self.groups)

    @property
    def next_key(self) -> int:
        """Every row with a lower key is in a finished group."""
        return self.groups[-1].end if self.groups else 0

    @property
    def next_shard(self) -> int:
        return self.groups[-1].first_shard + len(self.groups[-1].shards) if self.groups else 0

    def extend(self, finished: dict[int, FinishedGroup]) -> None:
        """Take over those of some groups, by their first shard, that continue the series."""
        while self.next_shard in finished:
            self.groups.append(finished.pop(self.next_shard))

    def _unindexed(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if is_shard_name(self.job.split, name)} - self._indexed

    def _own_unindexed(self) -> set[str]:
        """Return the split's shards that the index lacks, and that a sidecar marks as ours."""
        return self._unindexed(name.removesuffix(".npy") for name in self._out.list(PRIVATE) if name.endswith(".npy"))

    def _is_valid(self, group: FinishedGroup, spool: Spool, fetchers: list[FileFetcher]) -> bool:
        """It is not if a rejected image has been mended since."""
        rejected = spool.select(np.sort(group.bad["position"]).astype(np.int64))
        return not any(any_is_mended(self.job, fetchers[number], block) for number, block in rejected)

    def _restore(self, spool: Spool, fetchers: list[FileFetcher]) -> None:
        names = [self.job.work(name) for name in self._out.list(self.job.work("")) if name.endswith(".done")]
        saved = [FinishedGroup.parse(data) for _, data in self._out.read(names) if not isinstance(data, Fault)]
        shards = [(group.first_shard, shard) for group in saved for shard in group.shards]
        sizes = self._out.stat([self.job.place(shard.name) for _, shard in shards])
        spoilt = {shards[at][0] for at, size in sizes if size != shards[at][1].size}
        self.extend({group.first_shard: group for group in saved if group.first_shard not in spoilt})
        self.groups = list(takewhile(lambda group: self._is_valid(group, spool, fetchers), self.groups))

    def start(self, schedule: Schedule, recipe: Recipe, spool: Spool, fetchers: list[FileFetcher]) -> None:
        """Take over what an earlier attempt left, with its schedule, and remove what cannot be used."""
        saved = self.saved
        if saved and saved.white_level not in (None, recipe.white.value):  # images have been mended, and need another
            saved = None
        self.schedule = (saved and saved.schedule) or schedule
        job = self.job
        job.recipe, job.image_extension = recipe, job.image_extension or self.schedule.image_extension
        if saved:
            self._restore(spool, fetchers)
        else:
            discard_work(self._out, [job.split])
        work, checkpoints = self._out.list(job.work("")), {group.file_name for group in self.groups}
        self._out.remove([job.work(name) for name in work if name.endswith(".done") and name not in checkpoints])
        loose = sorted(self._own_unindexed() - {shard.name for shard in self.shards})
        self._out.remove(loose)
        is_list = re.compile(rf"rejects-{job.split}(\.[0-9]+)?\.jsonl").fullmatch
        lists = {f"{PRIVATE}/{name}" for name in self._out.list(PRIVATE) if is_list(name)}
        self._out.remove(sorted({*map(sidecar_name, loose), *lists} - self._indexed))
        SavedState(self._identity, self._overwrite, self.schedule, recipe.white.value).save(self._out, job.split)
        self.parts = {name for name in work if name.endswith(".part")}
