"""Measure a loader's peak memory on inputs that strain it, and print it beside the manual's bound as a table row.

read_bounds.py CASE LOCATION
"""

import sys
import threading
import time
from contextlib import suppress

import psutil

import shardkit

WORKERS = 2


def unchanged(sample, rng):
    return sample


def as_floats(sample, rng):
    return sample | {"image": sample["image"].astype("float32")}


# The images as (count, height, width, is noise), the loader's options, and the epochs.
CASES = {
    "One wide crop in 20,000, 40 epochs": ([(19_999, 32, 100, 0), (1, 8, 1000, 0)], (256, (32, None), None), 40),
    "6 MP photos, with a transform": ([(256, 2000, 3000, 0)], (64, (224, 224), unchanged), 2),
    "Lines of 64x2000, as float32": ([(3000, 64, 2000, 0)], (32, (64, None), as_floats), 2),
    "1 MB files after tiny ones, to 32x32": ([(16_384, 8, 8, 0), (1024, 900, 900, 1)], (32, (32, 32), None), 2),
}


def own_memory() -> int:
    """Return the resident memory of this process and its workers, less mapped files."""
    total = 0
    for process in psutil.Process(), *psutil.Process().children():
        with suppress(OSError), open(f"/proc/{process.pid}/status") as status:
            total += sum(int(line.split()[1]) * 1024 for line in status if line.startswith(("RssAnon", "RssShmem")))
    return total


def measure(case: str, location: str) -> str:
    _, (batch_size, size, transform), epochs = CASES[case]
    data, before, peak, largest = shardkit.open(location), own_memory(), [0], 0

    def watch() -> None:
        while True:
            peak[0] = max(peak[0], own_memory())
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    loader = data.batches(batch_size, size=size, transform=transform, shuffle=False, workers=WORKERS)
    for _ in range(epochs):
        for batch in loader:
            largest = max(largest, batch["image"].nbytes)
            time.sleep(0.004)  # the model is the slower side
        time.sleep(4 / epochs)  # and the loader gets as far ahead as it may
    is_remote = "://" in location
    if is_remote:
        largest += batch_size * max(len(data[at].image) for at in (0, -1))
    bound = (WORKERS + 1) * (128e6 + 6 * largest) + (300e6 if is_remote else 0)
    cells = [f"{size / 1e6:,.0f} MB" for size in (largest, peak[0] - before, bound)]
    return f"| {case}{', from S3' if is_remote else ''} | {' | '.join(cells)} |"


if __name__ == "__main__":
    print(measure(*sys.argv[1:]))
