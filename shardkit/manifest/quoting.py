"""Read the rows of a table, whose quotes may be CSV's or part of its labels."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from shardkit.errors import ManifestError
from shardkit.manifest.columns import Choice
from shardkit.manifest.lines import Block, occurrences
from shardkit.manifest.patterns import Pattern, spread_path_lists
from shardkit.manifest.rows import Listing, Rows
from shardkit.text import IMAGE_EXTENSION, excerpt

# The separators that each may have, and whether quotes are CSV's.
DIALECTS = {"tab": ("\t", False), "tsv": ("\t", True), "comma": (",;|", False), "csv": (",;|", True)}
_INSIDE = r'[^"\n]*+(?:""[^"\n]*+)*+'
_QUOTED = rf'"{_INSIDE}(?:\n{_INSIDE}){{0,200}}+"'


def is_always_quoted(lines: list[str], separator: str, column: int) -> bool:
    before = re.compile(rf"(?:(?: ?{_QUOTED}|[^{separator}]*+)[{separator}]){{{column}}}+ ?+(.)")
    starts = [found[1] for line in lines if (found := before.match(line))]
    return starts.count('"') > 0.9 * len(starts)


def _unquoted(cells: list[str]) -> list[str]:
    return [cell[1:-1].replace('""', '"') if '"' in cell and cell[0] == '"' else cell for cell in cells]


def _unquote(rows: Rows) -> Rows:
    paths = _unquoted(rows.paths) if '"' in "".join(rows.paths) else rows.paths
    for at in rows.faults:
        paths[at] = rows.paths[at]
    return replace(rows, paths=paths, labels=_unquoted(rows.labels))


class Table:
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
        other = rf'(?>[^"{sep}\n][^{sep}\n]*+|{_QUOTED}|)' if is_quoted else rf"[^{sep}\n]*+"
        cells = [other] * (max(path, label) + 1)
        first, quoted = (rf'[^"{sep}\n]', rf'|(?!""){_QUOTED}') if is_quoted else (rf"[^{sep}\n]", "")
        cells[path] = rf" *+(?P<path>{first}[^{sep}\n]*(?<! ){quoted}) *+"
        cells[label] = r"(?P<label>[^\n]*+)" if self._takes_rest and not is_quoted else rf"(?P<label>{other})"
        rest = self._count - len(cells)
        return (sep + self._gap).join(cells) + rf"(?:{sep}{self._gap}{other}){{0,{rest}}}+" * (rest > 0) + f"{sep}*+"

    def _whole_cells(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Join a block that may end inside a quoted cell to the next."""
        for block in blocks:
            for more in islice(blocks, 4) if '"' in block.text and occurrences('"', block.text) % 2 else ():
                block = Block(block.line, block.size + more.size, block.text + more.text)
                if not occurrences('"', block.text) % 2:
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
