"""Lists that are separated by spaces, and have quotes round the label or further columns, such as a split or a box."""

import re
from collections.abc import Sequence
from itertools import takewhile

from shardkit.errors import ManifestError
from shardkit.runtime.display import excerpt
from shardkit.schema.block import Block
from shardkit.sources.options import Parsing
from shardkit.sources.readers import RowStream, boxes, headings, split_columns
from shardkit.sources.readers.columns import ColumnChoice, ColumnHead, choose
from shardkit.sources.readers.headers import Header
from shardkit.sources.readers.lines import Head, Lines, TextFile
from shardkit.sources.readers.patterns import PATTERNS, SPACED_PATH, Pattern

_NUMBER = re.compile(r"-?[0-9.]+")
_FURTHER_HEADINGS = headings.BOOKKEEPING, headings.SCORE, headings.SPLIT, re.compile("(?i)x[01]?|x_?min|left")
_WORD = r"[^ \n]++"
_POINTER = re.compile(r"[-=]{1,2}>?|→|:")  # which leads from a path to its label
_SCORE = re.compile(r"0\.[0-9]+|1\.0+")
_QUOTED = re.compile(r'"[^"\n]*+(?:""[^"\n]*+)*+"')
_MAX_COLUMNS = 100
_MANY_ROWS = 10  # so many labels do not all end in "train" by chance


def _usual(counts: Sequence[int]) -> int:
    """Return the count that all but a few rows reach."""
    return sorted(counts)[len(counts) // 10]


def _cells_at_start(rows: list[list[str]]) -> int:
    """Count the words at the start of the labels that are a split, or a box, or both."""
    words = [row[0] for row in rows if len(row) > 1]
    is_varied = len(set(words)) > 1 or len(words) >= _MANY_ROWS
    if is_varied and len(words) > 0.9 * len(rows) and split_columns.names_splits("", words):
        return 1 + _cells_at_start([row[1:] for row in rows if len(row) > 1])
    runs = [len(list(takewhile(_NUMBER.fullmatch, row))) for row in rows]
    have_words = 2 * sum(run < len(row) for run, row in zip(runs, rows, strict=True)) > len(rows)
    are_text = any(boxes.LEADING_ZERO.search(" ".join(row[:run])) for run, row in zip(runs, rows, strict=True))
    return _usual(runs) if have_words and not are_text and _usual(runs) >= 4 else 0


def _doubtful_cells(rows: list[list[str]]) -> tuple[int, int]:
    """Count the words at the start and the end of all labels that may be a column: an arrow, or a score."""
    if len(rows) < 2 or _usual(list(map(len, rows))) < 2:
        return 0, 0
    rows = [row for row in rows if len(row) > 1]
    if all(_NUMBER.fullmatch(word) for row in rows for word in row):
        return 0, 0
    firsts, lasts = {row[0] for row in rows}, {row[-1] for row in rows}
    has_pointer = len(firsts) == 1 and all(map(_POINTER.fullmatch, firsts))
    return int(has_pointer or all(map(_SCORE.fullmatch, firsts))), int(all(map(_SCORE.fullmatch, lasts)))


def _named_columns(name: str, line: str, rows: list[list[str]], parsing: Parsing) -> list[str]:
    """Return a line's words if they head three columns or more, which those of "file name label" do not."""
    words = line.lstrip("# ").split()
    if len(words) < 3 or not headings.PATH.fullmatch(words[0]) or headings.PATH.fullmatch(" ".join(words[:2])):
        return []
    labels = list(filter(headings.LABEL.fullmatch, words))
    is_one_heading = headings.LABEL.fullmatch(" ".join(words[1:])) or labels == words[1:]
    if is_one_heading or _usual(list(map(len, rows))) < len(words) - 1:
        return []
    if parsing.names_columns or any(pattern.fullmatch(word) for word in words[1:] for pattern in _FURTHER_HEADINGS):
        return words
    if labels:
        raise ManifestError(
            f"{name}: {excerpt(line)} could head {len(words)} columns, or be a title. Give --label-column {labels[0]} "
            "for the first, or --dialect space if the label is all that follows the path."
        )
    return []


def _further_cells(name: str, header: list[str], rows: list[list[str]], parsing: Parsing) -> tuple[int, int] | None:
    """Count the cells of one word before and after the one that may have spaces. Return None for a plain list."""
    if header:
        wide = next((at for at, word in enumerate(header) if at and headings.LABEL.fullmatch(word)), len(header) - 1)
        return wide - 1, len(header) - 1 - wide
    before = _cells_at_start(rows)
    after = _cells_at_start([row[before:][::-1] for row in rows])
    labels = [row[before : len(row) - after] for row in rows]
    first, last = (0, 0) if parsing.label_separator or parsing.labels == "none" else _doubtful_cells(labels)
    if (first or last) and parsing.label_column is None:
        example = next(label for label in labels if len(label) > 1)
        raise ManifestError(
            f"{name}: each label has a word like the {excerpt(example[0 if first else -1])} in "
            f"{excerpt(' '.join(example))}, which could be a column. Give --label-column {2 + before + first} to "
            "leave it out, or --dialect space if the label is all that follows the path."
        )
    before, after = before + first, after + last
    if before or after:
        return before, after
    widths = set(map(len, rows))
    return (min(widths) - 1, 0) if parsing.names_columns and len(widths) == 1 else None


def _pattern(cells: list[str], choice: ColumnChoice, is_quoted: bool) -> Pattern:
    names = choice.groups
    line = " ".join(f"(?P<{names[at]}>{cell})" if at in names else f"(?:{cell})" for at, cell in enumerate(cells))

    def finish(block: Block) -> Block:
        if is_quoted:
            block.labels[:] = [label[1:-1].replace('""', '"') for label in block.labels]
        return choice.split.fill(block, block.cells["split"]) if choice.split else block

    return Pattern(
        "", f" *+{line} *+{'(?P<label>)' if choice.label is None else ''}", finish=finish, further=choice.groups_by_cell
    )


def sniff(file: TextFile, head: Head, start: int, parsing: Parsing) -> RowStream | None:
    """Return the rows, or None where the label is all that follows the path."""
    titles, good = head.before(start), PATTERNS["space"].parse(head.lines).good()
    rows = [label.split() or [""] for line, label in zip(good.lines, good.labels, strict=True) if line >= start]
    if not rows:
        return None
    header = _named_columns(file.name, titles[max(titles)], rows, parsing) if titles else []
    further = _further_cells(file.name, header, rows, parsing)
    before, after = further or (0, 0)
    is_quoted = len(rows) > 1 and all(_QUOTED.fullmatch(" ".join(row[before : len(row) - after])) for row in rows)
    if not (further or is_quoted) or before + after > _MAX_COLUMNS:
        return None
    rest = r"[^\n]*?" if after else r"[^\n]*+"
    cells = [SPACED_PATH, *[_WORD] * before, _QUOTED.pattern if is_quoted else rest, *[_WORD] * after]
    whole_line = re.compile(" *+" + " ".join(f"({cell})" for cell in cells) + " *+")
    found = [match.groups() for match in map(whole_line.fullmatch, head.since(start)) if match]
    if not found:
        raise ManifestError(f"{file.name}: its rows do not have the columns of its header. Separate them by tabs.")
    columns = list(map(ColumnHead, header or [""] * len(cells), zip(*found, strict=True), strict=False))
    choice = choose(file.name, columns, parsing)
    is_quoted = is_quoted and choice.label == 1 + before
    pattern = _pattern(cells, choice, is_quoted)
    pattern = pattern.below(titles[max(titles)]) if header else pattern

    def parse(lines: Lines) -> Block:
        block = pattern.parse(lines, titles)
        return Header(file.name, header, " ", choice).check(lines, block) if header else block

    stream = choice.stream("space", "space-separated", map(parse, file.lines(start)))
    remarks = ["quotes are taken off, since the first rows all have them"] if is_quoted else []
    return stream._replace(remarks=remarks, titles=titles)
