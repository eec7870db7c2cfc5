"""What a competent user writes instead of `shardkit write`.

    write_peers.py tensorflow|webdataset|lmdb|litdata|masks|from-lmdb MANIFEST OUT

Each shuffles the rows, runs one process per core, and decodes every image as its check.
"""

import os
import random
import sys
from collections.abc import Iterable, Iterator
from functools import partial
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


def with_masks(root: str, samples: Iterable[Sample], prefix: str) -> None:
    """As TensorFlow's own segmentation scripts: a palette's indices become a grey PNG, of the image's size."""
    import tensorflow as tf
    from PIL import Image

    with tf.io.TFRecordWriter(f"{prefix}.tfrecord") as writer:
        for _, path, label, data, height, width in samples:
            if (mask := np.asarray(Image.open(f"{root}/{label}"))).shape == (height, width):
                example = tf.train.Example()
                feature = example.features.feature
                feature["image/encoded"].bytes_list.value.append(data)
                feature["image/filename"].bytes_list.value.append(path.encode())
                feature["image/segmentation/class/encoded"].bytes_list.value.append(
                    cv2.imencode(".png", mask)[1].tobytes()
                )
                writer.write(example.SerializeToString())


def open_lmdb(folder: str):
    import lmdb

    return lmdb.open(folder, readonly=True, lock=False)


def lmdb_rows(folder: str) -> list[Row]:
    with open_lmdb(folder) as database, database.begin() as transaction:
        rows = [(number, f"image-{number:09d}", "") for number in range(1, int(transaction.get(b"num-samples")) + 1)]
    random.Random(0).shuffle(rows)
    return rows


def from_lmdb(folder: str, rows: list[Row]) -> Iterator[tuple[Row, bytes]]:
    with open_lmdb(folder) as database, database.begin() as transaction:
        for number, key, _ in rows:
            yield (number, key, transaction.get(b"label-%09d" % number).decode()), transaction.get(key.encode())


def litdata_samples(job: tuple[str, list[Row]]) -> Iterator[dict]:
    for _, _, label, data, _, _ in checked(from_disk(*job)):
        yield {"image": data, "text": label}


def with_litdata(root: str, rows: list[Row], out: str) -> None:
    """A task for many rows, which is several times as fast as its usual one for each."""
    import litdata

    jobs = [(root, rows[start : start + 1000]) for start in range(0, len(rows), 1000)]
    options = {"num_workers": len(os.sched_getaffinity(0)), "chunk_bytes": "64MB", "start_method": "fork"}
    litdata.optimize(litdata_samples, jobs, out, reorder_files=False, **options)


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
    if name == "litdata":
        with_litdata(root, read_rows(manifest), out)
    elif name == "from-lmdb":
        on_every_core(
            lambda rows, to: with_tensorflow(checked(from_lmdb(manifest, rows)), to), lmdb_rows(manifest), out
        )
    else:
        store = partial(with_masks, root) if name == "masks" else WRITERS[name]
        on_every_core(lambda rows, prefix: store(checked(from_disk(root, rows)), prefix), read_rows(manifest), out)
