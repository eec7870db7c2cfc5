"""The loader, which keeps the position across passes and epochs. The framework adapters are thin layers on it.

Its `View` holds the samples, its `Sampler` orders them, its `Fetcher` turns that order into requests, and a `Pipeline`
has its `Decoder` build them into batches.
"""

import os
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from shardkit.errors import DatasetError, ShardkitError, TransformError, UsageError, WorkerError
from shardkit.loading.decoder import DecodeFailure, Decoder, SampleFailure, batch_specs
from shardkit.loading.fetcher import Fetcher
from shardkit.loading.options import FieldNames, LoaderOptions, Mixture, arrange
from shardkit.loading.pipeline import CHANNELS, Pipeline
from shardkit.loading.sampler import Sampler
from shardkit.loading.stopwatch import DECODE, READ, TRANSFORM
from shardkit.loading.view import BatchRequest, View
from shardkit.runtime import machine
from shardkit.runtime.arrays import Array, T
from shardkit.runtime.display import counted
from shardkit.runtime.progress import Watchdog, doctor_command, stall_seconds
from shardkit.runtime.validation import whole_number
from shardkit.schema.field import Batch

_LOOK_SECONDS = 0.5
_CAUSES = {READ: "storage", DECODE: "decode", TRANSFORM: "transform"}
PEEK = 8  # a loop that ends within this many batches is no pass
_SMALL_BYTES = 4_000_000  # a dataset that is decoded before a worker would have started
_MAX_WORKERS = 16
_READY_BYTES = 64_000_000

Convert = Callable[[Any], Any]  # makes a framework's value of an array or a list of text
Cursor = tuple[int, int]  # epoch, step


class StallDiagnosis:
    """Says what a loader has been waiting for. It holds no loader, which its watchdog's thread would keep alive."""

    def __init__(self, view: View, fetcher: Fetcher) -> None:
        self._view, self._fetcher = view, fetcher
        self.pipeline: Pipeline | None = None

    def _awaited_shards(self, request: BatchRequest | None) -> str:
        if request and request.records is None:
            shards = self._view.splits[int(request.sources[0])].shards
            numbers = np.unique(request.entries["shard"][request.sources == request.sources[0]]).tolist()
        else:
            shards, numbers = self._fetcher.last_asked
        if not numbers:
            return str(shards.store)
        others = f" and {counted(len(numbers) - 1, 'other shard')}" if len(numbers) > 1 else ""
        return shards.store.locate(shards.names[numbers[0]]) + others

    def cause(self, is_recent: bool) -> tuple[str, str]:
        """Return the stage that took the most time, just now or over the whole pass, and sentences on it."""
        pipeline = self.pipeline
        assert pipeline
        before = pipeline.spent() if is_recent else Counter[int]()
        _, others = machine.measure(_LOOK_SECONDS, pipeline.pids)
        [(stage, seconds)] = (pipeline.spent() - before or pipeline.spent()).most_common(1)
        what = {
            READ: f"storage, reading {self._awaited_shards(pipeline.awaited)}",
            DECODE: "images to be decoded",
            TRANSFORM: "your transform",
        }[stage]
        crowding, split = machine.crowding(others), self._view.splits[0]
        options = [] if split.name == "train" else ["--split", split.name]
        command = doctor_command(split.shards.store, *options)
        detail = f"waiting for {what if seconds else 'its workers to start'}. {crowding}To see more, run: {command}"
        return "other processes" if crowding and stage == DECODE else _CAUSES[stage], detail

    def stall(self) -> str:
        return f"the loader has stalled, {self.cause(is_recent=True)[1]}"


def as_numpy(value: Array | list[str]) -> Array:
    return np.array(value, object) if isinstance(value, list) else value


def _finish(decoder: Decoder, convert: Convert, nest: FieldNames | None, sizes: list[int], whole: Batch) -> list[Any]:
    """Runs ahead of the caller, in the pipeline's threads, which must not keep the loader alive."""
    batches = decoder.split(whole, sizes)
    return [arrange(nest, {name: convert(value) for name, value in batch.items()}) for batch in batches]


class Loader:
    """An iterable of batches. Each pass is the next epoch, and gives this rank its share of every sample once."""

    def __init__(
        self, mixture: Mixture, options: LoaderOptions, convert: Convert = as_numpy, channels_first: bool = False
    ) -> None:
        batch_specs(mixture, options)  # a wrong name is refused before millions of samples are loaded
        self.options = options
        self.view = View(mixture, options)
        self.decoder = Decoder(self.view, options, channels_first)
        self.sampler = Sampler(self.view, options)
        self.fetcher = Fetcher(self.view, self.sampler, options, self.decoder.reads_records)
        self._finish = partial(_finish, self.decoder, convert, options.fields)
        # Between passes the workers stay, with the next epoch's first batches ready.
        self._parked: tuple[Cursor, Pipeline] | None = None
        self.diagnosis, seconds = StallDiagnosis(self.view, self.fetcher), stall_seconds()
        self.watchdog = Watchdog(self.diagnosis.stall, seconds, least=seconds / 6, grace=3 * seconds)
        self._live: weakref.WeakSet[Pipeline] = weakref.WeakSet()
        weakref.finalize(self, _close_all, self._live)
        self.seek(options.epoch, options.start_step)

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on every rank."""
        return len(self.sampler.order)

    @property
    def left_out(self) -> dict[str, int]:
        """The samples that no epoch has, by reason: "unknown" or "too_long"."""
        return dict(self.view.limits.left_out)

    @property
    def stripped(self) -> dict[str, int]:
        """How often each unknown character is stripped from the labels."""
        return dict(self.view.limits.stripped)

    def seek(self, epoch: int, step: int = 0) -> None:
        """Set where the next pass starts."""
        epoch, step = whole_number("epoch", epoch, 0), whole_number("start_step", step, 0)
        if step > len(self):
            raise UsageError(f"start_step counts within an epoch, which has {len(self):,} steps; got {step:,}")
        self._pass_token = object()  # a pass that is under way no longer moves the position
        self._next = self._consumed = (epoch + 1, 0) if step == len(self) else (epoch, step)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A position that was restored within that epoch stays."""
        self.seek(epoch, self._next[1] if epoch == self._next[0] else 0)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch consumed, as plain data. It is the same on every rank."""
        return {"epoch": self._consumed[0], "step": self._consumed[1], **self.sampler.identity()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved position, on any number of ranks with the same global batch."""
        if not isinstance(state, Mapping):
            raise UsageError(f"load_state_dict takes what state_dict returned; got {type(state).__name__}")
        for name, value in self.sampler.identity().items():
            if state.get(name) != value:
                raise UsageError(
                    f"the state does not fit: its {name} is {state.get(name)!r}, and here it is {value!r}. "
                    "To start an epoch afresh with these settings, use set_epoch."
                )
        self.seek(state["epoch"], state["step"])

    def close(self) -> None:
        """Stop the workers now. Otherwise they stop when a loop breaks or the loader is dropped."""
        self._parked = None
        _close_all(self._live)

    def _park(self, parked: tuple[Cursor, Pipeline] | None) -> None:
        if self._parked:
            self._parked[1].close()
        self._parked = parked

    def _default_workers(self) -> int:
        epoch_bytes = sum(self.sampler.order.quotas) * self.view.sample_bytes // self.options.world_size
        has_work = self.options.transform or (self.decoder.reads_records and epoch_bytes >= _SMALL_BYTES)
        ranks_here = os.environ.get("LOCAL_WORLD_SIZE", "")
        cores = machine.usable_cores() // max(1, int(ranks_here) if ranks_here.isdigit() else 1)
        return min(max(1, cores), _MAX_WORKERS) if has_work else 0

    def _start(self, position: Cursor) -> Pipeline:
        """Return the parked pipeline if it is at this position and still good, or else a new one."""
        if self._parked and self._parked[0] == position and self._parked[1].is_current():
            (_, pipeline), self._parked = self._parked, None
            return pipeline
        self._park(None)
        workers = self._default_workers() if self.options.workers is None else self.options.workers
        depth = max(CHANNELS * workers, min(_READY_BYTES // self.fetcher.request_bytes, 32), 2)
        pipeline = Pipeline(self.decoder, self.fetcher.requests(*position), self._finish, workers, depth)
        self._live.add(pipeline)
        return pipeline

    def _failure(self, request: BatchRequest, failure: SampleFailure) -> ShardkitError:
        entry, shards = request.entries[failure.position], self.view.splits[request.sources[failure.position]].shards
        [sidecar] = shards.sidecars([entry["shard"]])
        sample = f"{sidecar.cells('path')[entry['record']]!r} (index {request.indices[failure.position]})"
        if isinstance(failure, DecodeFailure):
            shard = shards.store.locate(shards.names[entry["shard"]])
            return DatasetError(
                f"{shard}, record {entry['record']}: cannot decode {sample}: {failure.trace}. To check every image "
                "again, or to shrink them with --resize, give the dataset as the source of a `shardkit write`."
            )
        return TransformError(f"the transform failed on {sample}:\n{failure.trace}")

    def _result(self, request: BatchRequest | None, get: Callable[[], T]) -> T:
        try:
            return get()
        except SampleFailure as failure:
            assert request
            raise self._failure(request, failure) from failure.cause
        except WorkerError:
            for split in self.view.splits:
                split.shards.confirm_present()  # it may have died of a shard that was cut
            raise

    def example(self) -> Batch:
        """Build a batch of one sample in this process, to learn what the transform returns."""
        request = self.view.request(0, np.zeros(1, np.int64))
        return self._result(request, lambda: self.decoder(request))

    def _batches(self, start: Cursor) -> Generator[Any, None, None]:
        """Yield the rest of an epoch. The workers stop if it is not read to its end."""
        self.diagnosis.pipeline = pipeline = self._start(start)
        left = total = len(self) - start[1]
        try:
            with self.watchdog as watchdog:
                while left:
                    watchdog.begin_wait(is_first=left == total)
                    request, future = pipeline.take()
                    batches = self._result(request, future.result)[::-1]
                    watchdog.end_wait()
                    while batches:
                        left -= 1
                        if not left:
                            self._park(((start[0] + 1, 0), pipeline))
                        yield batches.pop()
        finally:
            if left:
                pipeline.close()

    def __iter__(self) -> Generator[Any, None, None]:
        # A generator, so that an iterator that is never read does nothing.
        epoch, first = self._consumed = self._next
        own = self._pass_token
        with closing(self._batches(self._next)) as batches:
            for step, batch in enumerate(batches, first + 1):
                if self._pass_token is own:
                    self._consumed = (epoch, step) if step < len(self) else (epoch + 1, 0)
                    # A restored pass of one step cannot be told from a peek until it is read past its end.
                    could_be_peek = first > 0 and step == first + 1
                    if step == first + PEEK + 1 or (step == len(self) and not could_be_peek):
                        self._next = epoch + 1, 0
                yield batch
        if self._pass_token is own and self._next[0] == epoch:
            self._next = epoch + 1, 0


def _close_all(pipelines: "weakref.WeakSet[Pipeline]") -> None:
    for pipeline in list(pipelines):
        pipeline.close()
