"""Choose the dialect of a list with one row a line, once, from its first lines."""

import re
from collections.abc import Iterator
from itertools import chain, dropwhile
from pathlib import PurePosixPath

from shardkit.errors import ManifestError
from shardkit.manifest import quoting, tables
from shardkit.manifest.columns import NOT_CROPS, PATH_HEADING
from shardkit.manifest.lines import BLANK, Block, Sample
from shardkit.manifest.patterns import PATTERNS
from shardkit.manifest.rows import Listing, Rows
from shardkit.options import Parsing
from shardkit.text import IMAGE_EXTENSION, IMAGE_NAME, excerpt

_TITLE_LINES = 3
_COORDINATES = re.compile(r"(?: *-?[0-9.]++[, ]){4,}")


def _is_path(path: str, sample: Sample) -> bool:
    """Paths with no extension count only in a file that has no others."""
    if sample.with_image:
        return bool(IMAGE_NAME.search(path) or re.search(r"://\S+$", path))
    return not PATH_HEADING.fullmatch(path) and bool(tables.PATH_LIKE.search(path))


def _fitting(rows: Rows, sample: Sample) -> list[int]:
    return [rows.lines[at] for at, path in enumerate(rows.paths) if at not in rows.faults and _is_path(path, sample)]


def _fits(dialect: str, sample: Sample) -> bool:
    pattern = PATTERNS[dialect]
    rows = pattern.parse(sample.block)
    total = len(sample.with_image) or sum(not line.startswith(pattern.comment) for line in sample.lines.values())
    return 2 * len(_fitting(rows, sample)) > total and pattern.is_plausible(rows)


def _first_row(dialect: str, sample: Sample) -> int:
    """Return the line after a title and a header. In doubt a line is a row, so that it is accounted for."""
    rows = PATTERNS[dialect].parse(sample.block)
    first_good = min(_fitting(rows, sample), default=0)
    for at, path in enumerate(rows.paths):
        if rows.lines[at] >= first_good or re.search(IMAGE_EXTENSION, path):
            return rows.lines[at]
        # Any line of words fits the space dialect.
        is_title = dialect == "space" and at < _TITLE_LINES and not tables.PATH_LIKE.search(path)
        if at not in rows.faults and rows.labels[at] and not (is_title or PATH_HEADING.fullmatch(path)):
            return rows.lines[at]
    return sample.block.line


def _unreadable(name: str, sample: Sample) -> ManifestError:
    example = (sample.with_image or list(sample.lines.values()))[0]
    line = next(number for number, text in sample.lines.items() if text == example)
    if not sample.with_image and _COORDINATES.match(example):
        return ManifestError(f"{name}, line {line}: {excerpt(example)} is a box, as in a detection file. {NOT_CROPS}")
    return ManifestError(
        f"{name}, line {line}: cannot read {excerpt(example)}. The simplest list has on each line an image's path, "
        "a tab, and the label. If this is a known dialect, give --dialect."
    )


def _detect(name: str, stem: str, sample: Sample, parsing: Parsing) -> str:
    """Return the name of a pattern, or the separator of a table."""
    if parsing.dialect in PATTERNS:
        return parsing.dialect
    if parsing.dialect or parsing.path_column is not None or parsing.label_column is not None:
        among = quoting.DIALECTS[parsing.dialect][0] if parsing.dialect else "\t,;|"
        if separator := tables.separator_of(sample, among):
            return separator
        raise _unreadable(name, sample)
    if not sample.with_image and 2 * sum(map(bool, map(_COORDINATES.match, sample.lines.values()))) > len(sample.lines):
        raise _unreadable(name, sample)
    # Nothing in the rows of COCO-Text tells them from any other table of ids.
    special = ["mjsynth", "icdar", "mlt", "iam", "mxnet", "cute80", *["coco-text"] * stem.endswith("words_gt")]
    # A header, or a kind of label that those dialects do not have, says that this is a table like any other.
    if tables.has_known_header(sample):
        special = ["icdar", "iam"]
    elif parsing.labels in ("class", "class-names", "char-ids"):
        special.remove("mjsynth")
    elif parsing.labels == "text":
        special.remove("mxnet")
    general = ["\t,;|", "space", "paths"] if sample.with_image else ["\t", ",;|", "space", "paths"]
    if not sample.with_image and not PATH_HEADING.fullmatch(re.split("[,;|]", next(iter(sample.lines.values())))[0]):
        general = ["\t", "space", ",;|", "paths"]
    for candidate in special + general:
        if candidate not in PATTERNS:
            if separator := tables.separator_of(sample, candidate):
                return separator
        elif _fits(candidate, sample):
            return candidate
    raise _unreadable(name, sample)


def read(name: str, blocks: Iterator[Block], parsing: Parsing) -> Listing:
    blocks = dropwhile(lambda block: not block.text.strip(BLANK + "\n"), blocks)
    if (first := next(blocks, None)) is None:
        raise ManifestError(f"{name} is empty. It needs a line per image: the path, a tab, the label.")
    sample, blocks = Sample(first), chain([first], blocks)
    stem = PurePosixPath(name).name.partition(".")[0]
    if (dialect := _detect(name, stem, sample, parsing)) not in PATTERNS:
        return tables.read(name, sample, blocks, dialect, parsing)
    pattern, remarks = PATTERNS[dialect], list[str]()
    rows = map(pattern.parse, sample.blocks_from(_first_row(dialect, sample), blocks, remarks))
    folder = stem.removesuffix("_gt") if dialect in ("coco-text", "iam", "iam-ok") else None
    # im2rec writes a class id as a float.
    are_classes = dialect == "mxnet" and re.search(r"(?m)^[0-9]+\t[0-9]+\.000000\t[^\t]*$", sample.block.text)
    return Listing(dialect, pattern.description, rows, "class" if are_classes else pattern.labels, folder, remarks)
