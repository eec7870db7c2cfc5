"""Find the one white level of a run's deep images, from all of them.

Few runs have a deep image, so a run starts without a level. The first such image stops it, the
images are surveyed, and the run goes on from where it was: nothing that it had stored was deep.
"""

import logging
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property

import numpy as np

from shardkit import images, progress
from shardkit.arrays import Array
from shardkit.catalog import Index
from shardkit.errors import UnclearDepth, UsageError
from shardkit.images.common import OTHER
from shardkit.images.depth import FULL_RANGE, WhiteLevel, common_level
from shardkit.manifest import Manifest
from shardkit.writing.rejects import place_of
from shardkit.writing.source import Source
from shardkit.writing.spool import Selection, Spool
from shardkit.writing.workers import Pool, Task

logger = logging.getLogger("shardkit")

_TASK_ROWS = 512
_SECONDS_A_ROW = 0.002


def starting_from(asked: WhiteLevel, index: Index, manifests: list[Manifest]) -> WhiteLevel:
    """Return the level that was given, else that of the dataset which the run adds to or copies."""
    datasets = [manifest.stored for manifest in manifests if manifest.stored]
    levels, is_copy = [dataset.index.white_level for dataset in datasets], len(datasets) == len(manifests)
    if not asked.is_given:
        level = next(filter(None, [index.white_level, *levels]), None)
        return WhiteLevel(level, is_given=level is not None and is_copy and set(levels) == {level})
    if is_copy and set(levels) != {asked.value} and not any(dataset.index.is_adopted for dataset in datasets):
        raise UsageError("--white-level needs the original images: those of a dataset have 8 bits already")
    return asked


def _deep_rows(source: Source, selection: Selection) -> list[tuple[float, int]]:
    """Return the level that each deep image needs, and its row."""
    fit, found = np.flatnonzero(selection.faults == 0), []
    for batch in source.files(selection.fields(fit)):
        for at, data in enumerate(batch.images):
            is_unchecked = batch.shapes is None or batch.shapes["format"][at] == OTHER
            if is_unchecked and (level := images.needed_level(data)):
                found.append((level, int(selection.rows[fit[batch.positions[at]]])))
    return found


class Survey:
    """Reads a run's images for their levels. A `level` that the run has from the start is never changed."""

    def __init__(self, spool: Spool, is_chosen: Array, pool: Pool, quiet: bool, level: float | None) -> None:
        self._spool, self._is_chosen, self._pool, self._quiet = spool, is_chosen, pool, quiet
        self.level = self._datasets_level = level
        self._first_rows: dict[float, int] = {}  # by the level that they need

    @cached_property
    def _sources(self) -> list[Source]:
        return list(map(Source.of, self._spool.manifests))

    def _tasks(self, rows: Array) -> Iterator[Task]:
        for start in range(0, len(rows), _TASK_ROWS):
            for selection in self._spool.select(rows[start : start + _TASK_ROWS]):
                yield len(selection.rows), _deep_rows, (self._sources[selection.source], selection)

    @property
    def _has_seen_enough(self) -> bool:
        return max(self._first_rows, default=0) >= FULL_RANGE

    def _note(self, deep_rows: list[tuple[float, int]]) -> None:
        for level, row in deep_rows:
            self._first_rows[level] = min(row, self._first_rows.get(level, row))

    def _read_all(self) -> None:
        rows = np.flatnonzero(self._is_chosen)
        self._pool.start_if_worthwhile(len(rows) * _SECONDS_A_ROW)
        with (
            self._pool,
            progress.Bar("Finding the white level (--white-level spares this)", self._quiet, len(rows)) as bar,
            closing(self._pool.run(self._tasks(rows))) as results,
        ):
            for count, deep_rows in results:
                bar.update(count)
                self._note(deep_rows)
                if self._has_seen_enough:
                    return

    def _places(self) -> dict[float, str]:
        return {level: place_of(self._spool, row) for level, row in sorted(self._first_rows.items())}

    def find_level(self) -> None:
        """Take the lowest usual level that holds every image, unless there is one already."""
        if self.level is not None:
            return
        if not self._has_seen_enough:
            self._read_all()
        places = self._places()
        self.level = common_level(places, None)
        if self.level:
            logger.info("%s needs a white level of %s, which all deep images get", places[self.level], self.level)

    def fit(self, row: int) -> None:
        """Find a level for the deep image that has stopped the run, or say why the run's level does not fit it."""
        [selection] = self._spool.select(np.array([row]))
        self._note(_deep_rows(self._sources[selection.source], selection))
        if self.level is None:
            self.find_level()
            if self.level:
                return
        common_level(self._places(), self._datasets_level)  # raises, with the images that disagree
        raise UnclearDepth.at(place_of(self._spool, row), "it has changed while it was read")
