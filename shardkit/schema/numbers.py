"""The field types `int` and `float`. Each has 64 bits, and refuses a number that those would change."""

import math
import re
from abc import abstractmethod
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from shardkit.runtime.arrays import Array
from shardkit.schema.block import Block
from shardkit.schema.cells import INFINITY, means_missing, unmarked
from shardkit.schema.field import Feature, LabelStats
from shardkit.schema.sidecar import Sidecar
from shardkit.schema.values import ValueField

_WHOLE = re.compile(r"([-+]?[0-9]{1,400})(?:\.0*)?")
_DECIMAL = re.compile(r"([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))(?:[eE][-+]?[0-9]{1,4})?")
_INFINITE = re.compile(rf"(?i)([-+]?)(?:inf|infinity|{INFINITY})")
# As in 50,89. In 1,234 the comma could separate thousands.
_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9][0-9]{0,2},[0-9]{3}$)[-+]?[0-9]+,[0-9]+(?:[eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.000")  # 45.000 could be 45 or 45000
_MOST_DIGITS = 17  # that it takes to spell a float
_EXACT_BELOW = 2**53  # in a float, every whole number is


def _keeps_digits(text: str) -> bool:
    number = Decimal(text)
    digits = len("".join(map(str, number.as_tuple().digits)).rstrip("0"))
    return digits <= _MOST_DIGITS or number == Decimal(f"{float(text):.{digits - 1}e}")


def parsed(cells: list[str], kind: Any, dtype: type) -> Array:
    """Parse numbers that are spelled as in JSON, several times as fast as Python does. Raises `ValueError`."""
    import msgspec

    try:
        return np.array(msgspec.json.decode(f"[{','.join(cells)}]", type=list[kind]), dtype)
    except msgspec.DecodeError, OverflowError:
        raise ValueError from None


class NumberField(ValueField):
    def are_usual(self, cells: list[str], whole: str) -> bool:
        """JSON would also take spaces, and two numbers in one cell."""
        with suppress(ValueError):
            return not any(other in whole for other in ", \t\n\r") and self._are_exact(cells, whole)
        return False

    @abstractmethod
    def _are_exact(self, cells: list[str], whole: str) -> bool: ...

    def numbers(self, sidecar: Sidecar) -> Array:
        return self.array(self.filled(sidecar))


class IntField(NumberField):
    type_name = "int"
    expected = "whole number of 64 bits"
    dtype = np.int64
    usual = r"-?(?:[1-8][0-9]{0,18}+|9[0-9]{0,17}+|9(?:[01][0-9]|2[01])[0-9]{16})|0"  # up to 9.22e18
    sign = r"-?[1-9][0-9]*|0"

    def spell(self, cell: str) -> str:
        if means_missing(text := unmarked(cell).strip()):
            return ""
        number = Decimal(text if _DECIMAL.fullmatch(text) else "0.5")
        # A spreadsheet saves a long id as 1.23457E+17, and pandas as a float. Its last digits are lost by then.
        has_lost_digits = not text.lstrip("+-").isdigit() and abs(number) >= _EXACT_BELOW
        if number != int(number) or not -(2**63) <= number < 2**63 or has_lost_digits or _THOUSANDS.fullmatch(text):
            raise ValueError
        return str(int(number))

    def _are_exact(self, cells: list[str], whole: str) -> bool:
        return "\0-0" not in whole and len(self.array(cells)) == len(cells)

    def value(self, cell: str) -> int:
        return int(cell)

    def array(self, cells: list[str]) -> Array:
        return parsed(cells, int, np.int64)


class FloatField(NumberField):
    """A stored cell keeps the digits that were typed."""

    type_name = "float"
    expected = "plain number that a float of 64 bits holds"
    dtype = np.float64
    usual = r"-?(?:0|[1-9][0-9]{0,14}+)(?:\.[0-9]{1,30}+)?+(?:[eE][-+]?[0-9]{1,2}+)?+"
    # A whole number of 16 digits or more is an id.
    sign = r"(?!-?[0-9]{16,}$)-?(?:0|[1-9][0-9]*|(?=\.))(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|(?i:-?inf(?:inity)?)"
    needs_value = False

    def spell(self, cell: str) -> str:
        if means_missing(text := unmarked(cell).strip()):
            return ""
        if infinite := _INFINITE.fullmatch(text):
            return infinite[1].lstrip("+") + INFINITY
        if _DECIMAL_COMMA.fullmatch(text):
            text = text.replace(",", ".")
        if not (decimal := _DECIMAL.fullmatch(text)):
            raise ValueError
        number, whole = float(text), _WHOLE.fullmatch(text)
        is_out_of_range = math.isinf(number) or (not number and Decimal(decimal[1]))
        if is_out_of_range or (whole and int(whole[1]) != number):
            raise ValueError
        return repr(number)

    def _are_exact(self, cells: list[str], whole: str) -> bool:
        sizes = np.abs(parsed(cells, float, np.float64))
        may_be_too_small = not sizes.all() and ("e" in whole or "E" in whole or "0" * 300 in whole)
        return bool(sizes.max(initial=0) < 1e15) and not may_be_too_small

    def is_shown_by(self, cells: list[str], stats: LabelStats) -> bool:
        """A number with more digits than a float has is no plain one, unless it is a float that is spelled out."""
        if not super().is_shown_by(cells, stats):
            return False
        long = [cell for cell in cells if len(cell) > _MOST_DIGITS + 1]  # with its point
        longer = [cell.strip() for cell in long if len(cell.lstrip("-0.").replace(".", "")) > _MOST_DIGITS]
        return all(_keeps_digits(text) for text in longer if _DECIMAL.fullmatch(text))

    def features(self, block: Block) -> dict[str, Feature]:
        """A feature's floats have 32 bits, so the exact number goes beside it as text."""
        values = Feature(self.array(block.cells[self.name]))
        return {self.feature_name: values, f"{self.feature_name}/text": Feature(block.encoded(self.name))}

    def json_texts(self, cells: list[str]) -> list[str]:
        """Each has a point or an exponent, or a reader that goes by the first samples would take it for an int."""
        if "".join(cells).count(".") == len(cells):
            return cells
        return [f"{cell}.0" if cell.lstrip("-").isdigit() else cell or "null" for cell in cells]

    def value(self, cell: str) -> float:
        return float(cell)

    def array(self, cells: list[str]) -> Array:
        with suppress(ValueError):  # for a missing or an infinite one
            if len(numbers := parsed(cells, float, np.float64)) == len(cells):
                return numbers
        return np.array([float(cell or "nan") for cell in cells])
