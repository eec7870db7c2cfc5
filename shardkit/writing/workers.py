"""Run tasks through joblib. Only this module knows it."""

import os
import signal
import uuid
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from typing import Any

import joblib

from shardkit.errors import ShardkitError, WorkerError
from shardkit.processes import die_with

# (tag, function, arguments). The tag comes back with the result.
Task = tuple[Any, Callable[..., Any], tuple[Any, ...]]
Runner = Callable[[Iterable[Task]], Generator[tuple[Any, Any], None, None]]


def _start_worker(parent: int, run: str) -> None:
    """`run` differs each time, or joblib would reuse workers that hold an older environment."""
    die_with(parent)


def _call(tag: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    try:
        return tag, function(*arguments)
    except ShardkitError as error:
        return tag, error


def usable_cores() -> int:
    return int(joblib.cpu_count())


@contextmanager
def _deaf_children() -> Iterator[None]:
    """Processes started in this block never get Ctrl-C, which would make them print a traceback as they load."""
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # it would lift the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def pool(workers: int) -> Iterator[Runner]:
    """Yield a function that runs tasks and yields (tag, result) as they finish. No worker outlives the block."""
    backend = joblib.parallel.LokyBackend(nesting_level=0)
    options = {"initializer": _start_worker, "initargs": (os.getpid(), uuid.uuid4().hex), "max_nbytes": None}
    with joblib.Parallel(
        workers, backend, return_as="generator_unordered", batch_size=1, pre_dispatch="3*n_jobs", **options
    ) as parallel:

        def run(tasks: Iterable[Task]) -> Generator[tuple[Any, Any], None, None]:
            results = parallel(joblib.delayed(_call)(*task) for task in tasks)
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

        executor = getattr(backend, "_workers", None)
        try:
            if executor:
                with _deaf_children():
                    executor.submit(int)
            yield run
        finally:
            if executor := getattr(backend, "_workers", None):
                executor.shutdown(kill_workers=True)
