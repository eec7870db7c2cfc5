"""Local writes: speed beside the peers, growth with the number of rows, and start-up."""

import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bench.harness import SHARDKIT, Bench, Command, chill, footprint, images_of, peer, repeated, run, seconds, warm

PEERS = {
    "tensorflow": "`tf.io.TFRecordWriter`",
    "webdataset": "`webdataset.ShardWriter`",
    "lmdb": "LMDB",
    "litdata": "litdata",
    "masks": "`tf.io.TFRecordWriter`, Pillow",
}


def ours(bench: Bench, manifest: Path | str, *options: str | Path) -> Command:
    labels = ["--labels", "text"] if "photos" in str(manifest) else []  # its labels are numbers
    return [*SHARDKIT, "write", manifest, bench.out, *labels, *options]


def rate(bench: Bench, command: Command, rows: int, prepare: Callable[[], None] = lambda: None) -> float:
    bench.clear()
    prepare()
    return rows / seconds(command)


def _race(
    bench: Bench, kind: str, count: int, peers: list[str], format: str = "tfrecord", cache: str = "warm", times: int = 1
) -> None:
    """Race on a corpus of `count` files, which the manifest lists `times` over."""
    manifest, rows = bench.corpus(kind, bench.rows(count)), bench.rows(count) * times
    prepare = partial({"warm": warm, "cold": chill}[cache], images_of(manifest))
    if times > 1:
        manifest = repeated(manifest, rows)
    commands = {"`shardkit write`": ours(bench, manifest, "--format", format)}
    if (format, cache, times) == ("tfrecord", "warm", 1):
        labels = "text" if kind == "photos" else None
        call = f"import shardkit; shardkit.write({str(manifest)!r}, {str(bench.out)!r}, labels={labels!r})"
        commands["`shardkit.write`"] = [sys.executable, "-c", call]
    commands |= {PEERS[name]: peer("write_peers", name, manifest, bench.out) for name in peers}
    contenders = {name: partial(rate, bench, command, rows, prepare) for name, command in commands.items()}
    bench.race(
        f"Write {rows:,} `{kind}`" + " as WebDataset" * (format != "tfrecord") + ", cold" * (cache == "cold"),
        "rows/s",
        contenders,
    )


def write(bench: Bench) -> None:
    for kind in bench.crops:
        _race(bench, kind, 300_000, ["tensorflow", "lmdb", "litdata"])


def write_cold(bench: Bench) -> None:
    for kind in bench.crops:
        _race(bench, kind, 300_000, ["tensorflow", "lmdb"], cache="cold")


def write_tar(bench: Bench) -> None:
    for kind in bench.crops:
        _race(bench, kind, 300_000, ["webdataset"], format="webdataset")


def write_small(bench: Bench) -> None:
    for kind in bench.crops:
        _race(bench, kind, 10_000, ["tensorflow", "lmdb"])


def write_large(bench: Bench) -> None:
    for kind in bench.crops:
        _race(bench, kind, 300_000, ["tensorflow", "lmdb"], times=10)


def write_others(bench: Bench) -> None:
    for kind, count in ("words", 300_000), ("lines", 100_000), ("photos", 5000):
        _race(bench, kind, count, ["tensorflow", "lmdb"])


def write_kinds(bench: Bench) -> None:
    _race(bench, "png", 100_000, ["tensorflow", "lmdb"])
    _race(bench, "pages", 1000, ["tensorflow", "lmdb"])
    _race(bench, "masks", 5000, ["masks"])
    manifest = bench.corpus(kind := bench.crops[0], rows := bench.rows(300_000))
    if not (folder := Path(f"{manifest.parent}-database")).exists():
        run(["taskset", "1", *peer("write_peers", "lmdb", manifest, folder)])
    commands = {
        "`shardkit write`": ours(bench, folder / "0"),
        PEERS["tensorflow"]: peer("write_peers", "from-lmdb", folder / "0", bench.out),
    }
    prepare = partial(warm, [str(folder / "0/data.mdb")])
    contenders = {name: partial(rate, bench, command, rows, prepare) for name, command in commands.items()}
    bench.race(f"Write {rows:,} `{kind}` from LMDB", "rows/s", contenders)


def write_scale(bench: Bench) -> None:
    small = bench.corpus(bench.crops[0], bench.rows(300_000))
    sizes = bench.rows(300_000), bench.rows(1_500_000)
    found: dict[int, list[tuple[float, ...]]] = {rows: [] for rows in sizes}
    for _ in range(bench.repeats):
        for rows in sizes:
            command = ours(bench, repeated(small, rows))
            speed = rate(bench, command, rows, partial(warm, images_of(small)))
            bench.clear()
            found[rows].append((1e6 / speed, *footprint(command)))
    (time_a, memory_a, busy_a), (time_b, memory_b, busy_b) = (
        map(statistics.median, zip(*found[rows], strict=True)) for rows in sizes
    )
    more = sizes[1] - sizes[0]
    print(f"\nWrite {sizes[0]:,} and {sizes[1]:,} rows\n")
    print(f"- Microseconds a row: {time_a:.1f} and {time_b:.1f} ({time_b / time_a:.2f}x)")
    print(f"- Memory of all processes: {memory_a / 1e6:.0f} MB and {memory_b / 1e6:.0f} MB")
    print(f"- Bytes more a row: {(memory_b - memory_a) / more:.1f}")
    print(f"- The parent's CPU time a row: {(busy_b - busy_a) / more * 1e6:.2f} microseconds")


def startup(bench: Bench) -> None:
    print("\nStart-up\n")
    for name, command in (
        ("--help", [*SHARDKIT, "--help"]),
        ("write, 100 rows", ours(bench, bench.corpus(bench.crops[0], 100))),
    ):
        print(f"- {name}: {1 / statistics.median(rate(bench, command, 1) for _ in range(2 * bench.repeats + 1)):.2f} s")


SUITES = [write, write_cold, write_tar, write_small, write_large, write_others, write_kinds, write_scale, startup]
