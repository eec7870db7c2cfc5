"""Find the separator, header and columns of a list that is separated by tabs, commas, semicolons or bars."""

import csv
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import islice, zip_longest

from shardkit.errors import ManifestError
from shardkit.runtime.names import IMAGE_EXTENSION, IMAGE_NAME
from shardkit.sources.options import Parsing
from shardkit.sources.readers import RowStream
from shardkit.sources.readers.columns import PATH_HEADING, ColumnHead, choose
from shardkit.sources.readers.lines import Head, TextFile
from shardkit.sources.readers.quoting import TABLE_DIALECTS, QuoteEvidence, Table, is_always_quoted, whole_cells

SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
PATH_LIKE = re.compile(r"[/\\]|\.[A-Za-z]\w{1,3}$|^\S*\d\S*$")
_MAX_COLUMNS = 1000


def _cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=separator, strict=True, skipinitialspace=True))
    return line.split(separator)


def _names_image(cell: str) -> bool:
    return bool(IMAGE_NAME.search(cell.strip().removesuffix('"]')))


def separator_of(head: Head, among: str) -> str | None:
    """Return the separator that sets an image's name apart on most lines that have one."""
    lines = head.with_image or list(head.by_number.values())
    for separator in among:
        split = (cells for line in lines if len(cells := _cells(line, separator)) > 1)
        if 2 * sum(not head.with_image or any(map(_names_image, cells)) for cells in split) > len(lines):
            return separator
    return None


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
        if is_known or (
            len(filled) > 1 and head.with_image and len(cells) != len(header) and not PATH_LIKE.search(filled[0])
        ):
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
    is_quoted = TABLE_DIALECTS[parsing.dialect].is_quoted if parsing.dialect else None
    header, start = _header(head, separator)
    lines = [line for number, line in head.by_number.items() if number >= start]
    if not lines:
        raise ManifestError(f"{name} has no rows below its header. It needs a line per image.")
    rows = [line.split(separator) if is_quoted is False else _cells(line, separator) for line in lines]
    count = _width(rows, header, separator, is_quoted is False and parsing.label_column is None)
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
    quotes_paths, quotes_labels = (
        is_always_quoted(head.with_image or lines, separator, column) for column in (choice.path, choice.label)
    )
    is_bare_list = separator == "\t" and not header
    quotes_all = quotes_paths or (quotes_labels and not is_bare_list)
    table, remarks = Table(separator, is_spaced, count, choice), head.remarks(start)
    if is_quoted is None:
        dialect, blocks = QuoteEvidence(name, table, is_bare_list, quotes_all).settle(file, start, remarks)
    else:
        dialect = table.dialect(is_quoted)
        pieces = whole_cells(file.lines(start)) if is_quoted else file.lines(start)
        blocks = (table.parse(piece, is_quoted) for piece in pieces)
    description = f"{SEPARATORS[separator]}-separated, with {choice.description}"
    return RowStream(dialect, description, blocks, choice.labels, remarks=remarks)
