"""What a loader is asked for: the splits to read, and the options that the three loaders share."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import numpy as np

from shardkit.dataset.shards import ShardReader
from shardkit.errors import UsageError
from shardkit.runtime.display import logger
from shardkit.runtime.validation import one_of, parse_bytes, parse_size, whole_number
from shardkit.schema.field import Field, Schema, Spec

Transform = Callable[[Any, np.random.Generator], Any]
FieldNames = str | Sequence["FieldNames"] | dict[str, "FieldNames"]
TORCH_NAMES = {"num_workers": "workers", "drop_last": "drop_remainder"}
_LEAST = dict.fromkeys(["seed", "epoch", "start_step", "workers", "rank"], 0)
_LEAST |= dict.fromkeys(["batch_size", "max_width", "padded_width", "max_label_length", "cache_size", "world_size"], 1)


class OpenSplit(NamedTuple):
    name: str
    shards: ShardReader
    schema: Schema  # with the options of `shardkit.open`, and in a mix with the ids that all splits share
    white_level: float | None  # of its deep images, which only adopted shards hold
    is_for_training: bool | None  # None if nothing tells

    def with_fields(self, fields: list[Field]) -> OpenSplit:
        schema = Schema(fields)
        return self._replace(schema=schema, shards=ShardReader(self.shards.store, self.shards.shards, schema))


def _shared_columns(splits: list[OpenSplit]) -> Iterator[list[Field]]:
    """Yield each split's field for the columns that all of them have, with one type."""
    for name in dict.fromkeys(name for split in splits for name in split.schema.columns):
        fields = [split.schema.columns[name] for split in splits if name in split.schema.columns]
        if len(fields) == len(splits) and len({field.description for field in fields}) == 1:
            yield fields
        else:
            logger.warning("shardkit: the mix has no column %r, which is not alike in all of its datasets", name)


class Mixture(NamedTuple):
    splits: list[OpenSplit]
    is_mix: bool = False
    weights: list[float] | None = None  # None to weigh each split by the samples that a loader uses
    samples_per_epoch: int | None = None

    @property
    def schema(self) -> Schema:
        return self.splits[0].schema

    @classmethod
    def weighted(cls, splits: list[OpenSplit], given: Sequence[float] | None, samples: int | None) -> Mixture:
        try:
            weights = list(map(float, [len(split.shards) for split in splits] if given is None else given))
        except TypeError, ValueError:
            weights = []
        if len(weights) != len(splits) or not all(0 <= weight < math.inf for weight in weights) or not any(weights):
            raise UsageError(f"mix needs a weight of 0 or more for each of its {len(splits)} datasets; got {given!r}")
        samples = None if samples is None else whole_number("samples_per_epoch", samples, 1)
        labels = [split.schema.label for split in splits]
        if len({label.description for label in labels}) > 1:
            kinds = " and ".join(dict.fromkeys(label.description for label in labels))
            raise UsageError(f"datasets in a mix need one kind of label, and these have {kinds}")
        unified = [own[0].unified(own) for own in (labels, *_shared_columns(splits))]
        splits = [split.with_fields(list(own)) for split, own in zip(splits, zip(*unified, strict=True), strict=True)]
        return cls(splits, True, None if given is None else weights, samples)


class SampleKeywords(TypedDict, total=False):
    """The options that say what a sample is like."""

    size: int | tuple[int, int | None] | None
    channels: int | None
    max_width: int | None
    padded_width: int | None
    pad_value: float | Sequence[float]
    mask_fill: int | None
    fields: FieldNames | None
    skip_missing: bool
    time_steps: int | Callable[[int], int] | None
    max_label_length: int | None
    transform: Transform | None
    seed: int


class LoaderKeywords(SampleKeywords, total=False):
    """These add which samples come when, and how they are fetched."""

    shuffle: bool | str | None
    rank: int | None
    world_size: int | None
    epoch: int
    start_step: int
    drop_remainder: bool
    workers: int | None
    cache: str | os.PathLike[str] | None
    cache_size: int | str


def names_in(nest: FieldNames) -> Iterator[str]:
    if isinstance(nest, str):
        yield nest
    elif isinstance(nest, tuple | list | dict) and nest:
        for branch in nest.values() if isinstance(nest, dict) else nest:
            yield from names_in(branch)
    else:
        raise UsageError(f"fields takes names in a tuple or a dict, as in ('image', 'label'); got {nest!r}")


def arrange(nest: FieldNames | None, values: dict[str, Any]) -> Any:
    """Put a batch's values in the shape that `fields` asks for."""
    if nest is None:
        return values
    if isinstance(nest, dict):
        return {key: arrange(branch, values) for key, branch in nest.items()}
    return values[nest] if isinstance(nest, str) else tuple(arrange(branch, values) for branch in nest)


@dataclass(frozen=True)
class LoaderOptions:
    batch_size: int
    size: tuple[int, int | None] | None = None
    channels: int | None = None
    max_width: int | None = None
    padded_width: int | None = None
    pad_value: float | Sequence[float] = 0
    mask_fill: int | None = None
    fields: FieldNames | None = None
    skip_missing: bool = False
    shuffle: bool | str | None = None
    seed: int = 0
    rank: int | None = None
    world_size: int | None = None  # None if the loader is to find out
    epoch: int = 0
    start_step: int = 0
    drop_remainder: bool = False
    time_steps: int | Callable[[int], int] | None = None
    max_label_length: int | None = None
    transform: Transform | None = None
    workers: int | None = None
    cache: str | os.PathLike[str] | None = None
    cache_size: int = 10**10
    pin_memory: bool = False

    @classmethod
    def parse(cls, batch_size: int, keywords: SampleKeywords) -> LoaderOptions:
        given: dict[str, Any] = {"batch_size": batch_size, **keywords}
        if "pin_memory" in given:
            raise UsageError("pin_memory is an option of torch_loader alone")
        for name in keywords:
            if name in TORCH_NAMES:
                raise UsageError(f"{name} is called {TORCH_NAMES[name]} here")
            one_of("a loader's option", name, tuple(LoaderKeywords.__annotations__))
        given["size"] = parse_size(given.get("size"))
        if isinstance(given.get("cache_size"), str):
            given["cache_size"] = parse_bytes(given["cache_size"]) or given["cache_size"]
        given = {name: value for name, value in given.items() if value is not None}
        given |= {name: whole_number(name, given[name], least) for name, least in _LEAST.items() if name in given}
        options = cls(**given)
        one_of("channels", options.channels, (None, 1, 3))
        one_of("shuffle", options.shuffle, (None, True, False, "global", "blocks", "short-blocks"))
        options._check_rank()
        if options.mask_fill is not None and options.mask_fill not in range(256):
            raise UsageError(f"masks are uint8, so mask_fill must be from 0 to 255; got {options.mask_fill!r}")
        if options.time_steps is not None and not callable(options.time_steps):
            whole_number("time_steps", options.time_steps, 1)
        if options.transform is not None and not callable(options.transform):
            raise UsageError(f"transform must be a function of (sample, rng); got {options.transform!r}")
        if not isinstance(options.cache, str | os.PathLike | None):
            raise UsageError(f"cache takes the path of a folder; got {options.cache!r}")
        if options.max_width and not (options.size and options.size[1] is None):
            raise UsageError("max_width goes with a size that keeps the aspect ratio, as in size=(32, None)")
        return options

    def _check_rank(self) -> None:
        rank, world_size = self.rank, self.world_size
        if rank is None and world_size in (None, 1):
            return
        if rank is None or world_size is None or rank >= world_size:
            raise UsageError(f"give both rank and world_size, the first below the second; got {rank} and {world_size}")

    def has_in_batch(self, column: Field) -> bool:
        """Say whether a batch has a column: if `fields` names it or, without that, if it has a tensor's shape."""
        specs = column.specs(Spec(np.uint8, (None, None, None)), None)
        if self.fields is None:
            return specs[column.key].dtype is not np.object_
        return any(map(self.asks_for, specs))

    def asks_for(self, name: str) -> bool:
        return self.fields is not None and name in names_in(self.fields)
