"""Check a manifest's columns against their types, and find out the types that are not known yet."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from shardkit.errors import ManifestError
from shardkit.runtime.display import excerpt
from shardkit.schema import FIELD_TYPES
from shardkit.schema.block import Block
from shardkit.schema.cells import TEXT_MARK
from shardkit.schema.column_names import MAX_COLUMNS, MAX_FILE_COLUMNS, MAX_NAME_BYTES
from shardkit.schema.field import Field, FileField, LabelStats, new_column, settled
from shardkit.schema.values import ValueField
from shardkit.sources.kept_columns import KeptColumns
from shardkit.sources.number_marks import NumberDoubts


class _Candidate:
    """A type that a column may have."""

    def __init__(self, place: str, field: ValueField) -> None:
        self.field, self.stats, self.has_value = field, LabelStats(place, type(field)), False

    def suits(self, cells: list[str]) -> bool:
        if not self.field.is_shown_by(cells, self.stats):
            return False
        self.has_value = self.has_value or any(self.field.stored(cells))
        return True


class ColumnSurvey:
    """What one manifest has in one column. Where its type is not `known`, `field` is text, which fits any cell."""

    def __init__(self, place: str, name: str, known: Field | None, is_typed: bool) -> None:
        self.field, self.is_known = known or new_column(name, "text"), known is not None
        self.stats, self.is_typed = LabelStats(place, type(self.field), is_typed=True), is_typed
        self.has_other_than_text = False  # in JSON or Parquet
        self.doubts = NumberDoubts(place, name)
        fields = () if known else (new_column(name, type_name) for type_name in FIELD_TYPES)
        self.candidates = {
            own.type_name: _Candidate(place, own) for own in fields if isinstance(own, ValueField) and own.sign
        }

    def needs_spelling(self, field: Field) -> bool:
        """Say whether any cell is not in the form that the column's final type stores."""
        own = self.candidates.get(field.type_name) or (self if field.type_name == self.field.type_name else None)
        return own is None or own.stats.needs_spelling

    def infer(self, cells: list[str], lists_lack_brackets: bool = False) -> None:
        lists = cells
        if lists_lack_brackets:
            lists = [cell if cell[:1] in ("", "[", TEXT_MARK) else f"[{cell}]" for cell in cells]
        self.candidates = {
            name: own for name, own in self.candidates.items() if own.suits(lists if own.field.takes_several else cells)
        }
        if self.is_typed and not self.has_other_than_text:
            self.has_other_than_text = any(cell and cell[0] != TEXT_MARK for cell in cells)

    def note(self, cells: list[str]) -> None:
        could_be_float = "float" in self.candidates
        self.infer(cells)
        if could_be_float and not self.is_typed:
            self.doubts.note_first(cells)
            if "float" not in self.candidates:
                self.doubts.note_odd(cells)
            else:
                self.doubts.note_points(cells)


def conclude_surveys(surveys: Collection[ColumnSurvey], has_decimal_commas: bool) -> list[str]:
    """Refuse a type that is in doubt, and return the remarks on the columns that stay text."""
    has_decimal_commas = has_decimal_commas or any(survey.doubts.has_decimal_comma for survey in surveys)
    for survey in surveys:
        if has_decimal_commas and "float" in survey.candidates:
            survey.doubts.refuse_thousands()
    return [remark for survey in surveys if not survey.candidates for remark in survey.doubts.remarks]


def surveys_of(
    place: str, names: Sequence[str], kept: KeptColumns, known: Mapping[str, Field], is_typed: bool
) -> dict[str, ColumnSurvey]:
    """A type that is given counts before one that is `known` from a dataset."""
    surveys = {}
    for name in names:
        field, given = known.get(name), kept.types.get(name)
        if given and not (field and field.type_name == given):
            field = new_column(name, given)
        surveys[name] = ColumnSurvey(place, name, field, is_typed)
    refuse_over_limits(place, [survey.field for survey in surveys.values()])
    return surveys


def survey_block(surveys: Iterable[ColumnSurvey], block: Block) -> None:
    """Reject the rows with a value that does not fit. The others tell the types that are not known."""
    for survey in surveys:
        survey.field.parse(block, survey.stats)
    for survey in surveys:
        if not survey.is_known:
            survey.note(block.good_cells(survey.field.name))


def column_for(name: str, surveys: list[ColumnSurvey], stored: Field | None) -> Field:
    """Return the field that holds what all manifests have in a column. It has the ids of the `stored` one."""
    stats = [survey.stats for survey in surveys]
    if not surveys[0].is_known:
        for type_name in surveys[0].candidates:
            candidates = [survey.candidates[type_name] for survey in surveys if type_name in survey.candidates]
            if len(candidates) == len(surveys) and any(one.has_value for one in candidates):
                stats = [one.stats for one in candidates]
                break
        else:
            # JSON keeps a number apart from a text. A table's own cells are no JSON.
            if all(one.is_typed for one in surveys) and any(one.has_other_than_text for one in surveys):
                return new_column(name, "json")
    if stored and stats[0].field_type is not type(stored):
        stored = None
    empty = stats[0].field_type.for_labels(stats, stored)  # which may refuse them
    return replace(settled(stored or empty, stats), column=name)


def refuse_over_limits(place: str, columns: Sequence[Field]) -> None:
    files = [field for field in columns if isinstance(field, FileField)]
    if len(columns) > MAX_COLUMNS or len(files) > MAX_FILE_COLUMNS:
        raise ManifestError(
            f"{place}: over the limit of {MAX_COLUMNS} columns, of which {MAX_FILE_COLUMNS} may be files. Name fewer "
            "in --keep-columns, or save many numbers as one list."
        )
    taken: dict[str, Field] = {}  # the names of features, members and a batch's fields
    for field in columns:
        name = field.key
        if len(name.encode(errors="replace")) > MAX_NAME_BYTES or not name.isprintable():
            raise ManifestError(
                f"{place}: a column's name is printable and has at most {MAX_NAME_BYTES} bytes, unlike "
                f"{excerpt(name)}. Rename it, or leave it out of --keep-columns."
            )
        names = [name.casefold() + suffix for suffix in ("", "/text", "/filename")]
        names += [f".{field.member_name}"] if isinstance(field, FileField) else []
        names += [f"{name.casefold()}_length"] if field.takes_several else []
        for own in names:
            if taken.setdefault(own, field) is not field:
                raise ManifestError(
                    f"{place}: the columns {excerpt(taken[own].key)} and {excerpt(name)} would be stored under one "
                    "name. Rename one, or leave it out of --keep-columns."
                )
