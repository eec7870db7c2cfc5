"""The settings of `write` and `check`, validated once for the command line and for Python."""

import codecs
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from decimal import Decimal
from numbers import Integral
from typing import Any, NamedTuple, TypedDict

from shardkit.errors import UsageError

FORMATS = ("tfrecord", "webdataset")
LABELS = ("text", "class", "class-names", "lexicon", "char-ids", "mask", "none")
JSON_DIALECTS = ("jsonl", "json", "mmocr", "doctr")
FOLDER_DIALECTS = ("gt-txt", "class-folders", "mask-folders")
DIALECTS = (
    *("tab", "tsv", "comma", "csv", "space", "paths"),
    *("mjsynth", "icdar", "mlt", "iam", "iam-ok", "mxnet", "coco-text", "cute80"),
    *JSON_DIALECTS,
    *FOLDER_DIALECTS,
)
STORES = ("original", "jpeg", "png", "raw")

Location = str | os.PathLike[str]


def whole(name: str, value: Any, least: int) -> int:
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
    width = None if len(sides) == 1 or sides[1] is None else whole(f"the width in {name}", sides[1], 1)
    height = whole(f"the height in {name}", sides[0], 1)
    if height * (width or 1) > 10**8:
        raise UsageError(f"{name} is over the limit of 100 megapixels; got {value!r}")
    return height, width


class ShardSize(NamedTuple):
    limit: int
    unit: str  # "samples" or "bytes"

    @classmethod
    def parse(cls, value: int | str) -> "ShardSize":
        text = str(value).strip()
        size = cls(parse_bytes(text) or 0, "bytes")
        if re.fullmatch(r"[0-9]{1,15}|[0-9]{1,3}([,_][0-9]{3}){1,4}", text):
            size = cls(int(re.sub("[,_]", "", text)), "samples")
        if not 0 < size.limit < 2**60:
            raise UsageError(f"--shard-size must be samples, as in 10000, or bytes, as in 128MB; got {value!r}")
        return size

    def __str__(self) -> str:
        return f"{self.limit}{'B' if self.unit == 'bytes' else ''}"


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


@dataclass(frozen=True)
class Layout:
    """The settings that shape a split's files."""

    format: str
    shard_size: ShardSize
    shuffle: bool
    seed: int

    def __post_init__(self) -> None:
        one_of("--format", self.format, FORMATS)
        whole("--seed", self.seed, 0)

    def describe(self) -> dict[str, Any]:
        return {
            "format": self.format,
            "shard_size": str(self.shard_size),
            "shuffle": bool(self.shuffle),
            "seed": int(self.seed) if self.shuffle else 0,
        }


class Holdout(NamedTuple):
    """The shares of the rows that go to other splits."""

    shares: tuple[tuple[str, float], ...] = ()

    @classmethod
    def parse(cls, value: str | Sequence[str] | dict[str, Any]) -> "Holdout":
        listed = [f"{name}={share}" for name, share in value.items()] if isinstance(value, dict) else value
        shares = {}
        for piece in filter(None, (listed if isinstance(listed, str) else ",".join(map(str, listed))).split(",")):
            found = re.fullmatch(r" *([^= ]+) *= *(?:([0-9]{1,2}(?:\.[0-9]+)?) ?%|(0?\.[0-9]+|0)) *", piece)
            if not found or found[1] in shares:
                raise UsageError(f"--holdout takes splits and shares, as in val=2% or val=2%,test=1%; got {value!r}")
            check_split(found[1])
            shares[found[1]] = float(Decimal(found[2]) / 100 if found[2] else Decimal(found[3]))
        if sum(shares.values()) >= 1:
            raise UsageError(f"the shares of --holdout must add up to under 100%; got {value!r}")
        return cls(tuple(shares.items()))

    def __str__(self) -> str:
        return ",".join(f"{name}={Decimal(str(share)).scaleb(2):f}%" for name, share in self.shares)


class ParsingKeywords(TypedDict, total=False):
    """Each takes one value for all manifests, or a list with one for each."""

    root: Location | Sequence[Location | None] | None
    drop_prefix: str | Sequence[str | None] | None
    dialect: str | Sequence[str | None] | None
    path_column: str | int | Sequence[str | int | None] | None
    label_column: str | int | Sequence[str | int | None] | None
    labels: str | Sequence[str | None] | None
    lexicon: Location | Sequence[Location | None] | None
    encoding: str | Sequence[str | None] | None
    strip_labels: bool | Sequence[bool]


@dataclass(frozen=True)
class Parsing:
    """How one manifest is read. None leaves a choice to the evidence."""

    root: Location | None = None
    drop_prefix: str | None = None
    dialect: str | None = None
    path_column: str | int | None = None
    label_column: str | int | None = None
    labels: str | None = None
    lexicon: Location | None = None
    encoding: str = "utf-8"
    strip_labels: bool = False

    def __post_init__(self) -> None:
        one_of("--labels", self.labels, (None, *LABELS))
        one_of("--dialect", self.dialect, (None, *DIALECTS))
        check_encoding(self.encoding)

    @classmethod
    def each(cls, count: int, keywords: ParsingKeywords) -> list["Parsing"]:
        """Return the settings of each of `count` manifests."""
        own: list[dict[str, Any]] = [{} for _ in range(count)]
        for name, value in keywords.items():
            if name not in (field.name for field in fields(cls)):
                raise UsageError(f"there is no option {name!r}")
            values = list(value) if isinstance(value, list | tuple) else [value]
            if len(values) not in (1, count):
                raise UsageError(
                    f"give --{name.replace('_', '-')} once, or once for each of the {count} manifests, "
                    f"with auto for the default; got {len(values)}"
                )
            for settings, one in zip(own, values * (count // len(values)), strict=True):
                settings |= {} if one in (None, "auto") else {name: one}
        return [cls(**settings) for settings in own]
