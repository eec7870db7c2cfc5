"""A run's settings: those given, else those of the dataset that it adds to or copies, else the defaults."""

from dataclasses import asdict, dataclass
from typing import Any

from shardkit.catalog import Index
from shardkit.errors import UsageError
from shardkit.images import CHECK_VERSION, Recipe
from shardkit.images.depth import WhiteLevel
from shardkit.images.mask_rule import MaskRule
from shardkit.manifest import Manifest
from shardkit.options import STORES, Holdout, Layout, ShardSize, one_of, parse_size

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


def shape(chosen: dict[str, Any], mask_rule: MaskRule, white: WhiteLevel) -> tuple[Holdout, Layout, Recipe]:
    """Validate the settings that have been chosen, and fill in the others."""
    values = _DEFAULTS | chosen
    one_of("--channels", values["channels"], (None, 1, 3))
    one_of("--store", values["store"], STORES)
    return (
        Holdout.parse(values["holdout"]),
        Layout(values["format"], ShardSize.parse(values["shard_size"]), values["shuffle"], values["seed"]),
        Recipe(parse_size(values["size"], "--resize"), values["channels"], values["store"], mask_rule, white),
    )


def _of_append(given: dict[str, Any], index: Index, split: str) -> dict[str, Any]:
    runs = [run for run in index.runs if run.split == split]
    stored = {name: value for name, value in (runs or index.runs)[-1].settings.items() if name in _DEFAULTS}
    if not runs:
        stored["holdout"] = ""
    return stored | given


def refuse_unlike(settings: Settings, index: Index) -> None:
    """Refuse to append samples that differ in form from those that a split has."""
    now = settings.describe()
    rules = [run.settings["mask_rule"] for run in index.runs if run.split in settings.splits]
    if rules and any(rules[-1].values()) and settings.recipe.mask_rule == MaskRule():
        raise UsageError(
            "the stored masks went through --mask-threshold or --mask-map. Give it again or, if the new masks "
            "hold class indices already, a map that keeps them, as in --mask-map 0=0,1=1."
        )
    for run in index.runs:
        for name, option in _FIXED.items() if run.split in settings.splits else ():
            before = parse_size(run.settings[name]) if name == "size" else run.settings[name]
            if before != now[name]:
                raise UsageError(
                    f"split '{run.split}' has {option} {before or 'unset'}, which an append keeps; got {now[name]}. "
                    "To change it, give the dataset as the source of another write."
                )


def inherited(given: dict[str, Any], sources: list[Manifest], appended: Index | None, split: str) -> dict[str, Any]:
    if appended:
        return _of_append(given, appended, split)
    if len(sources) > 1 or not (stored := sources[0].stored):
        return given
    # Its samples were shuffled when they were stored, and keep their places unless a seed asks otherwise.
    own = {name: value for name, value in stored.settings.items() if name in (*_FIXED, "shard_size")}
    if "holdout" in given:  # the shares that it has held out already come first
        earlier = Holdout.parse(stored.holdouts.get(split, "")).shares
        shares = {name: share for name, share in earlier if name in stored.counts}
        given = given | {
            "holdout": str(Holdout(tuple((shares | dict(Holdout.parse(given["holdout"]).shares)).items())))
        }
    return own | {"shuffle": "seed" in given} | given


def noted(settings: Settings, split: str, sources: list[Manifest]) -> dict[str, Any]:
    """Return the settings that a later append to a split inherits. A copy keeps its source's holdout."""
    holdouts = [str(settings.holdout)] if split == settings.splits[0] else []
    holdouts += [source.stored.holdouts.get(split, "") for source in sources if source.stored]
    notes = settings.describe() | {"holdout": next(filter(None, holdouts), ""), "check": CHECK_VERSION}
    if settings.recipe.white.value:
        notes["white_level"] = settings.recipe.white.value
    return notes


def splits_of(sources: list[Manifest], split: str | None, holdout: Holdout) -> list[str]:
    own = [name for source in sources for name in (source.stored.counts if source.stored else [split or "train"])]
    first = split or ("train" if "train" in own else own[0])
    held = [name for name, _ in holdout.shares]
    if first in held:
        raise UsageError(f"--holdout names splits other than '{first}', which gets the rest of the rows")
    splits = list(dict.fromkeys([first, *own, *held]))
    if len(splits) > _MAX_SPLITS:
        raise UsageError(f"over the limit of {_MAX_SPLITS} splits a run; name one with --split")
    return splits
