"""What five scalar columns cost, beside the same rows with none."""

import random
from functools import partial
from pathlib import Path

from bench.harness import SHARDKIT, Bench, files_of, footprint, images_of, peer, run, warm
from bench.reading import METHODS
from bench.writing import ours, rate

KEEP = "--keep-columns", "all,writer:class,language:class"
FORMATS = "tfrecord", "webdataset"


def with_columns(manifest: Path, seed: int) -> Path:
    """Return a table of the same rows with a writer, a language, a 64-bit id, a score and a flag."""
    table, pick = manifest.with_name("columns.tsv"), random.Random(seed)
    with manifest.open() as lines, table.open("w") as file:
        file.write("file\ttext\twriter\tlanguage\tpage\tscore\tis_checked\n")
        for line in lines:
            values = f"w{pick.randrange(700):03}", pick.choice(["en", "de", "fr"]), pick.getrandbits(63), pick.random()
            print(line.rstrip("\n"), *values, pick.random() < 0.5, sep="\t", file=file)
    return table


def _peak(bench: Bench, command: list) -> str:
    bench.clear()
    return f"{footprint(command)[0] / 1e6:.0f} MB"


def columns(bench: Bench) -> None:
    kind, rows = bench.crops[0], bench.rows(300_000)
    manifest = bench.corpus(kind, rows)
    sources = {"no columns": [manifest], "five columns": [with_columns(manifest, bench.seed), *KEEP]}
    prepare = partial(warm, images_of(manifest))
    for format in FORMATS:
        commands = {name: ours(bench, *own, "--format", format, "--quiet") for name, own in sources.items()}
        contenders = {name: partial(rate, bench, command, rows, prepare) for name, command in commands.items()}
        bench.race(f"Write {rows:,} `{kind}` as {format}, with columns", "rows/s", contenders)
        print("\nMemory:", " and ".join(_peak(bench, command) for command in commands.values()))

    folders = {name: bench.folder / name.replace(" ", "-") for name in sources}
    for name, (source, *options) in sources.items():
        run([*SHARDKIT, "write", source, folders[name], *options, "--overwrite"])
        warm(files_of(folders[name]))
    for method in *METHODS, "torch_dataset":
        commands = {name: peer("read_peers", method, folder, 32, 100, 1, 256, 1) for name, folder in folders.items()}
        contenders = {name: partial(lambda command: float(run(command)), own) for name, own in commands.items()}
        bench.race(f"`{method}` on {rows:,} `{kind}`, with columns", "samples/s", contenders)
        print("\nMemory:", " and ".join(_peak(bench, command) for command in commands.values()))


SUITES = [columns]
