"""Make a folder of foreign shards a dataset, by adding sidecars and an index. The shards stay as they are."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from fnmatch import fnmatch
from typing import Any

from shardkit import progress, sidecar
from shardkit.catalog import Index, Run, Shard, Split, offsets_name
from shardkit.errors import DatasetError, TooManyRejects
from shardkit.images.depth import WhiteLevel, common_level
from shardkit.indexing.keys import Keys
from shardkit.indexing.scan import Scan, scan
from shardkit.manifest.labels import are_class_ids
from shardkit.options import tolerated_rejects
from shardkit.storage import PRIVATE, Store
from shardkit.writing import rejects
from shardkit.writing.gather import write_sidecar
from shardkit.writing.job import scratch_folder
from shardkit.writing.rejects import Reject
from shardkit.writing.vocabulary import grown
from shardkit.writing.workers import Pool

_SHARD = re.compile(r"(?i)[^.].*(?:\.(?:tar|tgz|tfrec(?:ords?)?|records?)|-[0-9]+-of-[0-9]+)(?:\.gz)?")
_SPLIT = re.compile(r"(?i)(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval)(?-i:(?![a-z]))")
_BYTES_A_SECOND = 20_000_000


def _split_of(name: str) -> str:
    found = _SPLIT.search(name)
    return found[1].lower().replace("training", "train") if found else "train"


def _scans(store: Store, names: list[str], keys: Keys, workers: int | None) -> Iterator[Scan]:
    """Yield the scans in the order of the names."""
    early: dict[int, Scan | None] = {}
    turn = 0
    with Pool(workers, None, [store]) as pool:
        size = sum(size for _, size in store.stat(names) if type(size) is int)
        pool.start_if_worthwhile(size / _BYTES_A_SECOND * (len(names) > 1))
        with closing(pool.run((at, scan, (store, name, keys)) for at, name in enumerate(names))) as results:
            for at, early[at] in results:  # noqa: B007
                while turn in early:
                    yield from filter(None, [early.pop(turn)])
                    turn += 1


class _Adoption:
    def __init__(self, store: Store, first: Scan, earlier: Index | None) -> None:
        self._store, self._first, self._earlier = store, first, earlier or Index("text")
        self._labels = "text" if first.keys.labels == "none" else first.keys.labels or "text"
        self._rows, self._names = 0, set[str]()  # characters or classes
        self._shards: dict[str, list[Shard]] = {}
        self.rejects: dict[str, list[Reject]] = {}
        self._deep: dict[float, str] = {}

    def add(self, found: Scan, split: str) -> None:
        store, shard, columns = self._store, found.shard, found.columns
        if (found.format, found.keys.labels) != (self._first.format, self._first.keys.labels):
            raise DatasetError(
                f"{store.locate(shard.name)} differs from {self._first.shard.name} in its format or its kind of label. "
                "Give --shards to choose among them."
            )
        self.rejects.setdefault(split, []).extend(
            Reject(store.locate(shard.name), record, self._rows + record, path, fault.reason, fault.detail)
            for record, path, fault in found.rejects
        )
        self._deep = found.deep | self._deep
        columns["row"] += self._rows
        self._rows += shard.count + len(found.rejects)
        labels = sidecar.strings(columns, "label")
        self._names.update({"text": "".join(labels), "class": labels}.get(self._labels, ()))
        store.put(offsets_name(shard.name), found.offsets)
        if shard.count:
            builder = sidecar.SidecarBuilder(scratch_folder(store), self._labels == "mask")
            builder.extend(columns)
            written = write_sidecar(store, shard.sidecar, builder)
            self._shards.setdefault(split, []).append(
                replace(shard, sidecar_size=written.size, sidecar_crc32c=written.crc32c)
            )

    def _white_level(self, white: WhiteLevel) -> float | None:
        """Return the one level at which the loaders read the deep images, if there are any."""
        return white.value if white.is_given else common_level(self._deep, self._earlier.white_level)

    def _run(self, split: str, bad: list[Reject], white_level: float | None) -> Run:
        shards = self._shards.get(split, [])
        written, listed = sum(shard.count for shard in shards), rejects.file_name(split, 0) if bad else None
        if listed:
            with self._store.create(f"{PRIVATE}/{listed}") as file:
                rejects.write_list(file, iter(bad))
        settings: dict[str, Any] = {"format": self._first.format, "size": None, "channels": None, "store": "original"}
        if white_level:
            settings["white_level"] = white_level
        return Run(
            fingerprint=hashlib.sha256(repr(shards).encode()).hexdigest(),
            split=split,
            settings=settings | {"keys": asdict(self._first.keys)},
            manifests=[],
            roots=[[0, str(self._store), None]],
            first_row=0,
            end_row=self._rows,
            rows=written + len(bad),
            written=written,
            filtered=0,
            rejects=dict(Counter(reject.reason for reject in bad)),
            rejects_file=listed,
        )

    def finish(self, max_bad: int | str | None, white: WhiteLevel) -> Index:
        bad = [reject for own in self.rejects.values() for reject in own]
        if len(bad) > min(tolerated_rejects(max_bad, self._rows), self._rows - 1):
            raise TooManyRejects(
                f"{len(bad):,} of {self._rows:,} samples are bad, such as this one:\n  {bad[0]}\n"
                "Check --image-key and --label-key, give --labels none, or allow more with --max-bad."
            )
        index = Index(self._labels, grown(self._earlier.alphabet, self._names) if self._labels == "text" else [])
        if self._labels == "class" and not are_class_ids(self._names):
            index.classes = grown(self._earlier.classes or [], self._names)
        index.splits = {name: Split(self._first.format, "", shards) for name, shards in self._shards.items()}
        index.runs = [self._run(split, own, self._white_level(white)) for split, own in self.rejects.items()]
        return index


def splits_of(store: Store, pattern: str | None, split: str | None, earlier: Index | None) -> dict[str, str]:
    """Return the split of each shard to adopt. Those that were adopted earlier stay, if they are still there."""
    names = {name for name in store.scan() if name[-1] != "/" and name[0] != "."}
    known = {shard.name: own for own in earlier.splits for shard in earlier.shards(own)} if earlier else {}
    chosen = (name for name in names if (fnmatch(name, pattern) if pattern else _SHARD.fullmatch(name)))
    found = known | {name: split or known.get(name) or _split_of(name) for name in chosen}
    return {name: found[name] for name in sorted(names & found.keys())}


def adopt(
    store: Store,
    splits: dict[str, str],
    keys: Keys,
    max_bad: int | str | None,
    white: WhiteLevel,
    workers: int | None,
    quiet: bool,
) -> Index:
    """Write all but the index, and return that. Ids that an earlier adoption gave stay."""
    adoption, earlier = None, Index.load(store)
    with progress.Bar("Checking the shards", quiet) as bar:
        for found in _scans(store, list(splits), keys, workers):
            adoption = adoption or _Adoption(store, found, earlier)
            adoption.add(found, splits[found.shard.name])
            bar.update(found.shard.count)
    if adoption is None:
        raise DatasetError(f"the shards in {store} hold no samples")
    return adoption.finish(max_bad, white)
