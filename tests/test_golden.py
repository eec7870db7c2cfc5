"""Every byte that is written, and every batch that is loaded, is as it was when golden/digests.json was recorded.

A change that means to alter them records them anew with `python tests/test_golden.py`.
"""

import hashlib
import json
import tempfile
import zipfile
from dataclasses import asdict
from pathlib import Path

import fsspec
import numpy as np
import pytest

import shardkit
from helpers import tree, write

GOLDEN = Path(__file__).parent / "golden"
# The index names a run's root, so the inputs have an address that is the same on every machine.
HOME = "memory://golden"
LABELS = {"text": "text", "ids": "class", "names": "class", "mask": "mask"}
CASES = [f"{kind}-{format}" for kind in LABELS for format in ("tfrecord", "webdataset")]


def flip(sample, rng):
    if rng.random() < 0.5:
        sample |= {name: sample[name][:, ::-1] for name in ("image", "mask") if name in sample}
    return sample


LOADERS = {
    "fixed size": {"size": (12, 24), "channels": 1, "epoch": 1},
    "free width": {"size": (8, None), "channels": 3, "seed": 5},
    "blocks, rank 1 of 2": {"size": (16, 16), "shuffle": "blocks", "rank": 1, "world_size": 2},
    "in order, resumed": {"size": (16, 16), "shuffle": False, "start_step": 2, "drop_remainder": True},
    "transform": {"size": (12, None), "max_width": 20, "transform": flip},
}


def digest(value):
    if not isinstance(value, bytes):
        value = json.dumps(value, default=repr).encode()
    return hashlib.sha256(value).hexdigest()[:16]


def files_of(folder):
    return {name: digest(data) for name, data in sorted(tree(folder).items())}


def epoch_of(loader):
    batches = list(loader)
    fields = {
        name: digest([(str(batch[name].dtype), np.asarray(batch[name]).tolist()) for batch in batches])
        for name in batches[0]
    }
    order = " ".join(",".join(map(str, batch["index"])) for batch in batches)
    return {"order": order, "state": digest(loader.state_dict()), **fields}


def observe(case, folder):
    kind, format = case.split("-")
    memory, seen, out = fsspec.filesystem("memory"), {}, folder / "out"
    with zipfile.ZipFile(GOLDEN / "inputs.zip") as inputs:
        memory.pipe({f"{HOME}/{name}": inputs.read(name) for name in inputs.namelist()})

    write(f"{HOME}/{kind}.txt", out, labels=LABELS[kind], format=format, shard_size=16, holdout="val=20%")
    write(f"{HOME}/{kind}-grown.csv", out, labels=LABELS[kind], append=True)
    shardkit.index(out)
    seen["written, added to and indexed"] = files_of(out)

    memory.pipe({f"{HOME}/{case}/{name}": data for name, data in tree(out).items()})
    write(f"{HOME}/{case}", folder / "raw", resize="12x24", channels=1, store="raw", shard_size="12KB", seed=3)
    seen["copied as raw pixels"] = files_of(folder / "raw")

    memory.pipe({f"{HOME}/{case}-theirs/{file.name}": file.read_bytes() for file in out.glob("*-0*")})
    label_key = "image/class/text" if case == "names-tfrecord" else None
    shardkit.index(f"{HOME}/{case}-theirs", label_key=label_key, labels=LABELS[kind], quiet=True)
    adopted = memory.cat(memory.find(f"{HOME}/{case}-theirs"))
    seen["adopted"] = digest([digest(data) for _, data in sorted(adopted.items())])

    data, raw = shardkit.open(out), shardkit.open(folder / "raw")
    seen["samples"] = digest([asdict(sample) for sample in data])
    seen["info"] = digest(asdict(shardkit.info(f"{HOME}/{case}")))
    fill = {"mask_fill": 0} if kind == "mask" else {}
    for name, options in LOADERS.items():
        seen[name] = epoch_of(data.batches(4, **options, **fill))
    seen["raw"] = epoch_of(raw.batches(4))
    seen["mix"] = epoch_of(shardkit.mix([data, raw], [1, 2], samples_per_epoch=30).batches(4, size=(12, 24)))
    if kind == "text":
        write(f"{HOME}/text.txt", folder / "charset", format=format, charset=f"{HOME}/charset.txt")
        seen["with a charset"] = files_of(folder / "charset")
        folded = shardkit.open(out, alphabet="abcde01", fold_case=True, unknown="strip")
        seen["folded"] = epoch_of(folded.batches(4, size=(8, None), time_steps=4, max_label_length=5))
    memory.rm(HOME, recursive=True)
    return seen


@pytest.mark.parametrize("case", CASES)
def test_files_orders_and_pixels_are_as_recorded(case, tmp_path):
    assert observe(case, tmp_path) == json.loads((GOLDEN / "digests.json").read_text())[case]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        recorded = {case: observe(case, Path(scratch, case)) for case in CASES}
    (GOLDEN / "digests.json").write_text(json.dumps(recorded, indent=1) + "\n")
