"""What a loader reads: one split, or several by weight."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shardkit.dataset.shards import ShardReader
from shardkit.errors import UsageError
from shardkit.runtime.validation import whole_number
from shardkit.schema.field import Schema


class OpenSplit(NamedTuple):
    name: str
    shards: ShardReader
    schema: Schema  # with the options of `shardkit.open`, and in a mix with the ids that all splits share
    white_level: float | None  # of its deep images, which only adopted shards hold


class Mixture(NamedTuple):
    splits: list[OpenSplit]
    weights: list[float] | None = None  # None for a plain dataset
    samples_per_epoch: int | None = None

    @property
    def is_mix(self) -> bool:
        return self.weights is not None

    @property
    def schema(self) -> Schema:
        return self.splits[0].schema

    @classmethod
    def weighted(cls, splits: list[OpenSplit], given: Sequence[float] | None, samples: int | None) -> "Mixture":
        try:
            weights = list(map(float, [len(split.shards) for split in splits] if given is None else given))
        except (TypeError, ValueError):
            weights = []
        if len(weights) != len(splits) or not all(0 <= weight < math.inf for weight in weights) or not any(weights):
            raise UsageError(f"mix needs a weight of 0 or more for each of its {len(splits)} datasets; got {given!r}")
        samples = None if samples is None else whole_number("samples_per_epoch", samples, 1)
        labels = [split.schema.label for split in splits]
        if len({label.description for label in labels}) > 1:
            raise UsageError("datasets in a mix need one kind of label: text, class names, class ids or masks")
        unified = zip(splits, labels[0].unified(labels), strict=True)
        return cls([split._replace(schema=Schema.of(label)) for split, label in unified], weights, samples)
