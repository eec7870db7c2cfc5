"""`shardkit.write`."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Unpack

from shardkit.errors import NEEDS_LESS_MEMORY, OutputError, UsageError, WorkerError
from shardkit.images.depth import WhiteLevel
from shardkit.images.recipe import MaskRule
from shardkit.runtime.validation import check_encoding, one_of, tolerated_rejects, whole_number
from shardkit.runtime.workers import Pool
from shardkit.sources import relabelling
from shardkit.sources.charsets import Charset
from shardkit.sources.destinations import Destinations, expected_splits
from shardkit.sources.finding import find_manifests, naming_the_other_splits
from shardkit.sources.kept_columns import KeepColumns, KeptColumns
from shardkit.sources.options import ParsingKeywords, per_manifest
from shardkit.sources.sniffing import LabelOptions
from shardkit.sources.splits import split_choices
from shardkit.sources.spool import Spool
from shardkit.storage import Location, StorageOptions, connect, lease
from shardkit.writing import gather
from shardkit.writing.columns import group_column, keep
from shardkit.writing.execute import execute
from shardkit.writing.inheritance import settle
from shardkit.writing.output import Output, occupant, occupied, refuse_borrowed
from shardkit.writing.plan import StartingPoint, make_plan
from shardkit.writing.report import Report
from shardkit.writing.settings import Holdout, Requested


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
    split: str | Sequence[str | None] | None = None,
    only_split: str | None = None,
    ignore_splits: bool = False,
    holdout: str | Sequence[str] | dict[str, Any] | None = None,
    holdout_by: str | None = None,
    keep_columns: KeepColumns = None,
    allow_missing_columns: bool = False,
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
    chosen: dict[str, Any] = {"format": format, "shard_size": shard_size, "shuffle": shuffle, "seed": seed}
    chosen |= {"size": resize, "channels": channels, "store": store}
    requested = Requested(
        {name: value for name, value in chosen.items() if value is not None},
        None if holdout is None else Holdout.parse(holdout),
        holdout_by,
        MaskRule.parse(mask_threshold, mask_map),
        WhiteLevel.given(white_level),
        overwrite,
        append,
        max_bad,
        quiet,
    )
    requested.completed({})  # before anything is touched
    inputs = per_manifest(manifests, parsing)
    kept = KeptColumns.parse(keep_columns, allow_missing_columns)
    choices = split_choices(split, only_split, ignore_splits, len(inputs))
    tolerated_rejects(max_bad, 0)
    one_of("--first-id", first_id, (None, 0, 1))
    has_encoding = check_encoding(charset_encoding, "--charset-encoding") != "utf-8"
    workers = None if workers is None else whole_number("--workers", workers, 1)
    has_numbered_file = charset is not None or any(own.lexicon is not None for _, own in inputs)
    if (first_id is not None or has_encoding) and not has_numbered_file:
        raise UsageError("--first-id and --charset-encoding are for a --charset or a --lexicon, and there is none")
    if overwrite and append:
        raise UsageError("give --overwrite or --append, not both")
    if seed and shuffle is False:
        raise UsageError("give --seed or --no-shuffle, not both")
    if workers and cluster:
        raise UsageError("give --workers or --cluster, not both: a cluster has its own workers")
    characters = None if charset is None else Charset.load(charset, charset_encoding, first_id, storage_options)
    folder = connect(out, storage_options)
    refuse_borrowed(folder)
    other_file = None if overwrite else occupant(folder)
    with _explained(), lease.hold(folder) as held, Spool(folder.scratch_folder()) as spool:
        output = Output(held)
        sources = find_manifests(inputs, choices, storage_options, relabels=relabel is not None)
        is_in_place = output.is_source(sources)
        if other_file:
            raise occupied(folder, other_file)

        def starting_point(splits: list[str]) -> StartingPoint:
            return StartingPoint([] if append else splits, sources, characters, output.index, str(folder))

        held_out = dict(requested.holdout.fractions) if requested.holdout else {}
        expected = starting_point([*expected_splits(sources), *held_out])
        known, stored_label = expected.columns(kept), None if extend_charset else expected.label
        label_options = LabelOptions(characters, stored_label, charset_encoding, first_id, columns=known)
        requested = requested._replace(holdout_by=group_column(holdout_by, kept, known))
        if relabel is not None:
            kept = relabelling.relabel(sources, relabel, kept, label_options, quiet)
        keep(sources, kept, known, None if overwrite else expected.kept, requested.holdout_by)
        stores = [folder, *(source.root.store for source in sources)]
        with Pool(workers, cluster, stores, task_module=gather.__name__) as pool:
            for source in sources:
                with naming_the_other_splits(source, sources):
                    spool.add(source, label_options, quiet, when_large=pool.start)
            destinations = Destinations(spool, output.index if append else None, quiet)
            settings = settle(requested, sources, destinations.splits, output.index)
            row_splits = destinations.numbers(settings.splits)
            plan = make_plan(settings, spool, starting_point(settings.splits), row_splits, is_in_place, extend_charset)
            return execute(plan, spool, row_splits, output, pool, started)
