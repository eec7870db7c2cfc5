"""Keep batches ready, in order, ahead of the training loop."""

import hashlib
import os
import queue
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle

from shardkit.errors import UsageError
from shardkit.reading.assembly import Assembler, Batch, Task
from shardkit.reading.buffers import Buffers
from shardkit.reading.canvas import Allocate
from shardkit.reading.stages import IDLE, READ, Stopwatch, spent
from shardkit.reading.worker import Channel, spawn

_JOIN_SECONDS = 2
_HEAD_START_SECONDS = 0.0015

Build = Callable[[Task, Allocate], Batch]
Finish = Callable[[Task, Batch], list[Any]]  # gives the batches as the caller gets them


def _snapshot(transform: object) -> bytes | None:
    with suppress(Exception):  # without workers it need not pickle
        return hashlib.sha256(cloudpickle.dumps(transform)).digest()
    return None


class Pipeline:
    """Threads take tasks in turn, and each hands its own to a worker or, without workers, builds it."""

    def __init__(self, assembler: Assembler, tasks: Iterator[Task], finish: Finish, workers: int, depth: int) -> None:
        self._tasks, self._turn, self._room = tasks, threading.Lock(), threading.Semaphore(depth)
        self._ready: queue.SimpleQueue[tuple[Task | None, Future[list[Any]]]] = queue.SimpleQueue()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._finish, self._buffers = finish, Buffers(spare=depth)
        self._is_closed, self._owner = False, os.getpid()
        self._transform, self._snapshot = assembler.transform, _snapshot(assembler.transform)
        self._fetcher, self._stopwatches = Stopwatch(), [] if workers else [Stopwatch()]
        self.awaited: Task | None = None  # the last that was taken
        builders: list[Build] = [partial(assembler, stopwatch=own) for own in self._stopwatches]
        try:
            setup = cloudpickle.dumps(assembler) if workers else b""
        except Exception as error:
            raise UsageError(
                f"the transform cannot be sent to workers ({error}); workers=0 runs it in this process"
            ) from error
        for _ in range(workers):
            process, channels, stopwatch = spawn(setup)
            self._stopwatches.append(stopwatch)
            self._processes.append(process)
            builders += channels
        self._threads = [threading.Thread(target=self._feed, args=(build,), daemon=True) for build in builders]
        for thread in self._threads:
            thread.start()

    def _wait_for_room(self) -> bool:
        if not self._room.acquire(blocking=False):
            self._room.acquire()
            # The caller has just taken a batch. Let it get on to its step before competing for the GIL.
            time.sleep(_HEAD_START_SECONDS)
        return not self._is_closed

    def _feed(self, build: Build) -> None:
        while self._wait_for_room():
            task, future = None, Future[list[Any]]()
            try:
                with self._turn:
                    self._fetcher.enter(READ)
                    try:
                        task = next(self._tasks)
                    finally:
                        self._fetcher.enter(IDLE)
                        self._ready.put((task, future))
                future.set_result(self._finish(task, build(task, self._buffers.allocate)))
            except BaseException as error:
                future.set_exception(error)
                break
        if isinstance(build, Channel):
            build.close()

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def spent(self) -> Counter[int]:
        """Return the seconds that each stage has taken so far."""
        return spent(self._stopwatches, self._fetcher)

    def is_current(self) -> bool:
        """Say whether what is ready is still good: this is no forked copy, and the transform has not changed."""
        return self._owner == os.getpid() and self._snapshot == _snapshot(self._transform)

    def take(self) -> tuple[Task | None, "Future[list[Any]]"]:
        """Return the next task and its result. The task is None if planning it failed."""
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
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()
        for stopwatch in self._stopwatches:
            stopwatch.stop()
        # A thread that is still inside a codec when Python exits would abort the process.
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
