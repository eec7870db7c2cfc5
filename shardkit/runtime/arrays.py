"""Work on whole columns, which spares Python a loop over their rows."""

import hashlib
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
_SHORT = 32  # bytes; up to here, an index for each byte costs less than an object for each span
_FEW = 32  # positions, which are not worth a look at their order


def spans(buffer: bytes, starts: Array, stops: Array) -> list[bytes]:
    return [buffer[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


def spans_of(buffers: Sequence[bytes], starts: Array, stops: Array) -> list[bytes]:
    """Take one span of each buffer."""
    return [data[start:stop] for data, start, stop in zip(buffers, starts.tolist(), stops.tolist(), strict=True)]


def take_spans(buffer: bytes, starts: Array, stops: Array) -> bytes:
    sizes = (stops - starts).astype(np.int64)
    if len(sizes) and (starts[1:] == stops[:-1]).all():
        return buffer[starts[0] : stops[-1]]
    if not len(sizes) or sizes.sum() > _SHORT * len(sizes):
        return b"".join(spans(buffer, starts, stops))
    edges = bounds(sizes)
    places = np.repeat(starts.astype(np.int64) - edges[:-1], sizes) + np.arange(edges[-1])
    return np.frombuffer(buffer, np.uint8).take(places).tobytes()


def cache_sized(count: int, size: int) -> list[slice]:
    """Divide `count` items of `size` bytes in all into pieces that stay in the CPU's cache."""
    step = max(1, count * 2**18 // max(1, size))
    return [slice(start, start + step) for start in range(0, count, step)]


def as_slice(positions: Array) -> slice | None:
    """Return consecutive positions as a slice, which picks ten times as fast."""
    if len(positions) > _FEW and positions[0] >= 0 and (np.diff(positions) == 1).all():
        return slice(int(positions[0]), int(positions[-1]) + 1)
    return None


def pick[T](items: Sequence[T], positions: Iterable[int] | slice) -> list[T]:
    if isinstance(positions, slice):
        return list(items[positions])
    return [items[at] for at in positions]


def interleaved[T](columns: Sequence[list[T]]) -> list[T]:
    """Return the first of each column, then the second of each, and so on. `zip` takes five times as long."""
    values = columns[0] * len(columns)
    for first, column in enumerate(columns):
        values[first :: len(columns)] = column
    return values


def any_has(texts: Iterable[str], piece: str) -> bool:
    """Say whether some text has a piece in it. One search of them all is nearly twice as fast as a loop."""
    return piece in "\n".join(texts)


def shared_start(texts: Sequence[str]) -> str:
    """Return the characters that all texts begin with."""
    first, last = min(texts, default=""), max(texts, default="")
    return next((first[:at] for at, character in enumerate(first) if character != last[at]), first)


def split_by_key(values: Array, keys: Array) -> list[Array]:
    """Split `values` wherever their key changes."""
    return np.split(values, np.flatnonzero(np.diff(keys)) + 1)


def by_group[T](keys: Array, function: Callable[[int, Array], list[T]]) -> list[T]:
    """Call a function with each key and the positions that have it, and put the results back in order."""
    order = np.argsort(keys, kind="stable")
    results = [result for group in split_by_key(order, keys[order]) for result in function(int(keys[group[0]]), group)]
    return pick(results, np.argsort(order).tolist())


def split_by_size(values: Array, sizes: Array, limit: int) -> list[Array]:
    """Split `values` into pieces whose sizes add up to about `limit`."""
    return split_by_key(values, bounds(sizes)[:-1] // limit) if len(values) else []


def slices_by_size(sizes: Array, limit: int) -> list[slice]:
    """Divide items into runs whose sizes add up to `limit` at most, but for an item that is larger by itself."""
    if len(sizes) and sizes.sum() <= limit:
        return [slice(0, len(sizes))]
    ends, runs, start = np.cumsum(sizes, dtype=np.int64), [], 0
    while start < len(ends):
        stop = max(start + 1, int(ends.searchsorted(ends[start] - int(sizes[start]) + limit, "right")))
        runs.append(slice(start, stop))
        start = stop
    return runs


def joined_ranges(
    files: Array, starts: Array, stops: Array, gap: int = 0, window: int = 2**62
) -> tuple[list[tuple[int, int, int]], Array]:
    """Join sorted ranges that start in one window of a file and are at most `gap` apart. Also say where each begins."""
    is_apart = (np.diff(files) != 0) | (starts[1:] > stops[:-1] + gap) | (np.diff(starts // window) != 0)
    edges = np.flatnonzero(np.r_[True, is_apart, True])
    firsts, lasts = edges[:-1], edges[1:] - 1
    return list(zip(files[firsts].tolist(), starts[firsts].tolist(), stops[lasts].tolist(), strict=True)), edges


def narrowed(table: Array, kind: np.dtype[np.void]) -> Array:
    """Return a copy of a table with only the columns of `kind`."""
    copy = np.empty(len(table), kind)
    for name in kind.names or ():
        copy[name] = table[name]
    return copy


def among(values: Array, ordered: Array) -> Array:
    """As `np.isin`, where the second array is sorted already."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    order = np.argsort(values)  # which spares the cache
    found = np.empty(len(values), bool)
    found[order] = ordered.take(ordered.searchsorted(values[order]), mode="clip") == values[order]
    return found


def sorted_together(pieces: Iterable[Array]) -> Array:
    """Return 64-bit hashes, which come in pieces, in order. They are never held twice."""
    data = bytearray()
    for piece in pieces:
        data += piece.astype(np.uint64, copy=False).tobytes()
    every = np.frombuffer(data, np.uint64)
    every.sort()
    return every


def repeated(ordered: Array) -> Array:
    """Return the values that a sorted array has more than once."""
    is_repeat = ordered[1:] == ordered[:-1]
    is_repeat[1:] &= ~is_repeat[:-1]
    found: Array = ordered[1:][is_repeat]
    return found


def lengths(items: Sequence[Sized]) -> Array:
    return np.fromiter(map(len, items), np.int64, len(items))


def bounds(sizes: Array) -> Array:
    """Return where each of several adjacent pieces starts, followed by where the last one ends."""
    edges = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=edges[1:])
    return edges


def scramble(numbers: Array, *seeds: object) -> Array:
    """Map numbers to uniform 64-bit keys, one to one (SplitMix64).

    Sorting by key is a shuffle that needs no state, and that no release of NumPy can change.
    """
    salt = int.from_bytes(hashlib.blake2b("/".join(map(str, seeds)).encode(), digest_size=8).digest(), "little")
    keys = numbers.astype(np.uint64)
    keys *= np.uint64(0x9E3779B97F4A7C15)
    keys += np.uint64(salt)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    keys ^= keys >> np.uint64(31)
    return keys


def code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def frequencies(values: Array) -> dict[int, int]:
    """Count each of some small whole numbers, in ascending order."""
    counts = np.bincount(values)
    present = np.flatnonzero(counts)
    return dict(zip(present.tolist(), counts[present].tolist(), strict=True))


def hashes(texts: Iterable[str | bytes]) -> Array:
    """Return 64-bit hashes, which hold only within this process."""
    return np.fromiter(map(hash, texts), np.int64)


def scattered(start: int, stop: int, count: int, seed: object = "trial") -> Array:
    """Pick about `count` ascending numbers, one from each equal part of a range, at places with no pattern."""
    edges = np.linspace(start, stop, min(count, stop - start) + 1).astype(np.int64)
    picks: Array = edges[:-1] + (scramble(edges[:-1], seed) % np.diff(edges).astype(np.uint64)).astype(np.int64)
    return picks


def padded(values: Array, counts: Array, width: int, padding: int, dtype: type) -> Array:
    """Return lists that are given end to end as the rows of a matrix, with padding after each."""
    matrix: Array = np.full((len(counts), width), padding, dtype)
    matrix[np.arange(width) < counts[:, None]] = values
    return matrix
