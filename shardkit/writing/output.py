"""The output folder: what may be written there, and the commit."""

import json
import re
from dataclasses import replace
from typing import Any

from shardkit import catalog
from shardkit.catalog import Index, Run, offsets_name
from shardkit.errors import Fault, OutputError
from shardkit.storage import PRIVATE, Store
from shardkit.storage.lease import Lease
from shardkit.text import excerpt
from shardkit.writing.job import work_folder
from shardkit.writing.settings import Settings, refuse_unlike

STATE = "run.json"


def refuse_occupied(out: Store) -> None:
    """Refuse a folder that holds something other than a dataset."""
    names = [name for name in out.list() if not name.startswith(".") and name != "lost+found"]
    if names and catalog.NAME not in names and PRIVATE not in names:
        raise OutputError(
            f"{out} holds other files, such as {excerpt(min(names))}. Choose an empty folder, "
            "or give --overwrite to write beside them; they will not be removed."
        )


class Output:
    """A folder whose lease is held."""

    def __init__(self, lease: Lease) -> None:
        self.lease, self._store = lease, lease.store
        self.index = Index.load(self._store)
        self.swapped: list[str] = []  # the splits whose interrupted swap was just completed
        if self.index and self.index.swap:
            self.swapped = self.index.swap["splits"]
            self._swap(self.index)

    @property
    def runs(self) -> list[Run]:
        return self.index.runs if self.index else []

    def kept(self, settings: Settings) -> Index | None:
        """Return what of the dataset stays when a run is committed."""
        if self.index is None:
            return None
        if self.index.is_adopted:
            raise OutputError(
                f"{self._store} holds shards that others wrote, which stay as they are. Choose another OUT."
            )
        if settings.append:
            refuse_unlike(settings, self.index)
        return self.index if settings.append else self.index.without(settings.splits)

    def state(self, split: str) -> dict[str, Any]:
        """Return what an unfinished attempt at a split has noted."""
        state: dict[str, Any] = json.loads(self._store.get(f"{work_folder(split)}/{STATE}") or "{}")
        return state

    def confirm_finished(self, splits: list[str], fingerprint: str) -> None:
        """Make sure that splits which the index lists are still there, and tidy up after their last moments."""
        assert self.index
        for split in splits:
            expected: dict[str, int | None] = dict.fromkeys(self.index.files(split))
            for shard in self.index.shards(split):
                expected |= {shard.file: shard.size, shard.sidecar: shard.sidecar_size}
            names = sorted(expected)
            for at, size in self._store.stat(names):
                if isinstance(size, Fault) or expected[names[at]] not in (size, None):
                    problem = "is missing" if isinstance(size, Fault) else "has the wrong size"
                    raise OutputError(
                        f"{self._store.locate(names[at])} {problem}. Give --overwrite to write the split again."
                    )
            identity = self.state(split).get("identity")
            # An unfinished overwrite or append may yet be resumed.
            if not identity or (identity["fingerprint"] == fingerprint and not identity["staged"]):
                self.discard_work([split])

    def discard_work(self, splits: list[str]) -> None:
        for folder in map(work_folder, splits):
            self._store.remove([f"{folder}/{STATE}"])  # first, so that half a folder is never resumed
            self._store.clear(folder)

    def commit(self, index: Index, splits: list[str], staged: bool) -> None:
        """Make `index` the dataset's, with the files of all of the run's splits in their places."""
        self.lease.confirm()
        if staged:
            assert self.index
            stale = {name for split in splits for name in {*self.index.files(split)} - {*index.files(split)}}
            offsets = {offsets_name(shard.name) for split in splits for shard in self.index.shards(split)}
            stale |= offsets & {f"{PRIVATE}/{name}" for name in self._store.list(PRIVATE)}
            index = replace(index, swap={"splits": splits, "remove": sorted(stale)})
        index.save(self._store)
        if staged:
            self._swap(index)
        else:
            self.discard_work(splits)

    def _swap(self, index: Index) -> None:
        """Move staged files in and remove what they do not replace. Any step may be repeated."""
        assert index.swap
        splits, stale = index.swap["splits"], index.swap["remove"]
        own = re.compile(rf"({PRIVATE}/)?(rejects-)?({'|'.join(map(re.escape, splits))})[-.][\w.]+")
        if not all(map(own.fullmatch, stale)) or "/" in "".join(splits):
            raise OutputError(f"{self._store.locate(catalog.NAME)} is damaged: it names files outside the dataset.")
        for split in splits:
            self._store.move([(f"{work_folder(split)}/{name.rpartition('/')[2]}", name) for name in index.files(split)])
        self._store.remove(stale)
        self.discard_work(splits)
        index.swap = None
        index.save(self._store)
