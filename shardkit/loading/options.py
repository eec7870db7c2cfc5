"""The options that the three loaders share."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, TypedDict

import numpy as np

from shardkit.errors import UsageError
from shardkit.runtime.validation import one_of, parse_bytes, parse_size, whole_number

logger = logging.getLogger("shardkit")

Transform = Callable[[Any, np.random.Generator], Any]
FieldNames = str | Sequence["FieldNames"]
_LEAST = dict.fromkeys(["seed", "epoch", "start_step", "workers"], 0)
_LEAST |= dict.fromkeys(["batch_size", "max_width", "max_label_length", "cache_size"], 1)


class LoaderKeywords(TypedDict, total=False):
    size: int | tuple[int, int | None] | None
    channels: int | None
    max_width: int | None
    fields: FieldNames | None
    shuffle: bool | str | None
    seed: int
    rank: int | None
    world_size: int | None
    epoch: int
    start_step: int
    drop_remainder: bool
    time_steps: int | Callable[[int], int] | None
    max_label_length: int | None
    transform: Transform | None
    workers: int | None
    cache: str | os.PathLike[str] | None
    cache_size: int | str


@cache
def _announce(rank: int, ranks: int) -> None:
    # A warning, as that shows without any set-up of logging, and a partial evaluation is easy to miss.
    logger.warning(
        "shardkit: rank %d of %d, from RANK and WORLD_SIZE, reads its share of each epoch. "
        "To evaluate a whole split on one rank, pass rank=0, world_size=1.",
        rank,
        ranks,
    )


def _placement(rank: int | None, ranks: int | None) -> tuple[int, int]:
    environment = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank is None and ranks is None and all(value.isdigit() for value in environment):
        rank, ranks = map(int, environment)
        if ranks > 1:
            _announce(rank, ranks)
    if ranks in (None, 1) and rank is None:
        return 0, 1
    if rank is None or ranks is None or whole_number("rank", rank, 0) >= whole_number("world_size", ranks, 1):
        raise UsageError(f"give both rank and world_size, the first below the second; got {rank} and {ranks}")
    return int(rank), int(ranks)


def names_in(nest: FieldNames) -> Iterator[str]:
    if isinstance(nest, str):
        yield nest
    elif isinstance(nest, tuple | list) and nest:
        for branch in nest:
            yield from names_in(branch)
    else:
        raise UsageError(f"fields takes names in a tuple, as in ('image', 'label'); got {nest!r}")


def arrange(nest: FieldNames | None, values: dict[str, Any]) -> Any:
    """Put a batch's values in the shape that `fields` asks for."""
    if nest is None:
        return values
    return values[nest] if isinstance(nest, str) else tuple(arrange(branch, values) for branch in nest)


@dataclass(frozen=True)
class LoaderOptions:
    batch_size: int
    size: tuple[int, int | None] | None = None
    channels: int | None = None
    max_width: int | None = None
    fields: FieldNames | None = None
    shuffle: bool | str | None = None
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    epoch: int = 0
    start_step: int = 0
    drop_remainder: bool = False
    time_steps: int | Callable[[int], int] | None = None
    max_label_length: int | None = None
    transform: Transform | None = None
    workers: int | None = None
    cache: str | os.PathLike[str] | None = None
    cache_size: int = 10**10

    @classmethod
    def parse(cls, batch_size: int, keywords: LoaderKeywords) -> "LoaderOptions":
        given: dict[str, Any] = {"batch_size": batch_size, **keywords}
        for name in given:
            one_of("a loader's option", name, tuple(field.name for field in fields(cls)))
        given["rank"], given["world_size"] = _placement(given.get("rank"), given.get("world_size"))
        given["size"] = parse_size(given.get("size"))
        if isinstance(given.get("cache_size"), str):
            given["cache_size"] = parse_bytes(given["cache_size"]) or given["cache_size"]
        given = {name: value for name, value in given.items() if value is not None}
        given |= {name: whole_number(name, given[name], least) for name, least in _LEAST.items() if name in given}
        options = cls(**given)
        one_of("channels", options.channels, (None, 1, 3))
        one_of("shuffle", options.shuffle, (None, True, False, "global", "blocks"))
        if options.time_steps is not None and not callable(options.time_steps):
            whole_number("time_steps", options.time_steps, 1)
        if options.transform is not None and not callable(options.transform):
            raise UsageError(f"transform must be a function of (sample, rng); got {options.transform!r}")
        if not isinstance(options.cache, str | os.PathLike | None):
            raise UsageError(f"cache takes the path of a folder; got {options.cache!r}")
        if options.max_width and not (options.size and options.size[1] is None):
            raise UsageError("max_width goes with a size that keeps the aspect ratio, as in size=(32, None)")
        return options
