"""Have a decoder build batches in a worker process.

These workers are fresh interpreters: nothing is forked from a process that runs TensorFlow. Images come back through
a nameless memory file for each channel, which needs no room in /dev/shm and vanishes with its last process.
"""

import mmap
import os
import pickle
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any, cast

import numpy as np

from shardkit.errors import ShardkitError, WorkerDied, WorkerError
from shardkit.loading.decoder import Decoder
from shardkit.loading.geometry import Allocate
from shardkit.loading.stopwatch import STOPWATCH_BYTES, Stopwatch
from shardkit.loading.transforms import SampleFailure
from shardkit.loading.view import BatchRequest
from shardkit.runtime.arrays import Array
from shardkit.runtime.workers import Channel, Worker, pickled
from shardkit.schema.field import Batch

CHANNELS = 2  # so that the next request is waiting when one is done


def _memory_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("shardkit-batch")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


@cache  # one for each file, in the worker
class _SharedMemory:
    def __init__(self, fd: int) -> None:
        self._fd, self._bytes = fd, np.empty(0, np.uint8)

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Array:
        size = prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._bytes):
            os.ftruncate(self._fd, size)
            self._bytes = np.frombuffer(mmap.mmap(self._fd, size), np.uint8)
        return np.ndarray(shape, dtype, self._bytes)


@cache
def _load(decoder_file: int, stopwatch_file: int) -> tuple[Decoder, Stopwatch]:
    os.nice(5)  # the training loop, when it wakes, must not wait for a core
    try:
        decoder: Decoder = pickle.loads(os.pread(decoder_file, os.fstat(decoder_file).st_size, 0))
        decoder.prepare_worker()
    except Exception as error:
        raise WorkerError(
            f"a worker cannot load the transform ({error!r}); workers=0 runs it in this process"
        ) from None
    return decoder, Stopwatch(mmap.mmap(stopwatch_file, STOPWATCH_BYTES))


def _portable(error: BaseException | None) -> BaseException | None:
    with suppress(Exception):
        return cast(BaseException | None, pickle.loads(pickled(error)))
    return None


def _build(load: Callable[[], tuple[Decoder, Stopwatch]], memory: int, request: BatchRequest) -> Batch:
    """Runs in the worker. In place of the images, the batch has their shape and type."""
    decoder, stopwatch = load()
    try:
        batch = decoder(request, _SharedMemory(memory).allocate, stopwatch)
    except SampleFailure as failure:
        raise type(failure)(failure.position, failure.trace, _portable(failure.cause)) from None
    except ShardkitError:
        raise
    except Exception:
        raise WorkerError(f"a worker failed:\n{traceback.format_exc()}") from None
    if "image" in batch:
        batch["image"] = batch["image"].shape, batch["image"].dtype.str
    return batch


@dataclass
class WorkerBuilder:
    """Is called as a decoder is, for one request at a time. The thread that calls it closes it."""

    worker: Worker
    channel: Channel
    load: Callable[[], tuple[Decoder, Stopwatch]]
    memory: int

    def close(self) -> None:
        self.channel.close()
        os.close(self.memory)

    def __call__(self, request: BatchRequest, allocate: Allocate) -> Batch:
        call = pickle.dumps(partial(_build, self.load, self.memory, request), pickle.HIGHEST_PROTOCOL)
        try:
            batch: Batch = self.channel.call(call)
        except WorkerDied:
            self.worker.kill()
            status = self.worker.wait()
            how = f"by signal {-status}" if status < 0 else f"with status {status}"
            raise WorkerError(
                f"a loader's worker ended {how}: killed for lack of memory, perhaps, or crashed in the transform."
            ) from None
        if "image" in batch:
            # A copy of its own, so that a batch that the caller keeps is never overwritten.
            batch["image"] = allocate(*batch["image"])
            view, done = batch["image"].data.cast("B"), 0
            while done < len(view):
                done += os.preadv(self.memory, [view[done:]], done)
        return batch


def start_worker(decoder: bytes) -> tuple[Worker, list[WorkerBuilder], Stopwatch]:
    """The pickled decoder goes by way of a file, since sending a large one would wait for the worker to start."""
    memories = [_memory_file() for _ in range(CHANNELS)]
    with open(_memory_file(), "wb") as file, open(_memory_file(), "r+b") as clock:
        clock.truncate(STOPWATCH_BYTES)
        stopwatch = Stopwatch(mmap.mmap(clock.fileno(), STOPWATCH_BYTES))
        file.write(decoder)
        file.flush()
        load = partial(_load, file.fileno(), clock.fileno())
        worker = Worker(pickle.dumps(load), channels=CHANNELS, descriptors=[file.fileno(), clock.fileno(), *memories])
    pairs = zip(worker.channels, memories, strict=True)
    return worker, [WorkerBuilder(worker, channel, load, memory) for channel, memory in pairs], stopwatch
