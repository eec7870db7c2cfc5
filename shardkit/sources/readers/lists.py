"""Choose the dialect of a list with one row a line, once, from its first lines."""

import re
from pathlib import PurePosixPath

from shardkit.errors import ManifestError
from shardkit.names import IMAGE_EXTENSION, IMAGE_NAME
from shardkit.runtime.display import excerpt
from shardkit.schema.block import Block
from shardkit.sources.options import Parsing
from shardkit.sources.readers import RowStream, tables
from shardkit.sources.readers.columns import NOT_CROPS, PATH_HEADING
from shardkit.sources.readers.lines import BLANK, Head, TextFile, most
from shardkit.sources.readers.patterns import PATTERNS

_TITLE_LINES = 3
_SELF_EVIDENT = ("mjsynth", "icdar", "mlt", "iam", "mxnet", "cute80")  # tried in this order, before any table
_COORDINATES = re.compile(r"(?: *-?[0-9.]++[, ]){4,}")


def _is_path(path: str, head: Head) -> bool:
    """Paths with no extension count only in a file that has no others."""
    if head.with_image:
        return bool(IMAGE_NAME.search(path) or re.search(r"://\S+$", path))
    return not PATH_HEADING.fullmatch(path) and bool(tables.PATH_LIKE.search(path))


def _fitting_lines(block: Block, head: Head) -> list[int]:
    good = block.good()
    return [line for line, path in zip(good.lines.tolist(), good.paths, strict=True) if _is_path(path, head)]


def _fits(dialect: str, head: Head) -> bool:
    pattern = PATTERNS[dialect]
    block = pattern.parse(head.lines)
    total = len(head.with_image) or sum(not line.startswith(pattern.comment) for line in head.by_number.values())
    return 2 * len(_fitting_lines(block, head)) > total and pattern.is_plausible(block)


def _first_row(dialect: str, head: Head) -> int:
    """Return the line after a title and a header. In doubt a line is a row, so that it is accounted for."""
    block = PATTERNS[dialect].parse(head.lines)
    first_good = min(_fitting_lines(block, head), default=0)
    for at, (line, path) in enumerate(zip(block.lines.tolist(), block.paths, strict=True)):
        if line >= first_good or re.search(IMAGE_EXTENSION, path):
            return int(line)
        # Any line of words fits the space dialect.
        is_title = dialect == "space" and at < _TITLE_LINES and not tables.PATH_LIKE.search(path)
        if not block.faults[at] and block.labels[at] and not (is_title or PATH_HEADING.fullmatch(path)):
            return int(line)
    return head.lines.first


def _unreadable(name: str, head: Head) -> ManifestError:
    example = (head.with_image or list(head.by_number.values()))[0]
    line = next(number for number, text in head.by_number.items() if text == example)
    if not head.with_image and _COORDINATES.match(example):
        return ManifestError(f"{name}, line {line}: {excerpt(example)} is a box, as in a detection file. {NOT_CROPS}")
    return ManifestError(
        f"{name}, line {line}: cannot read {excerpt(example)}. The simplest list has on each line an image's path, "
        "a tab, and the label. If this is a known dialect, give --dialect."
    )


def _detect(name: str, stem: str, head: Head, parsing: Parsing) -> str:
    """Return the name of a pattern, or the separator of a table."""
    if parsing.dialect in PATTERNS:
        return parsing.dialect
    if parsing.dialect or parsing.path_column is not None or parsing.label_column is not None:
        among = {None: "\t,;|", "tab": "\t", "tsv": "\t"}.get(parsing.dialect, ",;|")
        if separator := tables.separator_of(head, among):
            return separator
        raise _unreadable(name, head)
    if not head.with_image and most(head.by_number.values(), _COORDINATES.match):
        raise _unreadable(name, head)
    special = list(_SELF_EVIDENT)
    if stem.endswith("words_gt"):  # nothing in the rows of COCO-Text tells them from any other table of ids
        special.append("coco-text")
    # A header, or a kind of label that those dialects do not have, says that this is a table like any other.
    if tables.has_known_header(head):
        special = ["icdar", "iam"]
    elif parsing.labels not in (None, "text", "lexicon", "none"):
        special.remove("mjsynth")
    elif parsing.labels == "text":
        special.remove("mxnet")
    general = ["\t,;|", "space", "paths"] if head.with_image else ["\t", ",;|", "space", "paths"]
    if not head.with_image and not PATH_HEADING.fullmatch(re.split("[,;|]", next(iter(head.by_number.values())))[0]):
        general = ["\t", "space", ",;|", "paths"]
    for candidate in special + general:
        if candidate not in PATTERNS:
            if separator := tables.separator_of(head, candidate):
                return separator
        elif _fits(candidate, head):
            return candidate
    raise _unreadable(name, head)


def sniff(file: TextFile, parsing: Parsing) -> RowStream:
    start = next((lines for lines in file.lines() if lines.text.strip(BLANK + "\n")), None)
    if start is None:
        raise ManifestError(f"{file.name} is empty. It needs a line per image: the path, a tab, the label.")
    head, stem = Head(start), PurePosixPath(file.name).name.partition(".")[0]
    dialect = _detect(file.name, stem, head, parsing)
    if dialect not in PATTERNS:
        return tables.sniff(file, head, dialect, parsing)
    pattern, first_row = PATTERNS[dialect], _first_row(dialect, head)
    labels = pattern.label_kind
    if dialect == "mxnet" and re.search(r"(?m)^[0-9]+\t[0-9]+\.000000\t[^\t]*$", head.lines.text):
        labels = "class"  # im2rec writes a class id as a float
    folder = stem.removesuffix("_gt") if dialect in ("coco-text", "iam", "iam-ok") else None
    blocks = map(pattern.parse, file.lines(first_row))
    return RowStream(dialect, pattern.description, blocks, labels, folder, head.remarks(first_row))
