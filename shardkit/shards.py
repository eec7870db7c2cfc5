"""The files of one split. Every byte that is used is checked against its CRC."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from shardkit import sidecar
from shardkit.arrays import Array, bounds, pick, spans, spans_of, stretches
from shardkit.catalog import Shard
from shardkit.errors import DatasetError, Fault
from shardkit.storage import Store

# What it takes to find, check and decode one sample.
_ENTRY = [("shard", "<u4"), ("record", "<u4")] + [
    (name, kind) for name, kind in sidecar.COLUMNS.items() if name not in ("row", "path_length", "paths", "labels")
]
_MASK_ENTRY = [("mask_offset", "<u4"), ("mask_length", "<u4")]
_RANGE_BYTES = 4_000_000
_SIDECAR_BYTES = 64_000_000  # fetched at a time

Range = tuple[int, int, int]  # shard, start, stop
ReadRanges = Callable[[Sequence[Range]], list[bytes | Fault]]


class Records:
    """Reads records. It holds no table, so it is cheap to send to a worker."""

    def __init__(self, store: Store, names: list[str], has_masks: bool) -> None:
        self.store, self.names, self.has_masks = store, names, has_masks
        self.entry = np.dtype(_ENTRY + _MASK_ENTRY * has_masks)
        self._maps: list[Any] = []

    def map_into_memory(self) -> None:
        """Spare a system call a record. Only for a worker, which a shard that is cut meanwhile would end."""
        maps = list(map(self.store.mapped, self.names))
        self._maps = maps if all(maps) else []

    def error(self, shard: int, record: int, problem: str) -> DatasetError:
        return DatasetError.at(self.store.locate(self.names[shard]), int(record), problem)

    def read(self, entries: Array) -> list[bytes]:
        starts = entries["offset"]
        if self._maps:
            return self.checked(
                entries, spans_of(pick(self._maps, entries["shard"].tolist()), starts, starts + entries["length"])
            )
        names = pick(self.names, entries["shard"].tolist())
        return self.checked(entries, self.store.spans(names, starts.tolist(), entries["length"].tolist()))

    def ranges(self, wanted: Sequence[Range]) -> list[bytes | Fault]:
        return self.store.ranges([(self.names[number], start, stop) for number, start, stop in wanted])

    def fetch(self, entries: Array, gap: int = 0, ranges: ReadRanges | None = None) -> list[bytes]:
        """As `read`, in few, large ranges, which run on over gaps of up to `gap` bytes."""
        order = np.lexsort((entries["offset"], entries["shard"]))
        numbers, starts, sizes = (entries[name][order].astype(np.int64) for name in ("shard", "offset", "length"))
        stops = starts + sizes
        apart = (numbers[1:] != numbers[:-1]) | (starts[1:] > stops[:-1] + gap)
        apart |= starts[1:] // _RANGE_BYTES != starts[:-1] // _RANGE_BYTES
        edges = np.flatnonzero(np.r_[True, apart, True])
        firsts, lasts = edges[:-1], edges[1:] - 1
        wanted = list(zip(numbers[firsts].tolist(), starts[firsts].tolist(), stops[lasts].tolist(), strict=True))
        pieces = (ranges or self.ranges)(wanted)
        found: list[bytes | Fault] = []
        for first, last in zip(reversed(firsts), reversed(lasts), strict=True):
            piece, own = pieces.pop(), slice(first, last + 1)
            records = (
                [piece] * (last + 1 - first)
                if isinstance(piece, Fault)
                else spans(piece, starts[own] - starts[first], stops[own] - starts[first])
            )
            found += reversed(records)
        return self.checked(entries, pick(found, (len(order) - 1 - np.argsort(order)).tolist()))

    def sweep(self, entries: Array) -> Iterator[tuple[Array, list[bytes]]]:
        """Yield neighbouring entries with their records, in pieces of bounded size."""
        windows = bounds(entries["length"])[:-1] // (2 * _RANGE_BYTES)
        for piece in stretches(entries, windows) if len(entries) else ():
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


class ShardSet(Records):
    def __init__(self, store: Store, shards: list[Shard], labels: str) -> None:
        super().__init__(store, [shard.file for shard in shards], labels == "mask")
        self.shards = shards
        self.starts = bounds(np.array([shard.count for shard in shards]))

    def __len__(self) -> int:
        return int(self.starts[-1])

    def records(self) -> Records:
        return Records(self.store, self.names, self.has_masks)

    def sidecars(self, numbers: Iterable[int] | None = None) -> Iterator[sidecar.Columns]:
        """Yield the columns of some shards, or of all, in order, fetching several at a time."""
        batch: list[Shard] = []
        held = 0
        for number in range(len(self.shards)) if numbers is None else numbers:
            batch.append(self.shards[number])
            held += batch[-1].sidecar_size
            if held > _SIDECAR_BYTES:
                yield from self._fetch(batch)
                batch, held = [], 0
        yield from self._fetch(batch)

    def _fetch(self, shards: list[Shard]) -> Iterator[sidecar.Columns]:
        ranges = [(shard.sidecar, 0, shard.sidecar_size) for shard in shards]
        for shard, (name, _, _), data in zip(shards, ranges, self.store.ranges(ranges), strict=True):
            if isinstance(data, Fault) or crc32c(data) != shard.sidecar_crc32c:
                problem = data.detail if isinstance(data, Fault) else "the checksum is wrong"
                raise DatasetError.at(self.store.locate(name), None, problem)
            yield sidecar.parse(data)

    def confirm_present(self) -> None:
        """Fail now, not hours into training, if a shard is missing or has another size."""
        for number, size in sorted(self.store.stat(self.names)):
            shard = self.shards[number]
            if isinstance(size, Fault):
                raise self.error(number, 0, size.detail)
            if size != shard.size:
                [columns] = self.sidecars([number])
                record = min(
                    int(np.searchsorted(columns["offset"] + columns["length"], size, "right")), shard.count - 1
                )
                problem = "is cut short" if size < shard.size else "is too long"
                raise self.error(number, record, f"the shard {problem}: {size:,} bytes, not {shard.size:,}")


def fill_entries(entries: Array, shard: int, columns: sidecar.Columns, first: int = 0) -> None:
    entries["shard"], entries["record"] = shard, np.arange(first, first + len(entries))
    for name in (entries.dtype.names or ())[2:]:
        entries[name] = columns[name][first : first + len(entries)]


def entries_of(shards: Records, shard: int, columns: sidecar.Columns) -> Array:
    entries = np.empty(len(columns["row"]), shards.entry)
    fill_entries(entries, shard, columns)
    return entries


def parts_of(records: Sequence[bytes], entries: Array, name: str) -> list[bytes]:
    """Cut the "image" or the "mask" out of each record."""
    starts = entries[f"{name}_offset"]
    return spans_of(records, starts, starts + entries[f"{name}_length"])
