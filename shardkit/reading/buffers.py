"""Memory for batches that is used again once, and only once, its batch has been dropped."""

import weakref
from collections import deque
from math import prod
from typing import Any

import numpy as np

from shardkit.arrays import Array

_ALIGNMENT = 64  # TensorFlow takes an aligned array without copying it


class Buffers:
    """Fresh memory costs more in page faults than filling it does."""

    def __init__(self, spare: int) -> None:
        self._free: deque[Array] = deque(maxlen=spare)

    def allocate(self, shape: tuple[int, ...], kind: Any) -> Array:
        size = prod(shape) * np.dtype(kind).itemsize
        try:
            memory = self._free.pop()
        except IndexError:
            memory = np.empty(0, np.uint8)
        if len(memory) < size + _ALIGNMENT:
            memory = np.empty(size + _ALIGNMENT, np.uint8)
        # Through a memoryview, so that every view, slice and tensor of the batch keeps `lease` alive, not `memory`.
        lease = np.frombuffer(memory.data, np.uint8, size, -memory.ctypes.data % _ALIGNMENT)
        weakref.finalize(lease, self._free.append, memory).atexit = False
        batch: Array = lease.view(kind).reshape(shape)
        return batch
