"""What a run did."""

from dataclasses import dataclass

from shardkit.text import counted, human_size
from shardkit.writing.rejects import Reject


@dataclass(frozen=True)
class Report:
    """`rows == written + rejected + filtered`."""

    out: str
    split: str
    rows: int
    written: int
    rejected: int
    filtered: int
    shards: int
    bytes: int
    reasons: dict[str, int]
    rejects_file: str | None
    first_rejects: list[Reject]
    resumed: bool  # work of an earlier attempt was kept
    unchanged: bool  # the same run had finished before
    seconds: float

    def __str__(self) -> str:
        what = f"{counted(self.written, 'sample')} in {counted(self.shards, 'shard')} ({human_size(self.bytes)})"
        if self.unchanged:
            lines = [
                f"{self.out} already holds this run as split '{self.split}': {what}.",
                "Nothing was changed; --overwrite would read the images again.",
            ]
        else:
            pace = "resumed" if self.resumed else f"{self.rows / self.seconds:,.0f} rows/s"
            lines = [f"Wrote {what} to {self.out}, split '{self.split}', in {self.seconds:.1f} s ({pace})."]
        if self.rejected:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.reasons.items())
            lines.append(f"Rejected {self.rejected:,} of {counted(self.rows, 'row')}: {reasons}.")
            lines += [f"  {reject}" for reject in self.first_rejects]
            lines.append(f"The whole list is in {self.rejects_file}")
        return "\n".join(lines)
