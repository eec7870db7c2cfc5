"""Fetch many records in few, large ranges, through an optional disk cache."""

import numpy as np

from shardkit.arrays import Array, pick, spans
from shardkit.errors import Fault
from shardkit.reading.cache import DiskCache
from shardkit.reading.shards import ShardSet

_RANGE_BYTES = 4_000_000


def fetch(shards: ShardSet, entries: Array, cache: DiskCache | None = None, gap: int = 0) -> list[bytes | Fault]:
    """Return the records in the order of `entries`, unchecked. Ranges run on over gaps of up to `gap` bytes."""
    order = np.lexsort((entries["offset"], entries["shard"]))
    numbers, starts, sizes = (entries[name][order].astype(np.int64) for name in ("shard", "offset", "length"))
    stops = starts + sizes
    apart = (numbers[1:] != numbers[:-1]) | (starts[1:] > stops[:-1] + gap)
    apart |= starts[1:] // _RANGE_BYTES != starts[:-1] // _RANGE_BYTES
    edges = np.flatnonzero(np.r_[True, apart, True])
    firsts, lasts = edges[:-1], edges[1:] - 1
    wanted = list(zip(numbers[firsts].tolist(), starts[firsts].tolist(), stops[lasts].tolist(), strict=True))
    if cache:
        pieces = cache.ranges(shards, wanted)
    else:
        pieces = shards.store.ranges([(shards.names[number], start, stop) for number, start, stop in wanted])
    found: list[bytes | Fault] = []
    for first, last in zip(reversed(firsts), reversed(lasts), strict=True):
        piece, own = pieces.pop(), slice(first, last + 1)
        records = (
            [piece] * (last + 1 - first)
            if isinstance(piece, Fault)
            else spans(piece, starts[own] - starts[first], stops[own] - starts[first])
        )
        found += reversed(records)
    return pick(found, (len(order) - 1 - np.argsort(order)).tolist())
