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


def python_waits(loader, step: float) -> list[float]:
    waits, asked = [], time.perf_counter()
    for _ in range(3):
        for _ in loader:
            waits.append(time.perf_counter() - asked)
            time.sleep(step)
            asked = time.perf_counter()
    return waits


def graph_waits(dataset, step: float) -> list[float]:
    """As Keras reads: inside a compiled function, from a prefetched dataset."""
    import tensorflow as tf

    @tf.function(autograph=False)
    def fetch(iterator):
        with tf.control_dependencies([asked := tf.timestamp()]):
            batch = iterator.get_next()
        with tf.control_dependencies(batch):
            return tf.timestamp() - asked

    waits = []
    for _ in range(3):
        iterator = iter(dataset.prefetch(2))
        for _ in range(len(dataset)):
            waits.append(float(fetch(iterator)))
            time.sleep(step)
    return waits


def waiting() -> str:
    """A consumer sleeps through each step, as it does while a GPU works."""
    loader = build()
    moments = [time.perf_counter() for _ in loader]
    step, found = (moments[-1] - moments[0]) / (len(moments) - 1) / 0.7, []
    ways = {"a Python loop": python_waits} | ({"a compiled step": graph_waits} if method == "tf_dataset" else {})
    for way, measure in ways.items():
        loader = build()
        waits = measure(loader, step)[1:]
        share = sum(waits) / (sum(waits) + step * len(waits))
        found.append(f"in {way}, waits {share:.1%}, at most {max(waits) / step:.1f} steps")
    return f"steps of {step * 1e3:.1f} ms; {'; '.join(found)}"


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
