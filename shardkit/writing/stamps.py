"""Ask again, in bulk, for the stamps of files that an earlier attempt read. A stamp changes when its file does."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from shardkit.runtime.arrays import Array
from shardkit.runtime.progress import ProgressBar
from shardkit.sources.spool import Spool
from shardkit.storage.survey import current_stamps
from shardkit.writing.fetch import UNCHANGING, FileFetcher, row_stamps

_BATCH = 20_000


def _batches(positions: range, is_wanted: Array) -> Iterator[Array]:
    for first in positions[::_BATCH]:
        if len(batch := first + np.flatnonzero(is_wanted[first : min(first + _BATCH, positions.stop)])):
            yield batch


def _names(spool: Spool, fetcher: FileFetcher, positions: range, is_wanted: Array) -> Iterator[list[str]]:
    for batch in _batches(positions, is_wanted):
        [(_, block)] = spool.select(batch)
        yield fetcher.names(block)


def stamps_now(spool: Spool, fetchers: list[FileFetcher], is_wanted: Array, quiet: bool) -> Array:
    """Return a stamp for each position in the spool. It is 0 for a row that is not wanted, or has none."""
    stamps = np.zeros(len(spool), np.uint32)
    with ProgressBar("Looking for files that have changed", quiet, int(is_wanted.sum())) as bar:
        for spooled, fetcher in zip(spool.manifests, fetchers, strict=True):
            own, width = slice(spooled.positions.start, spooled.positions.stop), len(fetcher.schema.files)
            if fetcher.reader:
                stamps[own] = UNCHANGING
            elif rows := int(is_wanted[own].sum()):
                names = partial(_names, spool, fetcher, spooled.positions, is_wanted)
                found = current_stamps(fetcher.root, names, rows * width)
                for batch, of_files in zip(_batches(spooled.positions, is_wanted), found, strict=True):
                    stamps[batch] = row_stamps(of_files.reshape(-1, width))
                    bar.update(len(batch))
    return stamps
