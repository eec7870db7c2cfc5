"""The output folder: what may be written there, what a rerun can keep, and the commit."""

import json
import logging
import re
from dataclasses import asdict, replace
from typing import Any

from shardkit import index as index_file
from shardkit.errors import Fault, OutputError
from shardkit.formats import FORMATS
from shardkit.index import Index, sidecar_name
from shardkit.storage import PRIVATE, Store
from shardkit.storage.lease import Lease
from shardkit.text import excerpt
from shardkit.writing.gather import Finished
from shardkit.writing.job import work_folder
from shardkit.writing.plan import Plan

logger = logging.getLogger("shardkit")
_STATE = "run.json"


def rejects_name(split: str) -> str:
    return f"rejects-{split}.jsonl"


def refuse_occupied(out: Store) -> None:
    """Refuse a folder that holds something other than a dataset."""
    names = [name for name in out.list() if not name.startswith(".") and name != "lost+found"]
    if names and index_file.NAME not in names and PRIVATE not in names:
        raise OutputError(
            f"{out} holds other files, such as {excerpt(min(names))}. Choose an empty folder, "
            "or give --overwrite to write beside them; they will not be removed."
        )


class Output:
    """One split of a folder whose lease is held."""

    def __init__(self, lease: Lease, split: str) -> None:
        self._lease, self._store, self._split = lease, lease.store, split
        self._work = work_folder(split)
        self.index = Index.load(self._store)
        self.swapped: str | None = None  # the split whose interrupted swap was just completed
        if self.index and self.index.swap:
            self.swapped = self.index.swap["split"]
            self._swap(self.index)

    def _indexed(self) -> set[str]:
        return set(self.index.files(self._split)) if self.index else set()

    def _loose_shards(self) -> tuple[list[str], list[str]]:
        """Return the split's shard names that the index lacks: ours, which have a sidecar, and foreign ones."""
        suffixes = "|".join(re.escape(format.suffix) for format in FORMATS.values())
        pattern, indexed = re.compile(rf"{self._split}-\d{{5,}}({suffixes})"), self._indexed()
        marked = {name.removesuffix(".npy") for name in self._store.list(PRIVATE) if name.endswith(".npy")}
        ours = set(filter(pattern.fullmatch, marked)) - indexed
        return sorted(ours), sorted(set(filter(pattern.fullmatch, self._store.list())) - ours - indexed)

    def _chain(self) -> list[Finished]:
        """Return the unbroken series of finished assignments from the start of the run."""
        names = [f"{self._work}/{name}" for name in self._store.list(self._work) if name.endswith(".done")]
        found = [Finished.parse(data) for _, data in self._store.read(names) if not isinstance(data, Fault)]
        chain: list[Finished] = []
        for finished in sorted(found, key=lambda finished: finished.first_shard):
            if finished.first_shard != (chain[-1].first_shard + len(chain[-1].shards) if chain else 0):
                break
            chain.append(finished)
        return chain

    def confirm_finished(self) -> None:
        """Make sure that a split which the index lists is still there, and tidy up after its last moments."""
        assert self.index
        expected: dict[str, int | None] = dict.fromkeys(self._indexed())
        for shard in self.index.splits[self._split].shards:
            expected |= {shard.name: shard.size, sidecar_name(shard.name): shard.sidecar_size}
        names = sorted(expected)
        for at, size in self._store.stat(names):
            if isinstance(size, Fault) or expected[names[at]] not in (size, None):
                problem = "is missing" if isinstance(size, Fault) else "has the wrong size"
                raise OutputError(
                    f"{self._store.locate(names[at])} {problem}. Give --overwrite to write the split again."
                )
        if not self._state().get("identity", {}).get("staged"):  # an unfinished overwrite may yet be resumed
            self.discard_work()

    def _state(self) -> dict[str, Any]:
        state: dict[str, Any] = json.loads(self._store.get(f"{self._work}/{_STATE}") or "{}")
        return state

    def earlier_attempt(self, identity: dict[str, Any], overwrite: bool) -> tuple[Plan | None, list[Finished]]:
        """Return what an interrupted attempt at this run left. Refuse to spoil another run's shards."""
        ours, foreign = self._loose_shards()
        if foreign:
            raise OutputError(
                f"{self._store.locate(foreign[0])} was not written by shardkit, which never replaces such a file. "
                "Move it away, or choose another folder or --split."
            )
        state = self._state()
        # Adding --overwrite to a command asks for the images to be read again.
        if state.get("identity") == identity and (state["overwrite"] or not overwrite):
            return Plan(**state["plan"]), self._chain()
        is_other_run = state.get("identity", {}).get("fingerprint") != identity["fingerprint"]
        if is_other_run and not overwrite and set(ours) & set(self._store.list()):
            raise OutputError(
                f"{self._store} holds shards of split '{self._split}' from an unfinished run with other manifests "
                "or options. Repeat that command to finish it, or give --overwrite to discard it."
            )
        if not is_other_run and not overwrite:
            logger.warning("Starting afresh: the dataset or shardkit has changed since this run was interrupted")
        return None, []

    def start(
        self, identity: dict[str, Any], plan: Plan, chain: list[Finished], resumed: bool, overwrite: bool
    ) -> set[str]:
        """Remove what this attempt cannot use. Return the names of the parts that it may."""
        if not resumed:
            self.discard_work()
        shards = {shard.name for finished in chain for shard in finished.shards}
        proofs = {Finished.file_name(finished.first_shard) for finished in chain}
        work = self._store.list(self._work)
        self._store.remove([f"{self._work}/{name}" for name in work if name.endswith(".done") and name not in proofs])
        loose = [name for name in self._loose_shards()[0] if name not in shards]
        self._store.remove(loose)
        self._store.remove(
            [
                name
                for name in (*map(sidecar_name, loose), f"{PRIVATE}/{rejects_name(self._split)}")
                if name not in self._indexed()
            ]
        )
        self._store.put(
            f"{self._work}/{_STATE}",
            json.dumps({"identity": identity, "overwrite": overwrite, "plan": asdict(plan)}).encode(),
        )
        return {name for name in work if name.endswith(".part")}

    def discard_work(self, split: str | None = None) -> None:
        folder = work_folder(split or self._split)
        self._store.remove([f"{folder}/{_STATE}"])  # first, so that half a folder is never resumed
        self._store.clear(folder)

    def commit(self, index: Index, staged: bool) -> None:
        """Make `index` the dataset's, with the run's files in their places."""
        self._lease.confirm()
        if staged:
            stale = self._indexed() - set(index.files(self._split))
            index = replace(index, swap={"split": self._split, "remove": sorted(stale)})
        index.save(self._store)
        if staged:
            self._swap(index)
        else:
            self.discard_work()

    def _swap(self, index: Index) -> None:
        """Move staged files in and remove what they do not replace. Any step may be repeated."""
        assert index.swap
        split, stale = index.swap["split"], index.swap["remove"]
        own = re.compile(rf"({PRIVATE}/)?(rejects-)?{re.escape(split)}[-.][\w.]+")
        if not all(map(own.fullmatch, stale)) or split not in index.splits or "/" in split:
            raise OutputError(f"{self._store.locate(index_file.NAME)} is damaged: it names files outside the dataset.")
        self._store.move([(f"{work_folder(split)}/{name.rpartition('/')[2]}", name) for name in index.files(split)])
        self._store.remove(stale)
        self.discard_work(split)
        index.swap = None
        index.save(self._store)
