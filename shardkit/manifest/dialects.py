"""The layouts of one-row-a-line manifests, and how to tell which one a file has."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from shardkit.errors import Fault, ManifestError
from shardkit.manifest.lines import Block
from shardkit.manifest.rows import Rows
from shardkit.text import IMAGE_EXTENSION, excerpt

IMAGE_PATH = re.compile(rf"(?:{IMAGE_EXTENSION}(?:\?\S*)?|://\S+)$")
_SAMPLE_LINES = 200
_TITLE_LINES = 3
_BLANK = " \t,;|\xa0\u3000\x1a"  # a spreadsheet saves an empty row as its separators
_PATH_LIKE = re.compile(r"[/\\]|\.[A-Za-z]\w{1,3}$|^\S*\d\S*$")
_HEADINGS = re.compile(
    r'(?i)["# ]*(?:image|img|file|picture|crop|filename)?[ _-]?(?:file)?[ _-]?(?:name|path|id|url)?s?"?'
)
# Up to the first image extension that a space follows, so that paths may hold spaces.
_SPACED_PATH = rf"(?:[^.\n]*+\.)*?[^.\n]*+{IMAGE_EXTENSION}(?:\?[^ \n]*+)?|[^ \t\n]++"


@dataclass(frozen=True)
class Dialect:
    name: str
    description: str
    pattern: str  # of a whole line, with the groups `path` and `label`
    is_plausible: Callable[[Rows], bool] = lambda rows: True

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        return re.compile(rf"(?:{self.pattern}|(?P<misfit>[^\n]*+))\n")

    def parse(self, block: Block) -> Rows:
        """Split a block into columns in one pass of the regex engine. Blank lines are no rows."""
        pieces = self._regex.split(block.text)
        paths, labels, misfits = (
            pieces[self._regex.groupindex[name] :: self._regex.groups + 1] for name in ("path", "label", "misfit")
        )
        lines = range(block.line, block.line + len(paths))
        if misfits.count(None) == len(misfits):
            return Rows(paths, labels, lines)
        kept = [at for at, misfit in enumerate(misfits) if misfit is None or misfit.strip(_BLANK)]
        return Rows(
            [misfits[at] or paths[at] for at in kept],
            [labels[at] or "" for at in kept],
            [lines[at] for at in kept],
            {position: Fault.BAD_ROW for position, at in enumerate(kept) if misfits[at]},
        )


def _is_lexicon_list(rows: Rows) -> bool:
    """In MJSynth, word and number go together one to one. `7_crop_2260.jpg 2260` only looks like it."""
    pairs = {
        (label.lower(), path.rpartition("_")[2])
        for at, (path, label) in enumerate(zip(rows.paths, rows.labels, strict=True))
        if at not in rows.faults
    }
    words, numbers = {word for word, _ in pairs}, {number for _, number in pairs}
    return min(len(words), len(numbers)) > 0.9 * len(pairs) and 2 * sum(map(str.isdigit, words)) < len(words)


DIALECTS = (
    Dialect(
        "mjsynth",
        "an MJSynth list: the label is the word in the file name",
        r"(?P<path>(?:[^\n/\\]*+[/\\])*+\d++_(?P<label>[^_\n]++)_(?P<n>\d++)\.(?i:jpe?g|png))(?:[ \t]++(?P=n))?[ \t]*+",
        _is_lexicon_list,
    ),
    Dialect("tab", "path, tab, label", r" *+(?P<path>[^\t\n]*\S) *+\t(?P<label>[^\t\n]*+)\t*+"),
    Dialect("space", "path, space, label", rf" *+(?P<path>{_SPACED_PATH}) (?P<label>[^\n]*+)"),
)


def _good(rows: Rows, test: Callable[[str], object]) -> list[int]:
    """Return the lines that fit their dialect and whose path passes a test."""
    return [rows.lines[at] for at, path in enumerate(rows.paths) if at not in rows.faults and test(path)]


def _preamble(rows: Rows, first_good: int, is_prose: bool) -> int:
    """Count the rows before the data: a title and a header. In doubt a line is a row, so that it is accounted for.

    `is_prose` says that any line of words fits the dialect.
    """
    for at, path in enumerate(rows.paths):
        if rows.lines[at] >= first_good or re.search(IMAGE_EXTENSION, path):
            return at
        is_title = is_prose and at < _TITLE_LINES and not _PATH_LIKE.search(path)
        if at not in rows.faults and rows.labels[at] and not (is_title or _HEADINGS.fullmatch(path)):
            return at
    return 0


def detect(block: Block, name: str) -> tuple[Dialect, int]:
    """Choose the dialect from a file's first lines. Also return how many of its rows are a title or header."""
    lines = block.text.split("\n")[:-1]
    filled = [at for at, line in enumerate(lines) if line.strip(_BLANK)][:_SAMPLE_LINES]
    sample = Block(block.line, "\n".join(lines[: filled[-1] + 1]) + "\n")
    with_image = [lines[at] for at in filled if re.search(IMAGE_EXTENSION + r"\b", lines[at])]
    # Paths with no extension count only in a file that has no others.
    test = IMAGE_PATH.search if with_image else lambda path: not _HEADINGS.fullmatch(path) and _PATH_LIKE.search(path)
    for dialect in DIALECTS:
        rows = dialect.parse(sample)
        good = _good(rows, test)
        if 2 * len(good) > len(with_image or filled) and dialect.is_plausible(rows):
            return dialect, _preamble(rows, good[0], dialect.name == "space")
    example = (with_image or [lines[filled[0]]])[0]
    raise ManifestError(
        f"{name}, line {block.line + lines.index(example)}: cannot read {excerpt(example)}. "
        "Each line must be an image path, then one tab or one space, then the label."
    )


def is_blank(block: Block) -> bool:
    return not block.text.strip(_BLANK + "\n")
