"""Let a dataset that is a run's source take new labels and columns from a list."""

from dataclasses import replace

from shardkit.errors import UsageError
from shardkit.runtime.display import excerpt, remark, shell_word
from shardkit.schema.column_names import is_same_column
from shardkit.schema.field import FileField, Schema
from shardkit.schema.values import ValueField
from shardkit.sources.fixes import Fixes
from shardkit.sources.kept_columns import KeptColumns
from shardkit.sources.manifest import Manifest
from shardkit.sources.options import Parsing
from shardkit.sources.reading import ManifestReader
from shardkit.sources.sniffing import LabelOptions
from shardkit.storage import Location


def _refuse_other_than_labels(reader: ManifestReader, parsing: Parsing, schema: Schema) -> None:
    """A model's results, or new values for a column, must not take the labels' place."""
    heading, own_type = reader.label_heading, reader.description.field_type
    is_column = heading.lower().startswith("pred") or any(is_same_column(name, heading) for name in schema.columns)
    as_column = f"To store it beside them, give --keep-columns {shell_word(heading or 'NUMBER')}"
    if issubclass(own_type, ValueField) and own_type is not type(schema.label):
        raise UsageError(
            f"{reader.name} has {own_type.type_name}, and the labels are {schema.label.description}. {as_column}, and "
            "neither --labels nor --label-column."
        )
    if is_column and parsing.label_column is None:
        raise UsageError(
            f"{reader.name}: cannot tell whether {excerpt(heading)} has new labels. If so, give --label-column "
            f"{shell_word(heading)}. {as_column}."
        )


def relabel(
    manifests: list[Manifest], location: Location, kept: KeptColumns, options: LabelOptions, quiet: bool
) -> KeptColumns:
    """The options for parsing and for columns that the dataset was given are the list's. Return the dataset's own."""
    manifest, dataset = manifests[0], manifests[0].dataset
    if len(manifests) > 1 or not dataset:
        raise UsageError("--relabel changes the labels or columns of one shardkit dataset, given as the source")
    parsing, label = manifest.parsing, dataset.index.schema.label
    manifest.parsing = Parsing(labels=parsing.labels if parsing.labels == "class-names" else None)
    labels = parsing.labels or (None if parsing.lexicon else label.type_name)
    kept = kept.with_names(name for name in options.columns if kept.name_of(name))
    parsing = replace(
        parsing, labels=labels, kept=kept._replace(may_lack=False, known=list(options.columns)), needs_label=not kept
    )
    fixes = Manifest(location, parsing, manifest.storage_options)
    reader, root = ManifestReader(fixes, options), None if parsing.root is None else str(fixes.root)
    fields = [survey.field for survey in reader.columns.values()]
    if reader.description.label_kind != "none":
        _refuse_other_than_labels(reader, parsing, dataset.index.schema)
        fields.append(label)
    if not fields or any(isinstance(field, FileField) for field in fields):
        raise UsageError(
            "--relabel takes new labels, or the columns that --keep-columns names, and no masks or further images. "
            "To change those, write the dataset anew from its manifests."
        )
    dataset.fixes = Fixes(reader, fields, root, parsing.drop_prefix, dataset.group_column)
    remark(f"{fixes.name}: " + "\n  ".join(reader.remarks), quiet)
    return kept._replace(keeps_all=True)
