"""What a manifest's labels are, from the options and the evidence of all its rows."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardkit.arrays import code_points
from shardkit.errors import Fault, ManifestError, UsageError
from shardkit.manifest.codes import Charset, Lexicon
from shardkit.manifest.columns import NOT_CROPS
from shardkit.manifest.rows import Listing, Rows
from shardkit.options import Parsing
from shardkit.storage import Options
from shardkit.text import IMAGE_NAME, counted, excerpt

_NUMBER = r"-?[0-9]++(?:\.0++)?"
_NUMBERS = re.compile(rf"\0[ \[]*+{_NUMBER}(?:[ ,]++{_NUMBER})*+[ \]]*+(?=\0)")
_LEADING_ZERO = re.compile(r"\0 *0[0-9]")
_ANY_NUMBER = re.compile(r"[-+]?[0-9][0-9., ]*")
_AS_FLOAT = re.compile(r"^([0-9]+)\.0+$")
CLASS_ID = re.compile(r"[0-9]{1,9}")
_IDS = re.compile(r"\[?[0-9]++[ ,]++[0-9][0-9 ,\]]*+")
_SAMPLE = 200


class Codes(NamedTuple):
    """What the labels of all manifests of a run share."""

    charset: Charset | None = None
    allowed: str | None = None  # the characters of a closed alphabet
    encoding: str = "utf-8"  # of a lexicon
    first_id: int | None = None
    minds_numbers: bool = True  # refuses those that could be ids


def _most(labels: list[str], test: Callable[[str], object]) -> bool:
    return 2 * sum(map(bool, map(test, labels))) > len(labels)


class Census:
    """Turns labels into their stored form, and notes their characters or classes, and whether they could be ids."""

    def __init__(self, name: str, listing: Listing, parsing: Parsing, codes: Codes, options: Options) -> None:
        self._name, self._listing, self._parsing, self._codes = name, listing, parsing, codes
        self.kind = parsing.labels
        self._lexicon = None
        if parsing.lexicon is not None and self.kind in (None, "lexicon"):
            self.kind, self._lexicon = "lexicon", Lexicon(parsing.lexicon, codes.encoding, codes.first_id, options)
        if self.kind == "lexicon" and not self._lexicon:
            raise UsageError("--labels lexicon needs --lexicon FILE")
        if self.kind == "char-ids" and not codes.charset:
            raise UsageError("--labels char-ids needs --charset FILE")
        self._seen = np.zeros(0x110000, bool)
        self._allowed = None
        if codes.allowed is not None:
            self._allowed = np.zeros_like(self._seen)
            self._allowed[code_points(codes.allowed + "\0")] = True
        self._rows = self._numbers = self._empty = self._spaced = 0
        self._could_be_ids = False
        self._example = ""
        self.classes: set[str] = set()

    @property
    def stored(self) -> str:
        """The kind of label in the dataset."""
        return {"class": "class", "class-names": "class", "mask": "mask"}.get(self.kind or "", "text")

    def settle(self, rows: Rows, are_masks: Callable[[Rows], bool]) -> None:
        """Choose the kind from the first good rows, unless it is given."""
        labels = [label for label in rows.good_labels()[:_SAMPLE] if label]
        if self.kind:
            return
        self.kind = self._listing.labels
        if labels:
            self._example = f"{self._listing.unit} {rows.lines[rows.labels.index(labels[0])]}: {excerpt(labels[0])}"
        if (charset := self._codes.charset) and self._listing.dialect != "dataset" and _most(labels, _IDS.fullmatch):
            if set(labels[0]) <= set(charset.characters):
                raise ManifestError(
                    f"{self._name}, {self._example}: the charset has these digits and separators, so the labels "
                    "could be ids or text. Give --labels char-ids or --labels text."
                )
            self.kind = "char-ids"
        elif self.kind:
            return
        elif _most(labels, lambda label: label.lstrip().startswith(("[{", '{"'))):
            raise ManifestError(
                f"{self._name}, {self._example}: the labels are JSON, as in a detection file. {NOT_CROPS} "
                "To store that JSON as it is, give --labels text."
            )
        elif _most(labels, lambda label: IMAGE_NAME.search(label.strip())):
            if not are_masks(rows):
                raise ManifestError(
                    f"{self._name}, {self._example}: the labels look like masks, but those files are missing. "
                    "If they really are the text in the images, give --labels text."
                )
            self.kind = "mask"
        else:
            self.kind, self._could_be_ids = "text", self._codes.minds_numbers

    def take(self, rows: Rows) -> None:
        """Mark the labels of a block that cannot be of their kind, and count the others."""
        if self._parsing.strip_labels or self.stored != "text":
            rows.labels = list(map(str.strip, rows.labels))
        if self.stored != "text":
            self._take_names(rows)
            return
        if self.kind == "none":
            rows.labels = [""] * len(rows)
        elif self._lexicon and self._listing.dialect == "mjsynth":
            self._lexicon.cross_check(rows, self._name)
        elif self._lexicon:
            self._lexicon.decode(rows)
        elif self.kind == "char-ids" and self._codes.charset:
            self._codes.charset.decode(rows)
        self._take_text(rows)

    def _take_names(self, rows: Rows) -> None:
        if self.kind == "class" and ".0" in "".join(rows.labels):  # ids as pandas writes them
            rows.labels = [_AS_FLOAT.sub(r"\1", label) for label in rows.labels]
        for at, label in enumerate(rows.labels) if "" in rows.labels else ():
            if not label:
                rows.reject(at, Fault.BAD_LABEL)
        if self.stored == "class":
            self.classes.update(rows.good_labels())

    def _take_text(self, rows: Rows) -> None:
        labels = rows.good_labels()
        joined = "\0" + "\0".join(labels) + "\0"
        points = np.frombuffer(joined.encode(), np.uint8) if joined.isascii() else code_points(joined)
        if self._allowed is not None and not self._allowed.take(points).all():
            points = code_points("\0".join(rows.labels))
            for at in np.unique(np.cumsum(points == 0)[~self._allowed[points]]).tolist():
                rows.reject(at, Fault.UNKNOWN_CHARACTER)
            return self._take_text(rows)
        self._seen.put(points, True)
        self._rows += len(labels)
        self._empty += labels.count("")
        if " " in joined:
            self._spaced += joined.count("\0 ") + joined.count(" \0")
        if self._could_be_ids:
            numbers = _NUMBERS.findall(joined)
            self._numbers += len(numbers)
            self._could_be_ids = not _LEADING_ZERO.search("".join(numbers))
        return None

    def conclude(self, has_lexicon: Callable[[], bool]) -> list[str]:
        """Refuse labels that could be ids. Return remarks for the user."""
        if self._lexicon:
            self._lexicon.conclude()
        if self._could_be_ids and self._numbers > 0.9 * (self._rows - self._empty) > 0:
            lexicon = "the lexicon.txt beside it" if has_lexicon() else "a list of words"
            raise ManifestError(
                f"{self._name}, {self._example}: the labels are numbers, which could be ids or the text in the images. "
                "Give --labels text if the images show these digits, --labels class if they are class ids, "
                f"--lexicon FILE if they are lines of {lexicon}, "
                "or --labels char-ids --charset FILE if they are characters."
            )
        remarks = [f"{counted(self._empty, 'empty label')}, kept as such"] if self._empty else []
        if self._spaced:
            spaces = counted(self._spaced, "space")
            remarks.append(f"{spaces} at the start or end of a label, kept as typed; --strip-labels removes them")
        return remarks

    @property
    def characters(self) -> set[str]:
        return set(map(chr, np.flatnonzero(self._seen).tolist())) - {"\0"}


def are_class_ids(classes: set[str]) -> bool:
    """Say whether class labels are ids, which are kept, or names, which get numbered."""
    names = [label for label in classes if not CLASS_ID.fullmatch(label)]
    if names and (len(names) < len(classes) / 2 or all(map(_ANY_NUMBER.fullmatch, names))):
        raise ManifestError(
            f"the class labels look like ids, but {excerpt(min(names))} is not a whole number from 0 to 999,999,999. "
            "Mend the rows that have it or, if the classes are all names, give --labels class-names."
        )
    return not names
