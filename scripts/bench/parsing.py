"""How fast each dialect parses, beside a bare loop of `line.split`, and in how much memory."""

import json
import os
import random
import shutil
import statistics
import string
from collections.abc import Callable
from pathlib import Path

import lmdb

from bench.harness import Bench, peer, run

Row = tuple[int, str, str]
CHARSET = [chr(0x4E00 + number) for number in range(5989)]


def _lines(form: Callable[..., str], header: str = "") -> Callable[[list[Row], Path], None]:
    return lambda rows, file: file.write_text(header + "".join(form(*row) + "\n" for row in rows))


def _mmocr(rows: list[Row], file: Path) -> None:
    entries = [{"instances": [{"text": label}], "img_path": path} for _, path, label in rows]
    file.write_text(json.dumps({"metainfo": {"task_name": "textrecog"}, "data_list": entries}))


def _lmdb(rows: list[Row], folder: Path) -> None:
    with lmdb.open(str(folder), map_size=1 << 32) as database, database.begin(write=True) as transaction:
        for number, _, label in rows:
            transaction.put(b"label-%09d" % (number + 1), label.encode())
        transaction.put(b"num-samples", b"%d" % len(rows))


def _files(names: Callable[..., list[str]]) -> Callable[[list[Row], Path], None]:
    def make(rows: list[Row], folder: Path) -> None:
        for part in range(4):
            (folder / str(part)).mkdir(parents=True)
        for number, _, label in rows:
            if not number % 20_000:
                (original := folder / f".{number}").write_text(label)
            for name in names(f"{folder}/{number % 4}/{number}"):
                os.link(original, name)

    return make


def _ids(number: int) -> str:
    return " ".join(str((number * 7919 + at * 104729) % 5989 + 1) for at in range(10))


# How to save rows, and what a bare loop splits at. With none, the bare loop reads the same rows as a tab list.
DIALECTS = {
    "tab": (_lines("{1}\t{2}".format), "\t"),
    "space": (_lines("{1} {2}".format), " "),
    "mjsynth": (_lines("./{0:04}/3/{0}_{2}_{0}.jpg {0}".format), " "),
    "icdar": (_lines('{1}, "{2}"'.format), ","),
    "mlt": (_lines("{1},Latin,{2}".format), ","),
    "iam": (_lines(lambda n, _, label: f"z01-{n % 1000:03}-00-01 ok 154 408 768 27 51 AT {label}"), " "),
    "mxnet": (_lines(lambda n, path, _: f"{n}\t{n % 1000:f}\t{path}"), "\t"),
    "coco-text": (_lines("{0},{2}".format), ","),
    "masks": (_lines("{1} masks/{0}.png".format), " "),
    "char-ids": (_lines(lambda n, path, _: f"{path} {_ids(n)}"), " "),
    "lexicon": (_lines(lambda n, path, _: f"{path} {n % 5989}"), " "),
    "csv": (_lines("{1},{2}".format, "file_name,text\n"), ","),
    "csv, quoted": (_lines(lambda n, path, a: f"{path},{a}" if n % 9 else f'{path},"{a}, ""b"""', "file,text\n"), ","),
    "jsonl": (_lines(lambda _, path, label: json.dumps({"filename": path, "text": label})), ","),
    "mmocr": (_mmocr, ""),
    "doctr": (lambda rows, file: file.write_text(json.dumps({path: label for _, path, label in rows})), ""),
    "lmdb": (_lmdb, ""),
    "class-folders": (_files(lambda stem: [f"{stem}.jpg"]), "/"),
    "gt-txt": (_files(lambda stem: [f"{stem}.png", f"{stem}.gt.txt"]), "/"),
}


def parse(bench: Bench) -> None:
    pick, folder = random.Random(bench.seed), bench.folder / f"lists-{bench.rows(10**6)}-{bench.seed}"
    words = ("".join(pick.choices(string.ascii_letters, k=pick.randint(2, 14))) for _ in range(bench.rows(10**6)))
    rows = [(number, f"crops/{number // 3000}/{number}.jpg", word) for number, word in enumerate(words)]
    folder.mkdir(parents=True, exist_ok=True)
    (charset := folder / "charset.txt").write_text("\n".join(["blank", *CHARSET]))
    print(
        f"\nParse {len(rows):,} rows\n\n| Dialect | Seconds | Bare loop | Ratio | Bytes a row |\n|---|---|---|---|---|"
    )
    for name in os.environ.get("DIALECTS", ";".join(DIALECTS)).split(";"):
        save, separator = DIALECTS[name]
        if not (file := folder / f"{name} words_gt").exists():
            shutil.rmtree(folder / "new", ignore_errors=True)
            save(rows, folder / "new")
            (folder / "new").rename(file)
        bare = (file, separator) if separator else (folder / "tab words_gt", "\t")
        found = [json.loads(run(peer("parse_probe", name, file, charset, *bare))) for _ in range(bench.repeats)]
        ours, theirs, grown = map(statistics.median, zip(*found, strict=True))
        print(f"| {name} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.1f}x | {grown / len(rows):.0f} |", flush=True)


SUITES = [parse]
