"""A dataset's lists of the rows that were rejected."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO

from shardkit.runtime.display import excerpt, json_line


@dataclass(frozen=True)
class Reject:
    manifest: str
    line: int
    row: int
    path: str
    reason: str
    detail: str

    def __str__(self) -> str:
        return f"{self.manifest}, line {self.line}: {excerpt(self.path, 200)}: {self.detail}"


def rejects_name(split: str, earlier_runs: int) -> str:
    return f"rejects-{split}.{earlier_runs + 1}.jsonl" if earlier_runs else f"rejects-{split}.jsonl"


def write_rejects(file: IO[bytes], rejects: Iterable[Reject]) -> None:
    file.writelines(json_line(vars(reject)).encode() + b"\n" for reject in rejects)
