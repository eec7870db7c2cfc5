"""`shardkit.json`: what a dataset holds, and which runs built it."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from shardkit.errors import DatasetError
from shardkit.storage import PRIVATE, Store

NAME = "shardkit.json"
VERSION = 1


def sidecar_name(shard: str) -> str:
    return f"{PRIVATE}/{shard}.npy"


@dataclass(frozen=True)
class Shard:
    name: str
    count: int
    size: int
    crc32c: int
    sidecar_size: int
    sidecar_crc32c: int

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
    first_row: int
    rows: int
    written: int
    filtered: int
    rejects: dict[str, int]  # by reason
    rejects_file: str | None  # in the private folder

    def __post_init__(self) -> None:
        if "/" in (self.rejects_file or ""):
            raise ValueError(f"{self.rejects_file!r} is no file name")


@dataclass
class Index:
    labels: str  # "text" or "class"
    alphabet: list[str] = field(default_factory=list)
    classes: list[str] | None = None  # None where the labels are the ids themselves
    splits: dict[str, Split] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    # Set while an overwrite moves its files in: {"split": name, "remove": [old files]}.
    swap: dict[str, Any] | None = None

    @property
    def next_row(self) -> int:
        return max((run.first_row + run.rows for run in self.runs), default=0)

    def without(self, split: str) -> "Index | None":
        """Return the dataset less one split, or None if nothing else is in it."""
        splits = {name: other for name, other in self.splits.items() if name != split}
        return replace(self, splits=splits, runs=[run for run in self.runs if run.split != split]) if splits else None

    def files(self, split: str) -> list[str]:
        """Return every file of a split, each shard before its sidecar."""
        shards = [shard.name for shard in self.splits[split].shards] if split in self.splits else []
        rejects = [f"{PRIVATE}/{run.rejects_file}" for run in self.runs if run.split == split and run.rejects_file]
        return shards + [sidecar_name(shard) for shard in shards] + rejects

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
