"""`shardkit.write`."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, Unpack

from shardkit.errors import OutputError, UsageError, WorkerError
from shardkit.images.depth import WhiteLevel
from shardkit.images.mask_rule import MaskRule
from shardkit.manifest import Codes, Manifest, described
from shardkit.manifest.codes import Charset
from shardkit.options import ParsingKeywords, check_encoding, check_split, one_of, tolerated_rejects, whole
from shardkit.storage import Location, Options, connect, lease
from shardkit.writing import settings as choosing
from shardkit.writing import vocabulary
from shardkit.writing.job import scratch_folder
from shardkit.writing.output import Output, refuse_occupied
from shardkit.writing.report import Report
from shardkit.writing.run import Writer
from shardkit.writing.spool import Spool
from shardkit.writing.workers import Pool


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:  # stores explain their own failures, so this is that of a temporary file
        raise OutputError.of(error.filename or "a temporary file, in OUT or TMPDIR", error) from error
    except MemoryError:
        raise WorkerError("out of memory. The same command resumes; fewer --workers need less memory.") from None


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
    storage_options: Options = None,
    quiet: bool = False,
    **parsing: Unpack[ParsingKeywords],
) -> Report:
    """Check every image that the manifests list, and write them as shards of `out`. See docs/writing.md.

    The same inputs give the same bytes, whatever the workers. After any interruption, the same
    call resumes. Every failure that the caller can mend is a `ShardkitError`.
    """
    started = time.perf_counter()
    chosen = {"format": format, "shard_size": shard_size, "shuffle": shuffle, "seed": seed, "holdout": holdout}
    given: dict[str, Any] = {**chosen, "size": resize, "channels": channels, "store": store}
    given = {name: value for name, value in given.items() if value is not None}
    inputs = described(manifests, parsing)
    mask_rule = MaskRule.parse(mask_threshold, mask_map)
    white = WhiteLevel.given(white_level)
    choosing.shape(given, mask_rule, white)
    check_split("train" if split is None else split)
    tolerated_rejects(max_bad, 0)
    one_of("--first-id", first_id, (None, 0, 1))
    check_encoding(charset_encoding, "--charset-encoding")
    workers = None if workers is None else whole("--workers", workers, 1)
    if overwrite and append:
        raise UsageError("give --overwrite or --append, not both")
    characters = None if charset is None else Charset.load(charset, charset_encoding, first_id, storage_options)
    folder = connect(out, storage_options)
    if not overwrite:
        refuse_occupied(folder)
    with _explained(), lease.hold(folder) as held, closing(Spool(scratch_folder(folder))) as spool:
        output = Output(held)
        sources = [Manifest(location, own, storage_options, split) for location, own in inputs]
        given = choosing.inherited(given, sources, output.index if append else None, split or "train")
        shares, layout, recipe = choosing.shape(given, mask_rule, white)
        splits = choosing.splits_of(sources, split, shares)
        settings = choosing.Settings(splits, shares, layout, recipe, overwrite, append, max_bad, quiet)
        start = vocabulary.starting_from(output.kept(settings), sources, characters)
        allowed = "".join(start.alphabet) if start and start.is_closed and not extend_charset else None
        codes = Codes(characters, allowed, charset_encoding, first_id)
        if relabel is not None:
            sources[0].relabel(relabel, codes, len(sources))
        with Pool(workers, cluster, [folder, *(source.root.store for source in sources)]) as pool:
            spool.fill(sources, codes, quiet, when_large=pool.start)
            return Writer(output, spool, settings, pool, started).write(start)
