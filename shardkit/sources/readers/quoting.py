"""Split a table's lines into cells, and find out whether its quotes are CSV's or part of the text."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from shardkit.errors import ManifestError
from shardkit.names import IMAGE_EXTENSION
from shardkit.runtime.arrays import any_has
from shardkit.runtime.display import excerpt
from shardkit.schema.block import Block
from shardkit.sources.readers.columns import ColumnChoice
from shardkit.sources.readers.headers import Header, could_be_path
from shardkit.sources.readers.lines import Head, Lines, TextFile, occurrences
from shardkit.sources.readers.patterns import Pattern, with_path_lists, with_paths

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


def whole_cells(pieces: Iterator[Lines]) -> Iterator[Lines]:
    """Join lines that may end inside a quoted cell to those that follow."""
    for lines in pieces:
        for _ in range(4):
            is_open = '"' in lines.text and occurrences('"', lines.text) % 2
            if not is_open or (more := next(pieces, None)) is None:
                break
            lines = lines.joined(more)
        yield lines


class Layout(NamedTuple):
    separator: str
    is_spaced: bool  # a space after the separator is no part of a cell
    width: int  # in cells
    least_width: int  # of a row that is not cut short
    header: str | None


class Table:
    """Parses lines of cells, with CSV's quoting or with none."""

    def __init__(self, layout: Layout, choice: ColumnChoice, titles: dict[int, str], header: Header | None) -> None:
        self.layout, self.choice, self._titles, self._header = layout, choice, titles, header
        # With two columns and no quoting, the label is the rest of the line.
        self.takes_rest = layout.separator != "\t" and (layout.width, choice.label) == (2, 1)
        self._literal, self._quoted = self._pattern(is_quoted=False), self._pattern(is_quoted=True)

    def _pattern(self, is_quoted: bool) -> Pattern:
        finish = partial(self._finish, is_quoted=is_quoted)
        pattern = Pattern("", self._line(is_quoted), finish=finish, further=self.choice.groups_by_cell)
        return pattern.below(self.layout.header) if self.layout.header else pattern

    def _line(self, is_quoted: bool) -> str:
        sep = re.escape(self.layout.separator)
        between = sep + " ?+" if self.layout.is_spaced else sep
        if is_quoted:
            cell = label = rf'(?>[^"{sep}\n][^{sep}\n]*+|{_QUOTED}|)'
            path = rf'[^"{sep}\n][^{sep}\n]*(?<! )|(?!""){_QUOTED}'
        else:
            cell, path = rf"[^{sep}\n]*+", rf"[^{sep}\n][^{sep}\n]*(?<! )"
            label = r"[^\n]*+" if self.takes_rest else cell
        groups = {self.choice.path: f" *+(?P<path>{path}) *+"}
        if self.choice.label is None:
            groups[self.choice.path] += "(?P<label>)"
        else:
            groups[self.choice.label] = f"(?P<label>{label})"
        needed = max(groups) + 1
        if needed - 1 == self.choice.label:  # in a row that ends with it, the label may be cut, or be another cell
            needed = max(needed, min(self.layout.least_width, needed + 1))
        groups = {at: f"(?P<{name}>{cell})" for at, name in self.choice.groups.items()} | groups
        cells = [groups.get(at, cell) for at in range(max(needed, max(groups) + 1))]
        optional = "".join(f"(?:{between}{one})?" for one in cells[needed:])
        spare = self.layout.width - len(cells)
        further = f"(?:{between}{cell}){{0,{spare}}}+" if spare > 0 else ""
        return f"{between.join(cells[:needed])}{optional}{further}{sep}*+"

    def _finish(self, block: Block, is_quoted: bool) -> Block:
        if is_quoted:
            block.cells |= {name: _unquoted(block.cells[name]) for name in self.choice.with_split}
        if self.choice.split:
            self.choice.split.fill(block, block.cells["split"])
        return with_path_lists(_unquote(block) if is_quoted else block)

    def parse(self, lines: Lines, is_quoted: bool) -> Block:
        block = (self._quoted if is_quoted else self._literal).parse(lines, self._titles)
        return self._header.check(lines, block) if self._header else block

    def dialect(self, is_quoted: bool) -> str:
        if self.layout.separator == "\t":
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

    A bare list has tabs and no header. It has no quoting, unless all its paths are quoted.
    """

    def __init__(self, name: str, table: Table, head: Head, rows: list[str]) -> None:
        self._name, self._table, self._has_images = name, table, bool(head.with_image)
        self._is_bare_list = table.layout.separator == "\t" and not table.layout.header
        telling = [table.choice.path] if self._is_bare_list else list(table.choice.groups)
        lines = head.with_image or rows
        self._quotes_all = any(_is_always_quoted(lines, table.layout.separator, at) for at in telling)
        self._may_be_quoted = self._quotes_all or not self._is_bare_list
        sep, space = re.escape(table.layout.separator), " " if table.layout.is_spaced else ""
        # Each starts at a quote, which is what makes searching fast.
        opening, closing = rf'"(?<![^{sep}\n{space}]")', rf'"(?=[{sep}\n])'
        needless = rf'[^"{sep},\s](?:[^"{sep},\n]*+(?<! ))'
        self._opening = re.compile(opening)
        self._needed = re.compile(rf"{opening}(?!{needless}{closing}){_QUOTED[1:-1]}{closing}")
        self._needless = re.compile(rf"{opening}{needless}{closing}")
        self._unclosed = re.compile(rf"{opening}{_INSIDE}\n\Z")
        self._two_separators = re.compile(rf"{sep}[^{sep}\n]*+{sep}")
        self._for = self._against = ""  # a line that speaks for CSV's quoting, and one that speaks against it

    def _looks_like_row(self, line: str) -> bool:
        cells = line.split(self._table.layout.separator)
        if len(cells) < self._table.layout.least_width or len(cells) <= self._table.choice.path:
            return False
        path = cells[self._table.choice.path].strip(' "')
        return bool(re.search(IMAGE_EXTENSION, path)) if self._has_images else could_be_path(path)

    def _refuse_swallowed(self, lines: Lines, block: Block) -> None:
        """After a lone quote, a cell takes in all rows up to the next one."""
        if len(block) == lines.size:
            return
        texts = lines.text.split("\n")
        for number in np.setdiff1d(np.arange(lines.first, lines.first + lines.size), block.lines).tolist():
            if (
                self._looks_like_row(texts[number - lines.first])
                and texts[number - lines.first] != self._table.layout.header
            ):
                raise ManifestError(
                    f"{self._name}, line {block.lines[block.lines < number][-1]}: a quoted cell holds what look like "
                    f"other rows, such as {_cite(lines, number)}. Mend the file or, if its quotes are part of the "
                    f"text, give --dialect {self._table.dialect(False)}. "
                    f"If the cell does have several lines, give --dialect {self._table.dialect(True)}."
                )

    def _is_cut_in_quotes(self, lines: Lines) -> bool:
        """A file that ends inside a quoted cell was cut short, unless its quotes are known to be text."""
        is_last_line = not lines.is_ended and lines.size == 1
        is_open = is_last_line and lines.text.count('"') % 2 == 1 and self._unclosed.search(lines.text) is not None
        return is_open and self._may_be_quoted and not self._against

    def _ambiguous(self, contrast: str) -> ManifestError:
        return ManifestError(
            f"{self._name}: {self._for} is quoted as by a spreadsheet{contrast}. "
            f"Give --dialect {self._table.dialect(True)} to take such quotes off, "
            f"or --dialect {self._table.dialect(False)} to keep every label as typed."
        )

    def _note(self, lines: Lines) -> Callable[[bool], Block]:
        """Note what some lines show, and refuse a contradiction. Return a way to get their rows, parsed only once."""
        parse, has_quote = cache(partial(self._table.parse, lines)), '"' in lines.text
        if self._is_cut_in_quotes(lines):
            return lambda _: parse(True)
        if has_quote and self._is_bare_list and not self._against:  # a spreadsheet quotes each cell that has a quote
            self._against = _cite_match(lines, re.compile(r'\t[^"\t\n]++"'))
        if has_quote and (self._may_be_quoted or not self._against) and self._opening.search(lines.text):
            quoted = parse(True)
            self._refuse_swallowed(lines, quoted)
            self._for = self._for or _cite_match(lines, self._opening if self._quotes_all else self._needed)
            if not self._against and not self._quotes_all:
                self._against = _cite_match(lines, self._needless)
            if not self._against and quoted.faults.any():
                only_literal = np.intersect1d(quoted.lines[quoted.faults > 0], parse(False).good().lines)
                self._against = _cite(lines, only_literal[0]) if len(only_literal) else ""
        elif self._table.takes_rest and not self._against and self._two_separators.search(lines.text):
            rows = zip(parse(False).lines, parse(False).labels, strict=True)
            self._against = next(
                (_cite(lines, line) for line, label in rows if self._table.layout.separator in label), ""
            )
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
            for lines in whole_cells(file.lines(start)):
                self._note(lines)
                if self._for or self._against:
                    break
            else:  # both readings give the same rows
                pieces = whole_cells(file.lines(start))
                blocks = (self._table.parse(lines, self._is_cut_in_quotes(lines)) for lines in pieces)
                return self._table.dialect(self._table.layout.separator != "\t"), blocks
        is_quoted = bool(self._for)
        return self._table.dialect(is_quoted), self._checked(whole_cells(file.lines(start)), is_quoted, remarks)
