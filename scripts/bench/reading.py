"""The loaders beside their peers; how long a consumer waits; the first batch; memory."""

from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from bench import read_bounds as strains
from bench.harness import SHARDKIT, Bench, files_of, peer, run, warm
from bench.remote import far_store

# Rows, then height, width and channels of a batch, then epochs.
CORPORA = dict.fromkeys(("real", "crops"), (300_000, 32, 100, 1, 1))
CORPORA |= {"lines": (100_000, 32, 280, 3, 1), "photos": (5000, 224, 224, 3, 3)}
CORPORA |= {"png": (100_000, 32, 100, 1, 2), "masks": (5000, 224, 224, 3, 2), "few-words": (10_000, 48, 160, 1, 10)}
METHODS = ("tf_dataset", "torch_loader", "batches")
BLOCKS = ("short-blocks", "blocks")
TITLES = {name: f"`{name}`" for name in (*METHODS, "torch_dataset")} | {
    "tf-tuned": "tuned tf.data",
    "tf-fixed": "tuned tf.data, a call for each core",
    "tf-plain": "tf.data, record by record",
    "tf-raw": "stock tf.data",
    "webdataset": "webdataset + DataLoader",
    "lmdb": "LMDB + DataLoader",
    "litdata": "litdata",
    "tf-masks": "tf.data",
}


def stored(bench: Bench, kind: str, form: str) -> Path:
    """Return a corpus as tfrecord, webdataset or lmdb, or resized at write time to raw or jpeg."""
    count, height, width, channels, _ = CORPORA[kind]
    manifest = bench.corpus(kind.removeprefix("few-"), bench.rows(count))
    folder = Path(f"{manifest.parent}-{form}")
    if form in ("lmdb", "litdata"):
        if not folder.exists():
            run(peer("write_peers", form, manifest, folder))
        return folder
    # An even number of shards, so that a reader that shares them out among workers keeps all of them busy.
    options = ["--format", form, "--shard-size", -(-bench.rows(count) // 8)]
    if form in ("raw", "jpeg"):
        options = ["--store", form, "--resize", f"{height}x{width}", "--channels", channels]
    run([*SHARDKIT, "write", manifest, folder, "--labels", "mask" if kind == "masks" else "text", *options])
    return folder


def _cache(folder: Path) -> None:
    warm(files_of(folder))


def _rate(name: str, folder: Path, kind: str, batch: int = 256, more: int = 1) -> float:
    _cache(folder)
    _, *shape, epochs = CORPORA[kind]
    return float(run(peer("read_peers", name, folder, *shape, batch, epochs * more)))


def _race(bench: Bench, kind: str, *entries: str, note: str = "") -> None:
    """An entry is a contender's name, with a colon and the form that it reads unless that is its usual one."""
    contenders = {}
    for name, _, form in (entry.partition(":") for entry in entries):
        folder = stored(bench, kind, form or (name if name in ("webdataset", "lmdb", "litdata") else "tfrecord"))
        title = TITLES[name] + {"raw": ", raw pixels", "jpeg": ", resized at write time", "": ""}[form]
        contenders[title] = partial(_rate, name, folder, kind, more=3 if form else 1)
    bench.race(f"Read {bench.rows(CORPORA[kind][0]):,} `{kind.removeprefix('few-')}`{note}", "samples/s", contenders)


def read(bench: Bench) -> None:
    for kind in bench.crops:
        _race(bench, kind, *METHODS, "torch_dataset", "tf-tuned", "lmdb", "litdata", "webdataset")


def read_small(bench: Bench) -> None:
    _race(bench, "few-words", *METHODS, "torch_dataset", "tf-tuned", "tf-fixed", "lmdb", note=" at 48x160")


def read_kinds(bench: Bench) -> None:
    _race(bench, "png", *METHODS, "tf-tuned", "lmdb")
    _race(bench, "masks", *METHODS, "tf-masks")


def read_raw(bench: Bench) -> None:
    _race(
        bench,
        bench.crops[0],
        "tf_dataset:raw",
        "batches:raw",
        "torch_loader:raw",
        "tf-raw:raw",
        "tf-tuned",
        note=", stored raw",
    )


def read_lines(bench: Bench) -> None:
    _race(bench, "lines", *METHODS, "torch_dataset", "tf-tuned", "tf-fixed", "lmdb")


def read_photos(bench: Bench) -> None:
    _race(bench, "photos", *METHODS, "torch_dataset", "tf-tuned", "tf-plain", "lmdb")
    _race(bench, "photos", "tf_dataset:jpeg", "tf-tuned:jpeg", note=", stored at 224x224")


def batch_size(bench: Bench) -> None:
    folder = stored(bench, bench.crops[0], "tfrecord")
    for method in METHODS:
        contenders = {
            f"batches of {size:,}": partial(_rate, method, folder, bench.crops[0], size) for size in (64, 4096)
        }
        bench.race(f"`{method}` on `{bench.crops[0]}`", "samples/s", contenders)


def waiting(bench: Bench) -> None:
    folder = stored(bench, bench.crops[0], "tfrecord")
    print("\nA consumer at 70% of the loader's speed, over 3 epochs\n")
    with far_store(folder):
        for place, location in ("local", folder), ("S3, 20 ms away", "s3://data"):
            for method in METHODS:
                _cache(folder)
                print(
                    f"- `{method}`, {place}: {run(peer('read_probes', 'waiting', method, location))}",
                    end="",
                    flush=True,
                )


def read_memory(bench: Bench) -> None:
    _cache(folder := stored(bench, bench.crops[0], "tfrecord"))
    print("\nMemory of all processes after each of ten epochs\n")
    print(f"- `tf_dataset`: {run(peer('read_probes', 'memory', 'tf_dataset', folder))}", end="", flush=True)


def read_bucket(bench: Bench) -> None:
    """The order for shards that were not shuffled when they were written, against that for the others."""
    for kind in bench.crops[0], "photos":
        _cache(folder := stored(bench, kind, "tfrecord"))
        _, *shape, epochs = CORPORA[kind]
        with far_store(folder):
            commands = {name: peer("read_peers", name, "s3://data", *shape, 256, epochs) for name in BLOCKS}
            contenders = {name: partial(lambda command: float(run(command)), own) for name, own in commands.items()}
            bench.race(f"Read `{kind}` from S3, 20 ms away", "samples/s", contenders)


def read_bounds(bench: Bench) -> None:
    print("\n| Input | Largest batch | Peak | Bound |\n|---|---|---|---|")
    for case, (images, _, _) in strains.CASES.items():
        bench.clear()
        bench.out.mkdir()
        with open(bench.out / "list.txt", "w") as manifest:
            for number, (count, height, width, is_noise) in enumerate(images):
                pixels = np.random.default_rng(0).integers(0, 256 if is_noise else 1, (height, width, 3), np.uint8)
                Image.fromarray(pixels).save(bench.out / f"{number}.jpg", quality=95)
                manifest.write(f"{number}.jpg\tx\n" * count)
        run([*SHARDKIT, "write", bench.out / "list.txt", folder := bench.out / "data", "--no-shuffle"])
        print(run(peer("read_bounds", case, folder)), end="", flush=True)
    with far_store(folder):
        print(run(peer("read_bounds", case, "s3://data")), end="", flush=True)


SUITES = [read, read_small, read_kinds, read_raw, read_lines, read_photos, batch_size, waiting, read_memory]
SUITES += [read_bucket, read_bounds]
