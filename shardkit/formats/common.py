"""What the formats share. They frame a column at a time, so that the loop over samples runs in C."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar, cast

import numpy as np

from shardkit.arrays import Array
from shardkit.images.common import SHAPE, Shape

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Samples(NamedTuple):
    rows: Array
    paths: list[bytes]
    labels: list[bytes]
    class_ids: list[int] | None
    images: Sequence[bytes]
    shapes: Array
    masks: Sequence[bytes] | None = None  # the labels are then their paths


class Framed(NamedTuple):
    records: list[bytes]
    image_starts: Array
    mask_starts: Array | None = None


class Memo(dict[Key, Value]):
    """Remembers a function's results, up to a bound. Looking up a column takes a third of `lru_cache`'s time."""

    def __init__(self, function: Callable[[Key], Value]) -> None:
        self._function = function

    def __missing__(self, key: Key) -> Value:
        if len(self) > 1 << 15:
            self.clear()
        value = self[key] = self._function(key)
        return value

    def of(self, keys: Iterable[Key]) -> list[Value]:
        return list(map(self.__getitem__, keys))


def packed(shapes: Array) -> list[bytes]:
    """Return each shape as bytes, which make a cheaper key than a tuple."""
    keys: list[bytes] = shapes.view(f"V{shapes.itemsize}").tolist()
    return keys


def unpacked(key: bytes) -> Shape:
    return cast(Shape, np.frombuffer(key, SHAPE).item())


def joined(*columns: Iterable[bytes]) -> Iterator[bytes]:
    return map(b"".join, zip(*columns, strict=True))
