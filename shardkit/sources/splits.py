"""Which splits the data itself names, and where its rows go for that.

A column, a folder and the name of a list or a shard all come down to a `Part`, and `destinations` decides for all.
"""

import posixpath
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from shardkit.errors import ManifestError, UsageError
from shardkit.names import SPLIT_WORDS, is_training_name, split_named, split_words
from shardkit.runtime.validation import check_split

FolderSplits = tuple[str, ...]  # the splits that the folders on a path name, from the top down


class SplitChoice(NamedTuple):
    """The options about splits. Manifests with equal choices are decided together."""

    split: str | None = None
    only: str | None = None
    ignore: bool = False
    manifest: int | None = None  # the number of the one manifest that `split` was given for

    def checked(self) -> SplitChoice:
        for name in self.split, self.only:
            if name is not None:
                check_split(name)
        if self.only and (self.ignore or self.manifest is not None):
            raise UsageError("--only-split goes with neither --ignore-splits nor a --split for each manifest")
        return self


def split_choices(
    split: str | Sequence[str | None] | None, only: str | None, ignore: bool, count: int
) -> list[SplitChoice]:
    """Return the choice for each of `count` manifests."""
    names: list[Any] = list(split) if isinstance(split, list | tuple) else [split]
    if len(names) == 1:
        return [SplitChoice(names[0], only, ignore).checked()] * count
    if len(names) != count:
        raise UsageError(
            f"give --split once, or once for each of the {count} manifests, with auto for the default; got {len(names)}"
        )
    return [
        (SplitChoice(None, only, ignore) if name in (None, "auto") else SplitChoice(name, only, ignore, at)).checked()
        for at, name in enumerate(names)
    ]


class Part(NamedTuple):
    """Some rows that have a name in common."""

    place: str  # for messages
    split: str | None  # that the name stands for


def distinct(splits: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(filter(None, splits)))


def is_for_evaluation(split: str | None) -> bool:
    return bool(split and split_words(split)) and not is_training_name(split or "")


def no_such_split(wanted: str, parts: Sequence[Part]) -> UsageError:
    named = distinct(part.split for part in parts) or ["train"]
    return UsageError(f"the data names no split '{wanted}'. Give --only-split one of: {', '.join(named)}.")


def destinations(parts: Sequence[Part], choice: SplitChoice, remedy: str) -> list[str | None]:
    """Return the split that each part goes to, or None if it is left out.

    Refuse where that would be a guess. `remedy` says how to name the split of a part that has none.
    """
    named = distinct(part.split for part in parts)
    if choice.ignore:
        return [choice.split or "train"] * len(parts)
    if choice.only:
        are_wanted = [(part.split if named else "train") == choice.only for part in parts]
        if not any(are_wanted):
            raise no_such_split(choice.only, parts)
        return [choice.split or choice.only if is_wanted else None for is_wanted in are_wanted]
    if choice.split and len(named) > 1:
        places = {part.split: part.place for part in reversed(parts)}
        raise UsageError(
            f"--split {choice.split} would merge '{named[0]}' ({places[named[0]]}) with '{named[1]}' "
            f"({places[named[1]]}). Leave it out to keep them apart, or give --only-split {named[0]} to take one, "
            "or --ignore-splits to merge them."
        )
    if choice.split or not named:
        return [choice.split or "train"] * len(parts)
    if unnamed := [part for part in parts if not part.split]:
        example = next(part for part in parts if part.split)
        raise ManifestError(
            f"{example.place} stands for the split '{example.split}', but {unnamed[0].place} names no split. "
            f"{remedy} Or give --only-split {example.split} to take that split alone, or --ignore-splits to put all "
            "rows in one."
        )
    return [part.split for part in parts]


_split_named = lru_cache(maxsize=1 << 14)(split_named)


def folder_splits(folder: str) -> FolderSplits:
    return tuple(filter(None, map(_split_named, folder.split("/"))))


def where_they_differ(folders: Sequence[FolderSplits]) -> list[str | None]:
    """Return the split that each folder names below those that all share, since /home/dev/ says nothing."""
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, zip(*folders, strict=False))))
    below = [splits[shared:] for splits in folders]
    # A training folder may be divided again as a whole, as into train/train/ and train/val/.
    for name in filter(is_training_name, distinct(splits[0] for splits in below if splits)):
        inner = {splits[1:2] for splits in below if splits[:1] == (name,)}
        if len(inner) > 1 and all(inner):
            below = [splits[1:] if splits[:1] == (name,) else splits for splits in below]
    return [splits[0] if splits else None for splits in below]


def looks_held_out(path: str) -> bool:
    """Say whether a list is named for evaluation, or its folder's name ends in such a word, as in ic13_test/gt.txt."""
    folder, file = posixpath.split(path)
    return is_for_evaluation(split_named(file) or split_named(re.split("[-_ /]", folder)[-1]))


def named_by_paths(paths: Sequence[str]) -> list[str | None]:
    """Return the split that each of several lists or folders stands for, by its own name or by its folder's."""
    folders, files = list(map(posixpath.dirname, paths)), list(map(posixpath.basename, paths))
    by_file, by_folder = list(map(split_named, files)), where_they_differ(list(map(folder_splits, folders)))
    if len(distinct(by_folder)) > 1 and len(distinct(by_file)) < 2:
        return by_folder
    # A word in some folder's name is otherwise little evidence: it may be the name of a project or a disk.
    if len(set(files)) == 1 or any(posixpath.basename(folder).lower() in SPLIT_WORDS for folder in folders):
        return [own or of_folder for own, of_folder in zip(by_file, by_folder, strict=True)]
    return [
        own or (of_folder if looks_held_out(path) else None)
        for path, own, of_folder in zip(paths, by_file, by_folder, strict=True)
    ]
