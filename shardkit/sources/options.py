"""The options that say how a manifest is read. The command line lists them, so this file loads nothing heavy."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from shardkit.errors import UsageError
from shardkit.runtime.validation import Location, check_encoding, one_of
from shardkit.schema import FIELD_TYPES, ONLY_FOR_COLUMNS
from shardkit.sources.kept_columns import KeptColumns

# Each field type is a kind of label, and so is each other way to spell one.
LABEL_SPELLINGS = {"class-names": "class", "lexicon": "text", "char-ids": "text", "none": "text"}
LABEL_TYPES = tuple(name for name in FIELD_TYPES if name not in ONLY_FOR_COLUMNS)
LABELS = (*LABEL_TYPES, *LABEL_SPELLINGS)
JSON_DIALECTS = ("jsonl", "json", "mmocr", "doctr")
FOLDER_DIALECTS = ("gt-txt", "class-folders", "mask-folders", "images")
DIALECTS = (
    *("tab", "tsv", "comma", "csv", "space", "paths"),
    *("mjsynth", "icdar", "mlt", "iam", "iam-ok", "mxnet", "coco-text", "cute80"),
    *JSON_DIALECTS,
    *FOLDER_DIALECTS,
)


class ParsingKeywords(TypedDict, total=False):
    """Each takes one value for all manifests, or a list with one for each."""

    root: Location | Sequence[Location | None] | None
    drop_prefix: str | Sequence[str | None] | None
    dialect: str | Sequence[str | None] | None
    path_column: str | int | Sequence[str | int | None] | None
    label_column: str | int | Sequence[str | int | None] | None
    split_column: str | int | Sequence[str | int | None] | None
    labels: str | Sequence[str | None] | None
    label_separator: str | Sequence[str | None] | None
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
    split_column: str | int | None = None
    labels: str | None = None
    label_separator: str | None = None
    lexicon: Location | None = None
    encoding: str = "utf-8"
    strip_labels: bool = False
    kept: KeptColumns = field(default_factory=KeptColumns)  # the same for all manifests of a run
    needs_label: bool = True  # or else, for --relabel with --keep-columns, only a column that is named is the label

    def __post_init__(self) -> None:
        one_of("--labels", self.labels, (None, *LABELS))
        one_of("--dialect", self.dialect, (None, *DIALECTS))
        check_encoding(self.encoding)
        if self.label_separator == "":
            raise UsageError("--label-separator needs what stands between a label's characters, such as ' ' or '|'")

    @property
    def names_columns(self) -> bool:
        return (self.path_column, self.label_column, self.split_column) != (None, None, None) or bool(self.kept)


def per_manifest(locations: Location | Sequence[Location], keywords: ParsingKeywords) -> list[tuple[Location, Parsing]]:
    """Give each manifest its own options, validated."""
    listed = [locations] if isinstance(locations, str | os.PathLike) else list(locations)
    if not listed:
        raise UsageError("give at least one manifest")
    given: list[dict[str, Any]] = [{} for _ in listed]
    for name, value in keywords.items():
        if name not in ParsingKeywords.__annotations__:
            raise UsageError(f"there is no option {name!r}")
        values = list(value) if isinstance(value, list | tuple) else [value]
        if name == "label_column" and len(listed) == 1 and len(values) > 1:
            values = [",".join(map(str, values))]
        if len(values) == 1:
            values *= len(listed)
        if len(values) != len(listed):
            raise UsageError(
                f"give --{name.replace('_', '-')} once, or once for each of the {len(listed)} manifests, "
                f"with auto for the default; got {len(values)}"
            )
        for options, one in zip(given, values, strict=True):
            if one not in (None, "auto"):
                options[name] = one
    return [(location, Parsing(**options)) for location, options in zip(listed, given, strict=True)]
