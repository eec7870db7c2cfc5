"""What a run did."""

import time
from dataclasses import dataclass, field

from shardkit.dataset.index import Run, Shard, rejects_of
from shardkit.dataset.rejects import Reject
from shardkit.runtime.display import counted, human_size
from shardkit.storage import Store
from shardkit.writing.splits import Overlap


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
    skipped: int = 0  # those of the filtered rows that an append found stored
    overlaps: list[Overlap] = field(default_factory=list)

    @classmethod
    def of(cls, out: Store, runs: list[Run], shards: list[Shard], started: float) -> "Report":
        reasons = rejects_of(runs)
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
            rejects_files=[out.locate(run.rejects_path) for run in runs if run.rejects_file],
            first_rejects=[],
            mask_values=sorted({value for run in runs for value in run.mask_values or ()}),
            white_level=runs[0].settings.get("white_level"),
            resumed=False,
            seconds=round(time.perf_counter() - started, 3) or 0.001,
        )

    def _headline(self) -> str:
        what = f"{counted(self.written, 'sample')} in {counted(self.shards, 'shard')} ({human_size(self.bytes)})"
        where = ", ".join(f"{count:,} in '{name}'" for name, count in self.splits.items())
        where = where if len(self.splits) > 1 else f"split '{next(iter(self.splits))}'"
        if self.unchanged and not self.written:
            return f"Nothing was added to {self.out}."
        if self.unchanged:
            return (
                f"{self.out} already holds this run: {what}, {where}.\n"
                "Nothing was changed; --overwrite would read the images again."
            )
        pace = "resumed" if self.resumed else f"{(self.rows - self.filtered) / self.seconds:,.0f} rows/s"
        return f"Wrote {what} to {self.out}, {where}, in {self.seconds:.1f} s ({pace})."

    def __str__(self) -> str:
        lines = [self._headline()]
        if self.skipped:
            lines.append(f"Skipped {counted(self.skipped, 'row')} that it had already.")
        if self.filtered > self.skipped:
            lines.append(f"Left out {counted(self.filtered - self.skipped, 'row')} on request.")
        if self.mask_values:
            hint = {
                (0, 255): " --mask-threshold 128 would make them 0 and 1.",
                (0,): " All of them are empty; if they were 0 and 1, leave out --mask-threshold.",
            }.get(tuple(self.mask_values), "")
            lines.append(f"The masks have the values {', '.join(map(str, self.mask_values))}.{hint}")
        if self.white_level:
            lines.append(f"In images of more than 8 bits, {self.white_level} is white.")
        lines += [
            f"Split '{one.split}' also has the images of {counted(one.rows, 'row')}, such as {one.example}"
            for one in self.overlaps
        ]
        if self.rejected:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.reasons.items())
            lines.append(f"Rejected {self.rejected:,} of {counted(self.rows, 'row')}: {reasons}.")
            lines += [f"  {reject}" for reject in self.first_rejects]
            lines.append(f"The whole list is in {' and '.join(self.rejects_files)}")
        return "\n".join(lines)
