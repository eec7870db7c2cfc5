"""Lists that are separated by tabs, commas, semicolons or bars: their separator, header and columns."""

import csv
import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, zip_longest

from shardkit.errors import ManifestError
from shardkit.names import IMAGE_NAME, IMAGE_PATH
from shardkit.redaction import without_path_secrets
from shardkit.runtime.display import excerpt
from shardkit.sources.options import Parsing
from shardkit.sources.readers import RowStream, headers
from shardkit.sources.readers.columns import ColumnHead, choose
from shardkit.sources.readers.lines import Head, TextFile, most
from shardkit.sources.readers.quoting import Layout, QuoteEvidence, Table, whole_cells
from shardkit.sources.separators import likely_separator

SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}
_MAX_COLUMNS = 1000
_BARE_URL = re.compile(r'(?:^|;) *(\w+://[^\s"]*)')


def _cells(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=separator, strict=True, skipinitialspace=True))
    return line.split(separator)


def separator_of(head: Head, among: str) -> str | None:
    """Return the separator that sets an image's name apart on most lines that have one."""
    lines = head.with_image or list(head.by_number.values())

    def is_split(line: str, separator: str) -> bool:
        if separator == ";" and _BARE_URL.search(line):
            line = without_path_secrets(line)
        cells = [cell.strip().removesuffix('"]') for cell in _cells(line, separator)]
        return len(cells) > 1 and (not head.with_image or any(map(IMAGE_PATH.search, cells)))

    fitting = [one for one in among if most(lines, partial(is_split, separator=one))]
    if len(fitting) > 1:  # a URL may hold one of them, and a header does not
        fitting = [one for one in fitting if _has_header(head, one)] or fitting
    return fitting[0] if fitting else None


def _head_cells(head: Head, separator: str) -> headers.Cells:
    return {number: [cell.strip() for cell in _cells(line, separator)] for number, line in head.by_number.items()}


def _has_header(head: Head, separator: str) -> bool:
    return bool(headers.known_header(_head_cells(head, separator), bool(head.with_image)))


def has_known_header(head: Head) -> bool:
    separator = separator_of(head, "".join(SEPARATORS))
    return bool(separator and _has_header(head, separator))


def _width(rows: list[list[str]], header: list[str], separator: str, parsing: Parsing) -> int:
    counts = Counter(map(len, rows))
    if header:
        is_padded = len(rows) > 1 and all(row[len(header) :] == [""] for row in rows)
        return len(header) + 1 if is_padded else len(header)
    names_columns = parsing.label_column is not None or parsing.split_column is not None or bool(parsing.kept)
    label_is_rest = (parsing.dialect == "comma" or parsing.label_separator == separator) and not names_columns
    if separator != "\t" and (label_is_rest or 2 * counts[2] >= len(rows)):
        return 2
    return max(2, counts.most_common(1)[0][0])


def _least_width(rows: list[list[str]]) -> int:
    """Return the cells that all but a rare row fill. Editors take the separators of empty cells off a line's end."""
    widths = sorted(max((at for at, cell in enumerate(row, 1) if cell), default=0) for row in rows)
    return max(2, widths[1 + len(widths) // 50 if len(widths) > 2 else 0])


def _with_paddle_label(columns: list[ColumnHead], parsing: Parsing) -> Parsing:
    """PaddleOCR's tab lists may have the path, the label, the width and the height."""
    has_sizes = len(columns) == 4 and all(cell.isdigit() for column in columns[2:] for cell in column.filled)
    if has_sizes and columns[0].names_images and parsing.label_column is None:
        return replace(parsing, label_column=2)
    return parsing


def _refuse_cut_urls(name: str, lines: list[str], separator: str, may_be_spaced: bool) -> None:
    """Refuse a separator that may be part of the URLs."""
    urls = [found[1] for found in map(_BARE_URL.search, lines) if found]
    if separator == ";" and (cut := [url for url in urls if without_path_secrets(url) != url]):
        raise ManifestError(
            f"{name}: semicolons separate its cells, and {excerpt(cut[0])} has one of its own, before a secret. "
            "Put the URLs in quotes, or separate the cells by tabs."
        )

    def ends_either_way(line: str) -> bool:
        word, space, _ = line.partition(" ")
        is_url = IMAGE_PATH.search(word) and not word.endswith(separator)
        return bool(space and is_url and separator in word and not IMAGE_NAME.search(word.partition(separator)[0]))

    if may_be_spaced and all(map(ends_either_way, lines)):
        raise ManifestError(
            f"{name}: in {excerpt(lines[0])}, the URL could end at the {SEPARATORS[separator]} or at the space. "
            "Give --dialect csv for the first, or --dialect space for the second."
        )


def sniff(file: TextFile, head: Head, separator: str, parsing: Parsing) -> RowStream:
    name = file.name
    is_quoted = parsing.dialect in ("tsv", "csv") if parsing.dialect else None
    head_cells = _head_cells(head, separator)
    number, start = headers.table_header(head_cells, bool(head.with_image))
    header_line = None if number is None else head.by_number[number]
    header = [] if number is None else [cell.lstrip("# ") or cell for cell in head_cells[number]]
    lines = [line for line in head.since(start) if line != header_line]
    if not lines:
        raise ManifestError(f"{name} has no rows below its header. It needs a line per image.")
    _refuse_cut_urls(name, lines, separator, may_be_spaced=not (header or parsing.dialect or parsing.names_columns))
    rows = [line.split(separator) if is_quoted is False else _cells(line, separator) for line in lines]
    width = _width(rows, header, separator, parsing)
    if width > _MAX_COLUMNS:
        raise ManifestError(f"{name}: over the limit of {_MAX_COLUMNS:,} columns. A manifest has one image a line.")
    cells = islice(zip_longest(header or [""] * width, *rows, fillvalue=""), width)
    columns = [ColumnHead(heading, [cell.removesuffix('"]') for cell in own]) for heading, *own in cells]
    if header:
        choice = choose(name, columns, parsing)
    elif separator == "\t":
        choice = choose(name, columns, _with_paddle_label(columns, parsing))
    else:
        as_rest = " If the label is all that follows the path, give --dialect comma." if columns[0].names_images else ""
        if as_rest and likely_separator([line.partition(separator)[2] for line in lines]) == separator:
            as_rest += f" If each cell is one of its characters, give --label-separator '{separator}'."
        choice = choose(name, columns, parsing, as_rest)
    # Where the header, or else every row, has a space after the separator, it is no part of a label.
    spaced = [header_line] if header_line else lines
    is_spaced = separator != "\t" and all(re.match(rf"[^{separator}]*+[{separator}] ", line) for line in spaced)
    titles, remarks = head.before(start), list[str]()
    layout = Layout(separator, is_spaced, width, min(width, _least_width(rows)), header_line)
    table = Table(layout, choice, titles, headers.Header(name, header, separator, choice) if header else None)
    if is_quoted is None:
        dialect, blocks = QuoteEvidence(name, table, head, lines).settle(file, start, remarks)
    else:
        dialect = table.dialect(is_quoted)
        pieces = whole_cells(file.lines(start)) if is_quoted else file.lines(start)
        blocks = (table.parse(piece, is_quoted) for piece in pieces)
    stream = choice.stream(dialect, f"{SEPARATORS[separator]}-separated", blocks)
    return stream._replace(remarks=remarks, titles=titles, has_decimal_commas=separator == ";")
