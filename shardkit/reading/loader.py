"""The loader: passes, epochs and the position. The framework adapters are thin layers on it."""

import os
import weakref
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from shardkit import machine
from shardkit.arrays import T
from shardkit.errors import DatasetError, ShardkitError, TransformError, UsageError, WorkerError
from shardkit.options import whole
from shardkit.reading.assembly import Assembler, Batch, DecodeFailure, Task
from shardkit.reading.blame import Blame
from shardkit.reading.options import Fields, arrange
from shardkit.reading.order import Step
from shardkit.reading.pipeline import Pipeline
from shardkit.reading.planner import Planner
from shardkit.reading.transforms import SampleFailure
from shardkit.reading.worker import CHANNELS
from shardkit.stalls import Watchdog, stall_seconds

PEEK = 8  # a loop that ends within this many batches is no pass
_SMALL_BYTES = 4_000_000  # a dataset that is decoded before a worker would have started
_MAX_WORKERS = 16
_READY_BYTES = 64_000_000

Convert = Callable[[str, Any], Any]
Position = tuple[int, int]  # epoch, step


def _usable_cores() -> int:
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, machine.usable_cores() // max(1, int(neighbours) if neighbours.isdigit() else 1))


def as_numpy(name: str, value: Any) -> Any:
    return np.array(value, object) if name == "text" else value


def _finish(assembler: Assembler, convert: Convert, fields: Fields | None, task: Task, whole: Batch) -> list[Any]:
    """Runs ahead of the caller, in the pipeline's threads, which must not keep the loader alive."""
    batches = assembler.split(task, whole)
    return [arrange(fields, {name: convert(name, value) for name, value in batch.items()}) for batch in batches]


class Loader:
    """An iterable of batches. Each pass is the next epoch, and gives this rank its share of every sample once."""

    def __init__(self, planner: Planner, convert: Convert = as_numpy, channels_first: bool = False) -> None:
        self.planner = planner
        self._assembler = planner.assembler(channels_first)
        self._finish = partial(_finish, self._assembler, convert, planner.options.fields)
        # Between passes the workers stay, with the next epoch's first batches ready.
        self._parked: tuple[Position, Pipeline] | None = None
        self.blame, seconds = Blame(planner), stall_seconds()
        self.watchdog = Watchdog(self.blame.stall, seconds, least=seconds / 6, grace=3 * seconds)
        self._live: weakref.WeakSet[Pipeline] = weakref.WeakSet()
        weakref.finalize(self, _close_all, self._live)
        self.seek(planner.options.epoch, planner.options.start_step)

    def __len__(self) -> int:
        """The steps of a whole epoch, the same on every rank."""
        return len(self.planner.order)

    @property
    def left_out(self) -> dict[str, int]:
        """The samples that no epoch has, by reason: "unknown" or "too_long"."""
        return dict(self.planner.table.left_out)

    @property
    def stripped(self) -> dict[str, int]:
        """How often each unknown character is stripped from the labels."""
        return dict(self.planner.table.stripped)

    def seek(self, epoch: int, step: int = 0) -> None:
        """Set where the next pass starts."""
        epoch, step = whole("epoch", epoch, 0), whole("start_step", step, 0)
        if step > len(self):
            raise UsageError(f"start_step counts within an epoch, which has {len(self):,} steps; got {step:,}")
        self._pass = object()  # a pass that is under way no longer moves the position
        self._next = self._consumed = (epoch + 1, 0) if step == len(self) else (epoch, step)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A position that was restored within that epoch stays."""
        self.seek(epoch, self._next[1] if epoch == self._next[0] else 0)

    def _identity(self) -> dict[str, Any]:
        planner, order = self.planner, self.planner.order
        return {
            "dataset": [member.fingerprint for member in planner.members],
            "samples": list(order.counts),
            "samples_per_epoch": list(order.shares),
            "global_batch_size": order.batch,
            "drop_remainder": bool(order.drop_remainder),
            "shuffle": order.shuffle or "none",
            "seed": order.seed,
            "width_buckets": [self.planner.geometry.size[0], planner.geometry.max_width or 0]
            if planner.by_width and self.planner.geometry.size
            else [],
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch consumed, as plain data. It is the same on every rank."""
        return {"epoch": self._consumed[0], "step": self._consumed[1], **self._identity()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved position, on any number of ranks with the same global batch."""
        if not isinstance(state, Mapping):
            raise UsageError(f"load_state_dict takes what state_dict returned; got {type(state).__name__}")
        for name, value in self._identity().items():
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

    def _park(self, parked: tuple[Position, Pipeline] | None) -> None:
        if self._parked:
            self._parked[1].close()
        self._parked = parked

    def _start(self, position: Position) -> Pipeline:
        """Return the parked pipeline if it is at this position and still good, or else a new one."""
        if self._parked and self._parked[0] == position and self._parked[1].is_current():
            (_, pipeline), self._parked = self._parked, None
            return pipeline
        self._park(None)
        options, order = self.planner.options, self.planner.order
        workers = options.workers
        if workers is None:
            is_light = sum(order.shares) * order.sample_bytes // options.world_size < _SMALL_BYTES
            decodes = self.planner.decodes and not is_light
            workers = min(_usable_cores(), _MAX_WORKERS) if decodes or options.transform else 0
        depth = max(CHANNELS * workers, min(_READY_BYTES // self.planner.task_bytes, 32), 2)
        pipeline = Pipeline(self._assembler, self.planner.tasks(*position), self._finish, workers, depth)
        self._live.add(pipeline)
        return pipeline

    def _failure(self, task: Task, failure: SampleFailure) -> ShardkitError:
        entry, member = task.entries[failure.position], self.planner.members[task.sources[failure.position]]
        sample = f"{member.path(entry['shard'], entry['record'])!r} (index {task.indices[failure.position]})"
        if isinstance(failure, DecodeFailure):
            shard = member.shards.store.locate(member.shards.names[entry["shard"]])
            return DatasetError(
                f"{shard}, record {entry['record']}: cannot decode {sample}: {failure.trace}. To check every image "
                "again, or to shrink them with --resize, give the dataset as the source of a `shardkit write`."
            )
        return TransformError(f"the transform failed on {sample}:\n{failure.trace}")

    def _result(self, task: Task | None, get: Callable[[], T]) -> T:
        try:
            return get()
        except SampleFailure as failure:
            assert task
            raise self._failure(task, failure) from failure.cause
        except WorkerError:
            for member in self.planner.members:
                member.shards.confirm_present()  # it may have died of a shard that was cut
            raise

    def example(self) -> Batch:
        """Build a batch of one sample in this process, to learn what the transform returns."""
        task = self.planner.task(0, [Step(np.zeros(1, np.int64), np.zeros(1, np.int64))])
        return self._result(task, lambda: self._assembler(task))

    def _batches(self, start: Position) -> Generator[Any, None, None]:
        """Yield the rest of an epoch. The workers stop if it is not read to its end."""
        self.blame.pipeline = pipeline = self._start(start)
        left = total = len(self) - start[1]
        try:
            with self.watchdog as watchdog:
                while left:
                    watchdog.begin_wait(is_first=left == total)
                    task, future = pipeline.take()
                    batches = self._result(task, future.result)[::-1]
                    watchdog.end_wait()
                    while batches:
                        if not (left := left - 1):
                            self._park(((start[0] + 1, 0), pipeline))
                        yield batches.pop()
        finally:
            if left:
                pipeline.close()

    def __iter__(self) -> Generator[Any, None, None]:
        # A generator, so that an iterator that is never read does nothing.
        epoch, first = self._consumed = self._next
        own = self._pass
        with closing(self._batches(self._next)) as batches:
            for step, batch in enumerate(batches, first + 1):
                if self._pass is own:
                    self._consumed = (epoch, step) if step < len(self) else (epoch + 1, 0)
                    # A restored pass of one step cannot be told from a peek until it is read past its end.
                    if step == first + PEEK + 1 or (step == len(self) and not 0 < first == step - 1):
                        self._next = epoch + 1, 0
                yield batch
        if self._pass is own and self._next[0] == epoch:
            self._next = epoch + 1, 0


def _close_all(pipelines: "weakref.WeakSet[Pipeline]") -> None:
    for pipeline in list(pipelines):
        pipeline.close()
