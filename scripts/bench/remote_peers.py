"""What users write to convert images that are far away. Each writes TFRecords as write_peers.py does.

remote_peers.py s3fs|serial|threads MANIFEST ROOT OUT
remote_peers.py list MANIFEST ROOT
"""

import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import fsspec
from write_peers import Row, checked, from_disk, on_every_core, read_rows, with_tensorflow

SLICE = 2000


def tuned_s3fs(root: str, rows: list[Row]) -> Iterator[tuple[Row, bytes]]:
    """A pool of 64 connections, and one GET an image."""
    fs = fsspec.filesystem(
        "s3", config_kwargs={"max_pool_connections": 64}, max_concurrency=1, use_listings_cache=False
    )
    for start in range(0, len(rows), SLICE):
        some = rows[start : start + SLICE]
        found = fs.cat_ranges([f"{root}/{path}" for _, path, _ in some], None, None, batch_size=64)
        yield from ((row, data) for row, data in zip(some, found, strict=True) if isinstance(data, bytes))


def one_at_a_time(root: str, rows: list[Row]) -> Iterator[tuple[Row, bytes]]:
    """Prints its own rate, which leaves out the imports: it is run on few rows."""
    fs, _ = fsspec.core.url_to_fs(root)
    fs.exists(f"{root}/{rows[0][1]}")
    started = time.perf_counter()
    for row in rows:
        if fs.exists(path := f"{root}/{row[1]}"):
            with fs.open(path) as file:
                yield row, file.read()
    print(len(rows) / (time.perf_counter() - started))


def in_threads(root: str, rows: list[Row]) -> Iterator[tuple[Row, bytes]]:
    with ThreadPoolExecutor(128) as pool:
        for found in pool.map(lambda row: list(from_disk(root, [row])), rows):
            yield from found


if __name__ == "__main__":
    name, manifest, root, *out = sys.argv[1:]
    rows = read_rows(manifest)
    if name == "list":
        sizes = {path: info["size"] for path, info in fsspec.filesystem("s3").find(root, detail=True).items()}
        print(sum(sizes.get(f"{root[5:]}/{path}", 0) for _, path, _ in rows))
    elif name == "serial":
        os.makedirs(out[0])
        with_tensorflow(checked(one_at_a_time(root, rows)), f"{out[0]}/0")
    else:
        fetch = {"s3fs": tuned_s3fs, "threads": in_threads}[name]
        on_every_core(lambda own, prefix: with_tensorflow(checked(fetch(root, own)), prefix), rows, out[0])
