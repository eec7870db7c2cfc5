"""The memory of a loader's batches: how much of it may be ready at a time, and how it is used again."""

import threading
import weakref
from math import prod
from typing import Any

import numpy as np

from shardkit.runtime.arrays import Array

_ALIGNMENT = 64  # TensorFlow takes an aligned array without copying it
_READY_BYTES, _READY_REQUESTS = 64_000_000, 32
_SPARE_BYTES, _LEAST_SPARE = 32_000_000, 2


class Room:
    """Lets requests start while those that the caller has not yet taken are few and small.

    There is always room for `least` of them. One that is still being built counts as much as the last that was.
    """

    def __init__(self, least: int) -> None:
        self._least, self._changed = least, threading.Condition()
        self._count = self._bytes = 0
        self._expected = _READY_BYTES // least
        self.is_closed = False

    def _has_room(self) -> bool:
        fits = self._count < _READY_REQUESTS and self._bytes + self._expected <= _READY_BYTES
        return fits or self._count < self._least or self.is_closed

    def reserve(self) -> tuple[int, bool]:
        """Wait for room. Return the bytes that were reserved, and whether there was a wait."""
        with self._changed:
            must_wait = not self._has_room()
            self._changed.wait_for(self._has_room)
            self._count += 1
            self._bytes += self._expected
            return self._expected, must_wait

    def correct(self, reserved: int, size: int) -> None:
        with self._changed:
            self._bytes += size - reserved
            self._expected = size

    def release(self, size: int) -> None:
        with self._changed:
            self._count -= 1
            self._bytes -= size
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()


def _rounded_up(size: int) -> int:
    """There are four sizes of buffer to each doubling, so that batches of similar widths can share them."""
    step = 1 << max(size.bit_length() - 3, 0)
    return -(-size // step) * step


class Buffers:
    """Memory that is used again once its batch is dropped. Fresh memory costs more in page faults than to fill."""

    def __init__(self) -> None:
        self._spare: list[Array] = []  # the oldest first
        self._lock = threading.Lock()

    def _give_back(self, memory: Array) -> None:
        # Never waiting, since the garbage collector may call this in a thread that has the lock.
        if self._lock.acquire(blocking=False):
            self._spare.append(memory)
            while len(self._spare) > _READY_REQUESTS or (
                len(self._spare) > _LEAST_SPARE and sum(map(len, self._spare)) > _SPARE_BYTES
            ):
                del self._spare[0]
            self._lock.release()

    def _take(self, size: int) -> Array:
        with self._lock:
            for at in reversed(range(len(self._spare))):
                if size <= len(self._spare[at]) <= 1.5 * size:
                    return self._spare.pop(at)
        return np.empty(size, np.uint8)

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Array:
        size = prod(shape) * np.dtype(dtype).itemsize
        memory = self._take(_rounded_up(size) + _ALIGNMENT)
        # Through a memoryview, so that every view, slice and tensor of the batch keeps `loan` alive, not `memory`.
        loan = np.frombuffer(memory.data, np.uint8, size, -memory.ctypes.data % _ALIGNMENT)
        weakref.finalize(loan, self._give_back, memory).atexit = False
        batch: Array = loan.view(dtype).reshape(shape)
        return batch
