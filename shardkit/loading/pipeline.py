"""Keep batches ready, in order, ahead of the training loop."""

import hashlib
import os
import queue
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.loading.decoder import Decoder
from shardkit.loading.geometry import Allocate
from shardkit.loading.stopwatch import IDLE, READ, Stopwatch, seconds_by_stage
from shardkit.loading.view import BatchRequest
from shardkit.loading.worker import WorkerBuilder, start_worker
from shardkit.runtime.arrays import Array
from shardkit.runtime.workers import Worker, pickled
from shardkit.schema.field import Batch

_ALIGNMENT = 64  # TensorFlow takes an aligned array without copying it
_JOIN_SECONDS = 2
_HEAD_START_SECONDS = 0.0015

Build = Callable[[BatchRequest, Allocate], Batch]
Finish = Callable[[list[int], Batch], list[Any]]  # cuts what was built into batches of some sizes, for the caller


def _snapshot(transform: object) -> bytes | None:
    with suppress(Exception):  # without workers it need not pickle
        return hashlib.sha256(pickled(transform)).digest()
    return None


class Buffers:
    """Memory that is used again once its batch is dropped. Fresh memory costs more in page faults than to fill."""

    def __init__(self, spare: int) -> None:
        self._free: deque[Array] = deque(maxlen=spare)

    def allocate(self, shape: tuple[int, ...], kind: Any) -> Array:
        size = prod(shape) * np.dtype(kind).itemsize
        try:
            memory = self._free.pop()
        except IndexError:
            memory = np.empty(0, np.uint8)
        if len(memory) < size + _ALIGNMENT:
            memory = np.empty(size + _ALIGNMENT, np.uint8)
        # Through a memoryview, so that every view, slice and tensor of the batch keeps `loan` alive, not `memory`.
        loan = np.frombuffer(memory.data, np.uint8, size, -memory.ctypes.data % _ALIGNMENT)
        weakref.finalize(loan, self._free.append, memory).atexit = False
        batch: Array = loan.view(kind).reshape(shape)
        return batch


class Pipeline:
    """Threads take requests in turn, and each hands its own to a worker or, without workers, builds it."""

    def __init__(
        self, decoder: Decoder, requests: Iterator[BatchRequest], finish: Finish, workers: int, depth: int
    ) -> None:
        self._requests, self._turn, self._room = requests, threading.Lock(), threading.Semaphore(depth)
        self._ready: queue.SimpleQueue[tuple[BatchRequest | None, Future[list[Any]]]] = queue.SimpleQueue()
        self._workers: list[Worker] = []
        self._finish, self._buffers = finish, Buffers(spare=depth)
        self._is_closed, self._owner = False, os.getpid()
        self._transform, self._snapshot = decoder.transform, _snapshot(decoder.transform)
        self._fetcher, self._stopwatches = Stopwatch(), [] if workers else [Stopwatch()]
        self.awaited: BatchRequest | None = None  # the last that was taken
        builders: list[Build] = [partial(decoder, stopwatch=own) for own in self._stopwatches]
        try:
            setup = pickled(decoder) if workers else b""
        except Exception as error:
            raise UsageError(
                f"the transform cannot be sent to workers ({error}); workers=0 runs it in this process"
            ) from error
        for _ in range(workers):
            worker, channels, stopwatch = start_worker(setup)
            self._stopwatches.append(stopwatch)
            self._workers.append(worker)
            builders += channels
        self._threads = [threading.Thread(target=self._work, args=(build,), daemon=True) for build in builders]
        for thread in self._threads:
            thread.start()

    def _wait_for_room(self) -> bool:
        if not self._room.acquire(blocking=False):
            self._room.acquire()
            # The caller has just taken a batch. Let it get on to its step before competing for the GIL.
            time.sleep(_HEAD_START_SECONDS)
        return not self._is_closed

    def _work(self, build: Build) -> None:
        while self._wait_for_room():
            request, future = None, Future[list[Any]]()
            try:
                with self._turn:
                    self._fetcher.enter(READ)
                    try:
                        request = next(self._requests)
                    finally:
                        self._fetcher.enter(IDLE)
                        self._ready.put((request, future))
                future.set_result(self._finish(request.sizes, build(request, self._buffers.allocate)))
            except BaseException as error:
                future.set_exception(error)
                break
        if isinstance(build, WorkerBuilder):
            build.close()

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    def spent(self) -> Counter[int]:
        """Return the seconds that each stage has taken so far."""
        return seconds_by_stage(self._stopwatches, self._fetcher)

    def is_current(self) -> bool:
        """Say whether what is ready is still good: this is no forked copy, and the transform has not changed."""
        return self._owner == os.getpid() and self._snapshot == _snapshot(self._transform)

    def take(self) -> tuple[BatchRequest | None, "Future[list[Any]]"]:
        """Return the next request and its result. The request is None if planning it failed."""
        self.awaited = None
        item = self._ready.get()
        self.awaited = item[0]
        self._room.release()
        return item

    def close(self) -> None:
        if self._is_closed or self._owner != os.getpid():
            return
        self._is_closed = True
        self._room.release(len(self._threads))
        closed = Future[list[Any]]()
        closed.set_exception(UsageError("the loader was closed in the middle of a pass"))
        self._ready.put((None, closed))
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.wait()
        for stopwatch in self._stopwatches:
            stopwatch.stop()
        # A thread that is still inside a codec when Python exits would abort the process.
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
