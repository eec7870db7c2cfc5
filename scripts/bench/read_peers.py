"""Read shuffled, decoded and resized batches for some epochs, and print samples a second.

    read_peers.py NAME FOLDER HEIGHT WIDTH CHANNELS BATCH EPOCHS

The clock runs from the first batch to the last; start-up has a suite of its own.
Every contender gives images and texts; shardkit gives label ids as well.
"""

import glob
import os
import sys
import time

import cv2
import numpy as np

CORES = len(os.sched_getaffinity(0))
name, folder = sys.argv[1:3]
HEIGHT, WIDTH, CHANNELS, BATCH, EPOCHS = map(int, sys.argv[3:])


def ours(method: str, **options):
    import shardkit

    data = shardkit.open(folder)
    fields = ("image", "text", "label", *data.columns) if data.alphabet else ("image", "mask")
    options |= {"size": (HEIGHT, WIDTH), "channels": CHANNELS, "fields": fields}
    if method == "torch_dataset":
        samples = data.torch_dataset(**options)
        return data_loader(samples, samples.collate, shuffle=True)
    return getattr(data, method)(BATCH, **options)


def tf_data(is_raw: bool = False, is_batched: bool = True, label: str = "image/text"):
    import tensorflow as tf

    features = {key: tf.io.FixedLenFeature([], tf.string) for key in ("image/encoded", label)}

    def decode(data):
        image = tf.image.resize(tf.io.decode_jpeg(data, CHANNELS), (HEIGHT, WIDTH))
        return tf.cast(image, tf.uint8)

    def parse_batch(records):
        parsed = tf.io.parse_example(records, features)
        if is_raw:
            images = tf.reshape(tf.io.decode_raw(parsed["image/encoded"], tf.uint8), (-1, HEIGHT, WIDTH, CHANNELS))
        else:
            images = tf.map_fn(decode, parsed["image/encoded"], fn_output_signature=tf.uint8)
        return images, parsed["image/text"]

    def parse_one(record):
        parsed = tf.io.parse_single_example(record, features)
        if label == "image/text":
            return decode(parsed["image/encoded"]), parsed[label]
        return decode(parsed["image/encoded"]), tf.image.resize(
            tf.io.decode_png(parsed[label], 1), (HEIGHT, WIDTH), "nearest"
        )

    files = glob.glob(f"{folder}/*.tfrecord")
    records = tf.data.TFRecordDataset(
        tf.data.Dataset.from_tensor_slices(files).shuffle(len(files)), buffer_size=1 << 22
    )
    records = records.shuffle(10_000 if HEIGHT < 100 else 1000)
    calls = CORES if name == "tf-fixed" else tf.data.AUTOTUNE  # either may be the faster
    if is_batched:
        return records.batch(BATCH).map(parse_batch, calls, deterministic=False).prefetch(tf.data.AUTOTUNE)
    return records.map(parse_one, calls, deterministic=False).batch(BATCH).prefetch(tf.data.AUTOTUNE)


def to_pixels(data) -> np.ndarray:
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_GRAYSCALE if CHANNELS == 1 else cv2.IMREAD_COLOR_RGB)
    return cv2.resize(image, (WIDTH, HEIGHT)).reshape(HEIGHT, WIDTH, CHANNELS)


def collate(samples):
    import torch

    return torch.from_numpy(np.stack([image for image, _ in samples])).permute(0, 3, 1, 2), [
        text for _, text in samples
    ]


def data_loader(dataset, collate=collate, **options):
    from torch.utils.data import DataLoader

    cv2.setNumThreads(0)
    # Forked workers are the quickest to start, and share the open databases.
    options |= {"num_workers": CORES, "persistent_workers": True, "multiprocessing_context": "fork"}
    return DataLoader(dataset, BATCH, collate_fn=collate, **options)


def with_webdataset():
    import webdataset

    samples = webdataset.WebDataset(sorted(glob.glob(f"{folder}/*.tar")), shardshuffle=100).shuffle(5000)
    return data_loader(samples.map(lambda sample: (to_pixels(sample["jpg"]), sample["txt"].decode())))


def with_lmdb():
    import lmdb

    class Crops:
        def __init__(self) -> None:
            options = {"readonly": True, "lock": False, "readahead": False}
            self.readers = [lmdb.open(path, **options).begin(buffers=True) for path in glob.glob(f"{folder}/*")]
            counts = [int(bytes(reader.get(b"num-samples"))) for reader in self.readers]
            self.count, self.parts = min(counts) * len(counts), len(counts)

        def __len__(self) -> int:
            return self.count

        def __getitem__(self, index: int):
            number, part = divmod(index, self.parts)
            get = self.readers[part].get
            return to_pixels(get(b"image-%09d" % (number + 1))), str(get(b"label-%09d" % (number + 1)), "utf-8")

    return data_loader(Crops(), shuffle=True)


def with_litdata():
    import litdata

    class Crops(litdata.StreamingDataset):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            return to_pixels(sample["image"]), sample["text"]

    cv2.setNumThreads(0)
    return litdata.StreamingDataLoader(
        Crops(folder, shuffle=True),
        batch_size=BATCH,
        num_workers=CORES,
        collate_fn=collate,
        multiprocessing_context="fork",
    )


LOADERS = {
    "litdata": (["torch", "litdata"], with_litdata),
    "tf-masks": (["tensorflow"], lambda: tf_data(is_batched=False, label="image/segmentation/class/encoded")),
    "batches": ([], lambda: ours("batches")),
    "torch_loader": (["torch"], lambda: ours("torch_loader")),
    "torch_dataset": (["torch"], lambda: ours("torch_dataset")),
    "blocks": ([], lambda: ours("batches", shuffle="blocks")),
    "short-blocks": ([], lambda: ours("batches", shuffle="short-blocks")),
    "tf_dataset": (["tensorflow"], lambda: ours("tf_dataset")),
    "tf-tuned": (["tensorflow"], tf_data),
    "tf-fixed": (["tensorflow"], tf_data),
    "tf-plain": (["tensorflow"], lambda: tf_data(is_batched=False)),
    "tf-raw": (["tensorflow"], lambda: tf_data(is_raw=True)),
    "webdataset": (["torch", "webdataset"], with_webdataset),
    "lmdb": (["torch", "lmdb"], with_lmdb),
}

if __name__ == "__main__":
    modules, build = LOADERS[name]
    for module in modules:
        __import__(module)
    loader = build()
    batches = (batch for _ in range(EPOCHS) for batch in loader)
    next(batches)
    started = time.perf_counter()
    count = sum(len(batch[0]) for batch in batches)
    print(count / (time.perf_counter() - started))
