"""A process that builds batches, and the channels through which a loader reaches it.

Workers are fresh interpreters: nothing is forked from a process that runs TensorFlow, and the
caller's script is not imported again. Images come back through a nameless memory file for each
channel, which needs no room in /dev/shm and vanishes with the last process that holds it.
"""

import mmap
import os
import pickle
import subprocess
import tempfile
import traceback
from math import prod
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import cloudpickle
import numpy as np

from shardkit.arrays import Array
from shardkit.errors import ShardkitError, WorkerError
from shardkit.processes import die_with, start_interpreter
from shardkit.reading import stages
from shardkit.reading.assembly import Assembler, Batch, Task
from shardkit.reading.canvas import Allocate
from shardkit.reading.stages import Stopwatch
from shardkit.reading.transforms import SampleFailure

CHANNELS = 2  # so that the next task is waiting when one is done


def _memory_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("shardkit-batch")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _SharedMemory:
    """The worker's view of a memory file."""

    def __init__(self, fd: int) -> None:
        self._fd, self._bytes = fd, np.empty(0, np.uint8)

    def allocate(self, shape: tuple[int, ...], kind: Any) -> Array:
        size = prod(shape) * np.dtype(kind).itemsize
        if size > len(self._bytes):
            os.ftruncate(self._fd, size)
            self._bytes = np.frombuffer(mmap.mmap(self._fd, size), np.uint8)
        return np.ndarray(shape, kind, self._bytes)


def _portable(error: BaseException | None) -> BaseException | None:
    try:
        copy: BaseException | None = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return None
    return copy


def _answer(assembler: Assembler, task: Task, memory: _SharedMemory, stopwatch: Stopwatch) -> bytes:
    try:
        batch = assembler(task, memory.allocate, stopwatch)
    except SampleFailure as failure:
        return bytes(cloudpickle.dumps(type(failure)(failure.position, failure.trace, _portable(failure.cause))))
    except ShardkitError as error:
        return pickle.dumps(error)
    except Exception:
        return pickle.dumps(WorkerError(f"a worker failed:\n{traceback.format_exc()}"))
    if "image" in batch:
        batch["image"] = batch["image"].shape, batch["image"].dtype.str
    return pickle.dumps(batch, 5)


def serve(parent: int, setup: int, clock: int, channels: list[tuple[int, int]]) -> None:
    die_with(parent)
    os.nice(5)  # the training loop, when it wakes, must not wait for a core
    memories = {Connection(socket): _SharedMemory(memory) for socket, memory in channels}
    stopwatch = Stopwatch(mmap.mmap(clock, stages.SIZE))
    assembler: Assembler
    failure = b""
    try:
        assembler = pickle.loads(os.pread(setup, os.fstat(setup).st_size, 0))
        assembler.prepare_worker()
    except Exception as error:
        failure = pickle.dumps(
            WorkerError(f"a worker cannot load the transform ({error!r}); workers=0 runs it in this process")
        )
    turns = list(memories)
    try:
        while True:
            ready = wait(turns)
            connection = next(one for one in turns if one in ready)
            task = connection.recv()
            connection.send_bytes(failure or _answer(assembler, task, memories[connection], stopwatch))
            turns.remove(connection)
            turns.append(connection)
    except (EOFError, OSError):
        os._exit(0)


class Channel:
    """Carries one task at a time. Its thread closes it."""

    def __init__(self, process: "subprocess.Popen[bytes]", connection: Connection, memory: int) -> None:
        self._process, self._connection, self._memory = process, connection, memory

    def close(self) -> None:
        self._connection.close()
        os.close(self._memory)

    def __call__(self, task: Task, allocate: Allocate) -> Batch:
        try:
            self._connection.send_bytes(pickle.dumps(task, 5))
            answer = self._connection.recv_bytes()
        except (EOFError, OSError):
            self._process.kill()
            status = self._process.wait()
            how = f"by signal {-status}" if status < 0 else f"with status {status}"
            raise WorkerError(
                f"a loader's worker ended {how}: killed for lack of memory, perhaps, or crashed in the transform."
            ) from None
        batch: Batch | ShardkitError = pickle.loads(answer)
        if isinstance(batch, ShardkitError):
            raise batch
        if "image" in batch:
            # A copy of its own, so that a batch that the caller keeps is never overwritten.
            image = batch["image"] = allocate(*batch["image"])
            view, done = image.data.cast("B"), 0
            while done < len(view):
                done += os.preadv(self._memory, [view[done:]], done)
        return batch


def spawn(setup: bytes) -> tuple["subprocess.Popen[bytes]", list[Channel], Stopwatch]:
    """Start a worker with a pickled assembler."""
    pipes, memories = [Pipe() for _ in range(CHANNELS)], [_memory_file() for _ in range(CHANNELS)]
    theirs = [(far.fileno(), memory) for (_, far), memory in zip(pipes, memories, strict=True)]
    with open(_memory_file(), "wb") as file, open(_memory_file(), "r+b") as clock:
        clock.truncate(stages.SIZE)
        stopwatch = Stopwatch(mmap.mmap(clock.fileno(), stages.SIZE))
        file.write(setup)
        file.flush()
        descriptors = [file.fileno(), clock.fileno(), *(fd for pair in theirs for fd in pair)]
        process = start_interpreter(serve, [os.getpid(), file.fileno(), clock.fileno(), theirs], descriptors)
    for _, far in pipes:
        far.close()
    channels = [Channel(process, near, memory) for (near, _), memory in zip(pipes, memories, strict=True)]
    return process, channels, stopwatch
