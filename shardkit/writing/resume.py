"""How far a split has come: what an interrupted attempt left that this one can keep, and what this one has added."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from google_crc32c import value as crc32c

from shardkit import __version__
from shardkit.dataset.index import LISTS, VERSION, Index, Run, Shard, is_shard_name, sidecar_name
from shardkit.errors import Fault, OutputError
from shardkit.images.checking import CHECK_VERSION
from shardkit.images.recipe import Recipe
from shardkit.runtime.arrays import Array
from shardkit.runtime.display import logger
from shardkit.schema.sidecar import Sidecar
from shardkit.sources.rejects import all_bad_rows, rejects_among
from shardkit.sources.spool import Spool
from shardkit.storage import PRIVATE, Store
from shardkit.storage.lease import Lease
from shardkit.writing.fetch import FileFetcher
from shardkit.writing.gather import FinishedGroup, part_name
from shardkit.writing.parts import any_is_mended, is_unchanged
from shardkit.writing.plan import KEY_END, Job, Plan, work_folder
from shardkit.writing.schedule import Schedule, Trial
from shardkit.writing.splits import SplitRows
from shardkit.writing.stamps import stamps_now

_STATE = "run.json"


class RunIdentity(NamedTuple):
    """Work is kept only by a run that agrees in all of this."""

    fingerprint: str
    is_staged: bool = False
    next_row: int = -1
    code_and_ids: str = ""
    rows: int = 0  # a CRC of which rows go to the split, and of the shards that they are compared with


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
    def load(cls, store: Store, split: str) -> SavedState | None:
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
    fetchers: list[FileFetcher]  # for each manifest
    stamps: Array  # by position, those that the files of an earlier attempt's rows have now

    def __init__(self, plan: Plan, lease: Lease, existing: Index | None, rows: SplitRows) -> None:
        base, split = plan.base, rows.split
        self.rows, self.job = rows, Job(plan, lease, split)
        self._out, self._overwrite, self._quiet = lease.store, plan.settings.overwrite, plan.settings.quiet
        code_and_ids = json.dumps([__version__, CHECK_VERSION, VERSION, base.schema.to_index()])
        kept = [(name, own.drawn_from, [shard.crc32c for shard in own.shards]) for name, own in base.splits.items()]
        rows_crc = crc32c(np.packbits(rows.is_chosen).tobytes() + repr(kept).encode())
        self._identity = RunIdentity(plan.fingerprint, plan.is_staged, base.next_row, code_and_ids, rows_crc)
        self._adds_to_dataset = plan.settings.append and bool(base.splits)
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
            if not self._adds_to_dataset:  # so --overwrite would replace nothing that is finished
                raise OutputError(
                    f"{self._out} holds shards of split '{self.job.split}' from an unfinished run with other "
                    "manifests or options. Repeat that command to finish it, or give --overwrite, with no --append, "
                    "to discard it."
                )
            logger.warning("Discarding the shards of split '%s' that another run never finished", self.job.split)

    @property
    def shards(self) -> list[Shard]:
        return [shard for group in self.groups for shard in group.shards]

    @property
    def bad(self) -> Array:
        return all_bad_rows(group.bad for group in self.groups)

    @property
    def is_finished(self) -> bool:
        return not self.rows.count or self.next_key == KEY_END

    def sidecars(self) -> Iterator[Sidecar]:
        return (Sidecar(self._out.get(self.job.place(shard.sidecar)) or b"") for shard in self.shards)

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

    def _is_valid(self, group: FinishedGroup, outcomes: Array, spool: Spool) -> bool:
        """It is not if an image has changed since, or a rejected one has been mended."""
        if not is_unchanged(outcomes, self.stamps[outcomes["position"]]):
            return False
        rejected = spool.select(np.sort(rejects_among(group.bad)["position"]).astype(np.int64))
        return not any(any_is_mended(self.job, self.fetchers[number], block) for number, block in rejected)

    def _checkpoints(self, names: set[str]) -> dict[int, tuple[FinishedGroup, Array]]:
        """Return the groups whose shards are whole, by their first shard, each with its rows' outcomes."""
        files = self._out.read([self.job.work(name) for name in names if name.endswith(".done")])
        saved = [FinishedGroup.parse(data) for _, data in files if not isinstance(data, Fault)]
        shards = [(group.first_shard, shard) for group, _ in saved for shard in group.shards]
        sizes = self._out.stat([self.job.place(shard.name) for _, shard in shards])
        spoilt = {shards[at][0] for at, size in sizes if size != shards[at][1].size}
        return {group.first_shard: (group, outcomes) for group, outcomes in saved if group.first_shard not in spoilt}

    def _restore(self, spool: Spool, keeps_shards: bool) -> None:
        names = set(self._out.list(self.job.work("")))
        saved = self._checkpoints(names) if keeps_shards else {}
        self.extend({first_shard: group for first_shard, (group, _) in saved.items()})
        was_read = np.zeros(len(spool), bool)
        for group in self.groups:
            was_read[saved[group.first_shard][1]["position"]] = True
        for round in range(len(self.schedule.edges) - 1):
            if any(name.startswith(f"round{round}-") for name in names):
                parts = self.schedule.parts(round, spool, self.rows.is_chosen, self.job.layout)
                for part, (_, block) in enumerate(parts):
                    was_read[block.numbers["position"]] |= part_name(round, part) in names
        self.stamps = stamps_now(spool, self.fetchers, was_read, self._quiet)
        self.groups = list(takewhile(lambda group: self._is_valid(*saved[group.first_shard], spool), self.groups))

    def start(self, trial: Trial, recipe: Recipe, spool: Spool, keeps_shards: bool) -> None:
        """Take over what an earlier attempt left, with its schedule, and remove what cannot be used.

        Its shards can be kept only if those of the splits that they were screened against are.
        """
        saved, job = self.saved, self.job
        if saved and saved.white_level not in (None, recipe.white.value):  # images have been mended, and need another
            saved = None
        self.schedule = (saved and saved.schedule) or Schedule.of(self.rows, job.layout, trial)
        self.fetchers = trial.fetchers
        job.recipe, job.image_extension = recipe, job.image_extension or self.schedule.image_extension
        if saved:
            self._restore(spool, keeps_shards)
        else:
            discard_work(self._out, [job.split])
        work, checkpoints = self._out.list(job.work("")), {group.file_name for group in self.groups}
        self._out.remove([job.work(name) for name in work if name.endswith(".done") and name not in checkpoints])
        loose = sorted(self._own_unindexed() - {shard.name for shard in self.shards})
        self._out.remove(loose)
        is_list = re.compile(rf"({'|'.join(LISTS)})-{job.split}(\.[0-9]+)?\.jsonl").fullmatch
        lists = {f"{PRIVATE}/{name}" for name in self._out.list(PRIVATE) if is_list(name)}
        self._out.remove(sorted({*map(sidecar_name, loose), *lists} - self._indexed))
        SavedState(self._identity, self._overwrite, self.schedule, recipe.white.value).save(self._out, job.split)
        self.parts = {name for name in work if name.endswith(".part")}
