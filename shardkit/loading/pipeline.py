"""Keep batches ready, in order, ahead of the training loop, by having worker processes build them.

These workers are fresh interpreters: nothing is forked from a process that runs TensorFlow. Images come back through
a nameless memory file for each channel, which needs no room in /dev/shm and vanishes with its last process.
"""

import hashlib
import mmap
import os
import pickle
import queue
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any, cast

import numpy as np

from shardkit.errors import ShardkitError, UsageError, WorkerDied, WorkerError
from shardkit.loading.buffers import Buffers, Room
from shardkit.loading.decoder import Decoder
from shardkit.loading.failures import SampleFailure
from shardkit.loading.geometry import Allocate
from shardkit.loading.stopwatch import IDLE, READ, STOPWATCH_BYTES, Stopwatch, seconds_by_stage
from shardkit.loading.view import BatchRequest
from shardkit.runtime.arrays import Array
from shardkit.runtime.workers import Worker, pickled, stop_all
from shardkit.schema.field import Batch

CHANNELS = 2  # so that the next request is waiting when one is done
_IN_PROCESS = "workers=0 runs it in this process"
_KEPT_BYTES = 16_000_000
_JOIN_SECONDS = 2
_HEAD_START_SECONDS = 0.0015

Requests = Iterator[BatchRequest]
Build = Callable[[BatchRequest, Allocate], Batch]
Finish = Callable[[list[int], Batch], list[Any]]  # cuts what was built into batches of some sizes, for the caller
Built = tuple[list[Any], int]  # such batches, and the bytes that they hold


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
        is_far_too_large = len(self._bytes) > max(16 * size, _KEPT_BYTES)  # since a rare, wide batch
        if size > len(self._bytes) or is_far_too_large:
            os.ftruncate(self._fd, size)
            self._bytes = np.frombuffer(mmap.mmap(self._fd, size), np.uint8)
        return np.ndarray(shape, dtype, self._bytes)


@cache
def _load(decoder_file: int, stopwatch_file: int) -> tuple[Decoder, Stopwatch]:
    try:
        decoder: Decoder = pickle.loads(os.pread(decoder_file, os.fstat(decoder_file).st_size, 0))
        decoder.prepare_in_worker()
    except Exception as error:
        raise WorkerError(f"a worker cannot load the transform ({error!r}); {_IN_PROCESS}") from None
    os.nice(5)  # the training loop, when it wakes, must not wait for a core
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
        raise type(failure)(failure.position, failure.detail, _portable(failure.cause)) from None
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
    channel: int
    load: Callable[[], tuple[Decoder, Stopwatch]]
    memory: int

    def close(self) -> None:
        self.worker.channels[self.channel].close()
        os.close(self.memory)

    def __call__(self, request: BatchRequest, allocate: Allocate) -> Batch:
        call = pickle.dumps(partial(_build, self.load, self.memory, request), pickle.HIGHEST_PROTOCOL)
        try:
            batch: Batch = self.worker.call(call, self.channel)
        except WorkerDied:
            [status] = stop_all([self.worker])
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
    return worker, [WorkerBuilder(worker, channel, load, memory) for channel, memory in enumerate(memories)], stopwatch


def _snapshot(transform: object) -> bytes | None:
    with suppress(Exception):  # without workers it need not pickle
        return hashlib.sha256(pickled(transform)).digest()
    return None


def _size(values: Array | list[Any]) -> int:
    """Return about the bytes of one of a batch's fields, which may be anything that a transform has added."""
    if isinstance(values, np.ndarray):
        return values.nbytes
    if isinstance(values[0], str):
        return len(values) * sys.getsizeof(values[0])  # text is small, and too slow to add up
    if all(isinstance(value, np.ndarray) for value in values):
        return sum(map(_size, values))
    with suppress(Exception):  # without workers it need not pickle
        return len(pickled(values))
    return sum(map(sys.getsizeof, values))


class Pipeline:
    """Threads take requests in turn, and each hands its own to a worker or, without workers, builds it."""

    def __init__(self, decoder: Decoder, requests: Requests, finish: Finish, workers: int) -> None:
        self._requests, self._turn, self._room = requests, threading.Lock(), Room(least=CHANNELS * max(workers, 1))
        self._ready: queue.SimpleQueue[tuple[BatchRequest | None, Future[Built]]] = queue.SimpleQueue()
        self._workers: list[Worker] = []
        self._finish, self._buffers = finish, Buffers()
        self._owner = os.getpid()
        self._transform, self._snapshot = decoder.transform, _snapshot(decoder.transform)
        self._fetch_stopwatch, self._stopwatches = Stopwatch(), [] if workers else [Stopwatch()]
        self.awaited: BatchRequest | None = None  # the last that was taken
        builders: list[Build] = [partial(decoder, stopwatch=own) for own in self._stopwatches]
        try:
            setup = pickled(decoder) if workers else b""
        except Exception as error:
            raise UsageError(f"the transform cannot be sent to workers ({error}); {_IN_PROCESS}") from error
        for _ in range(workers):
            worker, channels, stopwatch = start_worker(setup)
            self._stopwatches.append(stopwatch)
            self._workers.append(worker)
            builders += channels
        self._threads = [threading.Thread(target=self._work, args=(build,), daemon=True) for build in builders]
        for thread in self._threads:
            thread.start()

    def _next_request(self, future: Future[Built]) -> BatchRequest:
        with self._turn:
            self._fetch_stopwatch.enter(READ)
            request = None
            try:
                request = next(self._requests)
                return request
            finally:
                self._fetch_stopwatch.enter(IDLE)
                if request and request.records:
                    self._ready.put((request._replace(records=[]), future))  # or they would be held until it is taken
                else:
                    self._ready.put((request, future))

    def _build_next(self, build: Build, reserved: int) -> bool:
        """Say whether it went well. On return this thread holds nothing of the batch any more."""
        future = Future[Built]()
        try:
            request = self._next_request(future)
            whole = build(request, self._buffers.allocate)
            self._room.correct(reserved, size := sum(map(_size, whole.values())))
            future.set_result((self._finish(request.sizes, whole), size))
        except BaseException as error:
            future.set_exception(error)
            return False
        return True

    def _work(self, build: Build) -> None:
        while True:
            reserved, has_waited = self._room.reserve()
            if has_waited:
                # The caller has just taken a batch. Let it get on to its step before competing for the GIL.
                time.sleep(_HEAD_START_SECONDS)
            if self._room.is_closed or not self._build_next(build, reserved):
                break
        if isinstance(build, WorkerBuilder):
            build.close()

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    def spent(self) -> Counter[int]:
        """Return the seconds that each stage has taken so far."""
        return seconds_by_stage(self._stopwatches, self._fetch_stopwatch)

    def is_current(self) -> bool:
        """Say whether what is ready is still good: this is no forked copy, and the transform has not changed."""
        return self._owner == os.getpid() and self._snapshot == _snapshot(self._transform)

    def take(self) -> list[Any]:
        """Return the batches of the next request, which is then `awaited`, or raise what building them has raised."""
        if self._owner != os.getpid():
            raise UsageError(
                "a pass cannot go on in a forked process, which lacks the loader's threads. Start a new pass there."
            )
        self.awaited = None
        self.awaited, future = self._ready.get()
        batches, size = future.result()
        self._room.release(size)
        return batches

    def close(self) -> None:
        if self._room.is_closed or self._owner != os.getpid():
            return
        self._room.close()
        closed = Future[Built]()
        closed.set_exception(UsageError("the loader was closed in the middle of a pass"))
        self._ready.put((None, closed))
        stop_all(self._workers)
        for stopwatch in self._stopwatches:
            stopwatch.stop()
        # A thread that is still inside a codec when Python exits would abort the process.
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
