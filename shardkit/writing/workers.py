"""Run tasks through joblib."""

import gc
import os
import resource
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import get_context, resource_tracker
from typing import Any

import psutil

from shardkit import machine
from shardkit.errors import ShardkitError, WorkerError
from shardkit.processes import WORKER_ENVIRONMENT, Submit, die_with
from shardkit.storage import Files

# (tag, function, arguments). The tag comes back with the result.
Task = tuple[Any, Callable[..., Any], tuple[Any, ...]]
_WORTH_PROCESSES = 0.7  # seconds of work; starting workers costs about half of that


def _call(tag: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    try:
        return tag, function(*arguments)
    except ShardkitError as error:
        return tag, error


def _can_fork() -> bool:
    """A fork spares each worker its imports. It is safe on Linux, with no threads but the lease's and BLAS's."""
    has_libraries = sys.modules.keys() & {"cv2", "obstore", "fsspec", "tensorflow", "torch"}
    is_offered = sys.platform == "linux" and hasattr(os, "fork")
    return (
        is_offered
        and not has_libraries
        and threading.active_count() <= 2
        and psutil.Process().num_threads() <= 1 + (os.cpu_count() or 1)
    )


def _start_worker(parent: int) -> None:
    die_with(parent)
    os.environ.update(WORKER_ENVIRONMENT)
    gc.freeze()
    gc.set_threshold(20_000)  # a task holds thousands of small objects, and makes no cycles
    with suppress(ValueError, OSError):  # to read further ahead
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))


def _load(stores: Sequence[Files]) -> None:
    """Get ready while the driver still reads the manifest."""
    import shardkit.writing.gather  # noqa: F401

    for store in stores:
        store.warm_up()


@contextmanager
def _deaf_children() -> Iterator[None]:
    """Processes started in this block never get Ctrl-C, which would make them print a traceback as they load."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _processes(count: int, stores: Sequence[Files], pids: list[int]) -> Iterator[Submit]:
    executor: Any
    if all(store.is_local for store in stores) and _can_fork():
        executor = futures.ProcessPoolExecutor(count, get_context("fork"), _start_worker, (os.getpid(),))
    else:
        from joblib.externals.loky import ProcessPoolExecutor

        resource_tracker.ensure_running()  # started later, it would let Ctrl-C through
        executor = ProcessPoolExecutor(
            count, initializer=_start_worker, initargs=(os.getpid(),), env=WORKER_ENVIRONMENT
        )
    try:
        with _deaf_children(), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            for _ in range(count):
                executor.submit(_load, stores)
        pids += executor._processes
        yield executor.submit
    finally:
        # Killed first, and wound up only once it has noticed: its own `kill_workers` races with its queue.
        for process in list(executor._processes.values()):
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        with suppress(BrokenExecutor):
            executor.submit(int).result()
        executor.shutdown()


class Pool(ExitStack):
    """Runs tasks in this process until it is started. No worker outlives the `with` block."""

    def __init__(self, workers: int | None, cluster: str | None, stores: Sequence[Files]) -> None:
        super().__init__()
        self._workers, self._cluster, self._stores = workers, cluster, stores
        self._parallel: Any = None
        self.pids: list[int] = []

    def start(self) -> None:
        """Bring up the workers, without waiting for them."""
        if self._parallel or not all(store.is_shareable for store in self._stores):
            return
        count = self._workers or machine.usable_cores()
        if count == 1 and not self._cluster:
            return
        if self._cluster:
            from shardkit.writing.cluster import connected

            submit, count = self.enter_context(connected(self._cluster))
        else:
            try:
                submit = self.enter_context(_processes(count, self._stores, self.pids))
            except OSError as error:
                raise WorkerError(
                    f"cannot start worker processes ({error.strerror}): is /dev/shm full? "
                    "The same command resumes, and --workers 1 needs none."
                ) from None
        from shardkit.writing.backend import parallel  # a small run is spared the import of joblib

        self._parallel = self.enter_context(parallel(submit, count))

    def start_if_worthwhile(self, seconds: float) -> None:
        """Start for work that would take `seconds` in this process, or if the user asked for workers."""
        if seconds > _WORTH_PROCESSES or self._workers or self._cluster:
            self.start()

    def run(self, tasks: Iterable[Task]) -> Generator[tuple[Any, Any], None, None]:
        """Yield (tag, result) as tasks finish."""
        calls = (partial(_call, *task) for task in tasks)
        results: Any = (
            self._parallel((call, (), {}) for call in calls) if self._parallel else (call() for call in calls)
        )
        try:
            for tag, result in results:
                if isinstance(result, ShardkitError):
                    raise result
                yield tag, result
        except BrokenExecutor:
            raise WorkerError(
                "a worker process died, perhaps killed for lack of memory. "
                "The same command resumes; fewer --workers need less memory."
            ) from None
        finally:
            with warnings.catch_warnings(action="ignore"):  # about the tasks that are given up
                results.close()
