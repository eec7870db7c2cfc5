"""Dialects with one row a line, each of which is a regular expression.

A new one is an entry in `PATTERNS`, and its name in `sources.options.DIALECTS`. To be found unasked, it joins
`lists._SELF_EVIDENT` too.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from shardkit.errors import Fault
from shardkit.names import IMAGE_EXTENSION
from shardkit.runtime.arrays import any_has
from shardkit.schema.block import Block
from shardkit.sources.readers.lines import BLANK, Lines
from shardkit.sources.readers.split_columns import names_splits

# Up to the first image extension that a space follows, so that paths may hold spaces.
SPACED_PATH = rf"(?:[^.\n]*+\.)*?[^.\n]*+{IMAGE_EXTENSION}(?:\?[^ \n]*+)?|[^ \t\n]++"
_SCRIPTS = "Arabic|Latin|Chinese|Japanese|Korean|Bangla|Hindi|Symbols|Mixed|None"
_NUMBER = r"-?[0-9]++(?:\.[0-9]++)?"
POINT_ZERO = re.compile(r"\.0++(?![0-9])")  # after a whole number that was saved as a float
_ESCAPE = re.compile(r'\\(["\\])')


@dataclass(frozen=True)
class Pattern:
    description: str
    line: str  # a whole one, with the groups `path` and `label`
    label_kind: str | None = None  # where the dialect says it
    finish: Callable[[Block], Block] = lambda block: block
    is_plausible: Callable[[Block], bool] = lambda block: True
    comment: str = "\n"  # what a line that is no row starts with
    further: Mapping[str, str] = field(default_factory=dict)  # any more cells, each with its group

    def below(self, header: str) -> Pattern:
        """Return the pattern for a file with a header, which comes again where such files were joined."""
        return replace(self, line=rf"(?!{re.escape(header)}\n){self.line}", comment=header)

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(rf"(?:{self.line}|(?P<misfit>[^\n]*+))\n")

    def parse(self, lines: Lines, titles: dict[int, str] | None = None) -> Block:
        """Split lines into columns in one pass of the regex engine. Blank lines are no rows; comments join `titles`."""
        pieces, step = self._regex.split(lines.text), self._regex.groups + 1
        paths, labels, misfits = (pieces[self._regex.groupindex[name] :: step] for name in ("path", "label", "misfit"))
        numbers: Sequence[int] = range(lines.first, lines.first + len(paths))
        if len(paths) != lines.size:  # a quoted cell has line breaks
            breaks = (found[0].count("\n") for found in self._regex.finditer(lines.text))
            numbers = list(accumulate(breaks, initial=lines.first))[:-1]
        block = Block.of(paths, labels, numbers)
        for name, group in self.further.items():
            cells = pieces[self._regex.groupindex[group] :: step]
            block.cells[name] = cells if all(cells) else [cell or "" for cell in cells]
        if misfits.count(None) == len(misfits):
            return self.finish(block)
        is_row = np.ones(len(block), bool)
        for at, misfit in enumerate(misfits):
            if misfit is not None:
                paths[at], labels[at], block.faults[at] = misfit, "", Fault.BAD_ROW
                is_row[at] = bool(misfit.strip(BLANK)) and not misfit.startswith(self.comment)
                if titles is not None and misfit.startswith(self.comment):
                    titles[numbers[at]] = misfit
        return self.finish(block.where(is_row))


def _is_lexicon_list(block: Block) -> bool:
    """In MJSynth, word and number go together one to one. `7_crop_2260.jpg 2260` only looks like it."""
    good = block.good()
    pairs = {(label.lower(), path.rpartition("_")[2]) for path, label in zip(good.paths, good.labels, strict=True)}
    words, numbers = {word for word, _ in pairs}, {number for _, number in pairs}
    return min(len(words), len(numbers)) > 0.9 * len(pairs) and 2 * sum(map(str.isdigit, words)) < len(words)


def _is_mlt_list(block: Block) -> bool:
    """A table with a column of languages may look like one, but for an empty last column or one of splits."""
    last_cells = [label.rpartition(",")[2] for label in block.good().labels]
    is_padded = len(block) >= 3 and all(label.endswith(",") for label in block.labels)
    return not is_padded and not (len(block) > 1 and names_splits("", last_cells))


def with_paths(block: Block, paths: list[str]) -> Block:
    """Give the good rows other paths. A line that does not fit is listed as it is."""
    for at, _ in block.rejected():
        paths[at] = block.paths[at]
    block.cells["path"] = paths
    return block


def _finish_icdar(block: Block) -> Block:
    block.labels[:] = [_ESCAPE.sub(r"\1", label) if "\\" in label else label for label in block.labels]
    return block


def _finish_coco(block: Block) -> Block:
    block.labels[:] = [text[1:-1] if len(text) > 2 and text[0] == text[-1] == "|" else text for text in block.labels]
    return with_paths(block, [f"{path}.jpg" for path in block.paths])


def _finish_iam(block: Block) -> Block:
    """`z01-001-00` is line 0 of the form z01-001, and is in z01/z01-001/."""
    block.labels[:] = [label.replace("|", " ") for label in block.labels]
    return with_paths(block, [f"{name[:3]}/{name[: name.find('-', 4)]}/{name}.png" for name in block.paths])


def _finish_iam_ok(block: Block) -> Block:
    block.reject([at for at, label in enumerate(block.labels) if label.startswith("er")], Fault.FILTERED)
    block.labels[:] = [label.split(" ", 7)[-1] for label in block.labels]
    return _finish_iam(block)


def _finish_mxnet(block: Block) -> Block:
    labels = POINT_ZERO.sub("", "\n".join([*block.labels, ""]))  # twice as fast as a loop
    block.labels[:] = labels.replace("\t", " ").split("\n")[:-1]
    return block


def with_path_lists(block: Block) -> Block:
    """PaddleOCR may give one label a JSON list of paths."""
    if not any_has(block.paths, '"]'):
        return block
    several = {}
    for at, path in enumerate(block.paths):
        with suppress(ValueError, RecursionError):
            if path.startswith('["') and not block.faults[at] and set(map(type, paths := json.loads(path))) == {str}:
                several[at] = paths
    return block.with_several_paths(several).storable()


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
        is_plausible=_is_mlt_list,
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
    "space": Pattern("path, space, label", rf" *+(?P<path>{SPACED_PATH}) (?P<label>[^\n]*+)"),
    "paths": Pattern("paths alone, with each label in a .gt.txt file", r" *+(?P<path>[^\t\n]*\S)(?P<label>)[ \t]*+"),
}
