"""`shardkit.json`, the index: what a dataset holds, which runs built it, and which rows they rejected."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import IO, Any

from shardkit.dataset.paths import RecordedRoot
from shardkit.errors import DatasetError
from shardkit.formats import FORMATS
from shardkit.names import is_training_name, split_words
from shardkit.redaction import redact, redact_line
from shardkit.runtime.display import excerpt, json_line
from shardkit.schema.field import Schema
from shardkit.storage import PRIVATE, Store

INDEX_FILE = "shardkit.json"
VERSION = 2
LISTS = ("rejects", "left-out")  # of rows, which a run may write for each split


def shard_name(split: str, number: int, format: str) -> str:
    return f"{split}-{number:05d}{FORMATS[format]}"


def is_shard_name(split: str, name: str) -> bool:
    """Say whether a file is named as shardkit names a split's shards."""
    found = re.fullmatch(rf"{re.escape(split)}-[0-9]{{5,}}(\.\w+)", name)
    return found is not None and found[1] in FORMATS.values()


def sidecar_name(shard: str) -> str:
    return f"{PRIVATE}/{shard}.npy"


def offsets_name(shard: str) -> str:
    """Name the index that other tools read. Energon's own, which is binary, is called x.tar.idx."""
    return f"{PRIVATE}/{shard.removesuffix('.tar').removesuffix('.tfrecord')}.idx"


def hashes_name(shard: str) -> str:
    """Name the file that keeps the content hashes of a shard whose sidecar has none."""
    return f"{PRIVATE}/{shard}.hashes"


@dataclass(frozen=True)
class Shard:
    name: str
    count: int
    size: int
    crc32c: int
    sidecar_size: int
    sidecar_crc32c: int
    # "adopted" where others wrote it, and "gzip" where, as they compressed it, an unpacked copy is what is read.
    origin: str = "shardkit"
    packed_crc32c: int | None = None  # of the gzipped file itself

    @property
    def file(self) -> str:
        return f"{PRIVATE}/{self.name}.unpacked" if self.origin == "gzip" else self.name

    @property
    def sidecar(self) -> str:
        # The plain name marks a shard as ours to remove.
        return sidecar_name(self.name + ("" if self.origin == "shardkit" else ".adopted"))

    def __post_init__(self) -> None:
        if "/" in self.name or self.name.startswith("."):
            raise ValueError(f"{self.name!r} is no shard name")


@dataclass
class Split:
    format: str
    image_extension: str
    shards: list[Shard]
    drawn_from: str | None = None  # the split that a holdout took these samples from

    @property
    def count(self) -> int:
        return sum(shard.count for shard in self.shards)


@dataclass
class Run:
    fingerprint: str
    split: str
    settings: dict[str, Any]
    manifests: list[dict[str, Any]]
    roots: list[list[Any]]  # each is a `RecordedRoot`
    first_row: int
    end_row: int
    rows: int
    written: int
    filtered: int
    rejects: dict[str, int]  # by reason
    rejects_file: str | None  # in the private folder
    mask_values: list[int] | None = None
    on_other_side: int = 0  # those of the filtered rows whose image is on another side of the holdout
    left_out_file: str | None = None  # which lists them
    # Those of the dataset that the run copied. They are none of its rows, but its lists start with that dataset's.
    earlier_rejects: dict[str, int] = field(default_factory=dict)

    @property
    def rejects_path(self) -> str:
        return f"{PRIVATE}/{self.rejects_file}"

    @property
    def lists(self) -> list[str]:
        return [f"{PRIVATE}/{name}" for name in (self.rejects_file, self.left_out_file) if name]

    def __post_init__(self) -> None:
        if "/" in (names := f"{self.rejects_file} {self.left_out_file}"):
            raise ValueError(f"{names!r} are no file names")
        self.roots = [[first, root, prefix and redact(prefix), *rest] for first, root, prefix, *rest in self.roots]


def rejects_of(runs: Iterable[Run]) -> Counter[str]:
    return sum((Counter(run.rejects) + Counter(run.earlier_rejects) for run in runs), Counter[str]())


def _drawn_from(split: str, runs: list[Run]) -> str | None:
    """Format version 1 does not say which splits are held out, but its runs' settings do."""
    own = {run.fingerprint for run in runs if run.split == split}
    for run in runs:
        if run.fingerprint in own and f",{split}=" in "," + run.settings.get("holdout", ""):
            return run.split
    return None


@dataclass
class Swap:
    """An overwrite that is moving its files in."""

    splits: list[str]
    remove: list[str]  # the old files that no new one replaces


@dataclass
class Index:
    schema: Schema
    splits: dict[str, Split] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    swap: Swap | None = None

    @property
    def next_row(self) -> int:
        return max((run.end_row for run in self.runs), default=0)

    @property
    def is_adopted(self) -> bool:
        return any(shard.origin != "shardkit" for split in self.splits.values() for shard in split.shards)

    @property
    def white_level(self) -> float | None:
        """The value that was white in the first deep images. A later run may have been given another."""
        return next(filter(None, (run.settings.get("white_level") for run in self.runs)), None)

    @cached_property
    def roots(self) -> list[RecordedRoot]:
        return sorted({RecordedRoot(*root) for run in self.runs for root in run.roots}, key=lambda root: root[:2])

    def without(self, names: Collection[str]) -> Index | None:
        """Return the dataset less some splits, or None if nothing else is in it."""
        splits = {name: other for name, other in self.splits.items() if name not in names}
        runs = [run for run in self.runs if run.split not in names]
        return replace(self, splits=splits, runs=runs) if splits else None

    def shards(self, split: str) -> list[Shard]:
        return self.splits[split].shards if split in self.splits else []

    def runs_of(self, split: str) -> list[Run]:
        return [run for run in self.runs if run.split == split]

    def is_for_training(self, split: str) -> bool | None:
        """Say whether a split is for training or for evaluation, or return None if nothing tells."""
        held_out = {name for name, own in self.splits.items() if own.drawn_from}
        training = {name for name in self.splits if is_training_name(name)} - held_out
        if split in training:
            return True
        return False if training or split in held_out or split_words(split) else None

    def list_name(self, kind: str, split: str) -> str:
        """Name one of the `LISTS` of a split's next run."""
        earlier = len(self.runs_of(split))
        return f"{kind}-{split}.{earlier + 1}.jsonl" if earlier else f"{kind}-{split}.jsonl"

    def files(self, split: str) -> list[str]:
        """Return every file of a split, each shard before its sidecar."""
        lists = [name for run in self.runs_of(split) for name in run.lists]
        return [shard.file for shard in self.shards(split)] + [shard.sidecar for shard in self.shards(split)] + lists

    def save(self, store: Store) -> None:
        keys = {"version": VERSION, **self.schema.to_index()}
        keys |= {"splits": self.splits, "runs": self.runs, "swap": self.swap}
        text = json.dumps(keys, default=asdict, ensure_ascii=False, indent=1)
        store.put(INDEX_FILE, (text + "\n").encode(errors="backslashreplace"))

    @classmethod
    def load(cls, store: Store) -> Index | None:
        data = store.get(INDEX_FILE)
        if data is None:
            return None
        try:
            keys = json.loads(data)
            if (version := keys["version"]) > VERSION:
                raise DatasetError(
                    f"{store} has format version {version}, and this release reads {VERSION}. Upgrade shardkit."
                )
            splits = {name: Split(**split) for name, split in keys["splits"].items()}
            for name, split in splits.items():
                split.shards = [Shard(**shard) for shard in keys["splits"][name]["shards"]]
            runs, swap = [Run(**run) for run in keys["runs"]], keys.get("swap")
            if version == 1:
                for name, split in splits.items():
                    split.drawn_from = _drawn_from(name, runs)
            return cls(Schema.from_index(keys), splits, runs, Swap(**swap) if swap else None)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DatasetError(
                f"{store.locate(INDEX_FILE)} is damaged ({type(error).__name__}: {error}). "
                "Restore it from a copy, or write the dataset to a new folder."
            ) from None


def load_index(store: Store) -> Index:
    """Return the index of a whole dataset, or say why there is none."""
    index = Index.load(store)
    if index is None and store.list(PRIVATE):
        raise DatasetError(f"{store} is unfinished. Repeat the `shardkit write` command, which resumes.")
    if index is None:
        raise DatasetError(
            f"{store} is no dataset: it has no {INDEX_FILE}. "
            "Give the OUT of `shardkit write`, or adopt shards that others wrote with `shardkit index`."
        )
    if index.swap:
        raise DatasetError(f"{store} is in the middle of an overwrite. If that has stopped, repeat its command.")
    return index


def choose_split(store: Store, index: Index, split: str | None) -> str:
    chosen = split or (next(iter(index.splits)) if len(index.splits) == 1 else "train")
    if chosen not in index.splits:
        raise DatasetError(f"{store} has no split {chosen!r}. Name one of: {', '.join(index.splits)}.")
    return chosen


def chosen_splits(store: Store, index: Index, split: str | None) -> list[str]:
    """Return the split that is named, or all of them."""
    return [choose_split(store, index, split)] if split else list(index.splits)


@dataclass(frozen=True)
class Reject:
    manifest: str
    line: int
    row: int
    path: str
    reason: str
    detail: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", redact_line(self.path))

    def __str__(self) -> str:
        return f"{self.manifest}, line {self.line}: {excerpt(self.path, 200)}: {self.detail}"


def write_rejects(file: IO[bytes], rejects: Iterable[Reject]) -> None:
    file.writelines(json_line(vars(reject)).encode() + b"\n" for reject in rejects)
