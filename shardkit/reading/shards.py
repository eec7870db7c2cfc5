"""The files of one split. Every byte that is used is checked against its CRC."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from shardkit import sidecar
from shardkit.arrays import Array, bounds, pick, spans_of
from shardkit.errors import DatasetError, Fault
from shardkit.index import Shard, sidecar_name
from shardkit.storage import Store

# What it takes to find, check and decode one sample.
ENTRY = np.dtype(
    [("shard", "<u4"), ("record", "<u4")]
    + [(name, kind) for name, kind in sidecar.COLUMNS.items() if name not in ("row", "path_length", "paths", "labels")]
)
_SIDECAR_BYTES = 64_000_000  # fetched at a time
_MEND = "Restore it from a copy, or write the split again; if it was just overwritten, open it anew."


class Records:
    """Reads records. It holds no table, so it is cheap to send to a worker."""

    def __init__(self, store: Store, names: list[str]) -> None:
        self.store, self.names = store, names
        self._maps: list[Any] = []

    def map_into_memory(self) -> None:
        """Spare a system call a record. Only for a worker, which a shard that is cut meanwhile would end."""
        maps = list(map(self.store.mapped, self.names))
        self._maps = maps if all(maps) else []

    def error(self, shard: int, record: int, problem: str) -> DatasetError:
        return DatasetError(f"{self.store.locate(self.names[shard])}, record {record}: {problem}. {_MEND}")

    def read(self, entries: Array) -> list[bytes]:
        starts = entries["offset"]
        if self._maps:
            return self.checked(
                entries, spans_of(pick(self._maps, entries["shard"].tolist()), starts, starts + entries["length"])
            )
        names = pick(self.names, entries["shard"].tolist())
        return self.checked(entries, self.store.spans(names, starts.tolist(), entries["length"].tolist()))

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
    def __init__(self, store: Store, shards: list[Shard]) -> None:
        super().__init__(store, [shard.name for shard in shards])
        self.shards = shards
        self.starts = bounds(np.array([shard.count for shard in shards]))

    def __len__(self) -> int:
        return int(self.starts[-1])

    def sidecars(self, numbers: Iterable[int]) -> Iterator[sidecar.Columns]:
        """Yield shards' columns in order, fetching several at a time."""
        batch: list[Shard] = []
        held = 0
        for number in numbers:
            batch.append(self.shards[number])
            held += batch[-1].sidecar_size
            if held > _SIDECAR_BYTES:
                yield from self._fetch(batch)
                batch, held = [], 0
        yield from self._fetch(batch)

    def _fetch(self, shards: list[Shard]) -> Iterator[sidecar.Columns]:
        ranges = [(sidecar_name(shard.name), 0, shard.sidecar_size) for shard in shards]
        for shard, (name, _, _), data in zip(shards, ranges, self.store.ranges(ranges), strict=True):
            if isinstance(data, Fault) or crc32c(data) != shard.sidecar_crc32c:
                problem = data.detail if isinstance(data, Fault) else "the checksum is wrong"
                raise DatasetError(f"{self.store.locate(name)}: {problem}. {_MEND}")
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
    for name in (ENTRY.names or ())[2:]:
        entries[name] = columns[name][first : first + len(entries)]
