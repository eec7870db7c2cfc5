"""Which columns of a table, or keys of a record, hold the path and the label."""

import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from shardkit.errors import ManifestError
from shardkit.names import IMAGE_NAME
from shardkit.runtime.display import excerpt
from shardkit.sources.options import Parsing
from shardkit.sources.readers.lines import most
from shardkit.sources.readers.split_columns import SplitColumn, names_splits

PATH_HEADING = re.compile(
    r'(?i)["# ]*(?:image|img|file|picture|crop|filename|fpath)?[ _-]?(?:file|img)?[ _-]?(?:name|path|id|url)?s?"?'
)
_TEXT = re.compile(r"(?i)text|words?|transcription|transcript|caption|sentence|gt|ground.?truth")
_LABEL = re.compile(r"(?i)labels?|class(?:.?(?:id|name))?|category|target")
_MASK = re.compile(r"(?i)mask|seg|label|annot|gt")
_NEVER = re.compile(r"(?i)unnamed: 0|index|idx|id|row|#|no\.?|width|height|split|conf(?:idence)?|score")
_BOXES = re.compile(r"(?i)[xy]_?(?:min|max)|b?box(?:es)?|polygons?|points|objects|annotations")
NOT_CROPS = "shardkit stores one label an image, so cut the crops out first, and list those."


class ColumnChoice(NamedTuple):
    path: int
    label: int
    split: SplitColumn | None
    label_kind: str | None  # where the heading says it
    description: str


class ColumnHead(NamedTuple):
    heading: str  # empty where there is none
    cells: Sequence[str]  # of the first rows

    @property
    def names_images(self) -> bool:
        return most([cell.strip() for cell in self.cells if cell.strip()], IMAGE_NAME.search)


def _titles(columns: list[ColumnHead], positions: Sequence[int]) -> str:
    shown = [
        excerpt(columns[at].heading, 40) if columns[at].heading else f"{at + 1} ({excerpt(columns[at].cells[0], 40)})"
        for at in positions[:12]
    ]
    return ", ".join([*shown, "..."] if len(positions) > 12 else shown)


def _named(name: str, columns: list[ColumnHead], wanted: str | int, option: str) -> int:
    for fold in str, str.casefold:
        found = [at for at, column in enumerate(columns) if fold(column.heading) == fold(str(wanted))]
        if len(found) == 1:
            return found[0]
    if re.fullmatch("[0-9]{1,6}", str(wanted)) and 1 <= int(wanted) <= len(columns):
        return int(wanted) - 1
    raise ManifestError(
        f"{name} has no single column {wanted!r}. Give {option} a name, or a number from 1. "
        f"The columns are {_titles(columns, range(len(columns)))}."
    )


def _only(name: str, columns: list[ColumnHead], what: str, *tiers: list[int]) -> int:
    """Return the one column in the first tier that has any."""
    found = next(filter(None, tiers), [])
    if len(found) != 1:
        among = f"The candidates are {_titles(columns, found)}" if found else "There is no candidate"
        raise ManifestError(f"{name}: cannot tell which column is the {what}. {among}. Give --{what}-column.")
    return found[0]


def _headed(columns: list[ColumnHead], pattern: re.Pattern[str], among: list[int]) -> list[int]:
    return [at for at in among if columns[at].heading and pattern.fullmatch(columns[at].heading)]


def _label_candidates(columns: list[ColumnHead], among: list[int]) -> tuple[list[int], list[int]]:
    """Return the columns that have a label's usual heading, and all that could be the label."""
    has_header = any(column.heading for column in columns)
    # pandas saves its row numbers under no heading.
    named = [at for at in among if columns[at].heading or not has_header]
    likely = [at for at in named if at not in _headed(columns, _NEVER, named)]
    masks = [at for at in likely if columns[at].names_images and _MASK.search(columns[at].heading)]
    return sorted({*_headed(columns, _TEXT, likely), *_headed(columns, _LABEL, likely), *masks}), likely


def _find_split(name: str, columns: list[ColumnHead], among: list[int], needs_label: bool) -> int | None:
    """Return the column that names the splits by its heading or its values, if there is one."""
    found = [at for at in among if columns[at].heading.lower() == "split"]
    if not found:
        found = [at for at in among if names_splits(*columns[at])]
        if needs_label:  # "train" is a class or a word too
            best = next(filter(None, _label_candidates(columns, among)), [])
            found = [at for at in found if set(best) - {at}]
    return _only(name, columns, "split", found) if found else None


def choose(name: str, columns: list[ColumnHead], parsing: Parsing) -> ColumnChoice:
    """Choose by the options, else by the evidence, or refuse."""

    headed = partial(_headed, columns)

    given = None if parsing.label_column is None else _named(name, columns, parsing.label_column, "--label-column")
    split = None if parsing.split_column is None else _named(name, columns, parsing.split_column, "--split-column")
    used = [at for at, column in enumerate(columns) if column.heading or any(column.cells)]
    used = [at for at in used if at not in (given, split)]
    if parsing.path_column is not None:
        path = _named(name, columns, parsing.path_column, "--path-column")
    else:
        images = [at for at in used if columns[at].names_images]
        unmasked = [at for at in images if not _MASK.search(columns[at].heading)] or images
        # Without headings, an image comes before its mask.
        first = unmasked if any(column.heading for column in columns) else unmasked[:1]
        path = _only(name, columns, "path", first, headed(PATH_HEADING, used), used[:1] if len(used) <= 2 else used)
    if given == path:
        raise ManifestError(f"{name}: --path-column and --label-column name the same column.")
    if split is not None and split in (path, given):
        raise ManifestError(f"{name}: --split-column names the column of the path or the label.")
    others = [at for at in used if at != path]
    if split is None:
        split = _find_split(name, columns, others, needs_label=given is None)
        others = [at for at in others if at != split]
    if given is None and headed(_BOXES, others) and not headed(_TEXT, others):
        raise ManifestError(
            f"{name} is a detection file: it has {_titles(columns, headed(_BOXES, others))}. {NOT_CROPS} "
            "If a column does label the whole image, give --label-column."
        )
    known, likely = _label_candidates(columns, others)
    blank = [path + 1] if not others and path + 1 < len(columns) and path + 1 != split else []
    label = _only(name, columns, "label", known, likely, blank) if given is None else given
    ignored = [at for at in others if at != label]
    path_name, label_name = (excerpt(columns[at].heading) if columns[at].heading else at + 1 for at in (path, label))
    description = f"the path in column {path_name}, the label in column {label_name}"
    split_column = None if split is None else SplitColumn(split, columns[split].heading)
    if split_column:
        split_name = excerpt(split_column.heading) if split_column.heading else split_column.position + 1
        description += f", the split in column {split_name}"
    if ignored:
        description += f"; not used: {_titles(columns, ignored)}"
    return ColumnChoice(path, label, split_column, "text" if headed(_TEXT, [label]) else None, description)
