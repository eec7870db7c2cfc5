"""Run tasks: in this process, on worker processes, or on a Dask cluster."""

import gc
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from itertools import islice
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

import psutil

from shardkit.errors import WorkerError
from shardkit.runtime import machine
from shardkit.runtime.arrays import T
from shardkit.runtime.workers import Channel, Worker, pickled

Tag = TypeVar("Tag")
Call = Callable[[], Any]

# Seconds of work. Starting workers costs about half of that.
_WORTH_INTERPRETERS, _WORTH_FORKS = 0.7, 0.1
_TASKS_A_WORKER = 3  # submitted at a time, so that none waits for the driver


class UsedStore(Protocol):
    """What a pool must know of the stores that its tasks use."""

    is_local: bool
    is_shareable: bool

    def warm_up(self) -> None: ...


def in_background(function: Callable[[], T]) -> Future[T]:
    """Make a call in a thread that cannot hold up the process's exit, as an executor's would."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _prepare(task_module: str, stores: Sequence[UsedStore]) -> None:
    """Get a worker ready while the driver still reads the manifest."""
    bytes(30_000_000)  # glibc keeps as much memory as it has seen freed, and a fork comes too late for its settings
    gc.freeze()
    gc.set_threshold(20_000)  # a task holds thousands of small objects, and makes no cycles
    import_module(task_module)
    for store in stores:
        store.warm_up()


class Pool(ExitStack):
    """Runs tasks in this process until it is started. No worker outlives the `with` block."""

    def __init__(
        self, workers: int | None, cluster: str | None, stores: Sequence[UsedStore], task_module: str = __name__
    ) -> None:
        super().__init__()
        self._asked, self._cluster, self._stores, self._task_module = workers, cluster, stores, task_module
        self._submit: Callable[[Call], Future[Any]] | None = None
        self._count = 1
        self.pids: list[int] = []

    def _can_fork(self) -> bool:
        """A fork spares each worker its imports. It is safe on Linux, with no threads but the lease's and BLAS's."""
        return (
            sys.platform == "linux"
            and hasattr(os, "fork")
            and all(store.is_local for store in self._stores)
            and sys.modules.keys().isdisjoint({"cv2", "obstore", "fsspec", "tensorflow", "torch"})
            and threading.active_count() <= 2
            and psutil.Process().num_threads() <= 1 + (os.cpu_count() or 1)
        )

    def _start_workers(self) -> None:
        """Each call waits in a thread, which gives it to the next worker that is idle."""
        fork = self._can_fork()
        dumps = pickle.dumps if fork else pickled  # a remote store's options may hold functions of the caller's script
        workers, idle, threads = list[Worker](), SimpleQueue[Channel](), ThreadPoolExecutor(self._count)

        def ask(call: bytes) -> Any:
            channel = idle.get()
            try:
                return channel.call(call)
            finally:
                idle.put(channel)

        @self.callback
        def stop() -> None:
            for worker in workers:
                worker.kill()
            threads.shutdown(cancel_futures=True)
            for worker in workers:
                worker.wait()
                worker.channels[0].close()

        for _ in range(self._count):
            workers.append(Worker(dumps(partial(_prepare, self._task_module, self._stores)), fork))
            idle.put(workers[-1].channels[0])
        self.pids = [worker.pid for worker in workers]
        self._submit = lambda call: threads.submit(ask, dumps(call))

    def start(self) -> None:
        """Bring up the workers, without waiting for them."""
        if self._submit or not all(store.is_shareable for store in self._stores):
            return
        self.callback(setattr, self, "_submit", None)  # so that it can start again
        if self._cluster:
            from shardkit.runtime.cluster import connected

            self._submit, self._count = self.enter_context(connected(self._cluster))
            return
        self._count = self._asked or machine.usable_cores()
        try:
            if self._count > 1:
                self._start_workers()
        except OSError as error:
            raise WorkerError(
                f"cannot start worker processes ({error.strerror}). "
                "The same command resumes, and --workers 1 needs none."
            ) from None

    def start_if_worthwhile(self, seconds: float) -> None:
        """Start for work that would take `seconds` in this process, or if the user asked for workers."""
        if self._asked or self._cluster or seconds > (_WORTH_FORKS if self._can_fork() else _WORTH_INTERPRETERS):
            self.start()

    def run(self, tasks: Iterable[tuple[Tag, Call]]) -> Iterator[tuple[Tag, Any]]:
        """Yield each task's tag with its result, as they finish."""
        if not self._submit:
            yield from ((tag, call()) for tag, call in tasks)
            return
        waiting, running, finished = iter(tasks), dict[Future[Any], Tag](), SimpleQueue[Future[Any]]()
        while True:
            for tag, call in islice(waiting, _TASKS_A_WORKER * self._count - len(running)):
                future = self._submit(call)
                running[future] = tag
                future.add_done_callback(finished.put)
            if not running:
                return
            future = finished.get()
            yield running.pop(future), future.result()
