"""Try a few images from all over a run, so that a wrong root fails in seconds."""

import time
from collections import Counter
from collections.abc import Sequence, Sized

import numpy as np

from shardkit.dataset.paths import file_names
from shardkit.images.recipe import Recipe
from shardkit.runtime.arrays import Array, lengths, scattered
from shardkit.schema.block import Block
from shardkit.schema.field import Schema
from shardkit.sources.rejects import all_bad_rows, bad_rows, too_many
from shardkit.sources.spool import Spool
from shardkit.writing.fetch import FileFetcher, stop_if_fatal


class Trial:
    def __init__(self) -> None:
        self.fetchers: list[FileFetcher] = []  # for each manifest, with the files that proved good
        self.sizes: list[int] = []  # the bytes stored for each good row
        self.formats: Counter[int] = Counter()
        self.seconds_per_row = 0.0

    @property
    def mean_size(self) -> int:
        return sum(self.sizes) // max(1, len(self.sizes))

    def add(self, good: Block) -> None:
        columns: list[Sequence[Sized]] = [*good.files.values(), *map(good.encoded, good.cells)]
        self.sizes += np.sum(list(map(lengths, columns)), axis=0).tolist()
        self.formats.update(good.numbers["format"].tolist())


def _picks(positions: range, is_chosen: Array) -> list[Array]:
    """Return ever more of a manifest's rows, to be tried in turn until one is good."""
    own = is_chosen[positions.start : positions.stop]
    rows = int(np.count_nonzero(own))
    counts = min(max(rows // 400, 4), 64), 64, 1024
    if rows == len(own):
        return [scattered(positions.start, positions.stop, count) for count in counts]
    if not rows:
        return []
    chosen = np.flatnonzero(own) + positions.start
    # Where the only new rows of a grown manifest are bad, the stored ones can still be found good.
    return [*(chosen[scattered(0, rows, count)] for count in counts), scattered(positions.start, positions.stop, 64)]


def try_rows(spool: Spool, is_chosen: Array, schema: Schema, recipe: Recipe) -> Trial:
    trial, started, tried = Trial(), time.process_time(), 0
    hopeless: list[tuple[Array, bool]] = []  # for manifests with no good row: the bad ones, and whether that is all
    for spooled in spool.manifests:
        fetcher, good_paths, bad = FileFetcher.of(spooled.description, schema), list[str](), all_bad_rows([])
        for positions in _picks(spooled.positions, is_chosen):
            for _, block in spool.select(positions[~np.isin(positions, bad["position"])]):
                for checked in fetcher.checked(block, recipe):
                    bad = all_bad_rows([bad, bad_rows(checked.numbers)])
                    if good := checked.good():
                        trial.add(good)
                        good_paths += good.paths
            stop_if_fatal(bad[is_chosen[bad["position"]]])
            if good_paths:
                break
        tried += len(good_paths) + len(bad)
        known_good = tuple(sorted(set(file_names(good_paths, fetcher.drop_prefix))))
        trial.fetchers.append(fetcher._replace(known_good=known_good))
        if len(bad) and not good_paths:
            rows = np.count_nonzero(is_chosen[spooled.positions.start : spooled.positions.stop])
            hopeless.append((bad[is_chosen[bad["position"]]], bool(len(bad) >= rows)))
    # With no good file, a missing one cannot be told from an outage.
    for bad, is_all in hopeless:
        if not is_all or not trial.sizes:
            raise too_many(spool, bad, None)
    trial.seconds_per_row = (time.process_time() - started) / tried
    return trial
