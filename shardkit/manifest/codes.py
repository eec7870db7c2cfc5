"""Charsets and lexicons: the files that turn a label's numbers into text."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardkit.alphabet import Alphabet
from shardkit.arrays import Array, code_points, take_spans
from shardkit.errors import Fault, ManifestError
from shardkit.manifest import lines
from shardkit.manifest.rows import Rows
from shardkit.storage import Location, Options, connect_parent
from shardkit.text import POINT_ZERO, excerpt

PLACEHOLDER = "\ufffd"  # keeps the id of an entry that is no character, such as <UNK>
_BLANK = re.compile(r"(?i)|blank|[<\[](?:ctc.?)?(?:blank|blk|null?|pad)[>\]]")
_TOKEN = re.compile(r"|<[^<>]+>|\[[^\[\]]+\]")
# In this copy of the Chinese set's charset a space stands for the blank. Elsewhere it is a character.
_SPACE_AS_BLANK = [" ", "\uff0c", "\u7684"]
_NUMBERS = re.compile(r"[0-9 ,\t]*+")
_END = -1


def _entries(location: Location, encoding: str, options: Options) -> tuple[str, str]:
    """Return a file's name, and its lines. Every line counts, blank or not."""
    folder, file = connect_parent(location, options)
    name = folder.locate(file)
    if (data := folder.get(file)) is None:
        raise ManifestError(f"{name}: no such file")
    text = lines.decode_whole(data, name, encoding, "--charset-encoding").replace("\r\n", "\n").rstrip("\n")
    if not text:
        raise ManifestError(f"{name} is empty. It needs one entry a line.")
    return name, text


def numbers_of(rows: Rows) -> tuple[Array, Array]:
    """Return all labels' numbers with `_END` after each label, and the row of each. Reject other labels."""
    if not _NUMBERS.fullmatch("".join(rows.labels)):
        for at, label in enumerate(rows.labels):
            rows.labels[at] = POINT_ZERO.sub("", label.strip("[] "))
            if not _NUMBERS.fullmatch(rows.labels[at]):
                rows.labels[at] = ""
                rows.reject(at, Fault.BAD_LABEL)
    numbers = np.fromstring(f" {_END} ".join([*rows.labels, ""]).replace(",", " "), np.int64, sep=" ")
    return numbers, np.flatnonzero(numbers == _END)


@dataclass(frozen=True)
class Charset:
    name: str
    characters: str
    first_id: int | None  # of the first character; None where neither the file nor the user says

    @classmethod
    def load(cls, location: Location, encoding: str, first_id: int | None, options: Options) -> "Charset":
        name, text = _entries(location, encoding, options)
        if text.startswith('{"characters"'):
            saved = Alphabet.load(location)
            return cls(name, saved.characters, int(saved.blank == "first"))
        entries = text.split("\n") if "\n" in text else list(text)
        if _BLANK.fullmatch(entries[0]) or entries[:3] == _SPACE_AS_BLANK:
            if first_id == 1:
                raise ManifestError(f"{name} starts with the blank, whose id is 0. Leave out --first-id 1.")
            entries, first_id, line = entries[1:], 1, 2
        else:
            line = 1
            if _BLANK.fullmatch(entries[-1]):
                entries, first_id = entries[:-1], first_id or 0
        for number, entry in enumerate(entries, line):
            if len(entry) != 1 and not _TOKEN.fullmatch(entry):
                raise ManifestError(
                    f"{name}, line {number}: {excerpt(entry)} is not one character. A charset has one a line and "
                    "nothing else. Give a file of whole words as --lexicon, or the right --charset-encoding."
                )
        return cls(name, "".join(entry if len(entry) == 1 else PLACEHOLDER for entry in entries), first_id)

    @cached_property
    def _points(self) -> Array:
        """Code points by id, with one more for all ids past the end."""
        return code_points(PLACEHOLDER * (self.first_id or 0) + self.characters + PLACEHOLDER)

    def decode(self, rows: Rows) -> None:
        if self.first_id is None:
            raise self._unsettled(rows)
        ids, ends = numbers_of(rows)
        if self.first_id and not ids.all():  # blanks at the end of a label are padding
            filled = np.flatnonzero(ids)
            is_padding = (ids == 0) & (ids[filled[filled.searchsorted(np.arange(len(ids)))]] == _END)
            ids = ids[~is_padding]
            ends = np.flatnonzero(ids == _END)
        points = self._points.take(ids, mode="clip")
        points[ends] = 0
        for at in np.unique(ends.searchsorted(np.flatnonzero(points == ord(PLACEHOLDER)))).tolist():
            rows.reject(at, Fault.UNKNOWN_ID)
        rows.labels = points.tobytes().decode("utf-32-le").split("\0")[:-1]

    def _unsettled(self, rows: Rows) -> ManifestError:
        readings = []
        for first_id in 0, 1:
            one = Rows([""], rows.good_labels()[:1] or [""], [0])
            replace(self, first_id=first_id).decode(one)
            readings.append(f"--first-id {first_id} if the first label is {excerpt(one.labels[0])}")
        return ManifestError(
            f"{self.name} has no line for the blank, so its first line could be id 0 or 1, and the wrong one "
            f"shifts every character. Give {', or '.join(readings)}."
        )


class Lexicon:
    """One label a line, numbered from 0 unless the user says 1."""

    def __init__(self, location: Location, encoding: str, first_id: int | None, options: Options) -> None:
        self.name, text = _entries(location, encoding, options)
        self._first_id, self._text = first_id, f"\n{text}\n".encode()
        self._edges = np.flatnonzero(np.frombuffer(self._text, np.uint8) == ord("\n")) + 1
        self._count = len(self._edges) - 1
        self._least, self._greatest = self._count, 0

    def decode(self, rows: Rows) -> None:
        numbers, ends = numbers_of(rows)
        is_one = np.diff(ends, prepend=-1) == 2
        numbers = numbers[ends - 1]
        self._least = int(numbers[is_one].min(initial=self._least))
        self._greatest = int(numbers[is_one].max(initial=self._greatest))
        numbers -= self._first_id or 0
        is_known = is_one & (numbers >= 0) & (numbers < self._count)
        for at in np.flatnonzero(~is_known).tolist():
            rows.reject(at, Fault.UNKNOWN_ID if is_one[at] else Fault.BAD_LABEL)
        numbers[~is_known] = 0
        rows.labels = take_spans(self._text, self._edges[numbers], self._edges[numbers + 1]).decode().split("\n")[:-1]

    def cross_check(self, rows: Rows, manifest: str) -> None:
        """An MJSynth name has the cased word and its number, which tells a wrong lexicon."""
        own = Rows(rows.paths, [path[path.rfind("_") + 1 : path.rfind(".")] for path in rows.paths], rows.lines)
        self.decode(own)
        for at, (word, listed) in enumerate(zip(rows.labels, own.labels, strict=True)):
            if at not in rows.faults and (at in own.faults or word.lower() != listed.lower()):
                raise ManifestError(
                    f"{manifest}, line {rows.lines[at]}: the name has {excerpt(word)}, and {self.name} has "
                    f"{'nothing' if at in own.faults else excerpt(listed)} for its number. Leave out --lexicon to "
                    "take the word from the name, or give --dialect space to go by this lexicon."
                )

    def conclude(self) -> None:
        if self._first_id is None and self._least > 0 and self._greatest == self._count:
            raise ManifestError(
                f"{self.name} has {self._count:,} lines, and the labels run from {self._least:,} to "
                f"{self._greatest:,}. Give --first-id 1 if its first line is number 1, or --first-id 0."
            )
