"""Divide one manifest's rows into the parts that a column or their folders name."""

import re
from itertools import repeat
from operator import itemgetter

import numpy as np

from shardkit.dataset.paths import file_names
from shardkit.errors import Fault, ManifestError, UsageError
from shardkit.names import split_words
from shardkit.runtime.arrays import Array
from shardkit.runtime.display import excerpt
from shardkit.runtime.validation import check_split
from shardkit.schema.block import Block
from shardkit.sources.sniffing import Description
from shardkit.sources.splits import (
    FolderSplits,
    Part,
    distinct,
    folder_splits,
    is_for_evaluation,
    looks_held_out,
    where_they_differ,
)

MAX_SPLITS = 100
_MAX_PARTS = 10 * MAX_SPLITS
_MAY_HAVE_A_WORD = re.compile("train|val|dev|test|out")


def _is_held_out(folder: str, split: str | None) -> bool:
    """Say whether a folder counts though no other names a split. An absolute one may pass through /home/dev/."""
    is_absolute = folder.startswith("/") or ":" in folder
    return is_for_evaluation(split) and (not is_absolute or looks_held_out(f"{folder}/"))


class RowSplits:
    """Notes each row's part, in two bytes. Part 0 has the lines that do not parse, and so name nothing."""

    def __init__(self, description: Description) -> None:
        self._manifest, self._description = description.manifest, description
        self._has_column = False
        self._numbers: dict[str | FolderSplits, int] = {}  # of the parts, by a column's value or by their folders
        self._examples: list[str] = []  # for each of those, the value or the first folder
        self._lines: dict[str, int] = {}  # the first that has each value
        self._blocks: list[Array] = []
        self.remarks: list[str] = []

    def _number(self, key: str | FolderSplits, example: str) -> int:
        if key not in self._numbers:
            if len(self._numbers) >= _MAX_PARTS:
                raise ManifestError(
                    f"{self._manifest.name}: over the limit of {MAX_SPLITS} splits a run, at {excerpt(example)}. "
                    "If these are no splits, give --ignore-splits."
                )
            self._numbers[key] = len(self._numbers) + 1
            self._examples.append(example)
        return self._numbers[key]

    def _of_folders(self, paths: list[str]) -> list[int]:
        """Return each row's part, or just one if that is the same for all."""
        folders = list(map(itemgetter(0), map(str.rpartition, file_names(paths), repeat("/"))))
        if self._description.dialect == "class-folders":  # the top one is the class, even if it is called "train"
            folders = [folder.partition("/")[2] for folder in folders]
        numbers = dict.fromkeys(folders, 0)
        if not _MAY_HAVE_A_WORD.search("\n".join(numbers).lower()):
            return [self._number((), folders[0])]
        for folder in numbers:
            numbers[folder] = self._number(folder_splits(folder), folder)
        return list(map(numbers.__getitem__, folders))

    def add(self, block: Block) -> None:
        """Note a block's rows, and take their split column off them."""
        has_parsed = block.faults != Fault.BAD_ROW
        parsed, numbers = block.where(has_parsed), np.zeros(len(block), np.uint16)
        self._has_column = "split" in block.cells
        if self._manifest.splits.ignore or not parsed:
            pass
        elif self._has_column:
            values = parsed.cells["split"]
            by_value = {value: self._number(value, value) for value in dict.fromkeys(values)}
            self._lines |= {value: parsed.lines[values.index(value)] for value in by_value.keys() - self._lines.keys()}
            numbers[has_parsed] = list(map(by_value.__getitem__, values))
        else:
            numbers[has_parsed] = self._of_folders(parsed.paths)
        block.cells.pop("split", None)
        self._blocks.append(numbers)

    @property
    def numbers(self) -> Array:
        """The number of each row's part, where the first of `parts` is 1."""
        return np.concatenate(self._blocks)

    def _split_of_value(self, value: str) -> str:
        name = value.lower() if split_words(value) else value
        name = "train" if name == "training" else name.replace(" ", "_")
        try:
            check_split(name)
        except UsageError as error:
            raise ManifestError(f"{self._manifest.name}: {error}. Rename it, or give --ignore-splits.") from None
        return name

    def _named_by_column(self) -> list[str | None]:
        manifest, values = self._manifest, list(filter(None, self._examples))
        if manifest.dataset:
            return list(values)
        unusual = [value for value in values if not split_words(value)]
        if unusual and manifest.parsing.split_column is None:
            if len(values) == 1:
                return [None] * len(self._examples)
            if not manifest.splits.only:
                raise ManifestError(
                    f"{manifest.name}, line {self._lines[unusual[0]]}: {excerpt(unusual[0])} in the split column is no "
                    f"usual name of a split. Give {self._description.split_option} to have a split for each value, "
                    "or --ignore-splits to put all rows in one."
                )
        named = [self._split_of_value(value) if value else None for value in self._examples]
        if is_for_evaluation(manifest.named_split) and distinct(named) == ["train"] and not manifest.splits.split:
            raise ManifestError(
                f"{manifest.name} is named for the split '{manifest.named_split}', but its split column says "
                "'train'. Give --split once for each manifest."
            )
        return named

    @property
    def folders(self) -> list[FolderSplits]:
        return [key for key in self._numbers if isinstance(key, tuple)]

    def _named_by_folders(self, beside: list[FolderSplits]) -> list[str | None]:
        manifest, folders = self._manifest, self.folders
        named = where_they_differ(folders)
        if manifest.is_walked and not manifest.is_part:  # the folders are the data's own, so even one word counts
            return named if any(named) else [splits[0] if splits else None for splits in folders]
        # A list's paths may pass through any folder. A list that is named for one split overrules them.
        if not manifest.named_split and len(split_words(manifest.name.rpartition("/")[2])) != 1:
            together = where_they_differ(folders + beside)
            if len(distinct(together)) > 1 or any(map(_is_held_out, self._examples, together, strict=False)):
                return named if len(distinct(named)) > 1 else together[: len(folders)]
        elif len(distinct(named)) > 1:
            self.remarks.append(f"its name says more than its folders for {', '.join(distinct(named))}: one split")
        return [None] * len(folders)

    def _place(self, example: str) -> str:
        if self._has_column and not example:
            return f"the empty cell on line {self._lines[example]} of {self._manifest.name}"
        return f"the {'value' if self._has_column else 'folder'} {excerpt(example)} in {self._manifest.name}"

    def parts(self, beside: list[FolderSplits]) -> list[Part]:
        """Return the parts in the order of their numbers, once all rows are in. There is at least one.

        `beside` are the folders on the paths of all lists whose names say nothing.
        """
        name = self._manifest.name
        named = self._named_by_column() if self._has_column else self._named_by_folders(beside)
        if not any(named):
            return [Part(name, self._manifest.named_split)] * max(1, len(named))
        return [Part(self._place(example), split) for example, split in zip(self._examples, named, strict=True)]
