"""Rejected rows: their list, and what they have in common."""

import os
import posixpath
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO

import numpy as np

from shardkit.arrays import Array
from shardkit.errors import FATAL, FatalRow, Fault, TooManyRejects
from shardkit.text import counted, excerpt, json_line, redact, redact_line
from shardkit.writing.spool import Spool

_BLOCK = 4096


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


def listed(spool: Spool, rejects: Array, first_row: int = 0) -> Iterator[Reject]:
    """Spell out (row, fault) pairs, in manifest order."""
    rejects = rejects.take(np.argsort(rejects["row"]))
    faults = map(Fault, map(int, rejects["fault"]))
    for start in range(0, len(rejects), _BLOCK):
        for selection in spool.select(rejects["row"][start : start + _BLOCK].astype(np.int64)):
            name = spool.manifests[selection.source].name
            columns = selection.numbers.tolist(), selection.lines.tolist(), selection.texts()[0], faults
            for row, line, path, fault in zip(*columns, strict=False):
                shown = (redact_line if fault is Fault.BAD_ROW else redact)(path)
                yield Reject(name, line, first_row + row, shown, fault.reason, fault.detail)


def place_of(spool: Spool, row: int) -> str:
    [selection] = spool.select(np.array([row]))
    path = excerpt(redact(selection.texts()[0][0]), 200)
    return f"{spool.manifests[selection.source].name}, line {selection.lines[0]}: {path}"


def stop_if_fatal(faults: dict[int, Fault]) -> None:
    """Raise for the first of these rows that must not become a reject."""
    if fatal := [row for row, fault in faults.items() if fault in FATAL]:
        raise FatalRow(min(fatal), faults[min(fatal)])


def file_name(split: str, earlier_runs: int) -> str:
    return f"rejects-{split}{f'.{earlier_runs + 1}' if earlier_runs else ''}.jsonl"


def write_list(file: IO[bytes], rejects: Iterator[Reject]) -> None:
    file.writelines(json_line(vars(reject)).encode() + b"\n" for reject in rejects)


def by_reason(rejects: Array) -> dict[str, int]:
    return {Fault(code).reason: int(count) for code, count in enumerate(np.bincount(rejects["fault"])) if count}


def advice(spool: Spool, alike: list[Reject], nothing_good: bool) -> str:
    if alike[0].reason not in (Fault.MISSING.reason, Fault.FORBIDDEN.reason):
        return ""
    manifest = next(manifest for manifest in spool.manifests if manifest.name == alike[0].manifest)
    if alike[0].reason == Fault.FORBIDDEN.reason:
        return f"Check your permissions or credentials for {manifest.root}, and that --root is right. "
    folder = posixpath.dirname(os.path.commonprefix([reject.path.replace("\\", "/") for reject in alike]))
    shared = f"They are all under {excerpt(folder)}. " if folder.strip("./") and not nothing_good else ""
    return shared + manifest.advice([reject.path for reject in alike if reject.manifest == manifest.name])


def too_many(spool: Spool, rejects: Array, tolerated: int | None) -> TooManyRejects:
    """Explain why the run stops. `tolerated` is None where not one good image was found."""
    [(reason, count)] = Counter(by_reason(rejects)).most_common(1)
    alike = list(islice(listed(spool, rejects[rejects["fault"] == Fault[reason.upper()]]), 10_000))
    if tolerated is None:
        verdict, fix = f"none of the {counted(len(rejects), 'row')} tried gave an image", ""
    else:
        verdict = f"{len(rejects):,} of {counted(len(spool), 'row')} are bad so far, and {tolerated:,} are tolerated"
        fix = "Mend them, or allow more with --max-bad; the same command then resumes."
    examples = "".join(f"  {reject}\n" for reject in alike[:3])
    hint = advice(spool, alike, tolerated is None) + fix
    return TooManyRejects(f"{verdict}. For {count:,} of them the reason is the same:\n{examples}{hint}".rstrip())
