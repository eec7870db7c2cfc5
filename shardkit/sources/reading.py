"""Read a manifest by its description: turn its labels into their stored form, and count what they hold."""

import re
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from shardkit.dataset.paths import file_names
from shardkit.errors import Fault, ManifestError
from shardkit.redaction import redact
from shardkit.runtime.display import counted, excerpt
from shardkit.schema.block import Block
from shardkit.schema.cells import as_json, as_typed, unmarked
from shardkit.schema.field import Field, LabelStats, explained
from shardkit.sources.charsets import Lexicon
from shardkit.sources.column_reading import conclude_surveys, survey_block, surveys_of
from shardkit.sources.manifest import Manifest
from shardkit.sources.number_marks import with_decimal_points
from shardkit.sources.roots import count_present
from shardkit.sources.separators import join_characters
from shardkit.sources.sniffing import Description, LabelOptions, sniff

_NUMBER = r"-?[0-9]++(?:\.[0-9]++)?(?:[eE][-+][0-9]++)?"
# These search all labels of a block at once, with a NUL before and after each, three times as fast as a loop.
_NUMBERS = re.compile(rf"\0[ \[]*+{_NUMBER}(?:[ ,]++{_NUMBER})*+[ \]]*+(?=\0)")
_LEADING_ZERO = re.compile(r"\0 *0[0-9]")
_EXAMPLES = 3


def _count_numbers(block: Block) -> int | None:
    """Count the labels that could be ids. Return None if one has a leading zero, which shows that they are text."""
    numbers = _NUMBERS.findall("\0".join(["", *block.good().labels, ""]))
    return None if _LEADING_ZERO.search("".join(numbers)) else len(numbers)


def _could_be_ids(description: Description) -> ManifestError:
    has_lexicon = count_present(description.manifest.home, ["lexicon.txt"])
    is_spaced = re.search(r": '[0-9]( [0-9])+'$", description.first_label)
    has_several = re.search(r": '.*[0-9],? +-?[0-9]", description.first_label)
    return ManifestError(
        f"{description.manifest.name}, {description.first_label}: the labels are numbers, which could be ids or the "
        "text in the images. Give --labels text if the images show these digits, --labels class if they are class ids, "
        f"--labels {'floats' if has_several else 'float'} if they are the targets of a regression, "
        f"--lexicon FILE if they are lines of {'the lexicon.txt beside it' if has_lexicon else 'a list of words'}, "
        "or --labels char-ids --charset FILE if they are characters."
        + (" If the images show them without the spaces, give --label-separator ' '." if is_spaced else "")
    )


class ManifestReader:
    """Sniffs a manifest, and then yields its blocks.

    `stats`, `remarks`, `titles` and `sha256` are whole when those run out. The remarks tell every guess.
    """

    def __init__(self, manifest: Manifest, options: LabelOptions) -> None:
        with ExitStack() as files:
            stream, self._text = manifest.open(files)
            self.description, self._stream = sniff(manifest, stream, options)
            self._lexicon = None
            if self.description.label_kind == "lexicon" and (file := manifest.parsing.lexicon) is not None:
                self._lexicon = Lexicon(file, options.encoding, options.first_id, manifest.storage_options)
            self._files = files.pop_all()
        self._manifest, self._options, own_type = manifest, options, self.description.field_type
        self._field = options.stored if type(options.stored) is own_type else own_type()
        are_names = self.description.label_kind == "class-names" or bool(stream.label_classes)
        self.stats = LabelStats(manifest.name, own_type, are_names, is_typed=True)
        self.stats.listed, self.stats.headings = stream.label_classes, stream.label_numbers
        self.label_heading = stream.label_heading
        self.remarks = list(self.description.remarks)
        self.name, self.has_values, self.found_columns = manifest.name, stream.cells_are == "values", stream.columns
        kept = manifest.parsing.kept
        lacked = [name for name in kept.types if name not in stream.columns]
        for name in lacked:
            manifest.refuse_lack(name, f"It is read as {stream.description}. ")
            self.remarks.append(f"it has no column {excerpt(name)}, so those values are missing")
        self.columns = surveys_of(manifest.name, [*stream.columns, *lacked], kept, options.columns, self.has_values)

    @property
    def fields(self) -> list[Field]:
        """Those that the rows are checked by."""
        return [self._field, *(survey.field for survey in self.columns.values())]

    @property
    def sha256(self) -> str | None:
        return self._text.sha256 if self._text else None

    @property
    def titles(self) -> int:
        """The lines that are neither blank nor rows: titles, headers and comments."""
        return len(self._stream.titles)

    def _spell_out(self, block: Block) -> None:
        """Turn labels that stand for others, such as a lexicon's numbers, into those."""
        parsing = self._manifest.parsing
        if self.description.label_kind == "none":
            block.labels[:] = [""] * len(block)
            block.faults[np.isin(block.faults, [Fault.NO_LABEL, Fault.BAD_LABEL])] = 0
        elif parsing.label_separator and self._field.takes_several:
            texts = map(unmarked, block.labels)
            block.labels[:] = (as_json(text.split(parsing.label_separator) if text else []) for text in texts)
        elif parsing.label_separator:
            join_characters(block, parsing.label_separator)
        elif self._lexicon and self.description.dialect == "mjsynth":
            self._lexicon.cross_check(block, self._manifest.name)
        elif self._lexicon:
            self._lexicon.decode(block)
        elif self.description.label_kind == "char-ids" and self._options.charset:
            self._options.charset.decode(block)
        if parsing.strip_labels:
            block.labels[:] = map(str.strip, block.labels)

    def _complete(self, block: Block) -> None:
        """Give a block the cells of all fields, in the form that `schema.cells` describes."""
        for field in self.fields:
            if field.name not in block.cells:
                block.cells[field.name] = [""] * len(block)
            elif self._stream.cells_are == "as typed" and (field.column or field.empty_cell):
                cells = as_typed(block.cells[field.name]) if field.column else block.cells[field.name]
                block.cells[field.name] = [cell or field.empty_cell for cell in cells] if field.empty_cell else cells
            if self._stream.has_decimal_commas:
                block.cells[field.name] = with_decimal_points(field, block.cells[field.name])

    def _note_titles(self) -> None:
        titles = sorted(self._stream.titles.items())
        shown = [f"line {number} ({excerpt(text, 60)})" for number, text in titles[:_EXAMPLES]]
        more = ", ..." if len(titles) > _EXAMPLES else ""
        self.remarks.append(
            f"{counted(len(titles), 'line')} taken as a title, header or comment: {', '.join(shown)}{more}"
        )

    def _note_examples(self, block: Block) -> None:
        for at in np.flatnonzero(block.faults[:_EXAMPLES] == 0):
            path, label = excerpt(redact(block.paths[at])), excerpt(unmarked(block.labels[at]))
            self.remarks.append(f"{self._stream.unit} {block.lines[at]}: {path} -> {label}")

    def _refuse_unused_splits(self) -> None:
        if self._stream.unused_splits and not self._manifest.splits.ignore:
            key = self._stream.unused_splits[0]
            raise ManifestError(
                f"{self._manifest.name}: its first records have no key {key!r}, and later ones do. "
                f"Add it to every record. Or give --split-column {key} --only-split NAME to take one split that it "
                "names, or --ignore-splits to put all rows in one."
            )

    def __iter__(self) -> Iterator[Block]:
        could_be_ids = self.description.is_text_by_default and self._options.refuses_possible_ids
        good = numbers = repeats = 0
        unmet_prefix = self._manifest.parsing.drop_prefix
        with self._files:
            for count, block in enumerate(self._stream.blocks):
                self._refuse_unused_splits()
                self._spell_out(block)
                self._complete(block)
                survey_block(self.columns.values(), block)
                self._field.parse(block, self.stats)
                found = _count_numbers(block) if could_be_ids else None
                could_be_ids, numbers = found is not None, numbers + (found or 0)
                good += len(block) - int(np.count_nonzero(block.faults))
                if self._manifest.dataset and (bad := next(block.rejected(), None)):
                    path, detail = excerpt(block.paths[bad[0]]), explained(self.fields, block, *bad)
                    raise ManifestError(f"{self._manifest.name}: {path} would be lost: {detail}.")
                if count == 0:
                    self._note_examples(block)
                if unmet_prefix and file_names(block.paths, unmet_prefix) != file_names(block.paths):
                    unmet_prefix = None
                repeats += int(np.count_nonzero(np.diff(block.lines) == 0))
                yield block
        if self._lexicon:
            self._lexicon.conclude()
        if could_be_ids and numbers > 0.9 * (good - self.stats.empty) > 0:
            raise _could_be_ids(self.description)
        if unmet_prefix:
            self.remarks.append("no path starts with the --drop-prefix")
        if self.titles:
            self._note_titles()
        self.remarks += self._stream.remarks
        self.remarks += conclude_surveys(self.columns.values(), self._stream.has_decimal_commas)
        if self.stats.empty and self.description.label_kind != "none":
            self.remarks.append(f"{counted(self.stats.empty, 'empty label')}, kept as such")
        if self.stats.outer_spaces:
            spaces = counted(self.stats.outer_spaces, "space")
            self.remarks.append(f"{spaces} at the start or end of a label, kept as typed; --strip-labels removes them")
        if repeats:
            self.remarks.append(f"a label with several paths is a row for each: {counted(repeats, 'row')} more")
