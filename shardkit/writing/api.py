"""`shardkit.write`."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Unpack

from shardkit.errors import NEEDS_LESS_MEMORY, OutputError, UsageError, WorkerError
from shardkit.images.depth import WhiteLevel
from shardkit.images.recipe import MaskRule
from shardkit.runtime.validation import check_encoding, check_split, one_of, tolerated_rejects, whole_number
from shardkit.runtime.workers import Pool
from shardkit.sources import reading
from shardkit.sources.charsets import Charset
from shardkit.sources.manifest import Manifest
from shardkit.sources.options import ParsingKeywords, per_manifest
from shardkit.sources.sniffing import LabelOptions
from shardkit.sources.spool import Spool
from shardkit.storage import Location, StorageOptions, connect, lease
from shardkit.writing import gather
from shardkit.writing.commit import Output, refuse_occupied
from shardkit.writing.execute import Report, execute
from shardkit.writing.plan import StartingPoint, make_plan
from shardkit.writing.settings import Settings, inherited, splits_of, validated


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:  # stores explain their own failures, so this is that of a temporary file
        raise OutputError.of(error.filename or "a temporary file, in OUT or TMPDIR", error) from error
    except MemoryError:
        raise WorkerError(f"out of memory. {NEEDS_LESS_MEMORY}") from None


def write(
    manifests: Location | Sequence[Location],
    out: Location,
    *,
    format: str | None = None,
    shard_size: int | str | None = None,
    split: str | None = None,
    holdout: str | Sequence[str] | dict[str, Any] | None = None,
    shuffle: bool | None = None,
    seed: int | None = None,
    resize: int | str | tuple[int, int | None] | None = None,
    channels: int | None = None,
    store: str | None = None,
    white_level: float | None = None,
    charset: Location | None = None,
    charset_encoding: str = "utf-8",
    first_id: int | None = None,
    extend_charset: bool = False,
    mask_threshold: int | None = None,
    mask_map: str | Mapping[Any, int] | None = None,
    relabel: Location | None = None,
    max_bad: int | str | None = None,
    overwrite: bool = False,
    append: bool = False,
    workers: int | None = None,
    cluster: str | None = None,
    storage_options: StorageOptions = None,
    quiet: bool = False,
    **parsing: Unpack[ParsingKeywords],
) -> Report:
    """Check every image that the manifests list, and write them as shards of `out`. See docs/writing.md.

    The same inputs give the same bytes, whatever the workers. After any interruption, the same
    call resumes. Every failure that the caller can mend is a `ShardkitError`.
    """
    started = time.perf_counter()
    given: dict[str, Any] = {"format": format, "shard_size": shard_size, "shuffle": shuffle, "seed": seed}
    given |= {"holdout": holdout, "size": resize, "channels": channels, "store": store}
    given = {name: value for name, value in given.items() if value is not None}
    inputs = per_manifest(manifests, parsing)
    mask_rule = MaskRule.parse(mask_threshold, mask_map)
    white = WhiteLevel.given(white_level)
    validated(given, mask_rule, white)  # before anything is touched
    check_split("train" if split is None else split)
    tolerated_rejects(max_bad, 0)
    one_of("--first-id", first_id, (None, 0, 1))
    check_encoding(charset_encoding, "--charset-encoding")
    workers = None if workers is None else whole_number("--workers", workers, 1)
    if overwrite and append:
        raise UsageError("give --overwrite or --append, not both")
    characters = None if charset is None else Charset.load(charset, charset_encoding, first_id, storage_options)
    folder = connect(out, storage_options)
    if not overwrite:
        refuse_occupied(folder)
    with _explained(), lease.hold(folder) as held, Spool(folder.scratch_folder()) as spool:
        output = Output(held)
        sources = [Manifest(location, own, storage_options, split) for location, own in inputs]
        given = inherited(given, sources, output.index if append else None, split or "train")
        fractions, layout, recipe = validated(given, mask_rule, white)
        splits = splits_of(sources, split, fractions)
        settings = Settings(splits, fractions, layout, recipe, overwrite, append, max_bad, quiet)
        start = StartingPoint(settings, sources, characters, output.index, str(folder))
        label_options = LabelOptions(characters, None if extend_charset else start.label, charset_encoding, first_id)
        if relabel is not None:
            reading.relabel(sources, relabel, label_options)
        stores = [folder, *(source.root.store for source in sources)]
        with Pool(workers, cluster, stores, task_module=gather.__name__) as pool:
            for source in sources:
                spool.add(source, label_options, quiet, when_large=pool.start)
            plan = make_plan(settings, spool, start, output.swapped)
            return execute(plan, spool, output, pool, started)
