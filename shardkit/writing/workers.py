"""Run tasks: in this process, on worker processes, or on a Dask cluster."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Any

from shardkit import machine
from shardkit.errors import ShardkitError, WorkerError
from shardkit.processes import Submit
from shardkit.storage import Files
from shardkit.writing import local_workers

# (tag, function, arguments). The tag comes back with the result.
Task = tuple[Any, Callable[..., Any], tuple[Any, ...]]
# Seconds of work. Starting workers costs about half of that.
_WORTH_INTERPRETERS, _WORTH_FORKS = 0.7, 0.1
_TASKS_A_WORKER = 3  # submitted at a time, so that none waits for the driver


def _call(tag: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    """Return our own errors as results, so that a cluster hands them back as they are."""
    try:
        return tag, function(*arguments)
    except ShardkitError as error:
        return tag, error


def _as_they_finish(submit: Submit, calls: Iterator[Callable[[], Any]], at_a_time: int) -> Iterator[Any]:
    finished: SimpleQueue[Future[Any]] = SimpleQueue()
    running = 0
    while True:
        for call in islice(calls, at_a_time - running):
            submit(call).add_done_callback(finished.put)
            running += 1
        if not running:
            return
        running -= 1
        yield finished.get().result()


class Pool(ExitStack):
    """Runs tasks in this process until it is started. No worker outlives the `with` block."""

    def __init__(self, workers: int | None, cluster: str | None, stores: Sequence[Files]) -> None:
        super().__init__()
        self._workers, self._cluster, self._stores = workers, cluster, stores
        self._submit: Submit | None = None
        self._count = 1
        self.pids: list[int] = []

    def start(self) -> None:
        """Bring up the workers, without waiting for them."""
        if self._submit or not all(store.is_shareable for store in self._stores):
            return
        self.callback(setattr, self, "_submit", None)  # so that it can start again
        if self._cluster:
            from shardkit.writing.cluster import connected

            self._submit, self._count = self.enter_context(connected(self._cluster))
            return
        self._count = self._workers or machine.usable_cores()
        if self._count == 1:
            return
        try:
            self._submit, self.pids = self.enter_context(local_workers.started(self._count, self._stores))
        except OSError as error:
            raise WorkerError(
                f"cannot start worker processes ({error.strerror}). "
                "The same command resumes, and --workers 1 needs none."
            ) from None

    def start_if_worthwhile(self, seconds: float) -> None:
        """Start for work that would take `seconds` in this process, or if the user asked for workers."""
        is_worthwhile = seconds > (_WORTH_FORKS if local_workers.can_fork(self._stores) else _WORTH_INTERPRETERS)
        if is_worthwhile or self._workers or self._cluster:
            self.start()

    def run(self, tasks: Iterable[Task]) -> Generator[tuple[Any, Any], None, None]:
        """Yield (tag, result) as tasks finish."""
        calls = (partial(_call, *task) for task in tasks)
        if self._submit:
            results = _as_they_finish(self._submit, calls, _TASKS_A_WORKER * self._count)
        else:
            results = (call() for call in calls)
        for tag, result in results:
            if isinstance(result, ShardkitError):
                raise result
            yield tag, result
