"""What it costs to look: `watch`, `info`, `verify`, `index`, `doctor`."""

import statistics
import time
from functools import partial
from pathlib import Path

import shardkit
from bench.harness import SHARDKIT, Bench, chill, files_of, peer, repeated, run, seconds, warm
from bench.reading import stored


def five_million(bench: Bench) -> Path:
    manifest = bench.corpus(bench.crops[0], bench.rows(300_000))
    folder = Path(f"{manifest.parent}-5M")
    run([*SHARDKIT, "write", repeated(manifest, bench.rows(5_000_000)), folder])
    return folder


def watch(bench: Bench) -> None:
    started = time.perf_counter()
    for _ in shardkit.watch(range(10**6), None):
        pass
    print(f"\n`watch` costs {time.perf_counter() - started:.2f} microseconds a batch")


def info(bench: Bench) -> None:
    folder = five_million(bench)
    print(f"\n`shardkit info` on {len(shardkit.open(folder)):,} samples\n")
    for name, prepare in ("warm", warm), ("cold", chill):
        times = [
            prepare(files_of(folder / "__shardkit__")) or seconds([*SHARDKIT, "info", folder])
            for _ in range(bench.repeats)
        ]
        print(f"- {name}: {statistics.median(times):.2f} s")
    for command in ["preview", "--output", bench.folder / "preview.html"], ["index"], ["doctor"]:
        print(f"- `{command[0]}`: {seconds([*SHARDKIT, *command, folder]):.1f} s")


def verify(bench: Bench) -> None:
    for folder, prepare in (
        (stored(bench, bench.crops[0], "tfrecord"), warm),
        (five_million(bench), warm),
        (five_million(bench), chill),
    ):
        count = len(shardkit.open(folder))

        def rate(name: str, folder: Path = folder, count: int = count, prepare=prepare) -> float:
            prepare(files_of(folder))
            return count / (
                seconds([*SHARDKIT, name, folder]) if name == "verify" else float(run(peer("scan_peers", name, folder)))
            )

        titles = {
            "verify": "`shardkit verify`, whole process",
            "tuned": "`TFRecordDataset`, parallel and batched, less its import",
        }
        titles |= {"plain": "`TFRecordDataset`, batched, less its import"}
        bench.race(
            f"Verify {count:,} `{bench.crops[0]}`" + ", cold" * (prepare is chill),
            "samples/s",
            {title: partial(rate, name) for name, title in titles.items()},
        )


def first_batch(bench: Bench) -> None:
    folder = five_million(bench)
    print(
        f"\nThe first batch of {len(shardkit.open(folder)):,} samples, from a dataset that is not in the page cache\n"
    )
    for method in "tf_dataset", "torch_loader", "batches":
        chill(files_of(folder))
        print(f"- `{method}`: {run(peer('read_probes', 'first', method, folder))}", end="", flush=True)


SUITES = [watch, info, verify, first_batch]
