"""Measure one property of a loader in a fresh process, and print it.

read_probes.py waiting|first|memory METHOD LOCATION
"""

import sys
import time

import psutil
from harness import family_memory

import shardkit

OPTIONS = {"size": (32, 100), "channels": 1, "fields": ("image", "label")}
probe, method, location = sys.argv[1:]


def build(**options):
    return getattr(shardkit.open(location), method)(256, **OPTIONS, **options)


def waiting() -> str:
    """A consumer sleeps through each step, as it does while a GPU works."""
    loader = build()
    for _ in range(2):
        started = time.perf_counter()
        steps = sum(1 for _ in loader)
    step, waits = (time.perf_counter() - started) / steps / 0.7, []
    del loader
    loader, asked = build(), time.perf_counter()
    for _ in range(3):
        for _ in loader:
            waits.append(time.perf_counter() - asked)
            time.sleep(step)
            asked = time.perf_counter()
    share = sum(waits[1:]) / (sum(waits[1:]) + step * len(waits))
    return f"steps of {step * 1e3:.1f} ms; waiting {share:.1%}; longest wait {max(waits[1:]) / step:.1f} steps"


def first() -> str:
    times = []
    for start_step in 0, len(shardkit.open(location)) // 256 - 3:
        started = time.perf_counter()
        batches = iter(build(start_step=start_step))
        next(batches)
        times.append(time.perf_counter() - started)
        del batches
    return f"{times[0]:.2f} s; {times[1]:.2f} s with `start_step` near the end"


def memory() -> str:
    loader, sizes = build(), []
    for _ in range(10):
        sum(1 for _ in loader)
        sizes.append(f"{family_memory(psutil.Process()) / 1e6:.0f}")
    return f"{', '.join(sizes)} MB"


if __name__ == "__main__":
    __import__({"tf_dataset": "tensorflow", "torch_loader": "torch"}.get(method, "numpy"))
    print({"waiting": waiting, "first": first, "memory": memory}[probe]())
