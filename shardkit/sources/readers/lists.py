"""Choose the dialect of a list with one row a line, once, from its first lines."""

import re
from functools import partial, reduce
from itertools import dropwhile, islice
from pathlib import PurePosixPath

from shardkit.errors import Fault, ManifestError
from shardkit.names import IMAGE_EXTENSION, IMAGE_NAME
from shardkit.runtime.display import excerpt
from shardkit.schema.block import Block
from shardkit.sources.options import Parsing
from shardkit.sources.readers import RowStream, headers, headings, spaced, tables
from shardkit.sources.readers.boxes import COORDINATES, NOT_CROPS
from shardkit.sources.readers.lines import BLANK, Head, Lines, TextFile, most
from shardkit.sources.readers.patterns import PATTERNS

_SELF_EVIDENT = ("mjsynth", "icdar", "mlt", "iam", "mxnet", "cute80")  # tried in this order, before any table
_ROW_INSIDE = re.compile(rf"{IMAGE_EXTENSION}[ ,;|]")
_JSON_START = re.compile(r'[\[{]$|\[?\{"')
_JSON_ARRAY = re.compile(r'\s*\[\s*(?:\[|"[^\t]*"\s*[\],]\s*$|$)')


def _is_path(path: str, head: Head) -> bool:
    """Paths with no extension count only in a file that has no others."""
    if head.with_image:
        return bool(IMAGE_NAME.search(path) or re.search(r"://\S+$", path))
    return not headings.PATH.fullmatch(path) and bool(headers.PATH_LIKE.search(path))


def _fitting_lines(block: Block, head: Head) -> list[int]:
    good = block.good()
    return [line for line, path in zip(good.lines.tolist(), good.paths, strict=True) if _is_path(path, head)]


def _fits(dialect: str, head: Head) -> bool:
    pattern = PATTERNS[dialect]
    block = pattern.parse(head.lines)
    total = len(head.with_image) or sum(not line.startswith(pattern.comment) for line in head.by_number.values())
    return 2 * len(_fitting_lines(block, head)) > total and pattern.is_plausible(block)


def _unreadable(name: str, head: Head) -> ManifestError:
    if start := next((at for at, text in islice(head.by_number.items(), 1, 4) if _JSON_START.match(text)), None):
        return ManifestError(f"{name} seems to be JSON from line {start} on. Take off the lines above that.")
    example = (head.with_image or list(head.by_number.values()))[0]
    line = next(number for number, text in head.by_number.items() if text == example)
    if not head.with_image and COORDINATES.match(example):
        return ManifestError(f"{name}, line {line}: {excerpt(example)} is a box, as in a detection file. {NOT_CROPS}")
    return ManifestError(
        f"{name}, line {line}: cannot read {excerpt(example)}. The simplest list has on each line an image's path, "
        "a tab, and the label."
    )


def _detect(name: str, stem: str, head: Head, parsing: Parsing) -> str:
    """Return the name of a pattern, or the separator of a table."""
    if parsing.dialect in PATTERNS:
        return parsing.dialect
    if parsing.dialect:
        if separator := tables.separator_of(head, "\t" if parsing.dialect in ("tab", "tsv") else ",;|"):
            return separator
        raise _unreadable(name, head)
    if parsing.names_columns and (separator := tables.separator_of(head, "\t,;|")):
        return separator
    if not head.with_image and most(head.by_number.values(), COORDINATES.match) and not tables.has_known_header(head):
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
    if not head.with_image and not tables.has_known_header(head):
        general = ["\t", "space", ",;|", "paths"]
    for candidate in special + general:
        if candidate not in PATTERNS:
            if separator := tables.separator_of(head, candidate):
                return separator
        elif _fits(candidate, head):
            return candidate
    raise _unreadable(name, head)


def _reject_joined_rows(block: Block) -> Block:
    """Where a file with no final line end was joined to another, a label runs on into a path like the row's own."""
    if _ROW_INSIDE.search("\n".join(block.labels)):
        for at, (path, label) in enumerate(zip(block.paths, block.labels, strict=True)):
            own_form = re.escape(re.sub("[0-9]+", "0", path))
            if _ROW_INSIDE.search(label) and re.search(rf"[^ ,;|]{own_form}[ ,;|]", re.sub("[0-9]+", "0", label)):
                block.paths[at], block.labels[at] = f"{path} {label}", ""
                block.reject(at, Fault.BAD_ROW)
    return block


def _pattern_stream(file: TextFile, head: Head, dialect: str, stem: str, parsing: Parsing) -> RowStream:
    pattern = PATTERNS[dialect]
    first_row = headers.first_row(pattern, head, is_spaced=dialect == "space")
    if dialect == "space" and not parsing.dialect and (stream := spaced.sniff(file, head, first_row, parsing)):
        return stream
    labels = pattern.label_kind
    if dialect == "mxnet" and re.search(r"(?m)^[0-9]+\t[0-9]+\.000000\t[^\t]*$", head.lines.text):
        labels = "class"  # im2rec writes a class id as a float
    folder = stem.removesuffix("_gt") if dialect in ("coco-text", "iam", "iam-ok") else None
    titles = head.before(first_row)
    blocks = map(partial(pattern.parse, titles=titles), file.lines(first_row))
    return RowStream(dialect, pattern.description, blocks, labels, folder, titles=titles)


def sniff(file: TextFile, parsing: Parsing) -> RowStream:
    # The second piece has the last line of a short file, if that has no line end.
    start = list(islice(dropwhile(lambda lines: not lines.text.strip(BLANK + "\n"), file.lines()), 2))
    if not start:
        raise ManifestError(f"{file.name} is empty. It needs a line per image: the path, a tab, the label.")
    head, stem = Head(reduce(Lines.joined, start)), PurePosixPath(file.name).name.partition(".")[0]
    if not parsing.dialect and _JSON_ARRAY.match(head.by_number[min(head.by_number)]):
        raise ManifestError(
            f"{file.name} is a JSON list, but not of records with keys. Save each row as "
            '{"image": "1.jpg", "text": "north"}; from pandas, with orient="records".'
        )
    dialect = _detect(file.name, stem, head, parsing)
    if dialect in PATTERNS:
        stream = _pattern_stream(file, head, dialect, stem, parsing)
    else:
        stream = tables.sniff(file, head, dialect, parsing)
    if not parsing.dialect and dialect in ("space", "mlt", ",", ";", "|"):  # their labels are the rest of a line
        return stream._replace(blocks=map(_reject_joined_rows, stream.blocks))
    return stream
