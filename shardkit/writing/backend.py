"""A joblib back end on any executor: local processes, or a Dask cluster.

joblib's own keep their workers, with the environment of an earlier run, cannot start them early,
lose scattered arguments with a Dask worker, and wait for ever for a task that Dask has given up.
"""

from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future
from typing import Any

import joblib

from shardkit.processes import Submit


class Backend(joblib.ParallelBackendBase):  # type: ignore[misc]
    supports_retrieve_callback = True

    def __init__(self, submit: Submit) -> None:
        super().__init__(nesting_level=0)
        self._submit = submit

    def effective_n_jobs(self, n_jobs: int) -> int:
        return n_jobs

    def get_nested_backend(self) -> tuple[Any, None]:
        return joblib.parallel.SequentialBackend(nesting_level=1), None

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], None]) -> Future[Any]:
        try:
            future = self._submit(func)
        except BrokenExecutor as error:
            future = Future()
            future.set_exception(error)
        future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()


def parallel(submit: Submit, count: int) -> Any:
    # With one job, joblib would run the tasks in this process.
    options = {"return_as": "generator_unordered", "batch_size": 1, "pre_dispatch": "3*n_jobs"}
    return joblib.Parallel(max(2, count), Backend(submit), **options)
