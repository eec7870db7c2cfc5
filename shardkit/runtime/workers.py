"""Run tasks: in this process, on worker processes, or on a Dask cluster. The writer and the loaders share `Worker`.

Each channel to a worker is a socket of its own. Whenever the worker dies, even in the middle of an answer, the socket
closes and the caller sees it. The standard library's executor shares one pipe, on which it would wait for ever.
"""

import fcntl
import gc
import json
import os
import pickle
import resource
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from itertools import islice
from queue import SimpleQueue
from typing import Any, Protocol

import psutil

from shardkit.errors import ShardkitError, WorkerDied, WorkerError
from shardkit.runtime import machine

_ENVIRONMENT = {
    # A worker has one core to itself.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"),
    "TOKIO_WORKER_THREADS": "1",
    # glibc would hand each task's memory back to the kernel, and the next task would fault it in again.
    "MALLOC_TRIM_THRESHOLD_": str(1 << 26),
    "MALLOC_ARENA_MAX": "4",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
}
# A new interpreter does not import the caller's script, but the parent's path finds the caller's own modules.
_BOOT = f"import json, sys; sys.path[:], *rest = json.loads(sys.argv[1]); from {__name__} import serve; serve(*rest)"
_OPEN_FILES = 4096
_SIZE_BYTES = 8  # before each message
_FIRST_BYTES = 1 << 17
Call = Callable[[], Any]

# Seconds of work. Starting workers costs about half of that.
_WORTH_INTERPRETERS, _WORTH_FORKS = 0.7, 0.1
_TASKS_A_WORKER = 3  # submitted at a time, so that none waits for the driver


def _send(end: socket.socket, message: bytes) -> None:
    # A short message goes in one piece, and a long one is not copied.
    end.sendall(len(message).to_bytes(_SIZE_BYTES) + message[:_FIRST_BYTES])
    if len(message) > _FIRST_BYTES:
        end.sendall(memoryview(message)[_FIRST_BYTES:])


def _read(end: socket.socket, size: int) -> bytearray:
    rest = memoryview(data := bytearray(size))
    while rest:
        if not (received := end.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[received:]
    return data


def _receive(end: socket.socket) -> bytearray:
    return _read(end, int.from_bytes(_read(end, _SIZE_BYTES)))


def pickled(value: object) -> bytes:
    """Pickle anything, be it a lambda or a class of the caller's script."""
    import cloudpickle

    return bytes(cloudpickle.dumps(value))


def _answer(call: bytearray) -> bytes:
    """Return a pickled pair: the result of a pickled call, and its error."""
    try:
        return pickle.dumps((pickle.loads(call)(), None), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        if not isinstance(error, ShardkitError):
            error.add_note(f"In a worker:\n{traceback.format_exc()}")
        return pickled((None, error))


def _make_room_for_files(any_fd: int) -> None:
    """Allow many open files, to read far ahead. In a process with threads, each growth of their table takes 15 ms."""
    with suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
        os.close(fcntl.fcntl(any_fd, fcntl.F_DUPFD, min(hard, _OPEN_FILES) - 1))


def _exit_without(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def serve(parent: int, fds: list[int]) -> None:
    """Answer calls until the parent has gone, however it went. This never returns, not even into code that forked."""
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's business
        _make_room_for_files(fds[0])
        threading.Thread(target=_exit_without, args=(parent,), daemon=True).start()
        os.environ.update(_ENVIRONMENT)
        selector, ends = selectors.DefaultSelector(), [socket.socket(fileno=fd) for fd in fds]
        for end in ends:
            end.setblocking(True)
            end.set_inheritable(False)  # a program that a task starts must not keep the socket open
            selector.register(end, selectors.EVENT_READ, end)
        with suppress(Exception):  # a task would meet the same failure, and report it
            pickle.loads(_receive(ends[0]))()
        while True:
            for ready, _ in selector.select():
                _send(ready.data, _answer(_receive(ready.data)))
    except BaseException as error:
        if not isinstance(error, EOFError | OSError):
            traceback.print_exc()
    finally:
        os._exit(1)


class Worker:
    """Starts a process that first makes the pickled call `prepare`. It shares the file `descriptors` with this one."""

    def __init__(self, prepare: bytes, fork: bool = False, channels: int = 1, descriptors: Sequence[int] = ()) -> None:
        ours, theirs = zip(*(socket.socketpair() for _ in range(channels)), strict=True)
        parent, fds = os.getpid(), [end.fileno() for end in theirs]
        self._process: subprocess.Popen[bytes] | None = None
        with ExitStack() as restore, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            # The process never gets Ctrl-C, which would make it print a traceback as it loads.
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked)
            if fork:
                self.pid = os.fork()
                if self.pid == 0:
                    serve(parent, fds)
            else:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _BOOT, json.dumps([list(map(str, sys.path)), parent, fds])],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[*fds, *descriptors],
                    env=os.environ | _ENVIRONMENT,
                )
                self.pid = self._process.pid
        for end in theirs:
            end.close()
        self.channels: Sequence[socket.socket] = ours
        for end in ours:
            end.setblocking(True)  # whatever timeout the caller has set for sockets
        with suppress(OSError):  # the first call tells that the worker has died
            _send(ours[0], prepare)

    def call(self, call: bytes, channel: int = 0) -> Any:
        """Return what a pickled call returns in the worker, or raise what it raises. A channel takes one at a time."""
        try:
            _send(self.channels[channel], call)
            answer = _receive(self.channels[channel])
        except EOFError, OSError:
            raise WorkerDied from None
        result, error = pickle.loads(answer)
        if error:
            raise error
        return result

    def kill(self) -> None:
        if self._process:
            self._process.kill()
        else:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> int:
        """Return the exit status, or minus the signal that ended the process."""
        if self._process:
            return self._process.wait()
        with suppress(ChildProcessError):  # the caller may ignore SIGCHLD
            return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return 0


def stop_all(workers: list[Worker]) -> list[int]:
    """Kill them all before waiting for any, since freeing a process's memory takes a while. Return their statuses."""
    for worker in workers:
        worker.kill()
    return [worker.wait() for worker in workers]


class UsedStore(Protocol):
    """What a pool must know of the stores that its tasks use."""

    is_local: bool
    is_shareable: bool

    def warm_up(self) -> None: ...


def in_background[T](function: Callable[[], T]) -> Future[T]:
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
        workers, idle, threads = list[Worker](), SimpleQueue[Worker](), ThreadPoolExecutor(self._count)

        def ask(call: bytes) -> Any:
            worker = idle.get()
            try:
                return worker.call(call)
            finally:
                idle.put(worker)

        @self.callback
        def stop() -> None:
            stop_all(workers)
            threads.shutdown(cancel_futures=True)
            for worker in workers:
                worker.channels[0].close()

        for _ in range(self._count):
            workers.append(Worker(dumps(partial(_prepare, self._task_module, self._stores)), fork))
            idle.put(workers[-1])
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

    def run[Tag](self, tasks: Iterable[tuple[Tag, Call]]) -> Iterator[tuple[Tag, Any]]:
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
