"""Tell the title and the header of a list from its first rows. In doubt a line is a row, and so is accounted for."""

import re
from typing import NamedTuple

from shardkit.errors import ManifestError
from shardkit.names import IMAGE_EXTENSION, IMAGE_PATH
from shardkit.runtime.display import excerpt
from shardkit.schema.block import Block
from shardkit.sources.readers import headings
from shardkit.sources.readers.columns import ColumnChoice
from shardkit.sources.readers.lines import Head, Lines, most
from shardkit.sources.readers.patterns import Pattern

PATH_LIKE = re.compile(r"[/\\]|\.[A-Za-z]\w{1,3}$|^\S*\d\S*$")
_MAX_TITLES = 20  # above a header, comments aside
_SPACED_TITLES = 3

Cells = dict[int, list[str]]  # of the first lines, by their numbers


def could_be_path(text: str) -> bool:
    """Say whether a cell with no image extension could be a path or an id. A title has spaces."""
    return bool(PATH_LIKE.search(text)) and " " not in text


def _is_row(cells: list[str]) -> bool:
    """A row has an image's name for a cell, or starts with a URL. A title may only mention one."""
    first_word = next(filter(None, cells), "").partition(" ")[0]
    return "://" in first_word or any(IMAGE_PATH.search(cell.removesuffix('"]')) for cell in cells)


def _is_known_header(cells: list[str], above: list[list[str]], below: list[list[str]], has_images: bool) -> bool:
    """A label such as "Name" or "image" makes no header of its row."""
    filled = list(filter(None, cells))
    paths = [at for at, cell in enumerate(cells) if headings.PATH.fullmatch(cell)]
    has_label = any(map(headings.LABEL.fullmatch, filled))
    if len(filled) < 2:
        return False
    if filled[:2] == ["0", "1"]:  # as pandas heads columns that have no names
        return not above
    if has_images and len(list(filter(headings.NUMBERED_PATH.fullmatch, cells))) > 1:
        return True
    if could_be_path(filled[0]) and not headings.PATH.fullmatch(filled[0]):
        return False
    alike_above = [row for row in above if len(list(filter(None, row))) == len(filled)]
    follows_paths = any(could_be_path(row[0]) for row in alike_above)
    if paths and has_label:
        return has_images or not follows_paths
    if has_images:
        return bool(paths or has_label) and not follows_paths
    # With one usual heading and no extensions to go by, the line must come first, and head a column of ids.
    id_columns = [0] if has_label else paths
    heads_ids = any(most([row[at] for row in below if at < len(row)], could_be_path) for at in id_columns)
    return not alike_above and (heads_ids or bool(headings.PATH.fullmatch(filled[0])))


def known_header(lines: Cells, has_images: bool) -> int | None:
    """Return the number of a line with usual headings, if one comes before any row."""
    rows, above, header = list(lines.values()), list[list[str]](), None
    for at, (number, cells) in enumerate(lines.items()):
        if _is_row(cells) or len(above) > _MAX_TITLES:
            break
        if _is_known_header(cells, above, rows[at + 1 :], has_images):
            if any(map(headings.PATH.fullmatch, cells)) and any(map(headings.LABEL.fullmatch, cells)):
                return number
            header = header or number  # unless it only names groups of columns, above a better one
        if not cells[0].startswith("#"):
            above.append(cells)
    return header


def _is_cut_row(line: str, has_images: bool) -> bool:
    """Say whether a line that does not fit starts with a path. Beside images' names, "v2" is a title."""
    first_cell = re.split(r"[\t,;|]", line.strip())[0]
    return could_be_path(first_cell) and not (has_images and re.fullmatch(r"[\w-]+", first_cell))


def table_header(lines: Cells, has_images: bool) -> tuple[int | None, int]:
    """Return the number of a table's header, if it has one, and that of the first line after it and any title."""
    if (header := known_header(lines, has_images)) is not None:
        return header, header + 1
    start = min(lines)
    widths = [len(cells) - (cells[-1] == "") for cells in lines.values() if _is_row(cells)]
    for number, cells in lines.items():
        filled = list(filter(None, cells))
        if _is_row(cells) or _is_cut_row("".join(filled[:1]), has_images):
            break
        if len(filled) > 1 and (could_be_path(filled[0]) or not has_images):
            break
        start = number + 1
        # A line of words is a header in any language, unless the rows have more cells, or all have fewer.
        fits_rows = 2 * sum(width <= len(cells) for width in widths) >= len(widths) and len(filled) <= max([2, *widths])
        if len(filled) > 1 and fits_rows:
            return number, start
    return None, start


def first_row(pattern: Pattern, head: Head, is_spaced: bool) -> int:
    """Return the line after the title and the header of a list in a pattern's dialect.

    Any line of words fits a dialect that `is_spaced`.
    """
    has_images = bool(head.with_image)
    words = {number: re.split(r"[\s,;|]+", line.strip()) for number, line in head.by_number.items()}
    header = known_header(words, has_images) or 0
    block = pattern.parse(head.lines)
    block = block.where(block.lines > header)
    rows = zip(block.lines.tolist(), block.paths, block.labels, block.faults.tolist(), strict=True)
    for at, (number, path, label, fault) in enumerate(rows):
        if re.search(IMAGE_EXTENSION, path):
            is_row = True
        elif fault:
            is_row = _is_cut_row(path, has_images)
        elif could_be_path(words[number][0]):
            is_row = True
        elif path.startswith("#") or (at < _SPACED_TITLES and headings.PATH.fullmatch(path)):
            is_row = False
        else:
            is_row = not has_images or (bool(label) and not (is_spaced and at < _SPACED_TITLES))
        if is_row:
            return int(number)
    return max(head.lines.first, header + 1)


class Header(NamedTuple):
    """The header of a list. Where lists were joined, a later one must have its columns in the same places."""

    file: str
    cells: list[str]
    separator: str
    choice: ColumnChoice

    def _is_contradicted(self, line: str) -> bool:
        own = [cell.casefold() for cell in self.cells]
        cells = [cell.strip('"# ').casefold() for cell in line.rstrip(self.separator).split(self.separator)]
        if _is_row(cells) or own[self.choice.path] not in cells or len(set(own) & set(filter(None, cells))) < 2:
            return False
        have_moved = any(cells[at : at + 1] != own[at : at + 1] for at in self.choice.groups)
        return have_moved or len(cells) > len(own)

    def check(self, lines: Lines, block: Block) -> Block:
        """Refuse another header. It shows as a row that does not fit, or that has a heading for its path."""
        suspects = [at for at, _ in block.rejected()]
        spellings = {spell(cell) for cell in self.cells for spell in (str, str.lower, str.upper, str.title)}
        spellings |= {f'"{cell}"' for cell in spellings}
        if not spellings.isdisjoint(block.paths):
            suspects += [at for at, path in enumerate(block.paths) if path in spellings]
        texts = lines.text.split("\n") if suspects else []
        for number in sorted(block.lines[suspects].tolist()):
            if self._is_contradicted(line := texts[number - lines.first]):
                raise ManifestError(
                    f"{self.file}, line {number}: {excerpt(line)} is a second header, with other columns than the "
                    "first. Cut the list in two above that line, and give both as manifests."
                )
        return block
