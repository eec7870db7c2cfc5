"""Stored text to the ids that a model learns, a batch at a time."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from shardkit.alphabet import Alphabet
from shardkit.arrays import Array, bounds, code_points, lengths
from shardkit.catalog import Index
from shardkit.errors import LabelError
from shardkit.text import excerpt

UNKNOWN = -1


def _cases(character: str) -> Iterable[str]:
    return (other for other in (character.lower(), character.upper(), character) if len(other) == 1)


@dataclass(frozen=True)
class Labelling:
    """How labels become ids: by an alphabet, by class names, or, with neither, as the numbers that they are."""

    alphabet: Alphabet | None
    classes: tuple[str, ...] | None = None
    fold_case: bool = False
    unknown: str = "error"
    is_given: bool = False  # the alphabet is the caller's
    has_masks: bool = False  # the labels are their paths, and have no ids

    @classmethod
    def of(
        cls, index: Index, alphabet: Alphabet | str | None = None, fold_case: bool = False, unknown: str = "error"
    ) -> "Labelling":
        if index.labels != "text":
            return cls(None, None if index.classes is None else tuple(index.classes), has_masks=index.labels == "mask")
        if alphabet is not None:
            return cls(
                alphabet if isinstance(alphabet, Alphabet) else Alphabet(alphabet), None, fold_case, unknown, True
            )
        own = (
            dict.fromkeys(next(iter(_cases(character))) for character in index.alphabet)
            if fold_case
            else index.alphabet
        )
        return cls(Alphabet(own, index.blank), None, fold_case, unknown)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @cached_property
    def _class_ids(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.classes or ())}

    def class_id(self, text: str) -> int:
        try:
            return int(text) if self.classes is None else self._class_ids[text]
        except (ValueError, KeyError):
            raise LabelError(f"{excerpt(text)} is not one of the classes") from None

    @cached_property
    def _table(self) -> Array:
        """Ids by code point, filled in as characters are met."""
        return np.full(0x110000, UNKNOWN - 1, np.int32)

    def character_ids(self, points: Array) -> Array:
        assert self.alphabet is not None
        ids: Array = self._table.take(points)
        if ids.size and ids.min() < UNKNOWN:
            for point in np.unique(points[ids < UNKNOWN]).tolist():
                known = (one for one in (_cases(chr(point)) if self.fold_case else chr(point)) if one in self.alphabet)
                self._table[point] = self.alphabet.ids.get(next(known, ""), UNKNOWN)
            ids = self._table.take(points)
        return ids

    def spell(self, texts: list[str]) -> tuple[Array, Array]:
        """Return the ids of all texts end to end, and each text's count of them. Unknown characters stay in."""
        return self.character_ids(code_points("".join(texts))), lengths(texts)

    def normalise(self, texts: list[str]) -> list[str]:
        """Return texts as their ids spell them: folded, and stripped of unknown characters."""
        if self.alphabet is None or not (self.fold_case or self.unknown == "strip"):
            return texts
        ids, counts = self.spell(texts)
        if self.unknown != "strip" and (ids == UNKNOWN).any():
            return texts  # for `encode` to refuse
        ids, counts = without_unknown(ids, counts)
        points = code_points(self.alphabet.characters)[ids - (self.alphabet.blank == "first")]
        whole, edges = points.tobytes().decode("utf-32-le"), bounds(counts).tolist()
        return [whole[start:stop] for start, stop in pairwise(edges)]


def per_text(flags: Array, counts: Array) -> Array:
    """Count the set flags in each of several adjacent texts."""
    return np.diff(bounds(flags)[bounds(counts)])


def without_unknown(ids: Array, counts: Array) -> tuple[Array, Array]:
    known = ids != UNKNOWN
    return ids[known], per_text(known, counts)


def ctc_steps(ids: Array, counts: Array) -> Array:
    """Return the fewest time steps for each text: one a character, and a blank between equal neighbours."""
    repeats = np.r_[False, ids[1:] == ids[:-1], False]
    repeats[bounds(counts)] = False
    steps: Array = counts + per_text(repeats[: len(ids)], counts)
    return steps


def encode(labelling: Labelling, texts: list[str], width: int | None) -> tuple[Array, Array]:
    """Return normalised texts as a matrix of ids padded with the blank, and their lengths."""
    alphabet = labelling.alphabet
    assert alphabet is not None
    ids, counts = labelling.spell(texts)
    longest = int(counts.max())
    if (ids == UNKNOWN).any():
        for text in texts:
            alphabet.encode(text)
    if width is not None and longest > width:
        raise LabelError(f"{excerpt(max(texts, key=len))} is longer than max_label_length={width}")
    matrix = np.full((len(texts), width or max(longest, 1)), alphabet.blank_id, np.int32)
    matrix[np.arange(matrix.shape[1]) < counts[:, None]] = ids
    return matrix, counts.astype(np.int32)
