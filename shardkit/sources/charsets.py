"""Charsets and lexicons: the files that turn a label's numbers into text."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardkit.errors import Fault, ManifestError, OutputError
from shardkit.runtime.arrays import Array, code_points, take_spans
from shardkit.runtime.display import excerpt
from shardkit.schema.block import Block
from shardkit.schema.field import Field
from shardkit.schema.text import TextField
from shardkit.sources.charset_files import charset_entries, lexicon_entries, read_text
from shardkit.sources.readers.patterns import POINT_ZERO
from shardkit.sources.separators import SPACE_TOKEN
from shardkit.storage import Location, StorageOptions

PLACEHOLDER = "\ufffd"  # keeps the id of an entry that is no character, such as <UNK>
_BLANK = re.compile(r"(?i)|blank|[<\[](?:(?:ctc.?)?(?:blank|blk|null?|pad)|ctc)[>\]]")
_TOKEN = re.compile(r"|<[^<>]+>|\[[^\[\]]+\]")
# In this copy of the Chinese set's charset a space stands for the blank. Elsewhere it is a character.
_SPACE_AS_BLANK = [" ", "\uff0c", "\u7684"]
_NUMBERS = re.compile(r"[0-9 ,\t]*+")
_MINUS_ONES = re.compile(r"(?:[ ,]++-1)++$")  # padding, as TensorFlow has it
_END = -1


def _first_id(name: str, own: int | None, given: int | None) -> int | None:
    if own is not None and given not in (None, own):
        raise ManifestError(f"{name} has its own ids, which start at {own}. Leave out --first-id {given}.")
    return given if own is None else own


def _is_blank(entry: str | None) -> bool:
    return entry is not None and _BLANK.fullmatch(entry) is not None


def _character(name: str, number: int, entry: str | None) -> str:
    if entry is None:
        return PLACEHOLDER
    if len(entry) == 1 and entry != "\0" and not "\ud800" <= entry <= "\udfff":
        return entry
    if _TOKEN.fullmatch(entry):
        return " " if SPACE_TOKEN.fullmatch(entry) else PLACEHOLDER
    advice = "Give a file of whole words as --lexicon." if entry.isascii() and entry.isalpha() else ""
    if not entry.isascii():
        advice = "If the file has something else there, give the right --charset-encoding."
    raise ManifestError(
        f"{name}, line {number}: {excerpt(entry)} is not one character. A charset has one a line, alone or with "
        f"its id. {advice}".rstrip()
    )


def _numbers_of(block: Block) -> tuple[Array, Array]:
    """Return all labels' numbers with `_END` after each label, and the row of each. Reject other labels."""
    if not _NUMBERS.fullmatch("".join(block.labels)):
        for at, label in enumerate(block.labels):
            block.labels[at] = _MINUS_ONES.sub("", POINT_ZERO.sub("", label.strip("[] ")))
            if not _NUMBERS.fullmatch(block.labels[at]):
                block.labels[at] = ""
                block.reject(at, Fault.BAD_LABEL)
    numbers = np.fromstring(f" {_END} ".join([*block.labels, ""]).replace(",", " "), np.int64, sep=" ")
    return numbers, np.flatnonzero(numbers == _END)


@dataclass(frozen=True)
class Charset:
    name: str
    characters: str
    first_id: int | None  # of the first character; None where neither the file nor the user says
    padding: tuple[int, ...] = ()  # the ids of entries such as <pad> and <blank>

    @classmethod
    def load(cls, location: Location, encoding: str, first_id: int | None, options: StorageOptions) -> Charset:
        name, text = read_text(location, encoding, options)
        entries, own_first = charset_entries(name, text)
        starts_with_blank = own_first != 1 and (_is_blank(entries[0]) or entries[:3] == _SPACE_AS_BLANK)
        first_id = _first_id(name, 0 if starts_with_blank else own_first, first_id)
        ends_with_blank = _is_blank(entries[-1]) and not starts_with_blank
        if ends_with_blank:
            first_id = first_id or 0
        padding = tuple(number for number, entry in enumerate(entries, first_id or 0) if entry and _is_blank(entry))
        characters = "".join(
            PLACEHOLDER if _is_blank(entry) else _character(name, number, entry)
            for number, entry in enumerate(entries, 1)
        )
        if starts_with_blank:
            return cls(name, characters[1:], 1, padding)
        return cls(name, characters[:-1] if ends_with_blank else characters, first_id, padding)

    @cached_property
    def _points(self) -> Array:
        """Code points by id, with one more for all ids past the end."""
        return code_points(PLACEHOLDER * (self.first_id or 0) + self.characters + PLACEHOLDER)

    def field(self, stored: Field | None) -> Field:
        """Return a field with this charset's ids, which must agree with those that are stored."""
        blank = "last" if self.first_id == 0 else "first"
        stored = stored or TextField(characters=self.characters, blank=blank)
        if not isinstance(stored, TextField):
            raise OutputError(
                f"--charset is for text, and the dataset is labelled with {stored.description}. Leave it out."
            )
        if stored.blank == blank:
            shorter, longer = sorted([stored.characters, self.characters], key=len)
            if shorter == longer or (blank == "first" and longer.startswith(shorter)):
                return replace(stored, characters=longer, is_closed=True)
        raise OutputError(
            f"{self.name} numbers characters otherwise than the dataset does, and an id never changes. "
            "Give the charset that the dataset was written with, or write to another folder."
        )

    def decode(self, block: Block) -> None:
        if self.first_id is None:
            raise self._unsettled(block)
        ids, ends = _numbers_of(block)
        is_blank = np.zeros(len(ids), bool)
        for blank in {*self.padding, 0} if self.first_id else self.padding:
            is_blank |= ids == blank
        if is_blank.any():  # blanks at the end of a label are padding
            filled = np.flatnonzero(~is_blank)
            is_padding = is_blank & (ids[filled[filled.searchsorted(np.arange(len(ids)))]] == _END)
            ids = ids[~is_padding]
            ends = np.flatnonzero(ids == _END)
        points = self._points.take(ids, mode="clip")
        points[ends] = 0
        block.reject(ends.searchsorted(np.flatnonzero(points == ord(PLACEHOLDER))), Fault.UNKNOWN_ID)
        block.labels[:] = points.tobytes().decode("utf-32-le").split("\0")[:-1]

    def _unsettled(self, block: Block) -> ManifestError:
        readings = []
        for first_id in 0, 1:
            one = Block.of([""], block.good().labels[:1] or [""], [0])
            replace(self, first_id=first_id).decode(one)
            readings.append(f"--first-id {first_id} if the first label is {excerpt(one.labels[0])}")
        return ManifestError(
            f"{self.name} has no line for the blank, so its first line could be id 0 or 1, and the wrong one "
            f"shifts every character. Give {', or '.join(readings)}."
        )


class Lexicon:
    """One label a line, numbered from 0 unless the user says 1."""

    def __init__(self, location: Location, encoding: str, first_id: int | None, options: StorageOptions) -> None:
        self.name, text = read_text(location, encoding, options)
        text, own_first = lexicon_entries(self.name, text)
        self._first_id, self._text = _first_id(self.name, own_first, first_id), f"\n{text}\n".encode()
        self._edges = np.flatnonzero(np.frombuffer(self._text, np.uint8) == ord("\n")) + 1
        self._count = len(self._edges) - 1
        self._least, self._greatest = self._count, 0

    def decode(self, block: Block) -> None:
        numbers, ends = _numbers_of(block)
        is_one = np.diff(ends, prepend=-1) == 2
        numbers = numbers[ends - 1]
        self._least = int(numbers[is_one].min(initial=self._least))
        self._greatest = int(numbers[is_one].max(initial=self._greatest))
        numbers -= self._first_id or 0
        is_known = is_one & (numbers >= 0) & (numbers < self._count)
        block.reject(~is_one, Fault.BAD_LABEL)
        block.reject(~is_known, Fault.UNKNOWN_ID)
        numbers[~is_known] = 0
        words = take_spans(self._text, self._edges[numbers], self._edges[numbers + 1])
        block.labels[:] = words.decode().split("\n")[:-1]

    def cross_check(self, block: Block, manifest: str) -> None:
        """An MJSynth name has the cased word and its number, which tells a wrong lexicon."""
        good = block.good()
        listed = Block.of(good.paths, [path[path.rfind("_") + 1 : path.rfind(".")] for path in good.paths], good.lines)
        self.decode(listed)
        rows = zip(good.lines.tolist(), good.labels, listed.labels, listed.faults.tolist(), strict=True)
        for line, word, listed_word, fault in rows:
            if fault or word.lower() != listed_word.lower():
                raise ManifestError(
                    f"{manifest}, line {line}: the name has {excerpt(word)}, and {self.name} has "
                    f"{'nothing' if fault else excerpt(listed_word)} for its number. Leave out --lexicon to "
                    "take the word from the name, or give --dialect space to go by this lexicon."
                )

    def conclude(self) -> None:
        if self._first_id is None and self._least > 0 and self._greatest == self._count:
            raise ManifestError(
                f"{self.name} has {self._count:,} lines, and the labels run from {self._least:,} to "
                f"{self._greatest:,}. Give --first-id 1 if its first line is number 1, or --first-id 0."
            )
