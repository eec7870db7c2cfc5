"""What a manifest's labels are, from the evidence of all its rows."""

import re

import numpy as np

from shardkit.errors import Fault, ManifestError
from shardkit.manifest.dialects import IMAGE_PATH
from shardkit.manifest.rows import Rows
from shardkit.text import counted, excerpt

_NUMBER = r"-?[0-9]++(?:\.0++)?"
_NUMBERS = re.compile(rf"\0 *+{_NUMBER}(?:[ ,]++{_NUMBER})*+ *+(?=\0)")
_LEADING_ZERO = re.compile(r"\0 *0[0-9]")
_ANY_NUMBER = re.compile(r"[-+]?[0-9][0-9., ]*")
_AS_FLOAT = re.compile(r"^([0-9]+)\.0+$")
# In quotes for the sake of a comma or of a doubled quote, as a spreadsheet saves a cell.
_QUOTED = re.compile(r'\0("[^",\0]*+(?:,|"")(?:[^"\0]++|"")*+")(?=\0)')
_CLASS_ID = re.compile(r"[0-9]{1,9}")


class Census:
    """Watches labels go by: their characters or class names, and whether they could be ids."""

    def __init__(self, name: str, kind: str | None) -> None:
        self._name, self._kind = name, kind
        self._seen = np.zeros(0x110000, bool)
        self._rows = self._numbers = self._empty = self._spaced = 0
        self._has_leading_zero = False
        self._example = ""
        self.classes: set[str] = set()

    def take(self, rows: Rows) -> None:
        """Count a block's labels, and mark those that cannot be of the given kind."""
        if self._kind in ("class", "class-names"):
            rows.labels = [label.strip() for label in rows.labels]
            if self._kind == "class" and ".0" in "".join(rows.labels):  # ids as pandas writes them
                rows.labels = [_AS_FLOAT.sub(r"\1", label) for label in rows.labels]
            for at, label in enumerate(rows.labels):
                if not label:
                    rows.faults.setdefault(at, Fault.BAD_LABEL)
            self.classes.update(rows.good_labels())
            return
        labels = rows.good_labels()
        joined = "\0" + "\0".join(labels) + "\0"
        self._seen[np.frombuffer(joined.encode("utf-32-le"), "<u4")] = True
        self._empty += labels.count("")
        self._spaced += joined.count("\0 ") + joined.count(" \0")
        if self._kind is None and labels:
            if not self._rows:
                first = rows.labels.index(labels[0])
                self._example = f"line {rows.lines[first]}: {excerpt(labels[0])}"
                self._refuse_structures(labels[:200])
            if quoted := _QUOTED.search(joined):
                raise ManifestError(
                    f"{self._name}, line {rows.lines[rows.labels.index(quoted[1])]}: {excerpt(quoted[1])} looks quoted "
                    "by a spreadsheet. Save it without such quotes or, if the images show them, give --labels text."
                )
            if not self._has_leading_zero:
                numbers = _NUMBERS.findall(joined)
                self._numbers += len(numbers)
                self._has_leading_zero = bool(_LEADING_ZERO.search("".join(numbers)))
        self._rows += len(labels)

    def _refuse_structures(self, labels: list[str]) -> None:
        for what, found in (
            (
                "names of image files, such as masks",
                [IMAGE_PATH.search(label) for label in labels if "://" not in label],
            ),
            ("JSON, as in a detection file", [label.lstrip().startswith(("[{", '{"')) for label in labels]),
        ):
            if 2 * sum(map(bool, found)) > len(labels):
                raise ManifestError(
                    f"{self._name}, {self._example}: the labels look like {what}. "
                    "If they really are the text in the images, give --labels text."
                )

    def conclude(self) -> list[str]:
        """Refuse labels that could be ids. Return remarks for the user."""
        if self._kind is None and not self._has_leading_zero and self._numbers > 0.9 * (self._rows - self._empty) > 0:
            raise ManifestError(
                f"{self._name}, {self._example}: the labels are numbers, which could be ids or the text in the images. "
                "Give --labels text if the images show these digits, or --labels class if they are class ids."
            )
        remarks = [f"{counted(self._empty, 'empty label')}, kept as such"] if self._empty else []
        if self._spaced:
            remarks.append(f"{counted(self._spaced, 'space')} at the start or end of a label, kept as typed")
        return remarks

    @property
    def characters(self) -> set[str]:
        return set(map(chr, np.flatnonzero(self._seen).tolist())) - {"\0"}


def are_class_ids(classes: set[str]) -> bool:
    """Say whether class labels are ids, which are kept, or names, which get numbered."""
    names = [label for label in classes if not _CLASS_ID.fullmatch(label)]
    if names and (len(names) < len(classes) / 2 or all(map(_ANY_NUMBER.fullmatch, names))):
        raise ManifestError(
            f"the class labels look like ids, but {excerpt(min(names))} is not a whole number from 0 to 999,999,999. "
            "Mend the rows that have it or, if the classes are all names, give --labels class-names."
        )
    return not names
