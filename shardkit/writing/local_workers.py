"""Worker processes on this machine.

Each has a socket to itself, and a thread of the driver that feeds it one task at a time.
Whenever a worker dies, even in the middle of an answer, its socket closes and that thread sees it.
The standard library's executor shares one pipe among its workers, on which it would wait for ever.
"""

import fcntl
import gc
import io
import os
import pickle
import resource
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import psutil

from shardkit.errors import WorkerDied
from shardkit.processes import WORKER_ENVIRONMENT, Submit, die_with, keep_freed_memory, start_interpreter
from shardkit.storage import Files

_OPEN_FILES = 4096


def can_fork(stores: Sequence[Files]) -> bool:
    """A fork spares each worker its imports. It is safe on Linux, with no threads but the lease's and BLAS's."""
    has_libraries = sys.modules.keys() & {"cv2", "obstore", "fsspec", "tensorflow", "torch"}
    is_offered = sys.platform == "linux" and hasattr(os, "fork")
    return (
        is_offered
        and all(store.is_local for store in stores)
        and not has_libraries
        and threading.active_count() <= 2
        and psutil.Process().num_threads() <= 1 + (os.cpu_count() or 1)
    )


def _answer(call: bytes) -> bytes:
    """Return a pickled pair: the result of a pickled call, and its error."""
    try:
        return pickle.dumps((pickle.loads(call)(), None))
    except Exception as error:
        error.add_note(f"In a worker:\n{traceback.format_exc()}")
        return pickle.dumps((None, error))


def _make_room_for_files(any_fd: int) -> None:
    """Allow many open files, to read far ahead. In a process with threads, each growth of their table takes 15 ms."""
    with suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
        os.close(fcntl.fcntl(any_fd, fcntl.F_DUPFD, min(hard, _OPEN_FILES) - 1))


def _stream(end: socket.socket) -> io.BufferedRWPair:
    """Return a file that owns one end of a socket, and waits on it whatever timeout the caller has set for sockets."""
    with end:
        end.setblocking(True)
        return end.makefile("rwb")


def serve(parent: int, fd: int) -> None:
    """Answer calls until the driver has gone. This never returns, not even into the code that forked."""
    try:
        _make_room_for_files(fd)
        die_with(parent)
        os.environ.update(WORKER_ENVIRONMENT)
        keep_freed_memory()
        gc.freeze()
        gc.set_threshold(20_000)  # a task holds thousands of small objects, and makes no cycles
        os.set_inheritable(fd, False)  # a program that a task starts must not keep the socket open
        stream = _stream(socket.socket(fileno=fd))
        while True:
            pickle.dump(_answer(pickle.load(stream)), stream)
            stream.flush()
    finally:
        os._exit(1)


class _Worker:
    def __init__(self, is_forked: bool) -> None:
        ours, theirs = socket.socketpair()
        self._stream = _stream(ours)
        with theirs:
            if is_forked:
                parent, self.pid = os.getpid(), os.fork()
                if self.pid == 0:
                    serve(parent, theirs.fileno())
                self._wait: Callable[[], object] = partial(os.waitpid, self.pid, 0)
            else:
                process = start_interpreter(serve, [os.getpid(), theirs.fileno()], [theirs.fileno()])
                self.pid, self._wait = process.pid, process.wait

    def ask(self, call: bytes) -> Any:
        try:
            pickle.dump(call, self._stream)
            self._stream.flush()
            answer = pickle.load(self._stream)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise WorkerDied from None
        result, error = pickle.loads(answer)
        if error:
            raise error
        return result

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)

    def close(self) -> None:
        with suppress(ChildProcessError):  # the caller may ignore SIGCHLD
            self._wait()
        with suppress(OSError):  # half a call may be left in the buffer
            self._stream.close()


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
def started(count: int, stores: Sequence[Files]) -> Iterator[tuple[Submit, list[int]]]:
    """Yield a way to submit tasks to new workers, and their process ids. No worker outlives the block."""
    is_forked = can_fork(stores)
    dumps: Callable[[Any], bytes] = pickle.dumps
    if not is_forked:
        import cloudpickle  # a store's options may hold functions of the caller's script

        dumps = cloudpickle.dumps
    workers: list[_Worker] = []
    idle: SimpleQueue[_Worker] = SimpleQueue()
    threads = ThreadPoolExecutor(count)

    def ask(call: bytes) -> Any:
        worker = idle.get()
        try:
            return worker.ask(call)
        finally:
            idle.put(worker)

    try:
        with _deaf_children(), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            for _ in range(count):
                workers.append(_Worker(is_forked))
                idle.put(workers[-1])
        for _ in range(0 if is_forked else count):
            threads.submit(ask, dumps(partial(_load, stores)))
        yield lambda call: threads.submit(ask, dumps(call)), [worker.pid for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
        threads.shutdown(cancel_futures=True)
        for worker in workers:
            worker.close()
