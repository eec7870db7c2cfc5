#!/usr/bin/env python3
"""Feed mutated lists, charsets, masks and shards to their parsers. Each must give a result or a clear error, soon.

fuzz.py [--seconds 60] [--seed 0]
"""

import argparse
import gzip
import io
import itertools
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

import shardkit
from shardkit.images.recipe import MaskRule, Recipe
from shardkit.schema import FIELD_TYPES
from shardkit.schema.field import new_column
from shardkit.schema.mask import MaskField
from shardkit.sources.charsets import Charset
from shardkit.sources.kept_columns import KeptColumns
from shardkit.sources.manifest import Manifest
from shardkit.sources.options import DIALECTS, LABELS, Parsing
from shardkit.sources.reading import ManifestReader
from shardkit.sources.sniffing import LabelOptions
from shardkit.storage import connect
from shardkit.tools.scan import SampleKeys, scan

LISTS = [
    'a.jpg\tx y\n["b.jpg", "c.jpg"]\t"0,00"\n',
    "a.jpg 1 2 3\nb.jpg 2\n",
    "./1/2_Word_3.jpg 3\n",
    'Title\nfile_name;text;note\na.jpg;"x\n""y""";\nb.jpg;z\n',
    "filename,words\na.jpg,Hello, world\n",
    'w.png, "12\\" pipe"\n',
    "w.png,Latin,Yes, please\n",
    "# words\nz01-001-00 err 1 2 3 4 5 6 The|river\n",
    "17\t3.000000\ta.jpg\n",
    "1001,|Main St,|\n",
    "/i/a.jpg /m/a.png\n",
    "a.jpg\n",
    '{"file_name": "a.jpg", "text": "x"}\n{"file_name": ["b.jpg"], "text": [1, 2]}\n',
    '[{"image": "a.jpg", "label": 3}, {"image": "b.jpg", "label": null}]',
    '{"metainfo": {}, "data_list": [{"img_path": "a.jpg", "instances": [{"text": "x"}]}, {"img_path": 1}]}',
    '{"a.jpg": "x", "b.jpg": "\\u00e9"}',
    'file,text,n,m\na.jpg,x,1.5e3,"[1, 2]"\nb.jpg,y,NA,a|b\n',
    "file;n;m\na.jpg;1,5;1\nb.jpg;1.200;0\n",
    '{"file": "a.jpg", "text": "x", "n": [0.5, 1], "m": {"k": null}}\n{"file": "b.jpg", "text": "y", "n": true}\n',
]
TYPES = list(FIELD_TYPES)
PIECES = [bytes([one]) for one in b'\n\r\t "\\,;|{}[]:-.0\0\xff'] + [b".jpg", b"null", b"://", b"9" * 30, "字".encode()]
CASE_SECONDS = 10


def mutated(data: bytes, pick: random.Random) -> bytes:
    for _ in range(pick.choice([0, 1, 1, 2, 3, 8])):
        start = pick.randrange(len(data) + 1)
        stop = start + pick.choice([0, 1, 1, 4, 30])
        new = pick.choice([b"", pick.choice(PIECES), pick.choice(PIECES), pick.randbytes(1), data[start:stop] * 2])
        data = data[:start] + new * pick.choice([1] * 200 + [5000]) + data[stop:]
    return data


def parsers(folder: Path) -> dict[str, Callable[[random.Random], object]]:
    file, codes, pictures = folder / "words_gt", folder / "codes", []
    for mode, format in ("P", "PNG"), ("L", "PNG"), ("RGBA", "PNG"), ("RGB", "JPEG"), ("I", "TIFF"), ("P", "GIF"):
        Image.fromarray(np.eye(8, dtype=np.uint8)).convert(mode).save(picture := io.BytesIO(), format)
        pictures.append(picture.getvalue())
    (folder / "a.jpg").write_bytes(pictures[3])
    file.write_text("file,text,n\na.jpg,x,1.5\na.jpg,y,\n")
    for format in "tfrecord", "webdataset":
        shardkit.write(file, folder / format, format=format, keep_columns="n", quiet=True)
    shards = [shard.read_bytes() for shard in sorted(folder.glob("*/train-*"))]

    def manifest(pick: random.Random) -> object:
        def sometimes(*choices: object) -> object:
            return pick.choice(choices) if pick.random() < 0.15 else None

        data = mutated(pick.choice(LISTS).encode(), pick)
        file.write_bytes(mutated(gzip.compress(data), pick) if sometimes(True) else data)
        codes.write_bytes(mutated(b"blank\na\n \n<UNK>\nb\n", pick))
        charset = sometimes(True) and Charset.load(codes, "utf-8", sometimes(0, 1), None)
        parsing = Parsing(
            dialect=sometimes(*DIALECTS),
            labels=sometimes(*LABELS),
            label_column=sometimes(1, 2, "text"),
            lexicon=sometimes(codes),
            kept=KeptColumns.parse(pick.choice([None, None, "all", f"all,n:{pick.choice(TYPES)}"])),
        )
        return [
            (len(block), "".join(block.paths + block.labels).encode())
            for block in ManifestReader(Manifest(file, parsing, None), LabelOptions(charset))
        ]

    def mask(pick: random.Random) -> object:
        text = mutated(b"0=0,#010101=1,2,2,2=2,*=3", pick).decode(errors="replace")
        rule = MaskRule.parse(*pick.choice([(None, None), (1, None), (None, text)]))
        return MaskField().encode(mutated(pick.choice(pictures), pick), Recipe(mask_rule=rule), (8, 8), (4, 4))

    def shard(pick: random.Random) -> object:
        file.write_bytes(mutated(pick.choice(shards), pick))
        return scan(
            connect(folder), file.name, SampleKeys(), pick.choice([{}, {"n": new_column("n", pick.choice(TYPES))}])
        )

    return {"manifest": manifest, "mask": mask, "shard": shard}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    args = parser.parse_args()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    tried, parsed, deadline = Counter[str](), Counter[str](), time.monotonic() + args.seconds
    with tempfile.TemporaryDirectory() as folder:
        known = parsers(Path(folder))
        for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(args.seed)):
            [name] = (pick := random.Random(seed)).choices(list(known), [8, 1, 1])
            tried[name] += 1
            signal.alarm(CASE_SECONDS)
            try:
                with suppress(shardkit.ShardkitError):
                    known[name](pick)
                    parsed[name] += 1
            except BaseException as error:
                error.add_note(f"To repeat this case, give --seed {seed}")
                raise
    print("; ".join(f"{name}: {count:,} cases, {parsed[name]:,} parsed" for name, count in tried.items()))


if __name__ == "__main__":
    main()
