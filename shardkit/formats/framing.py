"""What the formats share. They frame a column at a time, so that the loop over samples runs in C."""

from collections.abc import Callable, Hashable, Iterable
from importlib import import_module
from typing import Protocol, cast

import numpy as np

from shardkit.images.common import SHAPE, Shape
from shardkit.runtime.arrays import Array
from shardkit.schema.block import Block
from shardkit.schema.field import Schema


class ShardFormat(Protocol):
    FOOTER: bytes  # what ends a shard
    FRAMING_BYTES: int  # roughly what a record has beside its files and cells

    def frame(self, block: Block, schema: Schema, image_extension: str) -> list[bytes]:
        """Return a record for each row, and give the block each file's offset in its record."""


def shard_format(name: str) -> ShardFormat:
    return cast(ShardFormat, import_module(f"shardkit.formats.{name}"))


class Memo[Key: Hashable, T](dict[Key, T]):
    """Remembers a function's results, up to a bound. Looking up a column takes a third of `lru_cache`'s time."""

    def __init__(self, function: Callable[[Key], T]) -> None:
        self._function = function

    def __missing__(self, key: Key) -> T:
        if len(self) > 1 << 15:
            self.clear()
        value = self[key] = self._function(key)
        return value

    def of(self, keys: Iterable[Key]) -> list[T]:
        return list(map(self.__getitem__, keys))


def row_bytes(table: Array) -> list[bytes]:
    """Return each row of a structured array as bytes, which also make a cheaper key than a tuple."""
    rows: list[bytes] = table.view(f"V{table.itemsize}").tolist()
    return rows


def shape_of(key: bytes) -> Shape:
    return cast(Shape, np.frombuffer(key, SHAPE).item())


def joined(*columns: Iterable[bytes]) -> list[bytes]:
    """Join the pieces that some columns have for each row."""
    return list(map(b"".join, zip(*columns, strict=True)))
