"""Array helpers that the writer and the reader share."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def spans(buffer: bytes, starts: Array, stops: Array) -> list[bytes]:
    return [buffer[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


def take_spans(buffer: bytes, starts: Array, stops: Array) -> bytes:
    return b"".join(spans(buffer, starts, stops))


def cache_sized(count: int, size: int) -> list[slice]:
    """Divide `count` items of `size` bytes in all into pieces that stay in the CPU's cache."""
    step = max(1, count * 2**18 // max(1, size))
    return [slice(start, start + step) for start in range(0, count, step)]


def bounds(lengths: Array) -> Array:
    """Return where each of several adjacent pieces starts, followed by where the last one ends."""
    edges = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=edges[1:])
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
