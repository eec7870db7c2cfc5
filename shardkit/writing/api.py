"""`shardkit.write`."""

import time
from collections.abc import Sequence
from contextlib import closing

from shardkit.images import Recipe
from shardkit.manifest import manifests_at
from shardkit.options import (
    LABELS,
    STORES,
    Layout,
    ShardSize,
    check_encoding,
    check_split,
    one_of,
    parse_size,
    tolerated_rejects,
    whole,
)
from shardkit.storage import Location, Options, connect, lease
from shardkit.writing.job import scratch_folder
from shardkit.writing.output import refuse_occupied
from shardkit.writing.report import Report
from shardkit.writing.run import Settings, Writer
from shardkit.writing.spool import Spool
from shardkit.writing.workers import Pool


def write(
    manifests: Location | Sequence[Location],
    out: Location,
    *,
    format: str = "tfrecord",
    shard_size: int | str = "128MB",
    root: Location | None = None,
    split: str = "train",
    labels: str | None = None,
    encoding: str = "utf-8",
    shuffle: bool = True,
    seed: int = 0,
    resize: int | str | tuple[int, int | None] | None = None,
    channels: int | None = None,
    store: str = "original",
    max_bad: int | str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    cluster: str | None = None,
    storage_options: Options = None,
    quiet: bool = False,
) -> Report:
    """Check every image that the manifests list, and write them as the shards of one split of `out`.

    The same inputs give the same bytes, whatever the workers. After any interruption, the same
    call resumes. Every failure that the caller can mend is a `ShardkitError`.
    """
    started = time.perf_counter()
    check_split(split)
    one_of("--labels", labels, (None, *LABELS))
    one_of("--channels", channels, (None, 1, 3))
    one_of("--store", store, STORES)
    tolerated_rejects(max_bad, 0)
    settings = Settings(
        split=split,
        layout=Layout(format, ShardSize.parse(shard_size), shuffle, seed),
        recipe=Recipe(parse_size(resize, "--resize"), channels, store),
        labels=labels or "text",
        encoding=check_encoding(encoding),
        overwrite=overwrite,
        max_bad=max_bad,
        quiet=quiet,
    )
    sources = manifests_at(manifests, root=root, encoding=settings.encoding, labels=labels, options=storage_options)
    folder = connect(out, storage_options)
    stores = [folder, *(source.root.store for source in sources)]
    pool = Pool(None if workers is None else whole("--workers", workers, 1), cluster, stores)
    if not overwrite:
        refuse_occupied(folder)
    with lease.hold(folder) as held, closing(Spool(scratch_folder(folder))) as spool, pool:
        spool.fill(sources, quiet, when_large=pool.start)
        return Writer(held, spool, settings, pool, started).write()
