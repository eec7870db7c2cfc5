"""A value travels from a manifest to a sidecar as a cell, which is text.

An empty cell is a missing value. A table's cells stay as typed, and their field's type says what they mean. JSON and
Parquet know more: that "7" is no number, and that "" is not missing. So their texts start with a mark.
"""

import json
import math
import re
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from typing import Any
from uuid import UUID

from shardkit.runtime.display import json_string

TEXT_MARK = "\x01"
UNFIT_MARK = "\x02"  # before a description of a value that no type can hold
MARKS = TEXT_MARK, UNFIT_MARK
MAX_CELL = 1_000_000  # characters
MAX_DEPTH = 100
INFINITY = "1e999"  # JSON has no word for it, but its readers take this so
_MISSING = re.compile(r"(?i)|na|n/a|#n/a|<na>|nan|null|none|\\n")


class Number(str):
    """A number from JSON, as it was typed."""

    __slots__ = ()

    @classmethod
    def of_constant(cls, name: str) -> Number | None:
        return None if name == "NaN" else cls(name.replace("Infinity", INFINITY))


AS_TYPED: dict[str, Any] = {"parse_int": Number, "parse_float": Number, "parse_constant": Number.of_constant}
JSON = json.JSONDecoder(**AS_TYPED)


def as_json(value: Any, depth: int = 0) -> str:
    """Spell a value as JSON, with every digit that it has. Raises `ValueError`."""
    if depth > MAX_DEPTH:
        raise ValueError(f"over the limit of {MAX_DEPTH} levels of nesting")
    match value:
        case None | bool():
            return json.dumps(value)
        case Number() | int() | Decimal():
            return str(value)
        case str() | date() | time() | UUID():
            return json_string(str(value))
        case float() if math.isnan(value):
            return "null"
        case float():
            return repr(float(value)).replace("inf", INFINITY)
        case list() if set(map(type, value)) <= {Number, int, float} and "n" not in (
            text := ", ".join(map(str, value))
        ):
            return f"[{text}]"  # numbers alone, and neither nan nor inf
        case list() | tuple():
            return f"[{', '.join([as_json(one, depth + 1) for one in value])}]"
        case Mapping():
            pairs = [f"{json_string(str(key))}: {as_json(one, depth + 1)}" for key, one in value.items()]
            return f"{{{', '.join(pairs)}}}"
    raise ValueError(f"of the type {type(value).__name__}")


def cell_of(value: Any) -> str:
    """Return the cell for a value that knows its own type."""
    if type(value) is Number:
        return str(value)
    if isinstance(value, str | date | time | UUID):
        return TEXT_MARK + str(value)
    try:
        cell = as_json(value)
    except ValueError as error:
        return f"{UNFIT_MARK}a value {error}"
    return "" if cell == "null" else cell


def has_mark(text: str) -> bool:
    return TEXT_MARK in text or UNFIT_MARK in text


def as_typed(texts: list[str]) -> list[str]:
    """Return the cells for a table's texts, which might start with a mark by chance."""
    if not has_mark("".join(texts)):
        return texts
    return [TEXT_MARK + text if text.startswith(MARKS) else text for text in texts]


def unmarked(cell: str) -> str:
    return cell[1:] if cell.startswith(MARKS) else cell


def means_missing(text: str) -> bool:
    """Say whether a text is one that programs write for a missing number."""
    return bool(_MISSING.fullmatch(text))
