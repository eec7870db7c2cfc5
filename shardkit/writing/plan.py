"""Decide what a run will do to a dataset, or refuse it. Nothing here reads or writes a file."""

import hashlib
import json
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardkit.dataset.index import Index, Run
from shardkit.errors import ManifestError, OutputError, UsageError
from shardkit.runtime.arrays import Array, scramble
from shardkit.schema.field import Field, LabelStats, Schema
from shardkit.sources.charsets import Charset
from shardkit.sources.manifest import Manifest
from shardkit.sources.spool import Spool
from shardkit.storage import PRIVATE
from shardkit.storage.lease import Lease
from shardkit.writing.settings import Layout, Settings, refuse_unlike

KEY_END = 2**64


class StartingPoint:
    """What a run builds on. It is known before any row is read."""

    def __init__(
        self, settings: Settings, manifests: list[Manifest], charset: Charset | None, existing: Index | None, out: str
    ) -> None:
        if existing and existing.is_adopted:
            raise OutputError(f"{out} holds shards that others wrote, which stay as they are. Choose another OUT.")
        if existing and settings.append:
            refuse_unlike(settings, existing)
        self.out, self.existing, self.charset = out, existing, charset
        self.kept = existing.without(settings.splits) if existing and not settings.append else existing
        # The ids that must stay are the dataset's or a charset's, or else those of a dataset that is copied.
        label = self.kept.schema.label if self.kept else None
        copied = (one.dataset.index.schema.label for one in manifests if one.dataset)
        self.label = charset.field(label) if charset else label or next(copied, None)


class Plan(NamedTuple):
    settings: Settings
    fingerprint: str  # of all that decides the run's bytes
    base: Index  # what stays of the dataset, with a schema that has ids for the run's labels
    first_row: int
    is_staged: bool  # it replaces splits, so its files wait aside until all are there
    finished: list[Run]  # where the dataset holds this very run already, and nothing is left to do


def _schema(stored: Field | None, stats: list[LabelStats]) -> Schema:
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
            f"the dataset's other splits are labelled with {stored.description}, and this run with "
            f"{label.description}. Give the same --labels, or write to another folder."
        )
    return Schema([(stored or label).grown({value for one in stats for value in one.values})])


def _fingerprint(settings: Settings, spool: Spool, charset: Charset | None) -> str:
    readings = [(one.sha256, one.description.label_kind) for one in spool.manifests]
    characters = [charset.characters, charset.first_id] if charset else []
    inputs = [settings.describe(), readings, spool.roots, spool.digest.hexdigest(), characters]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def make_plan(settings: Settings, spool: Spool, start: StartingPoint, swapped: list[str]) -> Plan:
    """`swapped` are the splits whose interrupted overwrite has just been completed."""
    manifests = [one.manifest for one in spool.manifests]
    is_in_place = any(one.dataset and one.name == start.out for one in manifests)
    schema = _schema(start.label, [one.stats for one in spool.manifests])
    schema.label.check_recipe(settings.recipe, is_in_place)
    base = replace(start.kept, schema=schema) if start.kept else Index(schema)
    fingerprint = _fingerprint(settings, spool, start.charset)
    # A dataset that is rewritten in place keeps its rows' numbers, which no other split has.
    first_row = 0 if is_in_place and len(manifests) == 1 and not settings.append else base.next_row
    existing = start.existing or Index(schema)
    replaced = [] if settings.append else [split for split in settings.splits if split in existing.splits]
    plan = Plan(settings, fingerprint, base, first_row, is_staged=bool(replaced), finished=[])
    if not replaced:
        return plan
    copied = {split for one in manifests if one.dataset for split in one.dataset.counts}
    if is_in_place and (lost := set(replaced) - copied):
        raise UsageError(f"this would replace split '{min(lost)}' without copying its samples. Leave out --split.")
    same = [run for run in existing.runs if run.fingerprint == fingerprint]
    if [run.split for run in same] == settings.splits and (not settings.overwrite or swapped == settings.splits):
        return plan._replace(finished=same)
    if not settings.overwrite:
        raise OutputError(
            f"{start.out} already has a split '{replaced[0]}', from other manifests, roots or options. "
            "Give --append to add to it, --overwrite to replace it, or another --split or folder."
        )
    return plan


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
        self.layout, self.recipe = plan.settings.layout, plan.settings.recipe
        self.first_row, self.is_staged = plan.first_row, plan.is_staged
        self.first_shard = len(plan.base.shards(split))
        self.image_extension = plan.base.splits[split].image_extension if self.first_shard else ""

    def work(self, name: str) -> str:
        return f"{work_folder(self.split)}/{name}"

    def place(self, name: str) -> str:
        """Return where a file of the dataset is written."""
        return staged_name(self.split, name) if self.is_staged else name
