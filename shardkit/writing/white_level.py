"""Find the one white level of a run's deep images, from all of them.

Few runs have a deep image, so a run starts without a level. The first such image stops it, the
images are searched, and the run goes on from where it was: nothing that it had stored was deep.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from shardkit.dataset.index import Index
from shardkit.errors import UnclearDepth, UsageError
from shardkit.images.checking import needed_level
from shardkit.images.common import OTHER
from shardkit.images.depth import FULL_RANGE, WhiteLevel, common_level
from shardkit.runtime.arrays import Array
from shardkit.runtime.display import logger
from shardkit.runtime.progress import ProgressBar
from shardkit.runtime.workers import Call, Pool
from shardkit.schema.block import Block
from shardkit.sources.manifest import Manifest
from shardkit.sources.rejects import place_of
from shardkit.sources.spool import Spool
from shardkit.writing.fetch import FileFetcher
from shardkit.writing.plan import Plan

_TASK_ROWS = 512
_SECONDS_A_ROW = 0.002


def _starting_level(asked: WhiteLevel, index: Index, manifests: list[Manifest]) -> WhiteLevel:
    """Return the level that was given, else that of the dataset which the run adds to or copies."""
    datasets = [manifest.dataset for manifest in manifests if manifest.dataset]
    levels, is_copy = [dataset.index.white_level for dataset in datasets], len(datasets) == len(manifests)
    if not asked.is_given:
        level = next(filter(None, [index.white_level, *levels]), None)
        return WhiteLevel(level, is_given=level is not None and is_copy and set(levels) == {level})
    if is_copy and set(levels) != {asked.value} and not any(dataset.index.is_adopted for dataset in datasets):
        raise UsageError("--white-level needs the original images: those of a dataset have 8 bits already")
    return asked


def _deep_rows(fetcher: FileFetcher, block: Block) -> list[tuple[float, int]]:
    """Return the level that each deep image needs, and the position of its row."""
    found = []
    for fetched in fetcher.read(block.good()):
        unchecked = fetched.good()
        if fetcher.reader:
            unchecked = unchecked.where(unchecked.numbers["format"] == OTHER)
        for name in "image", *(field.file for field in fetcher.schema.pictures):
            for data, position in zip(unchecked.files[name], unchecked.numbers["position"].tolist(), strict=True):
                if level := needed_level(data):
                    found.append((level, position))
    return found


class WhiteLevelSearch:
    """Reads a run's images for their levels. A `level` that the run has from the start is never changed."""

    def __init__(self, spool: Spool, plan: Plan, is_chosen: Array, pool: Pool) -> None:
        self._spool, self._is_chosen, self._pool, self._quiet = spool, is_chosen, pool, plan.settings.quiet
        self._fetchers = [FileFetcher(one.description, plan.base.schema) for one in spool.manifests]
        self.start = _starting_level(plan.settings.white, plan.base, [one.manifest for one in spool.manifests])
        self.level = self.start.value
        self._firsts: dict[float, int] = {}  # by level, the position of the first row that needs it

    def _tasks(self, positions: Array) -> Iterator[tuple[int, Call]]:
        for start in range(0, len(positions), _TASK_ROWS):
            for number, block in self._spool.select(positions[start : start + _TASK_ROWS]):
                yield len(block), partial(_deep_rows, self._fetchers[number], block)

    def _note(self, deep_rows: list[tuple[float, int]]) -> None:
        for level, position in deep_rows:
            self._firsts[level] = min(position, self._firsts.get(level, position))

    def _read_all(self) -> None:
        positions = np.flatnonzero(self._is_chosen)
        self._pool.start_if_worthwhile(len(positions) * _SECONDS_A_ROW)
        title = "Finding the white level (--white-level spares this)"
        with self._pool, ProgressBar(title, self._quiet, len(positions)) as bar:
            for count, deep_rows in self._pool.run(self._tasks(positions)):
                bar.update(count)
                self._note(deep_rows)
                if max(self._firsts, default=0) >= FULL_RANGE:
                    return

    def _places(self) -> dict[float, str]:
        return {level: place_of(self._spool, position) for level, position in sorted(self._firsts.items())}

    def find_level(self) -> None:
        """Take the lowest usual level that holds every image, unless there is one already."""
        if self.level is not None:
            return
        if max(self._firsts, default=0) < FULL_RANGE:  # no image could ask for more
            self._read_all()
        places = self._places()
        self.level = common_level(places, None)
        if self.level:
            logger.info("%s needs a white level of %s, which all deep images get", places[self.level], self.level)

    def fit(self, position: int) -> None:
        """Find a level for the deep image that has stopped the run, or say why the run's level does not fit it."""
        [(number, block)] = self._spool.select(np.array([position]))
        self._note(_deep_rows(self._fetchers[number], block))
        if self.level is None:
            self.find_level()
            if self.level:
                return
        common_level(self._places(), self.start.value)  # raises, with the images that disagree
        raise UnclearDepth.at(place_of(self._spool, position), "it has changed while it was read")
