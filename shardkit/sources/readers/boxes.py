"""Tell a list of boxes on pages from a list of crops. Read as crops, it would store a whole page for each word."""

import re
from collections.abc import Sequence
from itertools import groupby

from shardkit.sources.readers.headings import has_word
from shardkit.sources.readers.lines import most

NOT_CROPS = "shardkit stores one label an image, so cut the crops out first, and list those."
_NUMBER = r"-?[0-9]++(?:\.[0-9]++)?+(?:e-?[0-9]++)?+"
_FOUR_NUMBERS = rf"{_NUMBER}(?:[\s,;]++{_NUMBER}){{3,}}+"
_IN_BRACKETS = rf"[\[(]++{_NUMBER}(?:[\[\](), ]++{_NUMBER}){{3,}}+[\])]++"
COORDINATES = re.compile(rf" *+{_FOUR_NUMBERS}[, ]")  # at the start of a line
# Words after numbers or before them, several boxes with commas inside, or shares of a page's size.
_BOX_LABEL = re.compile(
    rf"{_FOUR_NUMBERS}[\s,;]++\D.*|\D.*?[\s,;]{_FOUR_NUMBERS}|(?:{_NUMBER}(?:,{_NUMBER}){{3,}}+ ?+){{2,}}"
    rf"|(?=.*0\.[0-9]*[1-9]){_FOUR_NUMBERS}"
    rf"|.+\s{_IN_BRACKETS}|{_IN_BRACKETS}\s.+"
)
_MEASURE = re.compile(r"-?[0-9][0-9.,]*+(?:e-?[0-9]++| ?px|%)?")  # also with a decimal comma
_WRAPPED = re.compile(r"[A-Za-z. ]*+\([\[(]")  # as in POLYGON((0 0, ...)) or array([0, ...])
_POINTS = re.compile(r"\s*[\[(]\s*[\[(]")
_SHAPE_WORDS = re.compile(r"(?i)box|poly|point|quad|rect|vert|coord|corner|bound|region|roi|geom|position|location|xy")
LEADING_ZERO = re.compile(r"(?<![0-9.])0[0-9]")  # as in dates and telephone numbers
_ACROSS = re.compile(r"x(?:min|max|c|center|centre|tl|br|start|end)?|(?:min|max|c|center|centre|start|end)x|left|right")
_DOWN = re.compile(r"y(?:min|max|c|center|centre|tl|br|start|end)?|(?:min|max|c|center|centre|start|end)y|top|bottom")


def _are_numbers(cells: Sequence[str]) -> bool:
    return most([cell.strip() for cell in cells if cell.strip()], _MEASURE.fullmatch)


def _is_shape(cell: str, is_expected: bool) -> bool:
    """Say whether a cell holds a whole box or polygon, or a list of them. Four numbers alone may be ids too."""
    if len(re.findall(_NUMBER, cell)) < 4:
        return False
    if keys := " ".join(re.findall(r"""["'](\w+)["']\s*:\s*["']?[-0-9\[({]""", cell)):
        return is_expected or bool(_SHAPE_WORDS.search(keys)) or (has_word(_ACROSS, keys) and has_word(_DOWN, keys))
    has_words = re.search("[A-Za-z]{2}|:", cell) and not _WRAPPED.match(cell)
    return not has_words and (is_expected or bool(_POINTS.match(cell)))


def _holds_shapes(heading: str, cells: Sequence[str], paths_repeat: bool) -> bool:
    filled = [cell for cell in cells if cell.strip("[]{} ")]
    has_corners = most(filled, lambda cell: len(re.findall(_NUMBER, cell)) in (4, 8))
    is_expected = bool(_SHAPE_WORDS.search(heading)) or (has_corners and (paths_repeat or not heading))
    return most(filled, lambda cell: _is_shape(cell, is_expected))


def box_columns(columns: dict[int, tuple[str, Sequence[str]]], paths_repeat: bool) -> list[int]:
    """Return the columns that hold boxes, from each one's heading and first cells."""
    if [heading for heading, _ in columns.values()] == [""]:  # that is the label, which `are_boxes` looks at
        return []
    if shapes := [at for at, column in columns.items() if _holds_shapes(*column, paths_repeat)]:
        return shapes
    numeric = [at for at, (_, cells) in columns.items() if _are_numbers(cells)]
    across, down = ([at for at in numeric if has_word(word, columns[at][0])] for word in (_ACROSS, _DOWN))
    # A lone x and y may be a point, which belongs to the whole image.
    is_corner = any(re.search("(?i)min|max", columns[at][0]) for at in across)
    if across and down and (len(numeric) >= 4 or is_corner or paths_repeat):
        return sorted({*across, *down})
    # Without such headings, four numbers side by side are a box, unless they are flags.
    for _, group in groupby(enumerate(numeric), lambda one: one[1] - one[0]):
        run = [at for _, at in group]
        are_flags = {cell.strip() for at in run for cell in columns[at][1]} <= {"0", "1", "-1", "0.0", "1.0", ""}
        if len(run) >= 4 and not are_flags and (paths_repeat or not columns[run[0]][0]):
            return run
    return []


def repeat(paths: Sequence[str], details: Sequence[object]) -> bool:
    """Say whether images come again with other details, as pages do. Any list may have a few repeats by mistake."""
    rows = {(path, detail) for path, detail in zip(paths, details, strict=True) if path}
    return len(rows) - len({path for path, _ in rows}) > len(rows) // 50


def are_boxes(paths: Sequence[str], labels: Sequence[str]) -> bool:
    """Say whether labels, which are the rest of a line, hold boxes."""
    filled = [label.strip()[:1000] for label in labels if label.strip()]
    if repeat(paths, labels) and most(filled, re.compile(_FOUR_NUMBERS).search):
        return True
    return most(filled, lambda label: _BOX_LABEL.fullmatch(label) and not LEADING_ZERO.search(label))
