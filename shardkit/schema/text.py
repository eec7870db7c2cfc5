"""The field type `text`: any characters, which an alphabet turns into the ids that CTC learns."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, Self

import numpy as np

from shardkit.alphabet import Alphabet
from shardkit.errors import Fault, LabelError, UsageError
from shardkit.runtime.arrays import Array, bounds, code_points, frequencies, lengths, padded
from shardkit.runtime.display import counted, excerpt
from shardkit.schema.block import Block
from shardkit.schema.field import Batch, Feature, Field, LabelLimits, LabelStats, Spec, TextOptions, with_new_ids
from shardkit.schema.sidecar import Sidecar
from shardkit.schema.spelling import Form, Speller, normalised_characters

_UNKNOWN, _NOT_LOOKED_UP = -1, -2  # in place of an id
_SHOWN = 200


def _cases(character: str) -> list[str]:
    return [other for other in (character.lower(), character.upper(), character) if len(other) == 1]


@lru_cache(maxsize=8)
def _id_table(alphabet: Alphabet, fold_case: bool) -> Array:
    """Ids by code point, which `_ids` fills in as it meets characters."""
    return np.full(0x110000, _NOT_LOOKED_UP, np.int32)


def _ids(points: Array, alphabet: Alphabet, fold_case: bool = False) -> Array:
    table = _id_table(alphabet, fold_case)
    ids: Array = table.take(points)
    if ids.min(initial=0) == _NOT_LOOKED_UP:
        for point in frequencies(points[ids == _NOT_LOOKED_UP]):
            spellings = _cases(chr(point)) if fold_case else [chr(point)]
            table[point] = next((alphabet.ids[one] for one in spellings if one in alphabet), _UNKNOWN)
        ids = table.take(points)
    return ids


def _per_text(flags: Array, counts: Array) -> Array:
    """Count the set flags in each of several adjacent texts, which have `counts` characters."""
    return np.diff(bounds(flags)[bounds(counts)])


def _without_unknown(ids: Array, counts: Array) -> tuple[Array, Array]:
    is_known = ids != _UNKNOWN
    return ids[is_known], _per_text(is_known, counts)


def _ctc_steps(ids: Array, counts: Array) -> Array:
    """Return the fewest time steps for each text: one a character, and a blank between equal neighbours."""
    repeats = np.r_[False, ids[1:] == ids[:-1], False]
    repeats[bounds(counts)] = False
    steps: Array = counts + _per_text(repeats[: len(ids)], counts)
    return steps


@dataclass(frozen=True)
class TextField(Field):
    type_name = "text"
    counted_noun = "characters"

    characters: str = ""  # in the order of their ids
    blank: str = "first"
    is_closed: bool = False  # the characters are a given charset, and a row with any other is rejected
    # The options of `shardkit.open`:
    given_alphabet: Alphabet | None = None
    fold_case: bool = False
    normalize: Form | None = None
    unknown: str = "error"

    @classmethod
    def column_type(cls) -> type[Field]:
        from shardkit.schema.text_columns import TextColumn

        return TextColumn

    @classmethod
    def from_index(cls, keys: Mapping[str, Any]) -> Self:
        characters = "".join(keys["alphabet"])
        return cls(characters=characters, blank=keys.get("blank", "first"), is_closed=keys.get("is_closed", False))

    def to_index(self) -> dict[str, Any]:
        return {"alphabet": list(self.characters), "blank": self.blank, "is_closed": self.is_closed}

    @cached_property
    def alphabet(self) -> Alphabet:
        if self.given_alphabet is not None:
            return self.given_alphabet
        characters = normalised_characters(self.characters, self.normalize) if self.normalize else self.characters
        if self.fold_case:
            return Alphabet(dict.fromkeys(_cases(character)[0] for character in characters), self.blank)
        return Alphabet(characters, self.blank)

    def parse(self, block: Block, stats: LabelStats) -> None:
        texts = block.good().cells[self.name]
        whole = "".join(texts)
        points = np.frombuffer(whole.encode(), np.uint8) if whole.isascii() else code_points(whole)
        new_points = list(frequencies(points[~stats.has_character.take(points)]))
        new = set(map(chr, new_points))
        if self.is_closed and (unknown := new.difference(self.characters)):
            has_unknown = [not unknown.isdisjoint(text) for text in block.cells[self.name]]
            block.reject(np.array(has_unknown), Fault.UNKNOWN_CHARACTER)
            self.parse(block, stats)
            return
        stats.values |= new
        stats.has_character[new_points] = True
        stats.empty += texts.count("")
        if " " in whole:
            framed = "\0".join(["", *texts, ""])  # two searches take a fifth of the time of a loop
            stats.outer_spaces += framed.count("\0 ") + framed.count(" \0")

    def needing_ids(self, cells: list[str]) -> set[str]:
        return set("".join(cells))

    def grown(self, values: set[str]) -> Self:
        characters = "".join(with_new_ids(self.characters, values))
        if self.blank == "last" and characters != self.characters:
            raise UsageError("this charset has the blank last, so a new character would change its id; it cannot grow")
        return replace(self, characters=characters)

    def features(self, block: Block) -> dict[str, Feature]:
        return {"image/text": Feature(block.encoded(self.name))}

    def member(self, block: Block) -> tuple[str, list[bytes]]:
        return "txt", block.encoded(self.name)

    def opened(self, place: str, options: TextOptions) -> Self:
        alphabet, fold_case, normalize, unknown = options
        return replace(self, given_alphabet=alphabet, fold_case=fold_case, normalize=normalize, unknown=unknown)

    @classmethod
    def unified(cls, mixed: list[Self]) -> list[Self]:
        given = {one.given_alphabet for one in mixed} - {None}
        if len(given) > 1:
            raise UsageError("the datasets were opened with different alphabets; a mix needs one for all")
        first = mixed[0].alphabet
        others = dict.fromkeys(new for one in mixed for new in one.alphabet.characters if new not in first)
        alphabet = given.pop() if given else Alphabet([*first.characters, *others], first.blank)
        return [replace(one, given_alphabet=alphabet) for one in mixed]

    @cached_property
    def _knows_all(self) -> bool:
        """Whether the alphabet has an id for every stored character, as it stands."""
        return not self.normalize and _UNKNOWN not in _ids(code_points(self.characters), self.alphabet, self.fold_case)

    @cached_property
    def _speller(self) -> Speller:
        known = set(self.alphabet.characters)
        return Speller(known.union(*map(_cases, known)) if self.fold_case else known)

    def _respelled(self, texts: list[str]) -> list[str]:
        """Apply `normalize`. A letter that the alphabet lacks is then spelled in a way that it has, if there is one."""
        if self.normalize:
            texts = [unicodedata.normalize(self.normalize, text) for text in texts]
        return self._speller.spell(texts)

    def usable(self, sidecar: Sidecar, limits: LabelLimits) -> Array | None:
        if self._knows_all and not limits.time_steps and not limits.max_length:
            return None
        points, counts = sidecar.cells(self.name).characters()
        ids = _ids(points, self.alphabet, self.fold_case)
        if points.max(initial=0) > 0x7F and (self.normalize or _UNKNOWN in ids):
            stored = sidecar.cells(self.name).tolist()
            if (texts := self._respelled(stored)) != stored:
                points, counts = code_points("".join(texts)), lengths(texts)
                ids = _ids(points, self.alphabet, self.fold_case)
        is_skipped = is_emptied = np.zeros(len(counts), bool)
        if (is_unknown := ids == _UNKNOWN).any():
            has_unknown = _per_text(is_unknown, counts) > 0
            if self.unknown == "error":
                text, path = (sidecar.cells(name)[int(has_unknown.argmax())] for name in (self.name, "path"))
                raise LabelError(
                    f"{chr(points[is_unknown.argmax()])!r} in {excerpt(text)} is not in the alphabet "
                    f"(the label of {excerpt(path)}). "
                    "Open the dataset with unknown='strip' or 'skip', or with fold_case=True."
                )
            if self.unknown == "skip":
                is_skipped = has_unknown
            else:
                limits.stripped.update({chr(point): times for point, times in frequencies(points[is_unknown]).items()})
            ids, counts = _without_unknown(ids, counts)
            is_emptied = has_unknown & (counts == 0) & ~is_skipped
        is_too_long = counts > (limits.max_length or np.inf)
        if limits.time_steps:
            is_too_long |= _ctc_steps(ids, counts) > limits.time_steps(sidecar)
        reasons = {"unknown": is_skipped, "empty": is_emptied, "too_long": is_too_long & ~is_skipped & ~is_emptied}
        limits.left_out += Counter({reason: int(flags.sum()) for reason, flags in reasons.items()})
        return np.flatnonzero(~is_skipped & ~is_emptied & ~is_too_long)

    def specs(self, image: Spec, max_length: int | None) -> dict[str, Spec]:
        label = Spec(np.int32, (max_length,), length_name="label_length", padding=self.alphabet.blank_id)
        return {"text": Spec(np.object_), "label": label, "label_length": Spec(np.int32)}

    def normalise(self, cells: list[str]) -> list[str]:
        """Return texts as their ids spell them: respelled, folded, and stripped of unknown characters."""
        if not self._knows_all:
            cells = self._respelled(cells)
        if not self.fold_case and self.unknown != "strip":
            return cells
        ids = _ids(code_points("".join(cells)), self.alphabet, self.fold_case)
        if self.unknown != "strip" and _UNKNOWN in ids:
            return cells  # for `collate` to refuse
        ids, counts = _without_unknown(ids, lengths(cells))
        whole = code_points(self.alphabet.characters)[ids - self.alphabet.first_id].tobytes().decode("utf-32-le")
        return [whole[start:stop] for start, stop in pairwise(bounds(counts).tolist())]

    def collate(self, cells: list[str], max_length: int | None) -> Batch:
        ids, counts = _ids(code_points("".join(cells)), self.alphabet), lengths(cells)
        if _UNKNOWN in ids:
            for text in cells:
                self.alphabet.encode(text)  # which names the character
        if max_length and counts.max() > max_length:
            raise LabelError(f"{excerpt(max(cells, key=len))} is longer than max_label_length={max_length}")
        matrix = padded(ids, counts, max_length or int(counts.max(initial=1)), self.alphabet.blank_id, np.int32)
        return {"text": cells, "label": matrix, "label_length": counts.astype(np.int32)}

    def trim(self, batch: Batch) -> None:
        if "label" in batch:
            if "label_length" in batch:
                longest = batch["label_length"].max()
            else:
                longest = np.count_nonzero((batch["label"] != self.alphabet.blank_id).any(axis=0))
            batch["label"] = batch["label"][:, : longest or 1].copy()

    def count(self, sidecar: Sidecar) -> Mapping[str, int]:
        points, _ = sidecar.cells(self.name).characters()
        return {chr(point): times for point, times in frequencies(points).items()}

    def in_order(self, values: Iterable[str]) -> Iterable[str]:
        return sorted(values)

    def lengths(self, sidecar: Sidecar) -> Array:
        return sidecar.cells(self.name).characters()[1]

    def overview(self) -> list[str]:
        listed = excerpt(self.characters, _SHOWN)
        return [f"Alphabet: {counted(len(self.characters), 'character')} and the blank: {listed}"]

    def without_ids(self, sidecar: Sidecar) -> set[str]:
        return set(self.count(sidecar)).difference(self.characters)
