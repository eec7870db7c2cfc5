"""Try a few images from all over a run, so that a wrong root fails in seconds."""

import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from shardkit.arrays import Array, lengths, pick, scattered
from shardkit.errors import Fault
from shardkit.images import Recipe
from shardkit.manifest.places import file_names
from shardkit.writing.gather import REJECT
from shardkit.writing.rejects import stop_if_fatal, too_many
from shardkit.writing.source import Source
from shardkit.writing.spool import Selection, Spool


@dataclass
class Trial:
    sources: list[Source]
    sizes: list[int] = field(default_factory=list)  # the bytes stored for each good row
    formats: Counter[int] = field(default_factory=Counter)
    seconds_per_row: float = 0

    @property
    def mean_size(self) -> int:
        return sum(self.sizes) // max(1, len(self.sizes))

    def take(self, source: Source, selection: Selection, recipe: Recipe, faults: dict[int, Fault]) -> list[str]:
        """Return the names of the good images, and put the other rows in `faults`."""
        fit, good = np.flatnonzero(selection.faults == 0), []
        faults |= {int(selection.rows[at]): Fault(selection.faults[at]) for at in np.flatnonzero(selection.faults)}
        fields = selection.fields(fit)
        for batch in source.samples(fields, recipe):
            faults |= {int(selection.rows[fit[at]]): fault for at, fault in batch.faults.items()}
            paths, labels = pick(fields.paths, batch.positions), pick(fields.labels, batch.positions)
            sizes = lengths(batch.images) + lengths(paths) + lengths(labels)
            if batch.masks:
                sizes += lengths([mask.file for mask in batch.masks])
            good += paths
            self.sizes += sizes.tolist()
            self.formats.update(batch.shapes["format"].tolist())
        return file_names(good, source.drop_prefix)


def _chosen(faults: dict[int, Fault], is_chosen: Array) -> Array:
    return np.array([(row, fault) for row, fault in faults.items() if is_chosen[row]], REJECT)


def try_rows(spool: Spool, is_chosen: Array, recipe: Recipe) -> Trial:
    """Read a few images of each manifest; more if none is good. The good ones become its witnesses."""
    trial, started, tried = Trial([]), time.process_time(), 0
    hopeless: list[tuple[dict[int, Fault], bool]] = []
    for manifest, start, stop in zip(spool.manifests, spool.starts, spool.starts[1:], strict=False):
        source, witnesses, faults = Source.of(manifest), list[str](), dict[int, Fault]()
        chosen = None if is_chosen[start:stop].all() else np.flatnonzero(is_chosen[start:stop]) + start
        rows = stop - start if chosen is None else len(chosen)
        tries = [
            scattered(start, stop, count) if chosen is None else chosen[scattered(0, rows, count)]
            for count in (min(max(rows // 400, 4), 64), 64, 1024)
        ]
        # Where the only new rows of a grown manifest are bad, the stored ones can be witnesses.
        for some in [*tries, *([] if chosen is None else [scattered(start, stop, 64)])] if rows else ():
            for selection in spool.select(some[~np.isin(some, list(faults))]):
                witnesses += trial.take(source, selection, recipe, faults)
            stop_if_fatal({row: fault for row, fault in faults.items() if is_chosen[row]})
            if witnesses:
                break
        tried += len(witnesses) + len(faults)
        trial.sources.append(source._replace(witnesses=tuple(sorted(set(witnesses)))))
        if rows and not witnesses:
            hopeless.append((faults, len(faults) >= rows))
    # Without a witness a missing file cannot be told from an outage.
    for faults, is_all in hopeless:
        if not is_all or not trial.sizes:
            raise too_many(spool, _chosen(faults, is_chosen), None)
    trial.seconds_per_row = (time.process_time() - started) / tried
    return trial
