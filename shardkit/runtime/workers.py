"""A worker process on this machine, which makes the calls that it is sent. The writer and the loaders both use it.

Each channel to a worker is a socket of its own. Whenever the worker dies, even in the middle of an answer, the socket
closes and the caller sees it. The standard library's executor shares one pipe, on which it would wait for ever.
"""

import fcntl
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
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from shardkit.errors import ShardkitError, WorkerDied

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


def _send(end: socket.socket, message: bytes) -> None:
    end.sendall(len(message).to_bytes(_SIZE_BYTES) + message)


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
        _answer(_receive(ends[0]))  # the call that prepares the worker; a task would meet its failure again
        while True:
            for ready, _ in selector.select():
                _send(ready.data, _answer(_receive(ready.data)))
    finally:
        os._exit(1)


@contextmanager
def _deaf_children() -> Iterator[None]:
    """Processes started in this block never get Ctrl-C, which would make them print a traceback as they load."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Channel:
    """Carries one call at a time to a worker."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        end.setblocking(True)  # whatever timeout the caller has set for sockets

    def send(self, call: bytes) -> None:
        with suppress(OSError):  # the wait for an answer tells that the worker has died
            _send(self._end, call)

    def call(self, call: bytes) -> Any:
        """Return what a pickled call returns in the worker, or raise what it raises there."""
        self.send(call)
        try:
            answer = _receive(self._end)
        except (EOFError, OSError):
            raise WorkerDied from None
        result, error = pickle.loads(answer)
        if error:
            raise error
        return result

    def close(self) -> None:
        self._end.close()


class Worker:
    """Starts a process that first makes the pickled call `prepare`. It shares the file `descriptors` with this one."""

    def __init__(self, prepare: bytes, fork: bool = False, channels: int = 1, descriptors: Sequence[int] = ()) -> None:
        ours, theirs = zip(*(socket.socketpair() for _ in range(channels)), strict=True)
        parent, fds = os.getpid(), [end.fileno() for end in theirs]
        self._process: subprocess.Popen[bytes] | None = None
        with _deaf_children(), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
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
        self.channels = [Channel(end) for end in ours]
        self.channels[0].send(prepare)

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
