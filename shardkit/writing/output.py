"""The output folder: whether a run may write there, and how a new index takes the place of the old."""

import os
import re
from dataclasses import replace

from shardkit.dataset.index import INDEX_FILE, LISTS, Index, Swap, hashes_name, offsets_name
from shardkit.errors import Fault, OutputError, UsageError
from shardkit.runtime.arrays import any_has
from shardkit.runtime.display import excerpt
from shardkit.sources.manifest import Manifest
from shardkit.sources.options import FOLDER_DIALECTS
from shardkit.storage import PRIVATE, Store
from shardkit.storage.lease import Lease
from shardkit.writing.plan import staged_name
from shardkit.writing.resume import SavedState, discard_work


def occupant(out: Store) -> str | None:
    """Name a file in a folder that holds something other than a dataset."""
    names = [name for name in out.list() if not name.startswith(".") and name != "lost+found"]
    return min(names) if names and INDEX_FILE not in names and PRIVATE not in names else None


def occupied(out: Store, name: str) -> OutputError:
    return OutputError(
        f"{out} holds other files, such as {excerpt(name)}. Choose an empty folder, "
        "or give --overwrite to write beside them; they will not be removed."
    )


def refuse_borrowed(out: Store) -> None:
    """Refuse a folder of links to another dataset's files, since writing there would change that dataset's sidecars."""
    if out.is_local and os.path.islink(private := f"{out.url}/{PRIVATE}"):
        owner = os.path.dirname(os.path.realpath(private))
        if os.path.exists(f"{owner}/{INDEX_FILE}") and not os.path.samefile(owner, out.url):
            raise OutputError(
                f"{private} is a link into the dataset {owner}, which a write here would damage. "
                "Give that folder as OUT, or a new one."
            )


class Output:
    """A folder whose lease is held."""

    def __init__(self, lease: Lease) -> None:
        self.lease, self.store = lease, lease.store
        self.index = Index.load(self.store)
        if self.index and self.index.swap:
            self._swap(self.index)

    def _is_same_folder(self, folder: Store) -> bool:
        """A folder may have many names, through links, mounts and servers. Under each, it shows this run's lease."""
        [(_, seen)] = folder.read([self.lease.name])
        return isinstance(seen, bytes) and seen == self.store.get(self.lease.name)

    def _holds_its_images(self, index: Index) -> bool:
        """Say whether the dataset was written from the very folder that it lies in."""
        walked = (one["name"] for run in index.runs for one in run.manifests if one["dialect"] in FOLDER_DIALECTS)
        return any(os.path.realpath(name) == os.path.realpath(str(self.store)) for name in walked)

    def is_source(self, manifests: list[Manifest]) -> bool:
        """Say whether the dataset here is a source. Refuse a folder of images that is its own OUT."""
        found = [one for one in manifests if one.given_folder and self._is_same_folder(one.given_folder)]
        if any(not one.dataset or self._holds_its_images(one.dataset.index) for one in found):
            raise UsageError(
                f"{self.store} is both OUT and a folder of images, which a later run would take for the dataset, and "
                "so miss new images. Choose another OUT. If a dataset lies there already, move its files away first."
            )
        return bool(found)

    def holds_only(self, splits: list[str], fingerprint: str) -> bool:
        """Say whether some splits have nothing but one run's samples, so that repeating it loses none."""
        runs = self.index.runs if self.index else []
        return all(run.fingerprint == fingerprint for run in runs if run.split in splits and run.written)

    def confirm_finished(self, splits: list[str], fingerprint: str) -> None:
        """Make sure that splits which the index lists are still there, and tidy up after their last moments."""
        assert self.index
        for split in splits:
            expected: dict[str, int | None] = dict.fromkeys(self.index.files(split))
            for shard in self.index.shards(split):
                expected |= {shard.file: shard.size, shard.sidecar: shard.sidecar_size}
            names = sorted(expected)
            for at, size in self.store.stat(names):
                if isinstance(size, Fault) or expected[names[at]] not in (size, None):
                    problem = "is missing" if isinstance(size, Fault) else "has the wrong size"
                    is_safe = self.holds_only(splits, fingerprint)
                    raise OutputError(
                        f"{self.store.locate(names[at])} {problem}. Restore it from a copy, or write the split again "
                        + ("with --overwrite." if is_safe else "in a new folder, from all of its manifests.")
                    )
            state = SavedState.load(self.store, split)
            # An unfinished overwrite or append may yet be resumed.
            if not state or (state.identity.fingerprint == fingerprint and not state.identity.is_staged):
                discard_work(self.store, [split])

    def commit(self, index: Index, splits: list[str], is_staged: bool) -> None:
        """Make `index` the dataset's, with the files of all of the run's splits in their places."""
        self.lease.confirm()
        if not is_staged:
            index.save(self.store)
            self.index = index
            discard_work(self.store, splits)
            return
        assert self.index
        stale = {name for split in splits for name in {*self.index.files(split)} - {*index.files(split)}}
        old = [shard.name for split in splits for shard in self.index.shards(split)]
        stale |= {*map(offsets_name, old), *map(hashes_name, old)} & {
            f"{PRIVATE}/{name}" for name in self.store.list(PRIVATE)
        }
        index = replace(index, swap=Swap(splits, sorted(stale)))
        index.save(self.store)
        self.index = index
        self._swap(index)

    def _swap(self, index: Index) -> None:
        """Move staged files in and remove what they do not replace. Any step may be repeated."""
        assert index.swap
        splits, stale = index.swap.splits, index.swap.remove
        own = re.compile(rf"({PRIVATE}/)?(({'|'.join(LISTS)})-)?({'|'.join(map(re.escape, splits))})[-.][\w.]+")
        if not all(map(own.fullmatch, stale)) or any_has(splits, "/"):
            raise OutputError(f"{self.store.locate(INDEX_FILE)} is damaged: it names files outside the dataset.")
        for split in splits:
            self.store.move([(staged_name(split, name), name) for name in index.files(split)])
        self.store.remove(stale)
        discard_work(self.store, splits)
        index.swap = None
        index.save(self.store)
