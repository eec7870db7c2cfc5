"""A column that names each row's split, by words such as "train" or by a flag such as `is_valid`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardkit.errors import Fault
from shardkit.names import SPLIT_WORDS, TRUTHS, split_words
from shardkit.schema.block import Block
from shardkit.sources.readers import headings
from shardkit.sources.readers.lines import most

_FLAG = re.compile(r"(?i)(?:(?:is|in|for)[ _-]?)?([a-z]+?)(?:[ _-]?(?:set|image|img))?")


def is_split_word(text: str) -> bool:
    return re.sub("[-_ ]", "", text.lower()).removesuffix("set") in SPLIT_WORDS


def _flagged_splits(heading: str) -> dict[bool, str]:
    """Return the split that each value of a flag stands for, or nothing if the heading is no flag's."""
    found = _FLAG.fullmatch(heading)
    word = found[1].lower() if found else ""
    if word not in SPLIT_WORDS:
        return {}
    if SPLIT_WORDS[word]:
        return {True: "train", False: "test"}
    return {True: "valid" if word.startswith(("val", "dev")) else "test", False: "train"}


def names_splits(heading: str, cells: Sequence[str]) -> bool:
    """Say whether a column's first values show that it names splits."""
    values = [cell.strip() for cell in cells if cell.strip()]
    if _flagged_splits(heading) and most(values, lambda value: value.lower() in TRUTHS):
        return True
    if headings.SPLIT.fullmatch(heading):
        return most(values, split_words)
    return sum(map(is_split_word, values)) > 0.9 * len(values)  # a few rows may be cut short


class SplitColumn(NamedTuple):
    position: int
    heading: str

    def _split(self, cell: str) -> str:
        text, flagged = cell.strip(), _flagged_splits(self.heading)
        return flagged[TRUTHS[text.lower()]] if flagged and text.lower() in TRUTHS else text

    def fill(self, block: Block, cells: Sequence[str]) -> Block:
        """Give a block its cell "split". That is empty where a row has no value, or does not fit."""
        splits = {cell: self._split(cell) for cell in set(cells)}
        block.cells["split"] = list(map(splits.__getitem__, cells))
        for at in np.flatnonzero(block.faults == Fault.BAD_ROW):
            block.cells["split"][at] = ""
        return block
