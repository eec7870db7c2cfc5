"""`shardkit.open`, and the dataset that it returns."""

import hashlib
import operator
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from shardkit import sidecar
from shardkit.alphabet import Alphabet
from shardkit.arrays import Array, bounds
from shardkit.catalog import Index, choose_split, load_index
from shardkit.errors import UsageError
from shardkit.images.common import FORMAT_NAMES
from shardkit.options import one_of
from shardkit.reading.feed import Feed
from shardkit.reading.labels import Labelling
from shardkit.reading.table import Member
from shardkit.shards import ShardSet, entries_of, fill_entries, parts_of
from shardkit.storage import Location, Options, Store, connect

_CACHED_BYTES = 1_000_000_000


@dataclass(frozen=True, slots=True)
class Sample:
    """One sample as it is stored."""

    image: bytes = field(repr=False)
    label: str | int  # the text, the class id, or the mask's path
    text: str  # the text, or the class as the manifest spells it
    path: str
    row: int
    height: int
    width: int
    channels: int
    format: str
    mask: bytes | None = field(default=None, repr=False)  # a PNG of class indices


class _Sidecar:
    def __init__(self, columns: sidecar.Columns) -> None:
        self.columns = columns
        self._bounds = {name: bounds(columns[f"{name}_length"]) for name in ("path", "label")}

    def text(self, name: str, record: int) -> str:
        start, stop = self._bounds[name][record : record + 2]
        return bytes(self.columns[f"{name}s"][start:stop]).decode()


class Dataset(Feed):
    """One split: a sequence of samples, and the source of three loaders."""

    def __init__(self, store: Store, index: Index, split: str, labelling: Labelling) -> None:
        self.split, self.splits = split, list(index.splits)
        self.shards = ShardSet(store, index.splits[split].shards, index.labels)
        self.labelling = labelling
        self.stored_alphabet = index.alphabet
        self.white_level = index.white_level
        self._sidecars: dict[int, _Sidecar] = {}

    def __repr__(self) -> str:
        return f"<shardkit.Dataset {self.shards.store} '{self.split}': {len(self):,} samples>"

    def __len__(self) -> int:
        return len(self.shards)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_sidecars": {}}

    @cached_property
    def fingerprint(self) -> str:
        """Tells this split's contents from any other's, wherever it is copied."""
        checksums = [(shard.count, shard.size, shard.crc32c) for shard in self.shards.shards]
        return hashlib.sha256(repr(checksums).encode()).hexdigest()[:16]

    @property
    def members(self) -> list[Member]:
        return [
            Member(self.shards, self.labelling, self.stored_alphabet, self.fingerprint, self.split, self.white_level)
        ]

    def _sidecar(self, shard: int) -> _Sidecar:
        if (found := self._sidecars.get(shard)) is None:
            if sum(self.shards.shards[number].sidecar_size for number in list(self._sidecars)) > _CACHED_BYTES:
                self._sidecars = {}
            found = self._sidecars[shard] = _Sidecar(*self.shards.sidecars([shard]))
        return found

    def _samples(self, table: _Sidecar, entries: Array, records: list[bytes]) -> Iterator[Sample]:
        facts = entries[["record", "height", "width", "channels", "format"]].tolist()
        images = parts_of(records, entries, "image")
        masks = parts_of(records, entries, "mask") if self.shards.has_masks else [None] * len(records)
        for (at, height, width, channels, form), image, mask in zip(facts, images, masks, strict=True):
            text, path, row = table.text("label", at), table.text("path", at), int(table.columns["row"][at])
            label = text if self.labelling.alphabet or mask else self.labelling.class_id(text)
            yield Sample(image, label, text, path, row, height, width, channels, FORMAT_NAMES[form], mask)

    def __getitem__(self, index: int) -> Sample:
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"index {position} is out of range for {len(self):,} samples")
        position %= len(self)
        shard = int(self.shards.starts.searchsorted(position, "right")) - 1
        table, entries = self._sidecar(shard), np.empty(1, self.shards.entry)
        fill_entries(entries, shard, table.columns, position - int(self.shards.starts[shard]))
        return next(self._samples(table, entries, self.shards.read(entries)))

    def __iter__(self) -> Iterator[Sample]:
        """Yield every sample in stored order, reading in large ranges."""
        for shard, columns in enumerate(self.shards.sidecars()):
            table = _Sidecar(columns)
            for entries, records in self.shards.sweep(entries_of(self.shards, shard, columns)):
                yield from self._samples(table, entries, records)


def open(
    location: Location,
    split: str | None = None,
    *,
    alphabet: Alphabet | str | None = None,
    fold_case: bool = False,
    unknown: str = "error",
    storage_options: Options = None,
) -> Dataset:
    """Open a split: by default train, else the only one. Only the index is read.

    The loaders number characters by `alphabet`, after folding their case if asked. `unknown` says
    what they do about characters that it lacks: "error", "strip" them, or "skip" the sample.
    """
    one_of("unknown", unknown, ("error", "strip", "skip"))
    if isinstance(alphabet, os.PathLike) or (isinstance(alphabet, str) and alphabet.endswith((".json", ".txt"))):
        raise UsageError(f"alphabet takes the characters themselves; for a saved one, pass Alphabet.load('{alphabet}')")
    store = connect(location, storage_options)
    index = load_index(store)
    if index.labels != "text" and (alphabet is not None or fold_case):
        raise UsageError(f"{store} is not labelled with text, so alphabet and fold_case do not apply")
    return Dataset(store, index, choose_split(store, index, split), Labelling.of(index, alphabet, fold_case, unknown))
