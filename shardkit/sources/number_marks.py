"""Numbers as spreadsheets save them: with decimal commas, with marks between thousands, or with a stray word.

A spreadsheet separates cells by semicolons where the comma is the decimal mark. There `1,234` has a fraction, and
`1.234` may have none.
"""

import re
from itertools import filterfalse, islice

from shardkit.errors import ManifestError
from shardkit.runtime.arrays import any_has
from shardkit.runtime.display import excerpt
from shardkit.schema.cells import UNFIT_MARK, means_missing
from shardkit.schema.field import Field
from shardkit.schema.number_lists import FloatsField
from shardkit.schema.numbers import FloatField, NumberField

_WITH_COMMA = re.compile(r"\s*[-+]?(?:[0-9]+|[1-9][0-9]{0,2}(?:\.[0-9]{3})+),[0-9]+\s*")
_QUOTED_WITH_COMMA = re.compile(f'(?<="){_WITH_COMMA.pattern}(?=")')
_MAYBE_THOUSANDS = re.compile(r"\s*-?[1-9][0-9]{0,2}\.[0-9]{3}\s*")
_LIKE_A_NUMBER = re.compile(r"[-−(]?\d(?:[\d',]|\s\d{3})*(?:\.[\d,]+)?[-)%]?")


def _with_point(cell: str) -> str:
    if _WITH_COMMA.fullmatch(cell):
        return cell.replace(".", "").replace(",", ".")
    return f"{UNFIT_MARK}{cell} beside decimal commas" if _MAYBE_THOUSANDS.fullmatch(cell) else cell


def _list_with_points(cell: str) -> str:
    """A label from several columns has each number in quotes."""
    if _WITH_COMMA.fullmatch(cell):
        return f"{UNFIT_MARK}{cell}, as either one number or two"
    return _QUOTED_WITH_COMMA.sub(lambda found: _with_point(found[0]), cell)


def with_decimal_points(field: Field, cells: list[str]) -> list[str]:
    """Return the cells of a table with semicolons, with points in those that are known to be numbers."""
    if isinstance(field, NumberField) and any_has(cells, ","):
        return list(map(_with_point, cells))
    return list(map(_list_with_points, cells)) if isinstance(field, FloatsField) else cells


class NumberDoubts:
    """What a table's column with no given type has that could be read in another way."""

    def __init__(self, place: str, name: str) -> None:
        self._place, self._name = place, name
        self._maybe_thousands, self._has_sure_point = "", False
        self._looks_like_numbers: bool | None = None
        self._odd_cell = ""

    def note_points(self, cells: list[str]) -> None:
        """Look at more cells of a column that is all numbers so far."""
        if not self._has_sure_point and any_has(cells, "."):
            with_point = [cell for cell in cells if "." in cell]
            self._maybe_thousands = self._maybe_thousands or with_point[0]
            self._has_sure_point = not all(map(_MAYBE_THOUSANDS.fullmatch, with_point))

    @property
    def has_decimal_comma(self) -> bool:
        return bool(_WITH_COMMA.fullmatch(self._odd_cell))

    def refuse_thousands(self) -> None:
        """Call this where the table may have decimal commas."""
        if self._maybe_thousands and not self._has_sure_point:
            raise ManifestError(
                f"{self._place}: in {excerpt(self._maybe_thousands)}, in the column {excerpt(self._name)}, the point "
                f"could separate thousands. If it does not, give {self._name}:float in --keep-columns. If it does, "
                f"save the numbers without it, or keep them as typed with {self._name}:text."
            )

    def note_first(self, cells: list[str]) -> None:
        if self._looks_like_numbers is None and (filled := list(islice(filterfalse(means_missing, cells), 100))):
            numbers = [cell for cell in filled if _LIKE_A_NUMBER.fullmatch(cell.strip())]
            self._looks_like_numbers = 2 * len(numbers) > len(filled)

    def note_odd(self, cells: list[str]) -> None:
        """Look at the cells that have shown that the column is no float. Ids such as 007 are nothing odd."""
        if self._looks_like_numbers:
            plain = re.compile(rf"\+?[0-9]+|{FloatField.sign}")
            odd = (cell for cell in map(str.strip, cells) if not (plain.fullmatch(cell) or means_missing(cell)))
            self._odd_cell = next(odd, "")

    @property
    def remarks(self) -> list[str]:
        if not self._odd_cell:
            return []
        return [
            f"the column {excerpt(self._name)} is kept as text, since {excerpt(self._odd_cell)} is no plain number; "
            f"{self._name}:float in --keep-columns reads decimal commas, and rejects the rows with no number"
        ]
