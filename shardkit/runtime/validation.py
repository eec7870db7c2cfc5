"""Read and check the values of options, in one way for the command line and for Python."""

import codecs
import os
import re
from decimal import Decimal
from numbers import Integral
from typing import Any

from shardkit.errors import UsageError

Location = str | os.PathLike[str]  # a path or a URL


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number, {least} or more; got {value!r}")
    return int(value)


def one_of(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        listed = ", ".join(str(choice) for choice in choices if choice is not None)
        raise UsageError(f"{name} must be one of {listed}; got {value!r}")


def parse_bytes(text: str) -> int | None:
    """Read '128MB' or '1.5 GiB'. Return None for anything else."""
    if found := re.fullmatch(r"(?i)([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b", text.strip()):
        return int(Decimal(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index((found[2] or " ").lower()))
    return None


def parse_size(value: Any, name: str = "size") -> tuple[int, int | None] | None:
    """Read (height, width), (height, None), a height, '32x100' or '32'."""
    if value is None:
        return None
    sides = [value] if isinstance(value, Integral) else value
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}([xX×][0-9]{1,9})?", value):
        sides = [int(side) for side in re.split("[xX×]", value)]
    if not isinstance(sides, list | tuple) or len(sides) not in (1, 2):
        raise UsageError(f"{name} must be height x width, as in 32x100 or (32, 100), or a height alone; got {value!r}")
    width = None if len(sides) == 1 or sides[1] is None else whole_number(f"the width in {name}", sides[1], 1)
    height = whole_number(f"the height in {name}", sides[0], 1)
    if height * (width or 1) > 10**8:
        raise UsageError(f"{name} is over the limit of 100 megapixels; got {value!r}")
    return height, width


def tolerated_rejects(max_bad: int | str | None, rows: int) -> int:
    """Return the most rejects that a run of `rows` rows puts up with."""
    if max_bad is None:
        return min(max(10, rows // 100), rows // 2)
    found = re.fullmatch(r"([0-9]{1,15})|([0-9]{1,3}(?:\.[0-9]+)?) ?%", str(max_bad).strip())
    if not found or (found[2] and Decimal(found[2]) > 100):
        raise UsageError(f"--max-bad must be a number of rows, as in 500, or a share, as in 1%; got {max_bad!r}")
    return int(found[1]) if found[1] else int(Decimal(found[2]) * rows / 100)


def check_split(name: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise UsageError(f"a split's name is up to 64 letters, digits, '_' and '-', as in val; got {name!r}")


def check_encoding(name: str, option: str = "--encoding") -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise UsageError(f"{option} {name!r} is unknown; try utf-8, gb18030, cp1252 or utf-16-le") from None
    return codecs.lookup(name).name
