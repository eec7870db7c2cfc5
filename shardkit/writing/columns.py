"""Which columns a run keeps, and how they join those that the dataset has."""

from collections.abc import Mapping
from dataclasses import replace

from shardkit.dataset.index import Index
from shardkit.errors import OutputError, UsageError
from shardkit.runtime.display import excerpt, shell_word
from shardkit.schema.column_names import stored_name
from shardkit.schema.field import Field, FileField, Schema
from shardkit.sources.column_reading import column_for, refuse_over_limits
from shardkit.sources.kept_columns import KeptColumns
from shardkit.sources.manifest import Manifest
from shardkit.sources.spool import Spool, SpooledManifest


def known_columns(stored: Index | None, manifests: list[Manifest], kept: KeptColumns) -> dict[str, Field]:
    """Return the columns of the dataset that a run adds to, and of those that it copies."""
    known = dict(stored.schema.columns) if stored else {}
    for manifest in manifests:
        for name, field in (manifest.dataset.index.schema.columns if manifest.dataset else {}).items():
            is_kept = kept.keeps_all or not kept.is_given or kept.name_of(name)
            given = kept.types.get(kept.name_of(name) or name)
            if known.setdefault(name, field).description != field.description and is_kept and not given:
                raise UsageError(
                    f"the column {excerpt(name)} holds {field.description} in {manifest.name}, and "
                    f"{known[name].description} in another dataset. Give its type in --keep-columns, as in "
                    f"all,{name}:{known[name].type_name}."
                )
    return known


def group_column(holdout_by: str | None, kept: KeptColumns, known: Mapping[str, Field]) -> str | None:
    """Return the stored name of the column that `--holdout-by` names."""
    if holdout_by is None or holdout_by == "label":
        return holdout_by
    return kept.with_names(known).name_of(str(holdout_by)) or stored_name(str(holdout_by))


def keep(
    manifests: list[Manifest], kept: KeptColumns, known: Mapping[str, Field], stored: Index | None, group: str | None
) -> None:
    """Tell the manifests which columns to keep: those asked for, else the datasets', and any that a holdout goes by."""
    datasets = [one.dataset for one in manifests if one.dataset]
    inherited = [name for dataset in datasets for name in dataset.index.schema.columns if not kept.is_given]
    if stored and (not kept.is_given or kept.keeps_all or kept.may_lack):
        inherited += stored.schema.columns
    groups = [group, *(one.group_column for one in datasets)]
    names = [name for name in known if kept.name_of(name) or name in inherited]
    kept = kept.with_names([*names, *(name for name in groups if name and name != "label")])
    if kept.may_lack and not kept:
        raise UsageError("--allow-missing-columns is for --keep-columns or a dataset with columns. Leave it out.")
    for manifest in manifests:
        manifest.parsing = replace(manifest.parsing, kept=kept._replace(known=list(known)))


def _listed(fields: list[Field]) -> str:
    return ", ".join(f"{excerpt(field.key)} ({field.description})" for field in fields)


def columns_of_run(spool: Spool, stored: Index | None, known: Mapping[str, Field]) -> list[Field]:
    """Return the columns with ids for the run's rows. They must be those of the dataset that it adds to."""
    names = dict.fromkeys(name for spooled in spool.manifests for name in spooled.columns)
    fields = {}
    for name in names:
        for spooled in spool.manifests:
            if name not in spooled.columns:
                spooled.manifest.refuse_lack(name)
        surveys = [spooled.columns[name] for spooled in spool.manifests if name in spooled.columns]
        fields[name] = column_for(name, surveys, known.get(name))
    refuse_over_limits(spool.manifests[0].manifest.name, list(fields.values()))
    if not stored:
        return list(fields.values())
    before = stored.schema.columns
    same = {name for name, own in before.items() if name in fields and fields[name].description == own.description}
    lacked = [own for name, own in before.items() if name not in same]
    added = [own for name, own in fields.items() if name not in same]
    if lacked or added:
        differences = [f"the dataset has {_listed(lacked)}"] if lacked else []
        differences += [f"this run has {_listed(added)}"] if added else []
        names_before = shell_word(",".join(before) or "none")
        raise OutputError(
            f"all samples of a dataset have the same columns, but only {', and only '.join(differences)}. Give "
            f"--keep-columns {names_before} to get the dataset's. To add a column, give the dataset with all of its "
            "splits as the source, and --relabel FILE --keep-columns NAME."
        )
    return [fields[name] for name in before]


def compared_fields(manifests: list[SpooledManifest], schema: Schema) -> list[Field]:
    """Return the fields by which an append tells samples apart: the label, and the columns that all manifests have."""
    in_all = set.intersection(*(set(spooled.found_columns) for spooled in manifests))
    return [schema.label, *(field for name, field in schema.columns.items() if name in in_all)]


def unspelled(spool: Spool, schema: Schema) -> list[Field]:
    """Return the fields with cells that the workers must bring into their stored form."""
    fields = [schema.label] if any(spooled.stats.needs_spelling for spooled in spool.manifests) else []
    for name, field in schema.columns.items():
        if any(one.columns[name].needs_spelling(field) for one in spool.manifests if name in one.columns):
            fields.append(field)
    return fields


def refuse_other_files(manifests: list[Manifest], columns: list[Field]) -> None:
    """A dataset's files come from its shards, where a column of values has none."""
    for manifest in manifests:
        stored = manifest.dataset.index.schema.columns if manifest.dataset else {}
        for field in columns:
            own = stored.get(field.key, field)
            if type(own) is not type(field) and (isinstance(own, FileField) or isinstance(field, FileField)):
                raise UsageError(
                    f"the column {excerpt(field.key)} holds {own.description} in {manifest.name}, and cannot become "
                    f"{field.description}. Write the dataset anew from its manifests."
                )
