"""Which columns of a table, or keys of a record, hold the path, the label and the split, and which others are kept."""

import re
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from shardkit.errors import ManifestError
from shardkit.names import IMAGE_NAME, IMAGE_PATH
from shardkit.runtime.display import excerpt, shell_word
from shardkit.schema.block import Block
from shardkit.schema.cells import means_missing
from shardkit.schema.column_names import cell_name, heading_of, is_same_column
from shardkit.schema.field import Field, field_type
from shardkit.schema.values import ValueField
from shardkit.sources.kept_columns import KeptColumns
from shardkit.sources.options import LABEL_SPELLINGS, Parsing
from shardkit.sources.readers import COLUMN_OPTIONS, RowStream, boxes, headings
from shardkit.sources.readers.label_columns import LabelColumns, sign, truth
from shardkit.sources.readers.lines import most
from shardkit.sources.readers.split_columns import SplitColumn, names_splits

_NUMBER = re.compile(r"[-+]?[0-9.,]+(?:[eE][-+]?[0-9]+)?")


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or means_missing(cell)


def _is_flag(cell: str) -> bool:
    return truth(cell) is not None or sign(cell) is not None


class ColumnChoice(NamedTuple):
    path: int
    label: int | None  # None with --labels none, where no column is plainly the label
    split: SplitColumn | None
    label_heading: str
    split_option: str
    description: str
    kept: dict[str, int]  # by their stored names
    label_columns: LabelColumns | None  # where the label has several

    @property
    def further(self) -> dict[str, int]:
        """The cells that a reader gives beside the path, the label and the split, each with its column."""
        cells = {cell_name(name): at for name, at in self.kept.items()}
        return cells | self.label_columns.cell_names if self.label_columns else cells

    @property
    def groups(self) -> dict[int, str]:
        """Name a group of a regular expression for each column that is read."""
        groups = {at: f"column{at}" for at in self.with_split.values()} | {self.path: "path"}
        return groups if self.label is None else groups | {self.label: "label"}

    @property
    def with_split(self) -> dict[str, int]:
        return self.further | {"split": self.split.position} if self.split else self.further

    @property
    def groups_by_cell(self) -> dict[str, str]:
        groups = self.groups
        return {name: groups[at] for name, at in self.with_split.items()}

    def stream(self, dialect: str, kind: str, blocks: Iterator[Block]) -> RowStream:
        """Return the rows of a manifest whose reader has given the `further` cells."""
        several = self.label_columns
        return RowStream(
            dialect,
            f"{kind}, with {self.description}",
            map(several.joined, blocks) if several else blocks,
            column_options=COLUMN_OPTIONS,
            label_heading=self.label_heading,
            split_option=self.split_option,
            columns=list(self.kept),
            label_classes=several.titles if several and several.are_flags else (),
            label_numbers=several.titles if several and several.has_headings and not several.are_flags else (),
            has_labels=self.label is not None,
        )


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

    def find(self, wanted: str) -> int | None:
        for fold in str, str.casefold:
            found = [at for at, head in enumerate(self.heads) if fold(head.heading) == fold(wanted)]
            if len(found) == 1:
                return found[0]
        return int(wanted) - 1 if re.fullmatch("[0-9]{1,6}", wanted) and 1 <= int(wanted) <= len(self.heads) else None

    def named(self, wanted: str | int | None, what: str) -> int | None:
        if wanted is None:
            return None
        if (found := self.find(str(wanted))) is not None:
            return found
        raise ManifestError(
            f"{self.name} has no single column {wanted!r}. Give --{what}-column a name, or a number from 1. "
            f"The columns are {self.titles(range(len(self.heads)))}."
        )

    def named_labels(self, wanted: str | int | None) -> list[int]:
        if wanted is None:
            return []
        names = [str(wanted)] if self.find(str(wanted)) is not None else map(str.strip, str(wanted).split(","))
        return [at for name in names if (at := self.named(name, "label")) is not None]

    def kept_by_name(self, kept: KeptColumns) -> dict[str, int]:
        found = {}
        for name in kept.types:
            if (at := self.find(name)) is not None or (at := self.find(heading_of(name))) is not None:
                found[name] = at
            elif any(is_same_column(name, head.heading) for head in self.heads):
                raise ManifestError(f"{self.name} has several columns {name!r}. Give --keep-columns their numbers.")
        return found

    def kept_as_well(self, among: list[int], named: dict[str, int], asked: KeptColumns) -> dict[str, int]:
        """Return the columns with those that `all` adds. pandas saves its row numbers under no heading, or its own."""
        kept = dict(named)
        for at in among:
            heading = self.heads[at].heading
            if self.has_header and heading in ("", "__index_level_0__"):
                continue
            if kept.setdefault(asked.name_for(heading or str(at + 1)), at) != at:
                raise ManifestError(f"{self.name} has several columns {heading!r}. Give --keep-columns their numbers.")
        return dict(sorted(kept.items(), key=itemgetter(1)))

    def option(self, what: str, at: int) -> str:
        heading = self.heads[at].heading
        is_unique = heading and [head.heading for head in self.heads].count(heading) == 1
        return f"--{what}-column {shell_word(heading) if is_unique else at + 1}"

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

    def labels(self, path: int, among: list[int], unused: list[int], label_type: type[Field] | None) -> list[int]:
        """`unused` are the columns with neither a heading nor a value."""
        candidates = self.label_candidates(among)
        if not among and path + 1 in unused:
            return [path + 1]
        if len(candidates) > 1 and (several := self._several(candidates, among, label_type)):
            return several
        is_number = label_type is not None and issubclass(label_type, ValueField)
        if not candidates or (candidates == self.headed(headings.SCORE, candidates) and not is_number):
            others = ""
            if among:
                option = self.option("label", (candidates or among)[0]) + (" --labels float" if candidates else "")
                others = f" If one of {self.titles(among)} is, name it, as in {option}."
            raise ManifestError(
                f"{self.name}: no column looks like the label.{others} "
                "To store images without labels, give --labels none."
            )
        return [self.only("label", candidates)]

    def _several(self, candidates: list[int], among: list[int], label_type: type[Field] | None) -> list[int]:
        """Return the columns of a label that takes several, where no other could be meant too."""
        flags = [at for at in candidates if most(self.heads[at].filled, _is_flag)]
        if label_type is None and flags == candidates and self.has_header:
            rows = zip(*(self.heads[at].cells for at in flags), strict=True)
            has_one_each = all(list(map(truth, row)).count(True) == 1 for row in rows)
            as_class = ", or --labels class if each image has one" if has_one_each else ""
            raise ManifestError(
                f"{self.name} has a column of 0 and 1 for each class: {self.titles(flags)}. "
                f"Give --labels multilabel{as_class}."
            )
        if label_type is None or not (label_type.takes_flags or label_type.takes_several):
            return []
        numbers = [at for at in among if self.heads[at].heading or not self.has_header]
        fitting = flags if label_type.takes_flags else [at for at in numbers if most(self.heads[at].filled, _is_number)]
        if len(fitting) > 1 and fitting != candidates:
            names = ",".join(self.heads[at].heading or str(at + 1) for at in fitting)
            raise ManifestError(
                f"{self.name}: cannot tell which of {self.titles(among)} make the label. "
                f"Name them, as in --label-column {shell_word(names)}."
            )
        return fitting if len(fitting) > 1 else []

    def label_columns(self, positions: list[int], label_type: type[Field] | None) -> LabelColumns | None:
        cells = [cell for at in positions for cell in self.heads[at].filled]
        is_multilabel = label_type is not None and label_type.takes_flags and label_type.takes_several
        has_class_heading = self.has_header and not self.headed(headings.LABEL, positions)
        is_one_flag = is_multilabel and has_class_heading and cells and all(map(_is_flag, cells))
        if len(positions) < 2 and not is_one_flag:
            return None
        if label_type is None or not (label_type.takes_flags or label_type.takes_several):
            raise ManifestError(
                f"{self.name}: --label-column names several columns. Give --labels floats if they are numbers. If "
                "each is a 0 or a 1 for a class, give --labels multilabel, or --labels class for one class an image."
            )
        titles = [self.heads[at].heading or str(at + 1) for at in positions]
        if len(set(titles)) < len(titles):
            raise ManifestError(f"{self.name}: two of the label's columns have the same heading. Rename one.")
        are_signs = "-1" in cells and None not in map(sign, cells)
        return LabelColumns(
            positions, titles, label_type.takes_flags, label_type.takes_several, are_signs, self.has_header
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
    labels, kept = columns.named_labels(parsing.label_column), columns.kept_by_name(parsing.kept)
    label_type = field_type(LABEL_SPELLINGS.get(parsing.labels, parsing.labels)) if parsing.labels else None
    split = columns.named(parsing.split_column, "split")
    given = [at for at in (path, *labels, split) if at is not None]
    if len(set(given)) < len(given):
        raise ManifestError(f"{name}: two of --path-column, --label-column and --split-column name the same column.")
    unused = [at for at, head in enumerate(heads) if not head.heading and not any(head.cells) and at not in given]
    others = [at for at in range(len(heads)) if at not in given and at not in unused]
    if path is None:
        if named_images := [at for at in given if heads[at].names_images and not others]:
            raise ManifestError(f"{name}: column {columns.title(named_images[0])} holds the paths. Name another.")
        # A column that is kept may be the path too, if no other names images.
        typed = [at for name, at in kept.items() if parsing.kept.types[name]]
        unkept = [at for at in others if at not in kept.values()]
        images = [at for at in others if heads[at].names_images and at not in typed]
        candidates = columns.path_candidates((unkept if set(images) & set(unkept) else images) or unkept or others)
        if len(candidates) > 2 and candidates == others:  # a page's own file of boxes has no paths
            columns.refuse_boxes(others[0], others[1:], is_label_settled=bool(labels))
        path = columns.only("path", candidates)
        others.remove(path)
    needs_label = not labels and parsing.labels != "none" and parsing.needs_label
    if split is None:
        split = columns.split(others, needs_label)
        others = [at for at in others if at != split]
    takes_numbers = bool(parsing.kept or (label_type and label_type.takes_several))
    columns.refuse_boxes(path, others, is_label_settled=not needs_label or takes_numbers)
    headed = columns.headed(headings.LABEL, others)
    others = [at for at in others if at not in kept.values()]
    if needs_label and headed and not set(headed) & set(others) and label_type is None:
        # The column that looks like the label is kept, perhaps only to hold out by it.
        labels = [columns.only("label", [*headed, *columns.label_candidates(others)])]
    elif needs_label:
        labels = columns.labels(path, others, unused, label_type)
    elif not labels and parsing.labels != "none" and parsing.kept:  # --relabel, where no guess may replace labels
        if parsing.kept.keeps_all and (unnamed := [at for at in headed if at in others]):
            heading = shell_word(f"all,{heads[unnamed[0]].heading}")
            raise ManifestError(
                f"{name}: cannot tell whether {columns.title(unnamed[0])} has new labels. If so, give "
                f"{columns.option('label', unnamed[0])}. To store it beside them, give --keep-columns {heading}."
            )
    elif not labels and not parsing.kept and len(candidates := columns.label_candidates(others)) == 1:
        labels = candidates
    label, others = next(iter(labels), None), [at for at in others if at not in labels]
    kept = columns.kept_as_well(others if parsing.kept.keeps_all else [], kept, parsing.kept)
    chosen = {"path": [path], "label": labels, "split": [] if split is None else [split]}
    description = ", ".join(
        f"the {what} in column {columns.title(own[0])}" if len(own) == 1 else f"the {what} in {columns.titles(own)}"
        for what, own in chosen.items()
        if own
    )
    if kept:
        description += f"; kept: {columns.titles(list(kept.values()))}"
    if ignored := [at for at in others if at not in kept.values()]:
        description += f"; not used: {columns.titles(ignored)}"
    split_column = None if split is None else SplitColumn(split, heads[split].heading)
    label_heading = "" if label is None else heads[label].heading
    split_option = "" if split is None else columns.option("split", split)
    return ColumnChoice(
        path,
        label,
        split_column,
        label_heading,
        split_option,
        description,
        kept,
        columns.label_columns(labels, label_type),
    )
