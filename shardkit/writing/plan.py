"""Decide what a run will do to a dataset, or refuse it. Nothing here reads or writes a file."""

import hashlib
import json
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardkit.dataset.index import Index, Run
from shardkit.errors import ManifestError, OutputError, UsageError
from shardkit.runtime.arrays import Array, scramble
from shardkit.runtime.display import counted
from shardkit.schema.field import Field, LabelStats, Schema, settled
from shardkit.sources.charsets import Charset
from shardkit.sources.kept_columns import KeptColumns
from shardkit.sources.manifest import Manifest
from shardkit.sources.spool import Spool
from shardkit.storage import PRIVATE
from shardkit.storage.lease import Lease
from shardkit.writing.columns import columns_of_run, compared_fields, known_columns, refuse_other_files, unspelled
from shardkit.writing.inheritance import refuse_unlike
from shardkit.writing.settings import Layout, Settings

KEY_END = 2**64


class StartingPoint:
    """What a run builds on, if it writes the splits `replaced` anew."""

    def __init__(
        self, replaced: list[str], manifests: list[Manifest], charset: Charset | None, existing: Index | None, out: str
    ) -> None:
        if existing and existing.is_adopted:
            raise OutputError(f"{out} holds shards that others wrote, which stay as they are. Choose another OUT.")
        self.out, self.existing, self.charset = out, existing, charset
        self.kept = existing.without(replaced) if existing else None
        # The ids that must stay are the dataset's or a charset's, or else those of a dataset that is copied.
        label = self.kept.schema.label if self.kept else None
        copied = (one.dataset.index.schema.label for one in manifests if one.dataset)
        self.label = charset.field(label) if charset else label or next(copied, None)
        self.manifests = manifests

    def columns(self, kept: KeptColumns) -> dict[str, Field]:
        """Return those whose types and ids are known already."""
        return known_columns(self.kept, self.manifests, kept)


class Plan(NamedTuple):
    settings: Settings
    fingerprint: str  # of all that decides the run's bytes
    base: Index  # what stays of the dataset, with a schema that has ids for the run's labels
    first_row: int
    is_staged: bool  # it replaces splits, so its files wait aside until all are there
    is_copy: bool  # its samples are those of one dataset, and each stays in its split
    compared: list[Field]  # the label, and the columns by which an append tells samples apart
    unspelled: list[Field]  # whose cells are not all in their stored form yet
    finished: list[Run]  # where the dataset holds this very run already, and nothing is left to do

    @property
    def adds_to_splits(self) -> bool:
        return any(split in self.base.splits for split in self.settings.splits)

    def drawn_from(self, split: str) -> str | None:
        """Return the split that a holdout draws a split from, once the run is done."""
        return (self.settings.by_split.get(split) or self.base.splits[split]).drawn_from

    def sides_of(self, split: str) -> list[str]:
        """The sides of a holdout are the split that it draws from, and those that it has drawn."""
        whole, splits = self.drawn_from(split) or split, dict.fromkeys([*self.base.splits, *self.settings.splits])
        return [name for name in splits if (self.drawn_from(name) or name) == whole]


def _label(stored: Field | None, stats: list[LabelStats], may_grow: bool) -> Field:
    first = stats[0]
    for other in stats:
        if other.field_type is not first.field_type:
            raise ManifestError(
                f"{first.manifest} is labelled with {first.field_type.type_name}, and {other.manifest} with "
                f"{other.field_type.type_name}. A dataset has one kind of label; give --labels."
            )
    label = first.field_type.for_labels(stats, stored)
    if stored and stored.description != label.description:
        raise OutputError(
            f"the dataset is labelled with {stored.description}, and this run with {label.description}. Give the same "
            "--labels, or write from manifests to another folder."
        )
    grown = settled(stored or label, stats)
    # The reader has rejected such rows, unless it expected the run to replace all splits, and the charset with them.
    if stored and grown != stored and stored.to_index().get("is_closed") and not may_grow:
        raise OutputError(
            "the labels have characters that the dataset's charset lacks. Give that --charset again to reject such "
            "rows, or --extend-charset."
        )
    return grown


def _fingerprint(settings: Settings, spool: Spool, start: StartingPoint, row_splits: Array, schema: Schema) -> str:
    """A root counts as the folder that it leads to. Format version 1 went by its name, and its runs are known so."""
    readings = [(one.sha256, one.description.label_kind) for one in spool.manifests]
    characters = [start.charset.characters, start.charset.first_id] if start.charset else []
    further = [f"{name}:{type_name}" for name, type_name in schema.column_types.items()]
    if row_splits.any() and not all(one.manifest.dataset for one in spool.manifests):
        further.append(hashlib.sha256(row_splits.data).hexdigest())

    def with_roots(names: list[str]) -> str:
        roots = [[root.first_row, name, root.drop_prefix] for root, name in zip(spool.roots, names, strict=True)]
        inputs = [settings.describe(), readings, roots, spool.digest.hexdigest(), characters, *further]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()

    by_name = with_roots([root.root for root in spool.roots])
    if start.existing and any(run.fingerprint == by_name for run in start.existing.runs):
        return by_name
    return with_roots([root.real_root or root.root for root in spool.roots])


def _refuse_to_replace(existing: Index, replaced: list[str], out: str) -> OutputError:
    counts = " and ".join(f"the {counted(existing.splits[split].count, 'sample')} of '{split}'" for split in replaced)
    return OutputError(
        f"{out} already has a split '{replaced[0]}', from other manifests, roots or options. Give another --split or "
        f"folder, or --append to add to it. --overwrite would replace {counts}."
    )


def make_plan(
    settings: Settings, spool: Spool, start: StartingPoint, row_splits: Array, is_in_place: bool, extend_charset: bool
) -> Plan:
    """`row_splits` has the number of each row's split, before any holdout."""
    manifests = [one.manifest for one in spool.manifests]
    label = _label(start.label, [one.stats for one in spool.manifests], extend_charset)
    columns = columns_of_run(spool, start.kept, start.columns(manifests[0].parsing.kept))
    refuse_other_files(manifests, columns)
    schema = Schema([label, *columns])
    compared = compared_fields(spool.manifests, schema)
    if len({field.key for field in schema.fields}) < len(schema.fields):
        raise UsageError(f"the label is called {label.key!r} already. Keep that column as column_{label.key}.")
    for own in settings.by_split.values():
        next(iter(schema.overlays), label).check_recipe(own.recipe, is_in_place)
    if start.kept and start.existing:
        refuse_unlike(settings, start.kept, start.existing, manifests, is_in_place)
    base = replace(start.kept, schema=schema) if start.kept else Index(schema)
    fingerprint = _fingerprint(settings, spool, start, row_splits, schema)
    is_rewrite = len(manifests) == 1 and bool(manifests[0].dataset) and not settings.append
    # A dataset that is rewritten in place keeps its rows' numbers, which no other split has.
    first_row = 0 if is_rewrite and is_in_place else base.next_row
    is_copy = is_rewrite and not settings.holdout.fractions and (is_in_place or not base.splits)
    existing = start.existing or Index(schema)
    replaced = [] if settings.append else [split for split in settings.splits if split in existing.splits]
    plan = Plan(
        settings, fingerprint, base, first_row, bool(replaced), is_copy, compared, unspelled(spool, schema), finished=[]
    )
    copied = {split for one in manifests if one.dataset for split in one.dataset.destinations}
    if is_in_place and (lost := set(replaced) - copied):
        raise UsageError(
            f"this would replace split '{min(lost)}' without copying its samples. Give --holdout or --split another "
            "name, or write to another folder."
        )
    merged = [one for one in manifests if one.dataset and one.splits.ignore and len(one.dataset.destinations) > 1]
    if is_in_place and merged:
        raise UsageError("--ignore-splits would leave the samples in their own splits too. Write to another folder.")
    if not replaced or settings.overwrite:
        return plan
    if is_in_place and is_rewrite:
        raise OutputError(f"{start.out} is both the source and OUT. Give --overwrite to rewrite it in place.")
    same = [run for run in existing.runs if run.fingerprint == fingerprint]
    if [run.split for run in same] != settings.splits:
        raise _refuse_to_replace(existing, replaced, start.out)
    return plan._replace(finished=same)


def work_folder(split: str) -> str:
    return f"{PRIVATE}/work-{split}"


def staged_name(split: str, name: str) -> str:
    return f"{work_folder(split)}/{name.rpartition('/')[2]}"


def order_keys(positions: Array, layout: Layout) -> Array:
    """Return the key, below `KEY_END`, of the rows at some positions in the spool. Samples are stored in key order."""
    return scramble(positions, "write", layout.seed) if layout.shuffle else positions.astype(np.uint64)


def count_below(keys: Array, key: int) -> int:
    """Count the sorted keys that are below `key`."""
    return len(keys) if key >= KEY_END else int(np.searchsorted(keys, np.uint64(key)))


class Job:
    """The part of a plan that all tasks for one split share."""

    def __init__(self, plan: Plan, lease: Lease, split: str) -> None:
        self.lease, self.out, self.split, self.schema = lease, lease.store, split, plan.base.schema
        own = plan.settings.by_split[split]
        self.layout, self.recipe, self.is_append = own.layout, own.recipe, plan.settings.append
        self.first_row, self.is_staged = plan.first_row, plan.is_staged
        self.compared, self.unspelled = plan.compared, plan.unspelled
        self.first_shard = len(plan.base.shards(split))
        self.image_extension = plan.base.splits[split].image_extension if self.first_shard else own.image_extension

    def work(self, name: str) -> str:
        return f"{work_folder(self.split)}/{name}"

    def place(self, name: str) -> str:
        """Return where a file of the dataset is written."""
        return staged_name(self.split, name) if self.is_staged else name
