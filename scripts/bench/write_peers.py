"""What a competent user writes instead of `shardkit write`.

    write_peers.py tensorflow|webdataset|lmdb MANIFEST OUT

Each shuffles the rows, runs one process per core, and decodes every image as its check.
"""

import os
import random
import sys
from collections.abc import Iterable, Iterator
from multiprocessing import get_context

import cv2
import numpy as np

SHARD_BYTES = 128_000_000
Row = tuple[int, str, str]
Sample = tuple[int, str, str, bytes, int, int]


def read_rows(manifest: str) -> list[Row]:
    with open(manifest, encoding="utf-8") as lines:
        rows = [(number, *line.rstrip("\n").split("\t")) for number, line in enumerate(lines)]
    random.Random(0).shuffle(rows)
    return rows


def from_disk(root: str, rows: list[Row]) -> Iterator[tuple[Row, bytes]]:
    for row in rows:
        try:
            with open(f"{root}/{row[1]}", "rb", buffering=0) as file:
                yield row, file.read()
        except FileNotFoundError:
            continue


def checked(fetched: Iterable[tuple[Row, bytes]]) -> Iterator[Sample]:
    cv2.setNumThreads(0)
    for row, data in fetched:
        if data and (image := cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)) is not None:
            yield *row, data, *image.shape[:2]


def with_tensorflow(samples: Iterable[Sample], prefix: str) -> None:
    import tensorflow as tf

    shard, size = 0, 0
    writer = tf.io.TFRecordWriter(f"{prefix}-{shard}.tfrecord")
    for _, path, label, data, height, width in samples:
        # Filling the fields in place is faster than the nested constructors of TensorFlow's tutorial.
        example = tf.train.Example()
        feature = example.features.feature
        feature["image/encoded"].bytes_list.value.append(data)
        feature["image/format"].bytes_list.value.append(b"jpeg")
        feature["image/filename"].bytes_list.value.append(path.encode())
        feature["image/text"].bytes_list.value.append(label.encode())
        feature["image/height"].int64_list.value.append(height)
        feature["image/width"].int64_list.value.append(width)
        record = example.SerializeToString()
        if (size := size + len(record)) > SHARD_BYTES:
            writer.close()
            shard, size = shard + 1, len(record)
            writer = tf.io.TFRecordWriter(f"{prefix}-{shard}.tfrecord")
        writer.write(record)
    writer.close()


def with_webdataset(samples: Iterable[Sample], prefix: str) -> None:
    import webdataset

    with webdataset.ShardWriter(f"{prefix}-%05d.tar", maxsize=SHARD_BYTES, maxcount=10**9, verbose=0) as writer:
        for row, _, label, data, _, _ in samples:
            writer.write({"__key__": f"{row:09d}", "jpg": data, "txt": label})


def with_lmdb(samples: Iterable[Sample], prefix: str) -> None:
    import lmdb

    with lmdb.open(prefix, map_size=1 << 38, sync=False) as database:
        transaction, count = database.begin(write=True), 0
        for count, (_, _, label, data, _, _) in enumerate(samples, 1):
            transaction.put(b"image-%09d" % count, data)
            transaction.put(b"label-%09d" % count, label.encode())
            if count % 5000 == 0:
                transaction.commit()
                transaction = database.begin(write=True)
        transaction.put(b"num-samples", b"%d" % count)
        transaction.commit()


WRITERS = {"tensorflow": with_tensorflow, "webdataset": with_webdataset, "lmdb": with_lmdb}


def on_every_core(work, rows: list[Row], out: str) -> None:
    """Call `work(rows, prefix)` in one forked process per core."""
    os.makedirs(out, exist_ok=True)
    cores = len(os.sched_getaffinity(0))
    children = [get_context("fork").Process(target=work, args=(rows[n::cores], f"{out}/{n}")) for n in range(cores)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    sys.exit(any(child.exitcode for child in children))


if __name__ == "__main__":
    name, manifest, out = sys.argv[1:]
    root = os.path.dirname(manifest)
    on_every_core(lambda rows, prefix: WRITERS[name](checked(from_disk(root, rows)), prefix), read_rows(manifest), out)
