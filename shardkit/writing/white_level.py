"""Find the one white level of a run's deep images, from all of them.

Few runs have a deep image, so a run starts without a level. The first such image stops it, the
images are surveyed, and the run goes on from where it was: nothing that it had stored was deep.
"""

from collections.abc import Iterator
from contextlib import closing
from itertools import compress

import numpy as np

from shardkit import images, progress
from shardkit.arrays import Array
from shardkit.images.common import OTHER
from shardkit.images.depth import FULL_RANGE
from shardkit.writing.source import Source
from shardkit.writing.spool import Selection, Spool
from shardkit.writing.workers import Pool, Task

_TASK_ROWS = 512
_SECONDS_A_ROW = 0.002


def _least_white(source: Source, selection: Selection) -> float:
    level = 0.0
    for batch in source.files(selection.fields(np.flatnonzero(selection.faults == 0))):
        unchecked = batch.images if batch.shapes is None else compress(batch.images, batch.shapes["format"] == OTHER)
        level = max([level, *map(images.least_white, unchecked)])
    return level


def _tasks(spool: Spool, sources: list[Source], rows: Array) -> Iterator[Task]:
    for start in range(0, len(rows), _TASK_ROWS):
        for selection in spool.select(rows[start : start + _TASK_ROWS]):
            yield len(selection.rows), _least_white, (sources[selection.source], selection)


def survey(spool: Spool, is_chosen: Array, first_deep: int, pool: Pool, quiet: bool) -> float:
    """Return the lowest usual level that holds every chosen image. One that fits none is refused later, by its row."""
    sources = list(map(Source.of, spool.manifests))
    [first] = spool.select(np.array([first_deep]))
    level = _least_white(sources[first.source], first)
    if level >= FULL_RANGE:  # no other image could change that
        return FULL_RANGE
    rows = np.flatnonzero(is_chosen)
    pool.start_if_worthwhile(len(rows) * _SECONDS_A_ROW)
    with (
        pool,
        progress.Bar("Finding the white level (--white-level spares this)", quiet, len(rows)) as bar,
        closing(pool.run(_tasks(spool, sources, rows))) as results,
    ):
        for count, least in results:
            bar.update(count)
            level = max(level, least)
            if level >= FULL_RANGE:
                return FULL_RANGE
    return level or FULL_RANGE
