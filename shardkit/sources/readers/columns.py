"""Which columns of a table, or keys of a record, hold the path and the label."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from shardkit.errors import ManifestError
from shardkit.names import IMAGE_NAME
from shardkit.runtime.display import excerpt
from shardkit.sources.options import Parsing
from shardkit.sources.readers.lines import most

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


def choose(name: str, columns: list[ColumnHead], parsing: Parsing) -> ColumnChoice:
    """Choose by the options, else by the evidence, or refuse."""

    def headed(pattern: re.Pattern[str], among: list[int]) -> list[int]:
        return [at for at in among if columns[at].heading and pattern.fullmatch(columns[at].heading)]

    given = None if parsing.label_column is None else _named(name, columns, parsing.label_column, "--label-column")
    used = [at for at, column in enumerate(columns) if at != given and (column.heading or any(column.cells))]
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
    others = [at for at in used if at != path]
    if given is None and headed(_BOXES, others) and not headed(_TEXT, others):
        raise ManifestError(
            f"{name} is a detection file: it has {_titles(columns, headed(_BOXES, others))}. {NOT_CROPS} "
            "If a column does label the whole image, give --label-column."
        )
    # pandas saves its row numbers under no heading.
    named = [at for at in others if columns[at].heading or not columns[path].heading]
    likely = [at for at in named if at not in headed(_NEVER, named)]
    masks = [at for at in likely if columns[at].names_images and _MASK.search(columns[at].heading)]
    known = sorted({*headed(_TEXT, likely), *headed(_LABEL, likely), *masks})
    blank = [path + 1] if not others and path + 1 < len(columns) else []
    label = _only(name, columns, "label", known, likely, blank) if given is None else given
    ignored = [at for at in others if at != label]
    path_name, label_name = (excerpt(columns[at].heading) if columns[at].heading else at + 1 for at in (path, label))
    description = f"the path in column {path_name}, the label in column {label_name}"
    if ignored:
        description += f"; not used: {_titles(columns, ignored)}"
    return ColumnChoice(path, label, "text" if headed(_TEXT, [label]) else None, description)
