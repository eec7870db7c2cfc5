"""What all worker processes share: how they start, their environment, and a life that is tied to their parent's."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

Submit = Callable[[Callable[[], Any]], Future[Any]]

WORKER_ENVIRONMENT = {
    # A worker has one core to itself.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"),
    "TOKIO_WORKER_THREADS": "1",
    # glibc would hand each task's memory back to the kernel, and the next task would fault it in again.
    "MALLOC_TRIM_THRESHOLD_": str(1 << 26),
    "MALLOC_ARENA_MAX": "4",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
}
# Ctrl-C is the parent's business from the first instruction on. The parent's path finds the caller's own modules.
_BOOT = (
    "import json, signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); path, *rest = json.loads(sys.argv[1]); "
    "sys.path[:] = path; from {module} import {function}; {function}(*rest)"
)


def start_interpreter(
    function: Callable[..., None], arguments: Sequence[object], descriptors: Sequence[int]
) -> "subprocess.Popen[bytes]":
    """Call a function in a fresh Python, which does not import the caller's script. The arguments go as JSON."""
    boot = _BOOT.format(module=function.__module__, function=function.__name__)
    return subprocess.Popen(
        [sys.executable, "-P", "-c", boot, json.dumps([list(map(str, sys.path)), *arguments])],
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        env={**os.environ, **WORKER_ENVIRONMENT},
    )


def keep_freed_memory() -> None:
    """Do as the MALLOC settings would, in a process that has started: glibc keeps as much as it has seen freed."""
    bytes(30_000_000)


def die_with(parent: int) -> None:
    """Leave Ctrl-C to the parent, and exit as soon as the parent is gone, however it went."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
