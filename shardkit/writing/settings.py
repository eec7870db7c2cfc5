"""A run's settings: those given, else those of the dataset that it adds to or copies, else the defaults."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from shardkit.dataset.index import Index
from shardkit.errors import UsageError
from shardkit.formats import FORMATS
from shardkit.images import STORE_CHOICES
from shardkit.images.checking import CHECK_VERSION
from shardkit.images.depth import WhiteLevel
from shardkit.images.recipe import MaskRule, Recipe
from shardkit.runtime.validation import check_split, one_of, parse_bytes, parse_size, whole_number
from shardkit.sources.manifest import Manifest

_DEFAULTS: dict[str, Any] = {
    "format": "tfrecord",
    "shard_size": "128MB",
    "shuffle": True,
    "seed": 0,
    "size": None,
    "channels": None,
    "store": "original",
    "holdout": "",
}
# All samples of a split must be alike in these.
_FIXED = {"format": "--format", "size": "--resize", "channels": "--channels", "store": "--store"}
_MAX_SPLITS = 100


class ShardSize(NamedTuple):
    limit: int
    unit: str  # "samples" or "bytes"

    @classmethod
    def parse(cls, value: int | str) -> "ShardSize":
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

    @classmethod
    def parse(cls, value: str | Sequence[str] | dict[str, Any]) -> "Holdout":
        listed = [f"{name}={fraction}" for name, fraction in value.items()] if isinstance(value, dict) else value
        fractions = {}
        text = listed if isinstance(listed, str) else ",".join(map(str, listed))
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


@dataclass(frozen=True)
class Settings:
    splits: list[str]  # the first gets the rows that nothing sends elsewhere
    holdout: Holdout
    layout: Layout
    recipe: Recipe
    overwrite: bool
    append: bool
    max_bad: int | str | None
    quiet: bool

    def describe(self) -> dict[str, Any]:
        """Return those that change the output's bytes."""
        recipe = asdict(self.recipe)
        del recipe["white"]  # a level that the images themselves settle is no part of what identifies a run
        if self.recipe.white.is_given:
            recipe["white_level"] = self.recipe.white.value
        return self.layout.describe() | recipe | {"splits": self.splits, "holdout": str(self.holdout)}


def validated(chosen: dict[str, Any], mask_rule: MaskRule, white: WhiteLevel) -> tuple[Holdout, Layout, Recipe]:
    """Validate the settings that have been chosen, and fill in the others."""
    values = _DEFAULTS | chosen
    one_of("--format", values["format"], tuple(FORMATS))
    seed = whole_number("--seed", values["seed"], 0)
    one_of("--channels", values["channels"], (None, 1, 3))
    one_of("--store", values["store"], STORE_CHOICES)
    layout = Layout(values["format"], ShardSize.parse(values["shard_size"]), bool(values["shuffle"]), seed)
    recipe = Recipe(parse_size(values["size"], "--resize"), values["channels"], values["store"], mask_rule, white)
    return Holdout.parse(values["holdout"]), layout, recipe


def inherited(given: dict[str, Any], manifests: list[Manifest], appended: Index | None, split: str) -> dict[str, Any]:
    """Add to the settings that were given those of the dataset that a run adds to, or else copies."""
    if appended:
        runs = appended.runs_of(split)
        stored = {name: value for name, value in (runs or appended.runs)[-1].settings.items() if name in _DEFAULTS}
        return (stored if runs else stored | {"holdout": ""}) | given
    if len(manifests) > 1 or not (dataset := manifests[0].dataset):
        return given
    chosen = {name: value for name, value in dataset.settings.items() if name in (*_FIXED, "shard_size")}
    # Its samples were shuffled when they were stored, and keep their places unless a seed asks otherwise.
    chosen |= {"shuffle": "seed" in given} | given
    if "holdout" in given:  # the splits that it has held out already come first
        earlier = Holdout.parse(dataset.holdouts.get(split, "")).fractions
        fractions = {name: fraction for name, fraction in earlier if name in dataset.counts}
        fractions.update(Holdout.parse(given["holdout"]).fractions)
        chosen["holdout"] = str(Holdout(tuple(fractions.items())))
    return chosen


def splits_of(manifests: list[Manifest], split: str | None, holdout: Holdout) -> list[str]:
    own = [name for one in manifests for name in (one.dataset.counts if one.dataset else [split or "train"])]
    first = split or ("train" if "train" in own else own[0])
    held = [name for name, _ in holdout.fractions]
    if first in held:
        raise UsageError(f"--holdout names splits other than '{first}', which gets the rest of the rows")
    splits = list(dict.fromkeys([first, *own, *held]))
    if len(splits) > _MAX_SPLITS:
        raise UsageError(f"over the limit of {_MAX_SPLITS} splits a run; name one with --split")
    return splits


def refuse_unlike(settings: Settings, index: Index) -> None:
    """Refuse to append samples that differ in form from those that a split has."""
    now, runs = settings.describe(), [run for run in index.runs if run.split in settings.splits]
    if runs and any(runs[-1].settings["mask_rule"].values()) and not settings.recipe.mask_rule.is_given:
        raise UsageError(
            "the stored masks went through --mask-threshold or --mask-map. Give it again or, if the new masks "
            "hold class indices already, a map that keeps them, as in --mask-map 0=0,1=1."
        )
    for run in runs:
        for name, option in _FIXED.items():
            before = parse_size(run.settings[name]) if name == "size" else run.settings[name]
            if before != now[name]:
                raise UsageError(
                    f"split '{run.split}' has {option} {before or 'unset'}, which an append keeps; got {now[name]}. "
                    "To change it, give the dataset as the source of another write."
                )


def recorded(settings: Settings, split: str, manifests: list[Manifest]) -> dict[str, Any]:
    """Return the settings that the index keeps, and a later append inherits. A copy keeps its source's holdout."""
    holdouts = [str(settings.holdout)] if split == settings.splits[0] else []
    holdouts += [one.dataset.holdouts.get(split, "") for one in manifests if one.dataset]
    notes = settings.describe() | {"holdout": next(filter(None, holdouts), ""), "check": CHECK_VERSION}
    if settings.recipe.white.value:
        notes["white_level"] = settings.recipe.white.value
    return notes
