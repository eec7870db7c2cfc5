"""The spool's bad rows: spelled out, and what they have in common."""

import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

import numpy as np

from shardkit.dataset.index import Reject
from shardkit.dataset.paths import file_names
from shardkit.errors import COPIES, Fault, TooManyRejects
from shardkit.runtime.arrays import Array, frequencies, shared_start
from shardkit.runtime.display import counted, excerpt
from shardkit.schema.field import explained
from shardkit.sources.spool import Spool

# A bad row, in five bytes. `listed` looks up the rest.
REJECTED = np.dtype([("position", "<u4"), ("fault", "u1")])
_BLOCK = 4096


def bad_rows(columns: Mapping[str, Array] | Array) -> Array:
    """Return the `REJECTED` rows of any table that has positions and faults."""
    at = np.flatnonzero(columns["fault"])
    bad = np.empty(len(at), REJECTED)
    bad["position"], bad["fault"] = columns["position"][at], columns["fault"][at]
    return bad


def all_bad_rows(tables: Iterable[Array]) -> Array:
    return np.concatenate([np.empty(0, REJECTED), *tables])


def rejects_among(bad: Array) -> Array:
    """Return the rows that something is wrong with, as against those that are left out as copies."""
    return bad[~np.isin(bad["fault"], COPIES)]


def listed(spool: Spool, bad: Array, first_row: int = 0) -> Iterator[Reject]:
    """Spell out bad rows, in manifest order."""
    bad = bad.take(np.argsort(bad["position"]))
    faults = map(Fault, map(int, bad["fault"]))
    for start in range(0, len(bad), _BLOCK):
        for number, block in spool.select(bad["position"][start : start + _BLOCK].astype(np.int64)):
            name, fields = spool.manifests[number].manifest.name, spool.manifests[number].fields
            rows = zip(block.numbers["row"].tolist(), block.lines.tolist(), block.paths, faults, strict=False)
            for at, (row, line, path, fault) in enumerate(rows):
                yield Reject(name, line, first_row + row, path, fault.reason, explained(fields, block, at, fault))


def place_of(spool: Spool, position: int) -> str:
    [(number, block)] = spool.select(np.array([position]))
    return f"{spool.manifests[number].manifest.name}, line {block.lines[0]}: {excerpt(block.paths[0], 200)}"


def by_reason(bad: Array) -> dict[str, int]:
    return {Fault(fault).reason: count for fault, count in frequencies(bad["fault"]).items()}


def advice(spool: Spool, alike: list[Reject], nothing_good: bool) -> str:
    if alike[0].reason not in (Fault.MISSING.reason, Fault.FORBIDDEN.reason):
        return ""
    name = alike[0].manifest
    description = next(one.description for one in spool.manifests if one.manifest.name == name)
    if alike[0].reason == Fault.FORBIDDEN.reason:
        return f"Check your permissions or credentials for {description.root}, and that --root is right. "
    folder = posixpath.dirname(shared_start(file_names([reject.path for reject in alike])))
    shared = f"They are all under {excerpt(folder)}. " if folder.strip("./") and not nothing_good else ""
    return shared + description.advice([reject.path for reject in alike if reject.manifest == name])


def too_many(spool: Spool, bad: Array, tolerated: int | None) -> TooManyRejects:
    """Explain why the run stops. `tolerated` is None where not one good image was found."""
    [(reason, count)] = Counter(by_reason(bad)).most_common(1)
    alike = list(islice(listed(spool, bad[bad["fault"] == Fault[reason.upper()]]), 10_000))
    if tolerated is None:
        verdict, fix = f"none of the {counted(len(bad), 'row')} tried gave an image", ""
    else:
        verdict = f"{len(bad):,} of {counted(len(spool), 'row')} are bad so far, and {tolerated:,} are tolerated"
        fix = "Mend them, or allow more with --max-bad; the same command then resumes."
    examples = "".join(f"  {reject}\n" for reject in alike[:3])
    hint = advice(spool, alike, tolerated is None) + fix
    return TooManyRejects(f"{verdict}. For {count:,} of them the reason is the same:\n{examples}{hint}".rstrip())
