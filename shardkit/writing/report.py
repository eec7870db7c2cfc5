"""What a run did, as `write` returns it and the command line prints it."""

import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from shardkit.dataset.index import Reject, Run, Shard
from shardkit.runtime.display import counted, human_size
from shardkit.schema.column_names import heading_of
from shardkit.schema.field import Schema
from shardkit.schema.values import ValueField
from shardkit.sources.spool import Spool, SpooledManifest
from shardkit.storage import PRIVATE, Store
from shardkit.writing.compare import Conflict, Overlap


@dataclass(frozen=True)
class Reading:
    """How a manifest was read. Its lines that are not blank are its `rows` and its `titles`."""

    name: str
    dialect: str
    root: str
    labels: str
    rows: int
    titles: int  # lines that were taken as a title, a header or a comment
    remarks: list[str]  # what was guessed, and why

    @classmethod
    def of(cls, spooled: SpooledManifest) -> Reading:
        found, rows = spooled.description, len(spooled.positions)
        return cls(
            found.manifest.name, found.dialect, str(found.root), found.label_kind, rows, spooled.titles, spooled.remarks
        )


@dataclass(frozen=True)
class Report:
    """`rows == written + rejected + filtered`."""

    out: str
    splits: dict[str, int]  # the samples written to each
    rows: int
    written: int
    rejected: int
    filtered: int
    shards: int
    bytes: int
    reasons: dict[str, int]
    rejects_files: list[str]
    first_rejects: list[Reject]
    mask_values: list[int]
    white_level: float | None  # the value that is white in images of more than 8 bits
    resumed: bool  # work of an earlier attempt was kept
    seconds: float
    unchanged: bool = False  # the dataset had all of this run already
    has_grown: bool = False  # and later runs have added to its splits
    skipped: int = 0  # those of the filtered rows that an append found stored
    on_other_side: int = 0  # those of the filtered rows whose image is on another side of the holdout
    left_out_files: list[str] = field(default_factory=list)  # which list them
    overlaps: list[Overlap] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    manifests: list[Reading] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)  # the type of each, by its stored name
    as_float32: list[str] = field(default_factory=list)  # the features whose exact values are under NAME/text

    @property
    def has_warnings(self) -> bool:
        return bool(self.rejected or self.on_other_side or self.overlaps or self.conflicts)

    @classmethod
    def of(
        cls, out: Store, spool: Spool, schema: Schema, runs: list[Run], shards: list[Shard], started: float
    ) -> Report:
        reasons = sum((Counter(run.rejects) for run in runs), Counter[str]())
        floats = [own for own in schema.fields if isinstance(own, ValueField) and own.dtype is np.float64]
        has_tfrecords = any(run.settings["format"] == "tfrecord" for run in runs)
        return cls(
            out=str(out),
            splits={run.split: run.written for run in runs},
            rows=sum(run.rows for run in runs),
            written=sum(run.written for run in runs),
            rejected=reasons.total(),
            filtered=sum(run.filtered for run in runs),
            shards=len(shards),
            bytes=sum(shard.size for shard in shards),
            reasons=dict(reasons),
            rejects_files=[out.locate(run.rejects_path) for run in runs if run.rejects and run.rejects_file],
            first_rejects=[],
            mask_values=sorted({value for run in runs for value in run.mask_values or ()}),
            white_level=runs[0].settings.get("white_level"),
            resumed=False,
            seconds=round(time.perf_counter() - started, 3) or 0.001,
            on_other_side=sum(run.on_other_side for run in runs),
            left_out_files=[
                out.locate(f"{PRIVATE}/{run.left_out_file}") for run in runs if run.on_other_side and run.left_out_file
            ],
            manifests=list(map(Reading.of, spool.manifests)),
            columns=schema.column_types,
            as_float32=[own.feature_name for own in floats] if has_tfrecords else [],
        )

    def _headline(self) -> str:
        what = f"{counted(self.written, 'sample')} in {counted(self.shards, 'shard')} ({human_size(self.bytes)})"
        where = ", ".join(f"{count:,} in '{name}'" for name, count in self.splits.items())
        where = where if len(self.splits) > 1 else f"split '{next(iter(self.splits))}'"
        if self.unchanged and not self.written:
            return f"Nothing was added to {self.out}."
        if self.unchanged:
            again = ", and samples were added later" if self.has_grown else "; --overwrite would read the images again"
            return f"{self.out} already holds this run: {what}, {where}.\nNothing was changed{again}."
        pace = "resumed" if self.resumed else f"{(self.rows - self.filtered) / self.seconds:,.0f} rows/s"
        return f"Wrote {what} to {self.out}, {where}, in {self.seconds:.1f} s ({pace})."

    def __str__(self) -> str:
        lines = [self._headline()]
        if self.skipped:
            lines.append(f"Skipped {counted(self.skipped, 'row')} that it had already.")
        if on_request := self.filtered - self.skipped - self.on_other_side:
            lines.append(f"Left out {counted(on_request, 'row')} on request.")
        if self.on_other_side:
            lines.append(
                f"Left out {counted(self.on_other_side, 'row')} whose image is on another side of the holdout."
            )
            lines += [f"  See {name}" for name in self.left_out_files]
        if self.columns:
            lines.append(f"Columns: {', '.join(f'{name} ({kind})' for name, kind in self.columns.items())}.")
        for name in self.columns:
            if name != (heading := heading_of(name)) and not heading.isdigit():
                lines.append(f"The name {heading!r} is shardkit's own, so that column is stored as {name!r}.")
        if self.as_float32:
            lines.append(
                f"A TFRecord's floats have 32 bits, so other readers get {', '.join(self.as_float32)} rounded. The "
                f"exact values are in {self.as_float32[0]}/text and the like, and shardkit's loaders give them."
            )
        if self.mask_values:
            hint = {
                (0, 255): " --mask-threshold 128 would make them 0 and 1.",
                (0,): " All of them are empty; if they were 0 and 1, leave out --mask-threshold.",
            }.get(tuple(self.mask_values), "")
            lines.append(f"The masks have the values {', '.join(map(str, self.mask_values))}.{hint}")
        if self.white_level:
            lines.append(f"In images of more than 8 bits, {self.white_level} is white.")
        for overlap in self.overlaps:
            rows = counted(overlap.rows, "row") + (f" of '{overlap.of_split}'" if len(self.splits) > 1 else "")
            lines.append(f"Split '{overlap.split}' also has the images of {rows}, such as {overlap.example}")
        for conflict in self.conflicts:
            lines.append(
                f"Split '{conflict.split}' has {counted(conflict.images, 'image')} under several labels, such as "
                f"{conflict.example} (a whole page, or mislabelled copies?)"
            )
        if self.rejected:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.reasons.items())
            lines.append(f"Rejected {self.rejected:,} of {counted(self.rows, 'row')}: {reasons}.")
            lines += [f"  {reject}" for reject in self.first_rejects]
            lines.append(f"The whole list is in {' and '.join(self.rejects_files)}")
        return "\n".join(lines)
