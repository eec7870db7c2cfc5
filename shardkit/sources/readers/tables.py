"""Lists that are separated by tabs, commas, semicolons or bars: their separator, header, columns and quoting."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice, zip_longest

import numpy as np

from shardkit.errors import ManifestError
from shardkit.names import IMAGE_EXTENSION, IMAGE_NAME
from shardkit.runtime.arrays import any_has
from shardkit.runtime.display import excerpt
from shardkit.schema.block import Block
from shardkit.sources.options import Parsing
from shardkit.sources.readers import RowStream
from shardkit.sources.readers.columns import PATH_HEADING, ColumnChoice, ColumnHead, choose
from shardkit.sources.readers.lines import Head, Lines, TextFile, most, occurrences
from shardkit.sources.readers.patterns import Pattern, with_path_lists, with_paths

SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
PATH_LIKE = re.compile(r"[/\\]|\.[A-Za-z]\w{1,3}$|^\S*\d\S*$")
_MAX_COLUMNS = 1000
_INSIDE = r'[^"\n]*+(?:""[^"\n]*+)*+'
_QUOTED = rf'"{_INSIDE}(?:\n{_INSIDE}){{0,200}}+"'


def _is_always_quoted(lines: list[str], separator: str, column: int) -> bool:
    before = re.compile(rf"(?:(?: ?{_QUOTED}|[^{separator}]*+)[{separator}]){{{column}}}+ ?+(.)")
    starts = [found[1] for line in lines if (found := before.match(line))]
    return starts.count('"') > 0.9 * len(starts)


def _unquoted(cells: list[str]) -> list[str]:
    if not any_has(cells, '"'):
        return cells
    return [cell[1:-1].replace('""', '"') if '"' in cell and cell[0] == '"' else cell for cell in cells]


def _unquote(block: Block) -> Block:
    block.cells["label"] = _unquoted(block.labels)
    return with_paths(block, _unquoted(block.paths))


def _whole_cells(pieces: Iterator[Lines]) -> Iterator[Lines]:
    """Join lines that may end inside a quoted cell to those that follow."""
    for lines in pieces:
        for _ in range(4):
            is_open = '"' in lines.text and occurrences('"', lines.text) % 2
            if not is_open or (more := next(pieces, None)) is None:
                break
            lines = Lines(lines.first, lines.size + more.size, lines.text + more.text)
        yield lines


class Table:
    """Parses lines of `count` cells, with CSV's quoting or with none."""

    def __init__(self, separator: str, is_spaced: bool, count: int, choice: ColumnChoice) -> None:
        self.separator, self.is_spaced, self._count, self._choice = separator, is_spaced, count, choice
        # With two columns and no quoting, the label is the rest of the line.
        self.takes_rest = separator != "\t" and (count, choice.label) == (2, 1)
        self._literal = Pattern("", self._line(is_quoted=False), finish=partial(self._finish, is_quoted=False))
        self._quoted = Pattern("", self._line(is_quoted=True), finish=partial(self._finish, is_quoted=True))

    def _line(self, is_quoted: bool) -> str:
        sep = re.escape(self.separator)
        between = sep + " ?+" if self.is_spaced else sep
        if is_quoted:
            cell = label = rf'(?>[^"{sep}\n][^{sep}\n]*+|{_QUOTED}|)'
            path = rf'[^"{sep}\n][^{sep}\n]*(?<! )|(?!""){_QUOTED}'
        else:
            cell, path = rf"[^{sep}\n]*+", rf"[^{sep}\n][^{sep}\n]*(?<! )"
            label = r"[^\n]*+" if self.takes_rest else cell
        groups = {self._choice.path: f" *+(?P<path>{path}) *+", self._choice.label: f"(?P<label>{label})"}
        needed = max(groups) + 1  # a row may end early after these
        if self._choice.split:
            groups[self._choice.split.position] = f"(?P<split>{cell})"
        cells = [groups.get(at, cell) for at in range(max(groups) + 1)]
        optional = "".join(f"(?:{between}{one})?" for one in cells[needed:])
        further = f"(?:{between}{cell}){{0,{self._count - len(cells)}}}+" if self._count > len(cells) else ""
        return f"{between.join(cells[:needed])}{optional}{further}{sep}*+"

    def _finish(self, block: Block, is_quoted: bool) -> Block:
        if self._choice.split:
            cells = [cell or "" for cell in block.cells["split"]]
            self._choice.split.fill(block, _unquoted(cells) if is_quoted else cells)
        return with_path_lists(_unquote(block) if is_quoted else block)

    def parse(self, lines: Lines, is_quoted: bool) -> Block:
        return (self._quoted if is_quoted else self._literal).parse(lines)

    def dialect(self, is_quoted: bool) -> str:
        if self.separator == "\t":
            return "tsv" if is_quoted else "tab"
        return "csv" if is_quoted else "comma"


def _cite(lines: Lines, number: int) -> str:
    line = lines.text.split("\n")[number - lines.first]
    return f"line {number} ({excerpt(line)})"


def _cite_match(lines: Lines, pattern: re.Pattern[str]) -> str:
    found = pattern.search(lines.text)
    return _cite(lines, lines.first + lines.text.count("\n", 0, found.start())) if found else ""


class QuoteEvidence:
    """Quotes are CSV's or part of the text, throughout a file. The first line that shows which settles it.

    A bare list has tabs and no header. It has no quoting, unless it `quotes_all` cells of a column.
    """

    def __init__(self, name: str, table: Table, is_bare_list: bool, quotes_all: bool) -> None:
        self._name, self._table, self._is_bare_list, self._quotes_all = name, table, is_bare_list, quotes_all
        self._may_be_quoted = quotes_all or not is_bare_list
        sep, space = re.escape(table.separator), " " if table.is_spaced else ""
        # Each starts at a quote, which is what makes searching fast.
        opening, closing = rf'"(?<![^{sep}\n{space}]")', rf'"(?=[{sep}\n])'
        needless = rf'[^"{sep},\s](?:[^"{sep},\n]*+(?<! ))'
        self._opening = re.compile(opening)
        self._needed = re.compile(rf"{opening}(?!{needless}{closing}){_QUOTED[1:-1]}{closing}")
        self._needless = re.compile(rf"{opening}{needless}{closing}")
        self._two_separators = re.compile(rf"{sep}[^{sep}\n]*+{sep}")
        self._for = self._against = ""  # a line that speaks for CSV's quoting, and one that speaks against it

    def _refuse_swallowed(self, block: Block) -> None:
        if "\n" not in "".join(block.labels):
            return
        row = re.compile(rf"\n[^\n]*{IMAGE_EXTENSION}{re.escape(self._table.separator)}")
        for line, label in zip(block.lines, block.labels, strict=True):
            if row.search(label):
                raise ManifestError(
                    f"{self._name}, line {line}: the quoted label {excerpt(label)} holds what look like other rows. "
                    f"Mend the file or, if its quotes are part of the text, "
                    f"give --dialect {self._table.dialect(False)}."
                )

    def _ambiguous(self, contrast: str) -> ManifestError:
        return ManifestError(
            f"{self._name}: {self._for} is quoted as by a spreadsheet{contrast}. "
            f"Give --dialect {self._table.dialect(True)} to take such quotes off, "
            f"or --dialect {self._table.dialect(False)} to keep every label as typed."
        )

    def _note(self, lines: Lines) -> Callable[[bool], Block]:
        """Note what some lines show, and refuse a contradiction. Return a way to get their rows, parsed only once."""
        parse, has_quote = cache(partial(self._table.parse, lines)), '"' in lines.text
        if has_quote and self._is_bare_list and not self._against:  # a spreadsheet quotes each cell that has a quote
            self._against = _cite_match(lines, re.compile(r'\t[^"\t\n]++"'))
        if has_quote and (self._may_be_quoted or not self._against) and self._opening.search(lines.text):
            quoted = parse(True)
            self._refuse_swallowed(quoted)
            self._for = self._for or _cite_match(lines, self._opening if self._quotes_all else self._needed)
            if not self._against and not self._quotes_all:
                self._against = _cite_match(lines, self._needless)
            if not self._against and quoted.faults.any():
                only_literal = np.intersect1d(quoted.lines[quoted.faults > 0], parse(False).good().lines)
                self._against = _cite(lines, only_literal[0]) if len(only_literal) else ""
        elif self._table.takes_rest and not self._against and self._two_separators.search(lines.text):
            rows = zip(parse(False).lines, parse(False).labels, strict=True)
            self._against = next((_cite(lines, line) for line, label in rows if self._table.separator in label), "")
        if self._may_be_quoted and self._for and self._against:
            raise self._ambiguous(f", but {self._against} is not")
        return parse

    def _checked(self, pieces: Iterator[Lines], is_quoted: bool, remarks: list[str]) -> Iterator[Block]:
        for lines in pieces:
            yield self._note(lines)(is_quoted)
        if self._for and not is_quoted and not self._against:
            raise self._ambiguous(", though tab lists have no quoting")
        if is_quoted:
            remarks.append(f"quotes are taken off, as in CSV, going by {self._for}")
        elif self._against:
            remarks.append(f"quotes and separators in labels stay as typed, going by {self._against}")

    def settle(self, file: TextFile, start: int, remarks: list[str]) -> tuple[str, Iterator[Block]]:
        """Read as far as the first evidence. Return the dialect, and the rows, which must not contradict it."""
        if self._may_be_quoted:
            for lines in _whole_cells(file.lines(start)):
                self._note(lines)
                if self._for or self._against:
                    break
            else:  # both readings give the same rows
                blocks = (self._table.parse(lines, False) for lines in _whole_cells(file.lines(start)))
                return self._table.dialect(self._table.separator != "\t"), blocks
        is_quoted = bool(self._for)
        return self._table.dialect(is_quoted), self._checked(_whole_cells(file.lines(start)), is_quoted, remarks)


def _cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=separator, strict=True, skipinitialspace=True))
    return line.split(separator)


def separator_of(head: Head, among: str) -> str | None:
    """Return the separator that sets an image's name apart on most lines that have one."""
    lines = head.with_image or list(head.by_number.values())

    def is_split(line: str, separator: str) -> bool:
        cells = [cell.strip().removesuffix('"]') for cell in _cells(line, separator)]
        return len(cells) > 1 and (not head.with_image or any(map(IMAGE_NAME.search, cells)))

    return next((one for one in among if most(lines, partial(is_split, separator=one))), None)


def _header(head: Head, separator: str) -> tuple[list[str], int]:
    """Return the header, if there is one, and the first line after it and any title. In doubt a line is a row."""
    header: list[str] = []
    start, is_title = min(head.by_number), True
    for number, line in head.by_number.items():
        if re.search(IMAGE_EXTENSION + r"\b|://", line):
            break
        cells = [cell.strip().lstrip("# ") or cell.strip() for cell in _cells(line, separator)]
        filled = list(filter(None, cells))
        is_known = len(filled) > 1 and any(map(PATH_HEADING.fullmatch, filled))
        is_known |= filled[:2] == ["0", "1"]  # as pandas heads columns that have no names
        # Of two lines that could be the header, one with another number of cells is the title.
        could_be = len(filled) > 1 and head.with_image and not PATH_LIKE.search(filled[0])
        if is_known or (could_be and len(cells) != len(header)):
            header, start = cells, number + 1
            if is_known:
                break
        elif len(filled) > 1:
            is_title = False
        elif is_title:
            header, start = [], number + 1
    return header, start


def has_known_header(head: Head) -> bool:
    separator = separator_of(head, "".join(SEPARATORS))
    return bool(separator and any(map(PATH_HEADING.fullmatch, filter(None, _header(head, separator)[0]))))


def _width(rows: list[list[str]], header: list[str], separator: str, is_literal: bool) -> int:
    counts = Counter(map(len, rows))
    if header:
        is_padded = len(rows) > 1 and all(row[len(header) :] == [""] for row in rows)
        return len(header) + 1 if is_padded else len(header)
    if separator != "\t" and (is_literal or 2 * counts[2] >= len(rows)):
        return 2
    return max(2, counts.most_common(1)[0][0])


def sniff(file: TextFile, head: Head, separator: str, parsing: Parsing) -> RowStream:
    name = file.name
    is_quoted = parsing.dialect in ("tsv", "csv") if parsing.dialect else None
    header, start = _header(head, separator)
    lines = [line for number, line in head.by_number.items() if number >= start]
    if not lines:
        raise ManifestError(f"{name} has no rows below its header. It needs a line per image.")
    rows = [line.split(separator) if is_quoted is False else _cells(line, separator) for line in lines]
    count = _width(
        rows, header, separator, is_quoted is False and (parsing.label_column, parsing.split_column) == (None, None)
    )
    if count > _MAX_COLUMNS:
        raise ManifestError(f"{name}: over the limit of {_MAX_COLUMNS:,} columns. A manifest has one image a line.")
    cells = islice(zip_longest(header or [""] * count, *rows, fillvalue=""), count)
    columns = [ColumnHead(heading, [cell.removesuffix('"]') for cell in own]) for heading, *own in cells]
    has_sizes = count == 4 and all(cell.isdigit() for column in columns[2:] for cell in column.cells if cell)
    if separator == "\t" and not header and has_sizes and columns[0].names_images and parsing.label_column is None:
        parsing = replace(parsing, label_column=2)  # PaddleOCR's path, label, width, height
    choice = choose(name, columns, parsing)
    # Where the header, or else every row, has a space after the separator, it is no part of a label.
    spaced = [head.by_number[start - 1]] if header else lines
    is_spaced = separator != "\t" and all(re.match(rf"[^{separator}]*+[{separator}] ", line) for line in spaced)
    quotes_paths = _is_always_quoted(head.with_image or lines, separator, choice.path)
    quotes_labels = _is_always_quoted(head.with_image or lines, separator, choice.label)
    is_bare_list = separator == "\t" and not header
    quotes_all = quotes_paths or (quotes_labels and not is_bare_list)
    table, remarks = Table(separator, is_spaced, count, choice), head.remarks(start)
    if is_quoted is None:
        dialect, blocks = QuoteEvidence(name, table, is_bare_list, quotes_all).settle(file, start, remarks)
    else:
        dialect = table.dialect(is_quoted)
        pieces = _whole_cells(file.lines(start)) if is_quoted else file.lines(start)
        blocks = (table.parse(piece, is_quoted) for piece in pieces)
    description = f"{SEPARATORS[separator]}-separated, with {choice.description}"
    return RowStream(dialect, description, blocks, choice.label_kind, remarks=remarks)
