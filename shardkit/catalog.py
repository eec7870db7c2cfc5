"""`shardkit.json`: what a dataset holds, and which runs built it."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from shardkit.errors import DatasetError
from shardkit.storage import PRIVATE, Store

NAME = "shardkit.json"
VERSION = 1


def sidecar_name(shard: str) -> str:
    return f"{PRIVATE}/{shard}.npy"


def offsets_name(shard: str) -> str:
    """Name the index that other tools read. Energon's own, which is binary, is called x.tar.idx."""
    return f"{PRIVATE}/{shard.removesuffix('.tar').removesuffix('.tfrecord')}.idx"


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

    @property
    def count(self) -> int:
        return sum(shard.count for shard in self.shards)


@dataclass
class Run:
    fingerprint: str
    split: str
    settings: dict[str, Any]
    manifests: list[dict[str, Any]]
    roots: list[list[Any]]  # the first row of each, the root, and the prefix that paths drop
    first_row: int
    end_row: int
    rows: int
    written: int
    filtered: int
    rejects: dict[str, int]  # by reason
    rejects_file: str | None  # in the private folder
    mask_values: list[int] | None = None

    def __post_init__(self) -> None:
        if "/" in (self.rejects_file or ""):
            raise ValueError(f"{self.rejects_file!r} is no file name")


@dataclass
class Index:
    labels: str  # "text", "class" or "mask"
    alphabet: list[str] = field(default_factory=list)
    blank: str = "first"
    is_closed: bool = False  # the alphabet is a given charset
    classes: list[str] | None = None  # None where the labels are the ids themselves
    splits: dict[str, Split] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    # Set while an overwrite moves its files in: {"splits": [names], "remove": [old files]}.
    swap: dict[str, Any] | None = None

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

    def without(self, names: Collection[str]) -> "Index | None":
        """Return the dataset less some splits, or None if nothing else is in it."""
        splits = {name: other for name, other in self.splits.items() if name not in names}
        runs = [run for run in self.runs if run.split not in names]
        return replace(self, splits=splits, runs=runs) if splits else None

    def shards(self, split: str) -> list[Shard]:
        return self.splits[split].shards if split in self.splits else []

    def files(self, split: str) -> list[str]:
        """Return every file of a split, each shard before its sidecar."""
        rejects = [f"{PRIVATE}/{run.rejects_file}" for run in self.runs if run.split == split and run.rejects_file]
        return [shard.file for shard in self.shards(split)] + [shard.sidecar for shard in self.shards(split)] + rejects

    def save(self, store: Store) -> None:
        text = json.dumps({"version": VERSION, **asdict(self)}, ensure_ascii=False, indent=1)
        store.put(NAME, (text + "\n").encode(errors="backslashreplace"))

    @classmethod
    def load(cls, store: Store) -> "Index | None":
        data = store.get(NAME)
        if data is None:
            return None
        try:
            fields = json.loads(data)
            if (version := fields.pop("version")) > VERSION:
                raise DatasetError(
                    f"{store} has format version {version}, and this release reads {VERSION}. Upgrade shardkit."
                )
            index = cls(**fields)
            index.runs = [Run(**run) for run in fields["runs"]]
            for name, split in list(fields["splits"].items()):
                index.splits[name] = Split(**split | {"shards": [Shard(**shard) for shard in split["shards"]]})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DatasetError(
                f"{store.locate(NAME)} is damaged ({type(error).__name__}: {error}). "
                "Restore it from a copy, or write the dataset to a new folder."
            ) from None
        return index


def load_index(store: Store) -> Index:
    """Return the index of a whole dataset, or say why there is none."""
    index = Index.load(store)
    if index is None and store.list(PRIVATE):
        raise DatasetError(f"{store} is unfinished. Repeat the `shardkit write` command, which resumes.")
    if index is None:
        raise DatasetError(
            f"{store} is no dataset: it has no {NAME}. "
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
