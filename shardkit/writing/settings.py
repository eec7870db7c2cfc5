"""A run's settings, validated. `inheritance` fills in those that were not given."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from decimal import Decimal
from typing import Any, NamedTuple

from shardkit.errors import UsageError
from shardkit.formats import FORMATS
from shardkit.images import STORE_CHOICES
from shardkit.images.checking import CHECK_VERSION
from shardkit.images.depth import WhiteLevel
from shardkit.images.recipe import MaskRule, Recipe
from shardkit.runtime.validation import check_split, one_of, parse_bytes, parse_size, whole_number

DEFAULTS: dict[str, Any] = {
    "format": "tfrecord",
    "shard_size": "128MB",
    "shuffle": True,
    "seed": 0,
    "size": None,
    "channels": None,
    "store": "original",
}
# All samples of a split must be alike in these.
FIXED = {"format": "--format", "size": "--resize", "channels": "--channels", "store": "--store"}


class ShardSize(NamedTuple):
    limit: int
    unit: str  # "samples" or "bytes"

    @classmethod
    def parse(cls, value: int | str) -> ShardSize:
        text = str(value).strip()
        size = cls(parse_bytes(text) or 0, "bytes")
        if re.fullmatch(r"[0-9]{1,15}|[0-9]{1,3}([,_][0-9]{3}){1,4}", text):
            size = cls(int(re.sub("[,_]", "", text)), "samples")
        if not 0 < size.limit < 2**60:
            raise UsageError(f"--shard-size must be samples, as in 10000, or bytes, as in 128MB; got {value!r}")
        return size

    def __str__(self) -> str:
        return f"{self.limit}{'B' if self.unit == 'bytes' else ''}"


class Layout(NamedTuple):
    """The settings that shape a split's files."""

    format: str
    shard_size: ShardSize
    shuffle: bool
    seed: int

    def describe(self) -> dict[str, Any]:
        return self._asdict() | {"shard_size": str(self.shard_size), "seed": self.seed if self.shuffle else 0}


class Holdout(NamedTuple):
    """The fractions of the rows that go to other splits."""

    fractions: tuple[tuple[str, float], ...] = ()
    by: str | None = None  # the column whose values are drawn, in place of the paths

    @classmethod
    def parse(cls, value: str | Sequence[str] | dict[str, Any]) -> Holdout:
        listed = [f"{name}={fraction}" for name, fraction in value.items()] if isinstance(value, dict) else value
        fractions = {}
        text = ",".join(map(str, listed)) if isinstance(listed, list | tuple) else str(listed)
        for piece in filter(None, text.split(",")):
            found = re.fullmatch(r" *([^= ]+) *= *(?:([0-9]{1,2}(?:\.[0-9]+)?) ?%|(0?\.[0-9]+|0)) *", piece)
            if not found or found[1] in fractions:
                raise UsageError(f"--holdout takes splits and shares, as in val=2% or val=2%,test=1%; got {value!r}")
            check_split(found[1])
            fractions[found[1]] = float(Decimal(found[2]) / 100 if found[2] else Decimal(found[3]))
        if sum(fractions.values()) >= 1:
            raise UsageError(f"the shares of --holdout must add up to under 100%; got {value!r}")
        return cls(tuple(fractions.items()))

    def __str__(self) -> str:
        return ",".join(f"{name}={Decimal(str(fraction)).scaleb(2):f}%" for name, fraction in self.fractions)


class Requested(NamedTuple):
    """The settings as they were given."""

    chosen: dict[str, Any]  # some of `DEFAULTS`
    holdout: Holdout | None
    holdout_by: str | None
    mask_rule: MaskRule
    white: WhiteLevel
    overwrite: bool
    append: bool
    max_bad: int | str | None
    quiet: bool

    def completed(self, inherited: dict[str, Any]) -> tuple[Layout, Recipe]:
        """Validate the settings, and fill in those that were not chosen."""
        values = DEFAULTS | inherited | self.chosen
        one_of("--format", values["format"], tuple(FORMATS))
        seed = whole_number("--seed", values["seed"], 0)
        one_of("--channels", values["channels"], (None, 1, 3))
        one_of("--store", values["store"], STORE_CHOICES)
        layout = Layout(values["format"], ShardSize.parse(values["shard_size"]), bool(values["shuffle"]), seed)
        size = parse_size(values["size"], "--resize")
        return layout, Recipe(size, values["channels"], values["store"], self.mask_rule, self.white)


class SplitSettings(NamedTuple):
    """Each split has its own, so that a copy or an append makes none like another."""

    layout: Layout
    recipe: Recipe
    drawn_from: str | None  # as in the index
    history: dict[str, Any]  # settings that shaped copied samples earlier, and stay on record
    image_extension: str  # in a tar; empty leaves it to the images

    def describe(self) -> dict[str, Any]:
        recipe = asdict(self.recipe)
        del recipe["white"]  # a level that the images themselves settle is no part of what identifies a run
        if self.recipe.white.is_given:
            recipe["white_level"] = self.recipe.white.value
        return self.layout.describe() | recipe


@dataclass(frozen=True)
class Settings:
    by_split: dict[str, SplitSettings]  # a holdout draws from the first
    holdout: Holdout
    overwrite: bool
    append: bool
    max_bad: int | str | None
    quiet: bool

    @property
    def splits(self) -> list[str]:
        return list(self.by_split)

    @property
    def white(self) -> WhiteLevel:
        return self.by_split[self.splits[0]].recipe.white

    def with_white(self, white: WhiteLevel) -> Settings:
        changed = {name: own._replace(recipe=replace(own.recipe, white=white)) for name, own in self.by_split.items()}
        return replace(self, by_split=changed)

    def describe(self) -> dict[str, Any]:
        """Return those that change the output's bytes."""
        first, *others = (own.describe() for own in self.by_split.values())
        described = first | {"splits": self.splits, "holdout": str(self.holdout)}
        if self.holdout.by:
            described["holdout_by"] = self.holdout.by
        return described if all(other == first for other in others) else described | {"others": others}

    def recorded(self, split: str) -> dict[str, Any]:
        """Return those that the index keeps, and that a later append inherits."""
        own = self.by_split[split]
        notes = own.describe() | {"splits": self.splits, "holdout": ""} | own.history | {"check": CHECK_VERSION}
        if split == self.splits[0] and self.holdout.fractions:
            notes["holdout"] = str(self.holdout)
            notes |= {"holdout_by": self.holdout.by} if self.holdout.by else {}
        if self.white.value:
            notes["white_level"] = self.white.value
        return notes
