"""Settle each split's settings: those given, else those of the dataset that a run adds to or copies, else defaults."""

from typing import Any

from shardkit.dataset.index import Index
from shardkit.errors import UsageError
from shardkit.names import is_training_name
from shardkit.runtime.validation import parse_size
from shardkit.sources.manifest import Manifest
from shardkit.sources.row_splits import MAX_SPLITS
from shardkit.writing.settings import DEFAULTS, FIXED, Holdout, Requested, Settings, SplitSettings


def _has_mask_rule(settings: dict[str, Any]) -> bool:
    return any(settings.get("mask_rule", {}).values())


class _Inheritance:
    """The dataset that a run adds to, or those that it copies. A split that is new takes after the `first`."""

    def __init__(self, requested: Requested, manifests: list[Manifest], existing: Index | None, first: str) -> None:
        self._requested, self._first = requested, first
        self._appended = existing if requested.append else None
        self._datasets = [one.dataset for one in manifests if one.dataset]
        self._copied = self._datasets[0] if self._datasets and len(manifests) == 1 and not self._appended else None

    def drawn_from(self, split: str) -> str | None:
        if self._appended and split in self._appended.splits:
            return self._appended.splits[split].drawn_from
        drawn = {dataset.drawn_from(split) for dataset in self._datasets if dataset.sources_of(split)}
        return drawn.pop() if len(drawn) == 1 else None

    def is_users_own(self, split: str) -> bool:
        """Say whether the dataset that the run adds to has this split, and no holdout made it."""
        return bool(self._appended and split in self._appended.splits and not self.drawn_from(split))

    def holdout(self) -> Holdout:
        given, by, earlier = self._requested.holdout, self._requested.holdout_by, {}
        settings: dict[str, Any] = {}
        if self._appended and (runs := self._appended.runs_of(self._first)):
            settings = runs[-1].settings
            if given is None or by or settings.get("holdout_by"):  # a stored group must find its side
                stored = Holdout.parse(settings["holdout"]).fractions
                earlier = {name: fraction for name, fraction in stored if not self.is_users_own(name)}
        elif self._copied and given is not None:  # the splits that it has held out already come first
            settings = self._copied.settings_of(self._first)
            stored = Holdout.parse(settings.get("holdout", "")).fractions
            earlier = {name: fraction for name, fraction in stored if self._copied.drawn_from(name)}
        fractions, earlier_by = earlier | dict(given.fractions if given else ()), settings.get("holdout_by")
        if by and not fractions:
            raise UsageError("--holdout-by says how --holdout draws. Give that too, as in --holdout val=10%.")
        if by and earlier and by != earlier_by:
            raise UsageError(
                f"the dataset is held out by {earlier_by or 'path'}, so a value of {by} may be on both sides already. "
                "To divide it anew, copy it to another folder with --ignore-splits, --holdout and --holdout-by."
            )
        return Holdout(tuple(fractions.items()), by or (earlier_by if earlier else None))

    def _inherited(self, split: str) -> dict[str, Any]:
        if self._appended:
            runs = self._appended.runs_of(split) or self._appended.runs_of(self._first) or self._appended.runs
            return {name: value for name, value in runs[-1].settings.items() if name in DEFAULTS}
        if not self._copied:
            return {}
        stored = self._copied.settings_of(split) or self._copied.settings_of(self._first)
        # Its samples were shuffled when they were stored, and keep their places unless a seed asks otherwise.
        order = {"shuffle": "seed" in self._requested.chosen}
        return {name: value for name, value in stored.items() if name in (*FIXED, "shard_size")} | order

    def _history(self, split: str) -> dict[str, Any]:
        history: dict[str, Any] = {}
        for dataset in self._datasets:
            own = dataset.settings_of(split)
            stored = own or dataset.settings_of(self._first)
            if own.get("holdout") and len(dataset.sources_of(split)) == 1:  # or its sides are merged
                history = {name: own[name] for name in ("holdout", "holdout_by") if name in own} | history
            if _has_mask_rule(stored) and not self._requested.mask_rule.is_given:
                history.setdefault("mask_rule", stored["mask_rule"])
            if self._copied and not self._requested.chosen.keys() & {"shuffle", "seed"}:
                history |= {name: stored[name] for name in ("shuffle", "seed") if name in stored}
        return history

    def _image_extension(self, split: str) -> str:
        if not self._copied or self._requested.chosen.keys() & {"size", "channels", "store"}:
            return ""
        extensions = {self._copied.index.splits[name].image_extension for name in self._copied.sources_of(split)}
        return extensions.pop() if len(extensions) == 1 else ""

    def of_split(self, split: str, is_drawn: bool) -> SplitSettings:
        layout, recipe = self._requested.completed(self._inherited(split))
        drawn_from = (self.drawn_from(self._first) or self._first) if is_drawn else self.drawn_from(split)
        return SplitSettings(layout, recipe, drawn_from, self._history(split), self._image_extension(split))


def _refuse_holdout(holdout: Holdout, first: str, named: list[str], inheritance: _Inheritance) -> None:
    """A holdout draws from the training split alone, and changes no split that the user made."""
    for name, fraction in holdout.fractions:
        if name == first:
            raise UsageError(f"--holdout names splits other than '{first}', which gets the rest of the rows")
        if fraction and ((name in named and not inheritance.drawn_from(name)) or inheritance.is_users_own(name)):
            raise UsageError(
                f"the data has a split '{name}' of its own, which a holdout never changes. Hold out under another "
                f"name, as with --holdout {Holdout(((name + '2', fraction),))}, or not at all, with --holdout {name}=0."
            )
        if fraction and len(named) > 1 and not is_training_name(first):
            raise UsageError(
                f"--holdout draws from the training split, and the data has only {', '.join(named)}. "
                f"Give --only-split {first} to draw from that."
            )


def settle(requested: Requested, manifests: list[Manifest], named: list[str], existing: Index | None) -> Settings:
    """Return the settings of a run whose data and options name the splits `named`."""
    first = "train" if "train" in named else next(filter(is_training_name, named), named[0])
    inheritance = _Inheritance(requested, manifests, existing, first)
    holdout = inheritance.holdout()
    _refuse_holdout(holdout, first, named, inheritance)
    fractions = dict(holdout.fractions)
    splits = list(dict.fromkeys([first, *named, *fractions]))
    if len(splits) > MAX_SPLITS:
        raise UsageError(f"over the limit of {MAX_SPLITS} splits a run; take one with --only-split")
    by_split = {split: inheritance.of_split(split, is_drawn=bool(fractions.get(split))) for split in splits}
    return Settings(by_split, holdout, requested.overwrite, requested.append, requested.max_bad, requested.quiet)


def _form(settings: dict[str, Any]) -> tuple[Any, ...]:
    return parse_size(settings["size"]), settings["channels"], settings["store"]


def _refuse_incomparable(settings: Settings, kept: Index) -> None:
    """Format version 1 kept no hash of a resized image's source, so only the same resizing can find it again."""
    for split, own in settings.by_split.items():
        for run in kept.runs:
            is_held_out = run.split in kept.splits and kept.splits[run.split].drawn_from == split
            is_unlike = _form(run.settings) not in (_form(DEFAULTS), _form(own.describe()))
            if is_held_out and is_unlike and not run.settings.get("check"):
                raise UsageError(
                    f"split '{run.split}' was held out with another --resize, --channels or --store, so its images "
                    f"could not be kept out of '{split}'. Give the same options, or write to another folder."
                )


def _refuse_to_part_groups(kept: Index, existing: Index) -> None:
    """A split that is written anew knows nothing of the groups that stay on another side."""
    for name, own in existing.splits.items():
        runs = existing.runs_of(own.drawn_from or "")
        by = runs and runs[-1].settings.get("holdout_by")
        replaced = [side for side in (name, own.drawn_from) if side not in kept.splits]
        if by and len(replaced) == 1:
            raise UsageError(
                f"split '{name}' is held out by {by}, and this would replace '{replaced[0]}' alone. Write both with "
                "--holdout and --holdout-by, or write to another folder."
            )


def refuse_unlike(
    settings: Settings, kept: Index, existing: Index, manifests: list[Manifest], is_in_place: bool
) -> None:
    """Refuse samples that differ in form from those that they join."""
    is_copy = all(one.dataset for one in manifests)  # whose masks hold their classes already
    if not is_copy:
        _refuse_incomparable(settings, kept)
    if not is_in_place:
        _refuse_to_part_groups(kept, existing)
    for split, own in settings.by_split.items():
        runs, now = kept.runs_of(split), own.describe()
        # A new split must number its classes as the others do.
        latest = runs[-1:] or [kept.runs_of(other)[-1] for other in kept.splits]
        if any(_has_mask_rule(run.settings) for run in latest) and not own.recipe.mask_rule.is_given and not is_copy:
            raise UsageError(
                "the stored masks went through --mask-threshold or --mask-map. Give it again or, if the new masks "
                "hold class indices already, a map that keeps them, as in --mask-map 0=0,1=1."
            )
        for run in runs:
            for name, option in FIXED.items():
                before = parse_size(run.settings[name]) if name == "size" else run.settings[name]
                if before != now[name]:
                    raise UsageError(
                        f"split '{split}' has {option} {before or 'unset'}, which an append keeps; got {now[name]}. "
                        "To change it, give the dataset as the source of another write."
                    )
