"""Send tasks to a Dask scheduler, and report every way in which they end."""

import pickle
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from shardkit import __version__
from shardkit.errors import MissingExtra, ShardkitError, WorkerError
from shardkit.redaction import redact, redact_within
from shardkit.runtime.workers import Call

distributed = MissingExtra.load("distributed", "--cluster", "dask")
_CONNECT_SECONDS = 10
_NO_WORKER_SECONDS = 60


class _SealedCall:
    """Dask logs the arguments of a task that fails. Ours hold credentials, so they stay out of sight."""

    def __init__(self, function: Call) -> None:
        self._version, self._call = __version__, pickle.dumps(function)

    def __call__(self) -> Any:
        if self._version != __version__:
            raise RuntimeError(f"this worker has shardkit {__version__}, and the driver {self._version}")
        try:
            return pickle.loads(self._call)()
        except ShardkitError as error:
            return error  # as a result, so that it comes back as it is


class _Tasks:
    def __init__(self, client: Any) -> None:
        self._client = client
        self._pending: dict[Any, Future[Any]] = {}

    def submit(self, func: Call) -> Future[Any]:
        outcome: Future[Any] = Future()
        task = self._client.submit(_SealedCall(func), key=f"shardkit-{uuid.uuid4().hex}")
        self._pending[task] = outcome
        task.add_done_callback(self._finish)
        return outcome

    def _finish(self, task: Any) -> None:
        try:
            result = task.result()
        except BaseException as error:
            self._fail(task, redact_within(f"{type(error).__name__}: {error}").rstrip("."))
            return
        if outcome := self._pending.pop(task, None):
            settle = outcome.set_exception if isinstance(result, ShardkitError) else outcome.set_result
            settle(result)

    def _fail(self, task: Any, cause: str) -> None:
        if outcome := self._pending.pop(task, None):
            fix = "Every worker needs this release of shardkit. The same command resumes."
            outcome.set_exception(WorkerError(f"a task failed on the cluster: {cause}. {fix}"))

    def watch(self, stop: threading.Event) -> None:
        """Give up once the cluster has long had no worker; the scheduler would wait for ever."""
        last_seen = time.monotonic()
        while not stop.wait(2):
            with suppress(Exception):
                if self._client.nthreads():
                    last_seen = time.monotonic()
            if time.monotonic() - last_seen > _NO_WORKER_SECONDS:
                for task in list(self._pending):
                    self._fail(task, f"it has had no worker for {_NO_WORKER_SECONDS} s")


@contextmanager
def connected(address: str) -> Iterator[tuple[Callable[[Call], Future[Any]], int]]:
    """Yield a way to submit tasks, and the number of tasks that the cluster runs at once."""
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise WorkerError(f"cannot reach a Dask scheduler at {redact(address)}: {error}") from None
    stop = threading.Event()
    with client:
        try:
            client.wait_for_workers(1, timeout=_NO_WORKER_SECONDS)
        except TimeoutError:
            raise WorkerError(
                f"the scheduler at {redact(address)} has no worker. Start some with `dask worker`."
            ) from None
        tasks = _Tasks(client)
        threading.Thread(target=tasks.watch, args=(stop,), daemon=True).start()
        try:
            yield tasks.submit, sum(client.nthreads().values())
        finally:
            stop.set()
