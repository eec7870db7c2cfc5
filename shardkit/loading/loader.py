"""The loader, which runs the passes. The framework adapters are thin layers on it.

Its `View` holds the samples, its `Sampler` says which come next, its `Fetcher` turns those into requests, and a
`Pipeline` has its `Decoder` build them into batches.
"""

import pickle
import weakref
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from copy import copy
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from shardkit.errors import UsageError, WorkerError
from shardkit.loading import ranks
from shardkit.loading.decoder import Decoder, offered_specs
from shardkit.loading.diagnosis import StallDiagnosis
from shardkit.loading.failures import SampleFailure
from shardkit.loading.fetcher import Fetcher
from shardkit.loading.options import FieldNames, LoaderOptions, Mixture, arrange
from shardkit.loading.order import RankOrder
from shardkit.loading.pipeline import Pipeline
from shardkit.loading.sampler import Cursor, Pass, Sampler
from shardkit.loading.view import BatchRequest, View
from shardkit.runtime.progress import Watchdog, stall_seconds
from shardkit.runtime.workers import pickled
from shardkit.schema.field import Batch

_SMALL_BYTES = 4_000_000  # a dataset that is decoded before a worker would have started
_MAX_WORKERS = 16

Convert = Callable[[str, Any], Any]  # makes a framework's value of a batch's array or list, given its name


def as_numpy(name: str, value: Any) -> Any:
    return np.fromiter(value, object, len(value)) if isinstance(value, list) else value


def _finish(decoder: Decoder, convert: Convert, nest: FieldNames | None, sizes: list[int], whole: Batch) -> list[Any]:
    """Runs ahead of the caller, in the pipeline's threads, which must not keep the loader alive."""
    batches = decoder.split(whole, sizes)
    return [arrange(nest, {name: convert(name, value) for name, value in batch.items()}) for batch in batches]


class Loader:
    """An iterable of batches. Each pass is the next epoch, and gives this rank its share of every sample once."""

    channels_first = False
    batch_sampler = None  # Lightning expects one beside a `sampler`

    def __init__(self, mixture: Mixture, options: LoaderOptions) -> None:
        offered_specs(mixture, options)  # a wrong name is refused before millions of samples are loaded
        self.options = options
        self.view = View(mixture, options)
        self.decoder = Decoder(self.view, options, self.channels_first)
        self.decoder.check(self.view, options.batch_size)
        self.sampler = Sampler(self.view, options)
        self.fetcher = Fetcher(self.view, options, self.decoder.reads_records)
        # Between passes the workers stay, with the next epoch's first batches ready.
        self._parked: tuple[RankOrder, Cursor, Pipeline] | None = None
        self.diagnosis, seconds = StallDiagnosis(self.view, self.fetcher), stall_seconds()
        self.watchdog = Watchdog(self.diagnosis.stall, seconds, least=seconds / 6, grace=3 * seconds)
        self._live: weakref.WeakSet[Pipeline] = weakref.WeakSet()
        weakref.finalize(self, _close_all, self._live)

    def __reduce__(self) -> tuple[Any, ...]:
        """A launcher that spawns its ranks pickles the loader. Each copy has the position, and finds its own rank."""
        return _rebuilt, (type(self), pickled((self.view.mixture, self.options)), copy(self.sampler.position))

    def __len__(self) -> int:
        """The steps of a whole epoch. In training they are the same on every rank."""
        return len(self.sampler.rank_order())

    @property
    def left_out(self) -> dict[str, int]:
        """The samples that no epoch has, by reason: "unknown", "empty", "too_long" or "missing"."""
        return dict(self.view.limits.left_out)

    @property
    def stripped(self) -> dict[str, int]:
        """How often each unknown character is stripped from the labels."""
        return dict(self.view.limits.stripped)

    def seek(self, epoch: int, step: int = 0) -> None:
        """Set where the next pass starts."""
        self.sampler.seek(epoch, step)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A position that was restored within that epoch stays."""
        self.sampler.set_epoch(epoch)

    def state_dict(self, after: Any = None) -> dict[str, Any]:
        """Return the position after the last batch consumed, as plain data. Ranks that are in step have the same.

        Where something takes batches ahead of the training step, give the field "position" of the last batch that was
        trained on as `after`.
        """
        if after is None:
            return self.sampler.state(*self.sampler.position.consumed)
        positions = np.asarray(after.tolist() if hasattr(after, "tolist") else after)
        if positions.shape[-1:] != (2,) or positions.dtype.kind != "i" or not positions.size:
            raise UsageError('after takes the field "position" of a batch, as with fields=("image", "position")')
        return self.sampler.state(*positions.reshape(-1, 2)[-1].tolist())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved position, on any number of ranks with the same global batch."""
        if not isinstance(state, Mapping):
            raise UsageError(f"load_state_dict takes what state_dict returned; got {type(state).__name__}")
        self.sampler.load_state(state)

    def peek(self, ahead: int = 0) -> Any:
        """Return the batch that the next pass starts with, or one some steps `ahead` of it. Nothing moves."""
        coming = self.sampler.next_pass()
        if not len(coming.order):
            raise UsageError(f"rank {coming.order.rank} has no batch, since there are fewer samples than ranks")
        requests = (one for pool in coming.order.pools(*coming.start) for one in self.fetcher.requests_of(pool))
        request = next(islice(requests, ahead, None))
        [batch] = _finish(self.decoder, self.converter(), self.options.fields, request.sizes, self.build(request))
        return batch

    def build(self, request: BatchRequest) -> Batch:
        """Build a batch in this process."""
        with self.view.naming(request):
            return self.decoder(request)

    def converter(self) -> Convert:
        """Return what makes the framework's values in a pass that starts now. It must not hold the loader."""
        return as_numpy

    def close(self) -> None:
        """Stop the workers now. Otherwise they stop when a loop breaks or the loader is dropped."""
        self._parked = None
        _close_all(self._live)

    def _park(self, parked: tuple[RankOrder, Cursor, Pipeline] | None) -> None:
        if self._parked:
            self._parked[-1].close()
        self._parked = parked

    def _default_workers(self, order: RankOrder) -> int:
        is_large = self.decoder.reads_records and order.samples * self.view.sample_bytes >= _SMALL_BYTES
        return min(ranks.own_cores(), _MAX_WORKERS) if is_large or self.options.transform else 0

    def _start(self, order: RankOrder, start: Cursor) -> Pipeline:
        """Return the parked pipeline if it is at this position and still good, or else a new one."""
        if self._parked and self._parked[:2] == (order, start) and self._parked[-1].is_current():
            pipeline, self._parked = self._parked[-1], None
            return pipeline
        self._park(None)
        workers = self._default_workers(order) if self.options.workers is None else self.options.workers
        finish = partial(_finish, self.decoder, self.converter(), self.options.fields)
        pipeline = Pipeline(self.decoder, self.fetcher.requests(order, *start), finish, workers)
        self._live.add(pipeline)
        return pipeline

    def _take(self, pipeline: Pipeline) -> list[Any]:
        try:
            return pipeline.take()
        except SampleFailure:
            assert pipeline.awaited
            with self.view.naming(pipeline.awaited):
                raise
        except WorkerError:
            for split in self.view.splits:
                split.shards.confirm_present()  # it may have died of a shard that was cut
            raise

    def _batches(self, current: Pass) -> Generator[Any]:
        """Yield the rest of an epoch. The workers stop if it is not read to its end."""
        self.diagnosis.pipeline = pipeline = self._start(current.order, current.start)
        left = current.steps
        try:
            with self.watchdog as watchdog:
                while left:
                    watchdog.begin_wait(is_first=left == current.steps)
                    batches = self._take(pipeline)[::-1]
                    watchdog.end_wait()
                    while batches:
                        left -= 1
                        if not left:
                            self._park((current.order, (current.start[0] + 1, 0), pipeline))
                        yield batches.pop()
        finally:
            if left:
                pipeline.close()

    def __iter__(self) -> Generator[Any]:
        # A generator, so that the rank and the epoch are settled only when the first batch is asked for.
        current = self.sampler.next_pass()
        self.sampler.announce(current.order)
        if not current.steps:
            current.finish()
            return
        with closing(self._batches(current)) as batches:
            for batch in batches:
                current.count_batch()
                yield batch
                if not current.has_placement:
                    self.sampler.confirm(current)


def _rebuilt(kind: type[Loader], arguments: bytes, position: Any) -> Loader:
    loader = kind(*pickle.loads(arguments))
    loader.sampler.position = position
    return loader


def _close_all(pipelines: weakref.WeakSet[Pipeline]) -> None:
    for pipeline in list(pipelines):
        pipeline.close()
