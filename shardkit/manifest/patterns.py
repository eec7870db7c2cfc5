"""Dialects with one row a line, each of which is a regular expression."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from shardkit.errors import Fault
from shardkit.manifest.lines import BLANK, Block
from shardkit.manifest.rows import Rows
from shardkit.text import IMAGE_EXTENSION, POINT_ZERO

# Up to the first image extension that a space follows, so that paths may hold spaces.
_SPACED_PATH = rf"(?:[^.\n]*+\.)*?[^.\n]*+{IMAGE_EXTENSION}(?:\?[^ \n]*+)?|[^ \t\n]++"
_SCRIPTS = "Arabic|Latin|Chinese|Japanese|Korean|Bangla|Hindi|Symbols|Mixed|None"
_NUMBER = r"-?[0-9]++(?:\.[0-9]++)?"
_ESCAPE = re.compile(r'\\(["\\])')


@dataclass(frozen=True)
class Pattern:
    description: str
    line: str  # a whole one, with the groups `path` and `label`
    labels: str | None = None  # their kind, where the dialect says it
    finish: Callable[[Rows], Rows] = lambda rows: rows
    is_plausible: Callable[[Rows], bool] = lambda rows: True
    comment: str = "\n"  # what a line that is no row starts with

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(rf"(?:{self.line}|(?P<misfit>[^\n]*+))\n")

    def parse(self, block: Block) -> Rows:
        """Split a block into columns in one pass of the regex engine. Blank lines are no rows."""
        pieces = self._regex.split(block.text)
        paths, labels, misfits = (
            pieces[self._regex.groupindex[name] :: self._regex.groups + 1] for name in ("path", "label", "misfit")
        )
        rows = Rows(paths, labels, range(block.line, block.line + len(paths)))
        if len(paths) != block.size:  # a quoted cell has line breaks
            breaks = (found[0].count("\n") for found in self._regex.finditer(block.text))
            rows.lines = list(accumulate(breaks, initial=block.line))[:-1]
        if misfits.count(None) < len(misfits):
            kept = [
                at
                for at, misfit in enumerate(misfits)
                if misfit is None or (misfit.strip(BLANK) and not misfit.startswith(self.comment))
            ]
            rows = Rows(
                [misfits[at] or paths[at] for at in kept],
                [labels[at] or "" for at in kept],
                [rows.lines[at] for at in kept],
                {position: Fault.BAD_ROW for position, at in enumerate(kept) if misfits[at]},
            )
        return self.finish(rows)


def _is_lexicon_list(rows: Rows) -> bool:
    """In MJSynth, word and number go together one to one. `7_crop_2260.jpg 2260` only looks like it."""
    pairs = {
        (label.lower(), path.rpartition("_")[2])
        for at, (path, label) in enumerate(zip(rows.paths, rows.labels, strict=True))
        if at not in rows.faults
    }
    words, numbers = {word for word, _ in pairs}, {number for _, number in pairs}
    return min(len(words), len(numbers)) > 0.9 * len(pairs) and 2 * sum(map(str.isdigit, words)) < len(words)


def _with_paths(rows: Rows, paths: list[str]) -> Rows:
    for at in rows.faults:
        paths[at] = rows.paths[at]
    return replace(rows, paths=paths)


def _finish_icdar(rows: Rows) -> Rows:
    return replace(rows, labels=[_ESCAPE.sub(r"\1", label) if "\\" in label else label for label in rows.labels])


def _finish_coco(rows: Rows) -> Rows:
    rows.labels = [label[1:-1] if len(label) > 2 and label[0] == label[-1] == "|" else label for label in rows.labels]
    return _with_paths(rows, [f"{path}.jpg" for path in rows.paths])


def _finish_iam(rows: Rows) -> Rows:
    """`z01-001-00` is line 0 of the form z01-001, and is in z01/z01-001/."""
    rows.labels = "\0".join([*rows.labels, ""]).replace("|", " ").split("\0")[:-1]
    return _with_paths(rows, [f"{name[:3]}/{name[: name.find('-', 4)]}/{name}.png" for name in rows.paths])


def _finish_iam_ok(rows: Rows) -> Rows:
    rows.faults |= {at: Fault.FILTERED for at, label in enumerate(rows.labels) if label.startswith("er")}
    rows.labels = [label.split(" ", 7)[-1] for label in rows.labels]
    return _finish_iam(rows)


def _finish_mxnet(rows: Rows) -> Rows:
    joined = POINT_ZERO.sub("", "\0".join([*rows.labels, ""]))
    return replace(rows, labels=joined.replace("\t", " ").split("\0")[:-1])


def spread_path_lists(rows: Rows) -> Rows:
    """PaddleOCR may give one label a JSON list of paths."""
    several = {}
    for at, path in enumerate(rows.paths) if '"]' in "".join(rows.paths) else ():
        with suppress(ValueError, RecursionError):
            if path[:2] == '["' and at not in rows.faults and set(map(type, listed := json.loads(path))) == {str}:
                several[at] = listed
    return rows.spread(several).storable() if several else rows


_IAM_ID = r"(?P<path>[a-z][0-9]{2}-[0-9]{3}[a-z]?(?:-[0-9]{2}){1,2}+) "
_IAM_FIELDS = r"(?:ok|err?) [^ \n]++ [^ \n]++ [^ \n]++ [^ \n]++ [^ \n]++ [^ \n]++ "
_MXNET_PATH = r"\t(?P<path>[^\t\n]*[^\t\n0-9 ]) *+\t*+"

PATTERNS = {
    "mjsynth": Pattern(
        "an MJSynth list: the label is the word in the file name",
        r"(?P<path>(?>.*/|)(?:|.*\\)[0-9]++_(?P<label>[^_\n]++)_(?P<n>[0-9]++)\.(?i:jpe?g|png))"
        r"(?:[ \t,;]++(?P=n))?[ \t]*+",
        "text",
        is_plausible=_is_lexicon_list,
    ),
    "icdar": Pattern(
        "an ICDAR word list: path, comma, space, text in quotes",
        r'(?P<path>[^,\n]++), ++"(?P<label>[^"\\\n]*+(?:\\.[^"\\\n]*+)*+)"[ \t]*+',
        "text",
        _finish_icdar,
    ),
    "mlt": Pattern(
        "an MLT word list: path, script, text",
        rf"(?P<path>[^,\n]++),(?:{_SCRIPTS}),(?P<label>[^\n]*+)",
        "text",
        is_plausible=lambda rows: len(rows) < 3 or not all(label.endswith(",") for label in rows.labels),
    ),
    "iam": Pattern(
        "an IAM list, with its err rows; --dialect iam-ok leaves those out",
        rf"{_IAM_ID}{_IAM_FIELDS}(?P<label>[^\n]*+)",
        "text",
        _finish_iam,
        comment="#",
    ),
    "iam-ok": Pattern(
        "an IAM list, less its err rows",
        rf"{_IAM_ID}(?P<label>{_IAM_FIELDS}[^\n]*+)",
        "text",
        _finish_iam_ok,
        comment="#",
    ),
    "mxnet": Pattern(
        "an MXNet list: number, label, path",
        rf"[0-9]++\t(?P<label>{_NUMBER}(?:\t{_NUMBER}(?=\t))*+){_MXNET_PATH}",
        finish=_finish_mxnet,
    ),
    "coco-text": Pattern(
        "a COCO-Text word list: id, comma, text", r"(?P<path>[0-9]++),(?P<label>[^\n]*+)", "text", _finish_coco
    ),
    "cute80": Pattern(
        "a CUTE80 list: path, text, 1, the text again",
        r"(?P<path>[^ \n]++) (?P<label>[^ \n]++) 1 (?P=label) *+",
        "text",
    ),
    "space": Pattern("path, space, label", rf" *+(?P<path>{_SPACED_PATH}) (?P<label>[^\n]*+)"),
    "paths": Pattern("paths alone, with each label in a .gt.txt file", r" *+(?P<path>[^\t\n]*\S)(?P<label>)[ \t]*+"),
}
