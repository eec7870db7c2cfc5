"""Which columns of a table, or keys of a record, hold the path, the label and the split."""

import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from shardkit.errors import ManifestError
from shardkit.names import IMAGE_NAME, IMAGE_PATH
from shardkit.runtime.display import excerpt, printable
from shardkit.sources.options import Parsing
from shardkit.sources.readers import boxes, headings
from shardkit.sources.readers.lines import most
from shardkit.sources.readers.split_columns import SplitColumn, names_splits


class ColumnChoice(NamedTuple):
    path: int
    label: int | None  # None with --labels none, where no column is plainly the label
    split: SplitColumn | None
    label_heading: str
    split_option: str
    description: str


class ColumnHead(NamedTuple):
    heading: str  # empty where there is none
    cells: Sequence[str]  # of the first rows

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def names_images(self) -> bool:
        return most(self.filled, IMAGE_PATH.search)


class _Columns:
    """The columns of one manifest. Methods take and return their positions."""

    def __init__(self, name: str, heads: list[ColumnHead], other_reading: str) -> None:
        self.name, self.heads, self._other_reading = name, heads, other_reading
        self.has_header = any(head.heading for head in heads)

    def title(self, at: int) -> str:
        return excerpt(self.heads[at].heading) if self.heads[at].heading else str(at + 1)

    def titles(self, positions: Sequence[int]) -> str:
        def with_example(at: int) -> str:
            heading, cells = self.heads[at]
            return excerpt(heading, 40) if heading else f"{at + 1} ({excerpt(cells[0], 40)})"

        shown = list(map(with_example, positions[:12]))
        return ", ".join([*shown, "..."] if len(positions) > 12 else shown)

    def headed(self, pattern: re.Pattern[str], among: list[int]) -> list[int]:
        return [at for at in among if pattern.fullmatch(self.heads[at].heading)]

    def named(self, wanted: str | int | None, what: str) -> int | None:
        if wanted is None:
            return None
        for fold in str, str.casefold:
            found = [at for at, head in enumerate(self.heads) if fold(head.heading) == fold(str(wanted))]
            if len(found) == 1:
                return found[0]
        if re.fullmatch("[0-9]{1,6}", str(wanted)) and 1 <= int(wanted) <= len(self.heads):
            return int(wanted) - 1
        raise ManifestError(
            f"{self.name} has no single column {wanted!r}. Give --{what}-column a name, or a number from 1. "
            f"The columns are {self.titles(range(len(self.heads)))}."
        )

    def option(self, what: str, at: int) -> str:
        heading = self.heads[at].heading
        is_unique = heading and [head.heading for head in self.heads].count(heading) == 1
        return f"--{what}-column {printable(shlex.quote(heading)) if is_unique else at + 1}"

    def only(self, what: str, candidates: list[int]) -> int:
        if len(candidates) == 1:
            return candidates[0]
        problem = f"{self.name}: cannot tell which column is the {what}"
        if not candidates:
            raise ManifestError(f"{problem}. There is no candidate.")
        raise ManifestError(
            f"{problem}. The candidates are {self.titles(candidates)}. "
            f"Name one, as in {self.option(what, candidates[0])}.{self._other_reading if what == 'label' else ''}"
        )

    def path_candidates(self, among: list[int]) -> list[int]:
        images = [at for at in among if self.heads[at].names_images]
        unmasked = [at for at in images if not headings.MASK.search(self.heads[at].heading)] or images
        if unmasked and self.has_header:  # a file's name says more than a link that only mentions one
            return [at for at in unmasked if most(self.heads[at].filled, IMAGE_NAME.search)] or unmasked
        if unmasked:
            return unmasked[:1]  # without headings, an image comes before its mask
        return self.headed(headings.PATH, among) or (among[:1] if len(among) <= 2 else among)

    def label_candidates(self, among: list[int]) -> list[int]:
        """Return the columns with a label's usual heading, or else all that could be the label."""
        # pandas saves its row numbers under no heading.
        named = [at for at in among if self.heads[at].heading or not self.has_header]
        likely = [at for at in named if not headings.BOOKKEEPING.fullmatch(self.heads[at].heading)]
        masks = [at for at in likely if self.heads[at].names_images and headings.MASK.search(self.heads[at].heading)]
        return sorted({*self.headed(headings.LABEL, likely), *masks}) or likely

    def split(self, among: list[int], needs_label: bool) -> int | None:
        """Return the column that names the splits by its heading or its values, if there is one."""
        found = [at for at in among if self.heads[at].heading.lower() == "split"]
        if not found:
            found = [at for at in among if names_splits(*self.heads[at])]
            labels = self.label_candidates(among)
            if needs_label and len(labels) == 1 and not self.headed(headings.SPLIT, labels):
                found = [at for at in found if at not in labels]  # "train" is a class or a word too
        return self.only("split", found) if found else None

    def label(self, path: int, among: list[int], unused: list[int]) -> int:
        """`unused` are the columns with neither a heading nor a value."""
        candidates = self.label_candidates(among)
        if not among and path + 1 in unused:
            return path + 1
        self._refuse_one_hot(candidates)
        if not candidates or candidates == self.headed(headings.SCORE, candidates):
            others = (
                f" If one of {self.titles(among)} is, name it, as in {self.option('label', among[0])}." if among else ""
            )
            raise ManifestError(
                f"{self.name}: no column looks like the label.{others} "
                "To store images without labels, give --labels none."
            )
        return self.only("label", candidates)

    def _refuse_one_hot(self, candidates: list[int]) -> None:
        rows = [sorted(map(str.strip, row)) for row in zip(*(self.heads[at].cells for at in candidates), strict=True)]
        one_hot = ["0"] * (len(candidates) - 1) + ["1"]
        if len(candidates) > 1 and len(rows) > 1 and all(row == one_hot for row in rows):
            raise ManifestError(
                f"{self.name} has a column of 0 and 1 for each class: {self.titles(candidates)}. "
                "shardkit reads a class from one column, so save the list with the class's name on each row."
            )

    def refuse_boxes(self, path: int, among: list[int], is_label_settled: bool) -> None:
        """With one row for each image, a box may merely say where a crop came from. Naming the label says so."""
        heads, paths = {at: self.heads[at] for at in among}, self.heads[path].cells
        rest = list(zip(paths, *(head.cells for head in heads.values()), strict=True))
        found = boxes.box_columns(dict(heads), boxes.repeat(paths, rest))
        if not found:
            return
        are_pages = boxes.repeat(paths, list(zip(*(heads[at].cells for at in found), strict=True)))
        if is_label_settled and not are_pages:
            return
        message = f"{self.name} is a detection file: it has boxes in {self.titles(found)}. {boxes.NOT_CROPS}"
        plain = [at for at in among if at not in found and not most(heads[at].filled, re.compile(r"[\[{]").match)]
        candidates = self.label_candidates(plain)
        wordy = [at for at in candidates if not most(heads[at].filled, re.compile(r"[-0-9.]+").fullmatch)]
        if not candidates and not self.has_header and len(found) % 2:
            candidates = found[-1:]  # a number after an even count of coordinates
        if candidates and not are_pages:
            option = self.option("label", (wordy or candidates)[0])
            message += f" If each image is a crop already, or has one label as a whole, name that, as in {option}."
        raise ManifestError(message)


def choose(name: str, heads: list[ColumnHead], parsing: Parsing, other_reading: str = "") -> ColumnChoice:
    """Choose by the options, else by the evidence, or refuse. `other_reading` ends the message for several labels."""
    columns = _Columns(name, heads, other_reading)
    path = columns.named(parsing.path_column, "path")
    label = columns.named(parsing.label_column, "label")
    split = columns.named(parsing.split_column, "split")
    given = [at for at in (path, label, split) if at is not None]
    if len(set(given)) < len(given):
        raise ManifestError(f"{name}: two of --path-column, --label-column and --split-column name the same column.")
    unused = [at for at, head in enumerate(heads) if not head.heading and not any(head.cells) and at not in given]
    others = [at for at in range(len(heads)) if at not in given and at not in unused]
    if path is None:
        if named_images := [at for at in given if heads[at].names_images and not others]:
            raise ManifestError(f"{name}: column {columns.title(named_images[0])} holds the paths. Name another.")
        candidates = columns.path_candidates(others)
        if len(candidates) > 2 and candidates == others:  # a page's own file of boxes has no paths
            columns.refuse_boxes(others[0], others[1:], is_label_settled=label is not None)
        path = columns.only("path", candidates)
        others.remove(path)
    needs_label = label is None and parsing.labels != "none"
    if split is None:
        split = columns.split(others, needs_label)
        others = [at for at in others if at != split]
    columns.refuse_boxes(path, others, is_label_settled=not needs_label)
    if needs_label:
        label = columns.label(path, others, unused)
    elif label is None and len(candidates := columns.label_candidates(others)) == 1:
        label = candidates[0]
    chosen = {"path": path, "label": label, "split": split}
    description = ", ".join(
        f"the {what} in column {columns.title(at)}" for what, at in chosen.items() if at is not None
    )
    if ignored := [at for at in others if at != label]:
        description += f"; not used: {columns.titles(ignored)}"
    split_column = None if split is None else SplitColumn(split, heads[split].heading)
    label_heading = "" if label is None else heads[label].heading
    split_option = "" if split is None else columns.option("split", split)
    return ColumnChoice(path, label, split_column, label_heading, split_option, description)
