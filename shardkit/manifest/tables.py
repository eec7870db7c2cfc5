"""Lists whose columns are separated by a tab, a comma, a semicolon or a bar."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, zip_longest

from shardkit.errors import ManifestError
from shardkit.manifest.columns import PATH_HEADING, Choice, Column, choose
from shardkit.manifest.lines import Block, Sample
from shardkit.manifest.patterns import Pattern, spread_path_lists
from shardkit.manifest.rows import Listing, Rows
from shardkit.options import Parsing
from shardkit.text import IMAGE_EXTENSION, IMAGE_NAME, excerpt

SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
# The separators that each may have, and whether quotes are CSV's.
DIALECTS = {"tab": ("\t", False), "tsv": ("\t", True), "comma": (",;|", False), "csv": (",;|", True)}
PATH_LIKE = re.compile(r"[/\\]|\.[A-Za-z]\w{1,3}$|^\S*\d\S*$")
_MAX_COLUMNS = 1000
_INSIDE = r'[^"\n]*+(?:""[^"\n]*+)*+'
_QUOTED = rf'"{_INSIDE}(?:\n{_INSIDE}){{0,200}}+"'


def _cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=separator, strict=True, skipinitialspace=True))
    return line.split(separator)


def _names_image(cell: str) -> bool:
    return bool(IMAGE_NAME.search(cell.strip().removesuffix('"]')))


def separator_of(sample: Sample, among: str) -> str | None:
    """Return the separator that sets an image's name apart on most lines that have one."""
    lines = sample.with_image or list(sample.lines.values())
    for separator in among:
        split = (cells for line in lines if len(cells := _cells(line, separator)) > 1)
        if 2 * sum(not sample.with_image or any(map(_names_image, cells)) for cells in split) > len(lines):
            return separator
    return None


def _head(sample: Sample, separator: str) -> tuple[list[str], int]:
    """Return the header, if there is one, and the first line after it and any title. In doubt a line is a row."""
    header: list[str] = []
    start, is_title = min(sample.lines), True
    for number, line in sample.lines.items():
        if re.search(IMAGE_EXTENSION + r"\b|://", line):
            break
        cells = [cell.strip().lstrip("# ") or cell.strip() for cell in _cells(line, separator)]
        filled = list(filter(None, cells))
        is_known = len(filled) > 1 and any(map(PATH_HEADING.fullmatch, filled))
        is_known |= filled[:2] == ["0", "1"]  # as pandas heads columns that have no names
        # Of two lines that could be the header, one with another number of cells is the title.
        if is_known or (
            len(filled) > 1 and sample.with_image and len(cells) != len(header) and not PATH_LIKE.search(filled[0])
        ):
            header, start = cells, number + 1
            if is_known:
                break
        elif len(filled) > 1:
            is_title = False
        elif is_title:
            header, start = [], number + 1
    return header, start


def has_known_header(sample: Sample) -> bool:
    separator = separator_of(sample, "".join(SEPARATORS))
    return bool(separator and any(map(PATH_HEADING.fullmatch, filter(None, _head(sample, separator)[0]))))


def _unquoted(cells: list[str]) -> list[str]:
    return [cell[1:-1].replace('""', '"') if '"' in cell and cell[0] == '"' else cell for cell in cells]


def _unquote(rows: Rows) -> Rows:
    paths = _unquoted(rows.paths) if '"' in "".join(rows.paths) else rows.paths
    for at in rows.faults:
        paths[at] = rows.paths[at]
    return replace(rows, paths=paths, labels=_unquoted(rows.labels))


class _Table:
    """Quotes are CSV's or part of the text, throughout a file. The first row that shows which settles it."""

    def __init__(self, name: str, separator: str, gap: str, count: int, choice: Choice, has_header: bool) -> None:
        self._name, self._separator = name, separator
        self._sep = sep = re.escape(separator)
        self._gap, self._count, self._choice = gap, count, choice
        self._is_bare_list = separator == "\t" and not has_header
        # With two columns, the label is the rest of the line.
        self._takes_rest = separator != "\t" and (count, choice.label) == (2, 1)
        self._literal = Pattern("", self._line(is_quoted=False), finish=spread_path_lists)
        self._quoted = Pattern("", self._line(is_quoted=True), finish=_unquote)
        # Each starts at a quote, which is what makes searching fast.
        opening, closing = rf'"(?<![^{sep}\n{" " * bool(gap)}]")', rf'"(?=[{sep}\n])'
        needless = rf'[^"{sep},\s](?:[^"{sep},\n]*+(?<! ))'
        self._opening = re.compile(opening)
        self._needed = re.compile(rf"{opening}(?!{needless}{closing}){_QUOTED[1:-1]}{closing}")
        self._needless = re.compile(rf"{opening}{needless}{closing}")
        self._for = self._against = ""
        self.quotes_all = False

    def _line(self, is_quoted: bool) -> str:
        sep, (path, label) = self._sep, self._choice[:2]
        either = f'{_QUOTED}|(?!")' if is_quoted else ""
        other = rf"(?:{either}[^{sep}\n]*+)"
        cells = [other] * (max(path, label) + 1)
        named = rf'(?!""){_QUOTED}|(?!")' if is_quoted else ""
        cells[path] = rf" *+(?P<path>{named}(?:[^{sep}\n]++(?<! )|[^{sep}\n]*[^{sep} \n])) *+"
        cells[label] = r"(?P<label>[^\n]*+)" if self._takes_rest and not is_quoted else rf"(?P<label>{other})"
        rest = self._count - len(cells)
        return (sep + self._gap).join(cells) + rf"(?:{sep}{self._gap}{other}){{0,{rest}}}+" * (rest > 0) + f"{sep}*+"

    def _whole_cells(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Join a block that may end inside a quoted cell to the next."""
        for block in blocks:
            for more in islice(blocks, 4) if '"' in block.text and block.text.count('"') % 2 else ():
                block = Block(block.line, block.size + more.size, block.text + more.text)
                if not block.text.count('"') % 2:
                    break
            yield block

    def _refuse_swallowed(self, rows: Rows) -> None:
        row = re.compile(rf"\n[^\n]*{IMAGE_EXTENSION}{self._sep}")
        for at, label in enumerate(rows.labels) if not isinstance(rows.lines, range) else ():
            if "\n" in label and row.search(label):
                raise ManifestError(
                    f"{self._name}, line {rows.lines[at]}: the quoted label {excerpt(label)} holds what look like "
                    f"other rows. Mend the file or, if its quotes are part of the text, "
                    f"give --dialect {self.dialect(False)}."
                )

    def _weigh(self, block: Block) -> Rows:
        """Parse a block in the way that the evidence so far allows."""

        def quote(line: int) -> str:
            return f"line {line} ({excerpt(block.text.split(chr(10))[line - block.line])})"

        def place(found: re.Match[str] | None) -> str:
            return quote(block.line + block.text.count("\n", 0, found.start())) if found else ""

        if self._is_bare_list and not self._against:  # a spreadsheet quotes every cell that has a quote
            self._against = place(re.search(r'\t[^"\t\n]++"', block.text) if '"' in block.text else None)
        if not self._opening.search(block.text) or (self._is_bare_list and self._against and not self.quotes_all):
            rows = self._literal.parse(block)
            if self._takes_rest and not self._against and self._separator in "".join(rows.labels):
                self._against = quote(
                    next(n for n, label in zip(rows.lines, rows.labels, strict=True) if self._separator in label)
                )
            return rows
        rows, literal = self._quoted.parse(block), None
        self._refuse_swallowed(rows)
        self._for = self._for or place((self._opening if self.quotes_all else self._needed).search(block.text))
        self._against = self._against or ("" if self.quotes_all else place(self._needless.search(block.text)))
        if rows.faults and not self._against:
            literal = self._literal.parse(block)
            fitting = {line for at, line in enumerate(literal.lines) if at not in literal.faults}
            self._against = next((quote(rows.lines[at]) for at in rows.faults if rows.lines[at] in fitting), "")
        is_quoted = self._for and (self.quotes_all or not self._is_bare_list)
        return rows if is_quoted else literal or self._literal.parse(block)

    def dialect(self, is_quoted: bool) -> str:
        return next(name for name, kind in DIALECTS.items() if self._separator in kind[0] and kind[1] == is_quoted)

    def _ambiguous(self, evidence: str) -> ManifestError:
        return ManifestError(
            f"{self._name}: {self._for} is quoted as by a spreadsheet{evidence}. Give --dialect {self.dialect(True)} "
            f"to take such quotes off, or --dialect {self.dialect(False)} to keep every label as typed."
        )

    def rows(self, blocks: Iterator[Block], is_quoted: bool | None, listing: Listing) -> Iterator[Rows]:
        for block in blocks if is_quoted is False else self._whole_cells(blocks):
            if is_quoted is not None:
                yield (self._quoted if is_quoted else self._literal).parse(block)
                continue
            rows = self._weigh(block)
            if self._for and self._against and (self.quotes_all or not self._is_bare_list):
                raise self._ambiguous(f", but {self._against} is not")
            yield rows
        if self._is_bare_list and self._for and not self.quotes_all:
            if not self._against:
                raise self._ambiguous(", though tab lists have no quoting")
            self._for = ""
        if self._for or self._against:
            listing.dialect = self.dialect(bool(self._for))
            how = "quotes are taken off, as in CSV" if self._for else "quotes and separators in labels stay as typed"
            listing.remarks.append(f"{how}, going by {self._for or self._against}")


def _width(rows: list[list[str]], header: list[str], separator: str, is_literal: bool) -> int:
    counts = Counter(map(len, rows))
    if header:
        is_padded = len(rows) > 1 and all(row[len(header) :] == [""] for row in rows)
        return len(header) + is_padded
    if separator != "\t" and (is_literal or 2 * counts[2] >= len(rows)):
        return 2
    return max(2, counts.most_common(1)[0][0])


def _is_always_quoted(lines: list[str], separator: str, column: int) -> bool:
    before = re.compile(rf"(?:(?: ?{_QUOTED}|[^{separator}]*+)[{separator}]){{{column}}}+ ?+(.)")
    starts = [found[1] for line in lines if (found := before.match(line))]
    return starts.count('"') > 0.9 * len(starts)


def read(name: str, sample: Sample, blocks: Iterator[Block], separator: str, parsing: Parsing) -> Listing:
    """`blocks` start with the sample's."""
    is_quoted = DIALECTS[parsing.dialect][1] if parsing.dialect else None
    header, start = _head(sample, separator)
    lines = [line for number, line in sample.lines.items() if number >= start]
    if not lines:
        raise ManifestError(f"{name} has no rows below its header. It needs a line per image.")
    rows = [line.split(separator) if is_quoted is False else _cells(line, separator) for line in lines]
    count = _width(rows, header, separator, is_quoted is False and parsing.label_column is None)
    if count > _MAX_COLUMNS:
        raise ManifestError(f"{name}: over the limit of {_MAX_COLUMNS:,} columns. A manifest has one image a line.")
    cells = islice(zip_longest(header or [""] * count, *rows, fillvalue=""), count)
    columns = [Column(heading, [cell.removesuffix('"]') for cell in own]) for heading, *own in cells]
    has_sizes = count == 4 and all(cell.isdigit() for column in columns[2:] for cell in column.cells if cell)
    if separator == "\t" and not header and has_sizes and columns[0].names_images and parsing.label_column is None:
        parsing = replace(parsing, label_column=2)  # PaddleOCR's path, label, width, height
    choice = choose(name, columns, parsing)
    # Where the header, or else every row, has a space after the separator, it is no part of a label.
    spaced = [sample.lines[start - 1]] if header else lines
    is_spaced = separator != "\t" and all(re.match(rf"[^{separator}]*+[{separator}] ", line) for line in spaced)
    table = _Table(name, separator, " ?+" if is_spaced else "", count, choice, bool(header))
    quotes_paths, quotes_labels = (
        _is_always_quoted(sample.with_image or lines, separator, column) for column in choice[:2]
    )
    table.quotes_all = quotes_paths or (quotes_labels and (separator != "\t" or bool(header)))
    dialect = table.dialect(separator != "\t" if is_quoted is None else is_quoted)
    listing = Listing(dialect, f"{SEPARATORS[separator]}-separated, with {choice.description}", iter(()), choice.labels)
    listing.blocks = table.rows(sample.blocks_from(start, blocks, listing.remarks), is_quoted, listing)
    return listing
