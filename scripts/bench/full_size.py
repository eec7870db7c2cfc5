"""A conversion of the size and shape of the Chinese synthetic set, and growth along each other axis."""

import json
import time
from pathlib import Path

import numpy as np

import shardkit
from bench.harness import SHARDKIT, Bench, Command, footprint, images_of, peer, warm
from bench.remote import far_store

FIRST, ALL, CHARACTERS = 3_644_007, 4_662_230, 5989


def label_ids(rows: np.ndarray) -> np.ndarray:
    return (rows[:, None].astype(np.int64) * 7919 + np.arange(10) * (104_729 + rows[:, None] % 997)) % CHARACTERS + 1


def characters(count: int) -> list[str]:
    return [chr(0x20000 + number) if number >= 20_000 else chr(0x4E00 + number) for number in range(count)]


def _chinese(bench: Bench, rows: int) -> tuple[Path, Path]:
    """Return a manifest and its charset. Images repeat, under links to their folder, so that paths do not."""
    corpus = bench.corpus("lines", bench.rows(100_000))
    names, folder = (
        [line.split("\t")[0].removeprefix("images/") for line in corpus.read_text().splitlines()],
        corpus.parent,
    )
    (folder / "charset.txt").write_text("\n".join(["blank", *characters(CHARACTERS)]))
    with (folder / f"ids-{rows}.txt").open("w") as file:
        for copy, start in enumerate(range(0, rows, len(names))):
            if not (folder / f"{copy}").exists():
                (folder / f"{copy}").symlink_to("images")
            ids = label_ids(np.arange(start, min(rows, start + len(names)))).tolist()
            file.writelines(f"{copy}/{name} {' '.join(map(str, own))}\n" for name, own in zip(names, ids, strict=False))
    warm(images_of(corpus))
    return folder / f"ids-{rows}.txt", folder / "charset.txt"


def _measured(title: str, command: Command, rows: int) -> float:
    started = time.perf_counter()
    memory, _ = footprint(command, 0.1)
    each = (time.perf_counter() - started) / rows * 1e6
    print(f"- {title}: {each * rows / 1e6:.1f} s, {each:.1f} microseconds a row, {memory / 1e6:.0f} MB", flush=True)
    return each


def _convert(bench: Bench, share: float, *options: str) -> float:
    """Write, then append from the grown manifest. Return the microseconds a row."""
    bench.clear()
    done = spent = 0
    for rows in bench.rows(int(FIRST * share)), bench.rows(int(ALL * share)):
        manifest, charset = _chinese(bench, rows)
        command = [
            *SHARDKIT,
            "write",
            manifest,
            bench.out,
            "--charset",
            charset,
            "--quiet",
            *options,
            *["--append"] * bool(done),
        ]
        spent += _measured(f"{'Append' if done else 'Write'} {rows - done:,} rows", command, rows - done) * (
            rows - done
        )
        done = rows
    return spent / done


def _read_back(bench: Bench, location: str | Path) -> None:
    index = json.loads((bench.out / "shardkit.json").read_text())
    rows = np.concatenate(
        [np.load(bench.out / f"__shardkit__/{one['name']}.npy")["row"] for one in index["splits"]["train"]["shards"]]
    )
    rows = rows.astype(np.int64)
    # The append numbers its manifest's rows on from the first run's.
    rows[rows >= index["runs"][1]["first_row"]] -= index["runs"][1]["first_row"]
    for command in "verify", "info":
        _measured(f"`{command}`", [*SHARDKIT, command, location], len(rows))
    seen, started = np.zeros(len(rows), np.int8), time.perf_counter()
    for batch in shardkit.open(location).batches(256):
        assert batch["image"].shape[1:] == (32, 280, 3) and (batch["label"] == label_ids(rows[batch["index"]])).all()
        np.add.at(seen, rows[batch["index"]], 1)
    assert (seen == 1).all()
    print(
        f"- One epoch at {len(rows) / (time.perf_counter() - started):,.0f} samples/s: each row once, ids right",
        flush=True,
    )


def full_size(bench: Bench) -> None:
    print("\nA tenth of the Chinese set\n")
    small = _convert(bench, 0.1)
    print("\nAll of it\n")
    print(f"- Time a row against the tenth: {_convert(bench, 1) / small:.2f}x")
    _read_back(bench, bench.out)
    bench.clear()


def full_size_far(bench: Bench) -> None:
    print("\nA tenth of the Chinese set, from S3, 20 ms away\n")
    with far_store(_chinese(bench, 1)[0].parent):
        _convert(bench, 0.1, "--root", "s3://data")
    with far_store(bench.out):
        _read_back(bench, "s3://data")


def _grown(bench: Bench, title: str, manifest: Path, size: str, *options: str | int) -> None:
    bench.clear()
    commands = [
        [*SHARDKIT, "write", manifest, bench.out, "--labels", "text", "--quiet", *options],
        [*SHARDKIT, "verify", bench.out, "--quiet"],
        [*SHARDKIT, "info", bench.out],
        peer("read_peers", "batches", bench.out, *size.split("x"), 256, 1),
    ]
    cells = []
    for command in commands:
        started = time.perf_counter()
        memory, _ = footprint(command)
        cells.append(f"{time.perf_counter() - started:.1f} s, {memory / 1e6:.0f} MB")
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def growth(bench: Bench) -> None:
    print("\nGrowth\n\n| | `write` | `verify` | `info` | An epoch |\n|---|---|---|---|---|")
    words = bench.corpus("words", bench.rows(300_000))
    paths, pick = [line.split("\t")[0] for line in words.read_text().splitlines()], np.random.default_rng(bench.seed)
    for rows, shards, length, alphabet in [
        (1, 150, 10, 6000),
        (10, 150, 10, 6000),
        (1, 1500, 10, 6000),
        (1, 15_000, 10, 6000),
        (1, 150, 100, 6000),
        (1, 150, 10, 60_000),
    ]:
        labels = (
            np.array(characters(alphabet))[pick.integers(0, alphabet, (len(paths), length))]
            .view(f"U{length}")
            .ravel()
            .tolist()
        )
        (manifest := words.with_name("grown.txt")).write_text(
            "".join(map("{}\t{}\n".format, paths, labels, strict=True)) * rows
        )
        warm(images_of(words))
        title = f"{rows * len(paths):,} rows, {shards:,} shards, labels of {length}, alphabet of {alphabet:,}"
        _grown(bench, title, manifest, "32x100x1", "--shard-size", -(-rows * len(paths) // shards))
    for kind in "photos", "large-photos":
        warm(images_of(manifest := bench.corpus(kind, bench.rows(2000))))
        _grown(bench, f"{bench.rows(2000):,} `{kind}`", manifest, "224x224x3")


SUITES = [full_size, full_size_far, growth]
