"""Run tasks through joblib. Only this module knows it."""

import os
import signal
import uuid
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import resource_tracker
from typing import Any

import joblib

from shardkit.errors import ShardkitError, WorkerError
from shardkit.processes import die_with

# (tag, function, arguments). The tag comes back with the result.
Task = tuple[Any, Callable[..., Any], tuple[Any, ...]]
_WORTH_PROCESSES = 0.7  # seconds of work; starting workers costs about half of that


def _start_worker(parent: int, run: str) -> None:
    """`run` differs each time, or joblib would reuse workers that hold an older environment."""
    die_with(parent)


def _call(tag: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    try:
        return tag, function(*arguments)
    except ShardkitError as error:
        return tag, error


def _load() -> None:
    import shardkit.writing.gather  # noqa: F401


@contextmanager
def _deaf_children() -> Iterator[None]:
    """Processes started in this block never get Ctrl-C, which would make them print a traceback as they load."""
    resource_tracker.ensure_running()  # it would lift the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Pool(ExitStack):
    """Runs tasks in this process until it is started. No worker outlives the `with` block."""

    def __init__(self, workers: int | None, cluster: str | None) -> None:
        super().__init__()
        self._workers, self._cluster = workers, cluster
        self._parallel: Any = None

    def start(self) -> None:
        """Bring up the workers, without waiting for them."""
        if not self._parallel:
            self._start_processes(self._workers or joblib.cpu_count())

    def start_if_worthwhile(self, seconds: float) -> None:
        """Start for work that would take `seconds` in this process, or if the user asked for workers."""
        if seconds > _WORTH_PROCESSES or self._workers or self._cluster:
            self.start()

    def _enter(self, backend: Any, jobs: int, **options: Any) -> None:
        self._parallel = self.enter_context(
            joblib.Parallel(
                jobs, backend, return_as="generator_unordered", batch_size=1, pre_dispatch="3*n_jobs", **options
            )
        )

    def _start_processes(self, count: int) -> None:
        backend = joblib.parallel.LokyBackend(nesting_level=0)
        self._enter(
            backend, count, initializer=_start_worker, initargs=(os.getpid(), uuid.uuid4().hex), max_nbytes=None
        )
        # joblib offers no public way to start its workers early, or to end them.
        if executor := getattr(backend, "_workers", None):
            self.callback(executor.shutdown, kill_workers=True)
            with _deaf_children():
                for _ in range(count):
                    executor.submit(_load)

    def run(self, tasks: Iterable[Task]) -> Generator[tuple[Any, Any], None, None]:
        """Yield (tag, result) as tasks finish."""
        # Without arguments, so that Dask scatters none: scattered data would be lost with its worker.
        calls = (partial(_call, *task) for task in tasks)
        results: Any = (
            self._parallel(joblib.delayed(call)() for call in calls) if self._parallel else (call() for call in calls)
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
