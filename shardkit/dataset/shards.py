"""The files of one split. Every byte that is used is checked against its CRC."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from shardkit.dataset.index import Index, Shard
from shardkit.errors import DatasetError, Fault
from shardkit.runtime.arrays import Array, bounds, joined_ranges, pick, slices_by_size, spans, spans_of, split_by_size
from shardkit.schema.field import Schema
from shardkit.schema.sidecar import Sidecar, hash_columns, number_columns
from shardkit.storage import Store

_ALL = slice(None)
_RANGE_BYTES = 4_000_000
_TURN_BYTES = 80_000_000  # of ranges that are read at once
_SIDECAR_BYTES = 64_000_000  # fetched at a time

ShardRange = tuple[int, int, int]  # shard, start, stop
ReadRanges = Callable[[Sequence[ShardRange]], list[bytes | Fault]]


def _in_turns(ranges: ReadRanges, wanted: list[ShardRange]) -> Iterator[bytes | Fault]:
    """Yield the bytes of some ranges, holding a bounded amount of them at a time."""
    for turn in slices_by_size(np.array([stop - start for _, start, stop in wanted]), _TURN_BYTES):
        pieces = ranges(wanted[turn])[::-1]
        while pieces:
            yield pieces.pop()


class RecordReader:
    """Reads records by their entries. It holds no table, so it is cheap to send to a worker.

    An entry is a row of `entry_type`: what it takes to find, check and decode one sample.
    """

    def __init__(self, store: Store, names: list[str], schema: Schema) -> None:
        self.store, self.names, self._files = store, names, list(schema.files)
        unused = ["row", "path_length", *(name for field in schema.fields for name in field.sidecar_columns)]
        unused += [*hash_columns(schema), *(f"{field.name}_length" for field in schema.columns.values())]
        self.entry_type = np.dtype([("shard", "<u4"), ("record", "<u4"), *number_columns(schema, unused)])
        self._maps: list[Any] = []

    def files(self, entries: Array, records: Sequence[bytes]) -> dict[str, list[bytes]]:
        """Cut the image, and any other file, out of each record."""
        starts = {name: entries[f"{name}_offset"] for name in self._files}
        return {name: spans_of(records, start, start + entries[f"{name}_length"]) for name, start in starts.items()}

    def map_into_memory(self) -> None:
        """Spare a system call a record. Only for a worker, which a shard that is cut meanwhile would end."""
        maps = list(map(self.store.mapped, self.names))
        self._maps = maps if all(maps) else []

    def error(self, shard: int, record: int, problem: str) -> DatasetError:
        return DatasetError.at(self.store.locate(self.names[shard]), int(record), problem)

    def read(self, entries: Array) -> list[bytes]:
        shards, starts, sizes = entries["shard"].tolist(), entries["offset"], entries["length"]
        if self._maps:
            return self.checked(entries, spans_of(pick(self._maps, shards), starts, starts + sizes))
        return self.checked(entries, self.store.spans(pick(self.names, shards), starts.tolist(), sizes.tolist()))

    def ranges(self, wanted: Sequence[ShardRange]) -> list[bytes | Fault]:
        return self.store.ranges([(self.names[number], start, stop) for number, start, stop in wanted])

    def fetch(self, entries: Array, gap: int = 0, ranges: ReadRanges | None = None) -> list[bytes]:
        """As `read`, in few, large ranges, which run on over gaps of up to `gap` bytes."""
        order = np.lexsort((entries["offset"], entries["shard"]))
        numbers, starts, sizes = (entries[name][order].astype(np.int64) for name in ("shard", "offset", "length"))
        stops = starts + sizes
        wanted, edges = joined_ranges(numbers, starts, stops, gap, _RANGE_BYTES)
        found: list[bytes | Fault] = []
        for (first, stop), piece in zip(pairwise(edges), _in_turns(ranges or self.ranges, wanted), strict=True):
            if isinstance(piece, Fault):
                found += [piece] * (stop - first)
            else:
                found += spans(piece, starts[first:stop] - starts[first], stops[first:stop] - starts[first])
        return self.checked(entries, pick(found, np.argsort(order).tolist()))

    def sweep(self, entries: Array) -> Iterator[tuple[Array, list[bytes]]]:
        """Yield neighbouring entries with their records, in pieces of bounded size."""
        for piece in split_by_size(entries, entries["length"], 2 * _RANGE_BYTES):
            yield piece, self.fetch(piece, gap=4096)

    def checked(self, entries: Array, records: Sequence[bytes | Fault]) -> list[bytes]:
        whole = [record for record in records if isinstance(record, bytes)]
        if list(map(crc32c, whole)) == entries["crc32c"].tolist():
            return whole
        for entry, record in zip(entries, records, strict=True):
            if isinstance(record, Fault):
                raise self.error(entry["shard"], entry["record"], record.detail)
            if len(record) < entry["length"]:
                raise self.error(entry["shard"], entry["record"], "the shard is cut short")
            if crc32c(record) != entry["crc32c"]:
                raise self.error(entry["shard"], entry["record"], "the checksum is wrong, so the shard is damaged")
        raise AssertionError("unreachable")


class ShardReader(RecordReader):
    """Also reads the sidecars, from which entries come."""

    def __init__(self, store: Store, shards: list[Shard], schema: Schema) -> None:
        super().__init__(store, [shard.file for shard in shards], schema)
        self.shards, self.schema = shards, schema
        self.starts = bounds(np.array([shard.count for shard in shards]))

    @classmethod
    def of(cls, store: Store, index: Index, *splits: str) -> ShardReader:
        return cls(store, [shard for split in splits for shard in index.shards(split)], index.schema)

    def __len__(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def fingerprint(self) -> str:
        """Tells these shards' contents from any others', wherever they are copied."""
        checksums = [(shard.count, shard.size, shard.crc32c) for shard in self.shards]
        return hashlib.sha256(repr(checksums).encode()).hexdigest()[:16]

    def without_sidecars(self) -> RecordReader:
        return RecordReader(self.store, self.names, self.schema)

    def entries(self, shard: int, sidecar: Sidecar, wanted: Array | slice = _ALL, out: Array | None = None) -> Array:
        """Return the entries of some of a shard's records. They go into `out`, if it is given."""
        numbers = np.arange(*wanted.indices(len(sidecar))) if isinstance(wanted, slice) else wanted
        entries = np.empty(len(numbers), self.entry_type) if out is None else out
        entries["shard"], entries["record"] = shard, numbers
        for name in (entries.dtype.names or ())[2:]:
            entries[name] = sidecar[name][wanted]
        return entries

    def sidecars(self, numbers: Iterable[int] | None = None) -> Iterator[Sidecar]:
        """Yield the sidecars of some shards, or of all, in order, fetching several at a time."""
        wanted = self.shards if numbers is None else pick(self.shards, numbers)
        sizes = np.array([shard.sidecar_size for shard in wanted])
        for batch in split_by_size(np.arange(len(wanted)), sizes, _SIDECAR_BYTES):
            shards = pick(wanted, batch)
            files = self.store.ranges([(shard.sidecar, 0, shard.sidecar_size) for shard in shards])
            for shard, data in zip(shards, files, strict=True):
                if isinstance(data, Fault) or crc32c(data) != shard.sidecar_crc32c:
                    problem = data.detail if isinstance(data, Fault) else "the checksum is wrong"
                    raise DatasetError.at(self.store.locate(shard.sidecar), None, problem)
                yield Sidecar(data)

    def confirm_present(self) -> None:
        """Fail now, not hours into training, if a shard is missing or has another size."""
        for number, size in sorted(self.store.stat(self.names)):
            shard = self.shards[number]
            if isinstance(size, Fault):
                raise self.error(number, 0, size.detail)
            if size != shard.size:
                [sidecar] = self.sidecars([number])
                record = int(np.searchsorted((sidecar["offset"] + sidecar["length"])[:-1], size, "right"))
                problem = "is cut short" if size < shard.size else "is too long"
                raise self.error(number, record, f"the shard {problem}: {size:,} bytes, not {shard.size:,}")
