"""States and orders of release 0.1.0.

first_release.zip holds a dataset and what that release made of it. Running this file with that release on the path
wrote it.
"""

import json
import shutil
import tempfile
import zipfile
from itertools import islice
from pathlib import Path

import fsspec
import pytest

import shardkit
from helpers import make_corpus, tree, write
from shardkit.errors import UsageError

ARCHIVE = Path(__file__).with_name("first_release.zip")
BUCKET = "memory://first-release"


def opened(place, **options):
    return [shardkit.open(place, split, **options) for split in ("train", "trainval")]


# Each takes the dataset's folder. The first ones have the same order as ever.
UNCHANGED = {
    "plain": lambda at: opened(at)[0].batches(7, size=(8, 8)),
    "by width": lambda at: opened(at)[0].batches(7, size=(8, None), max_width=20, seed=3),
    "in order": lambda at: opened(at)[0].batches(7, size=(8, 8), shuffle=False, drop_remainder=True),
    "a bucket": lambda at: opened(BUCKET)[0].batches(4, size=(8, 8)),
    "two ranks": lambda at: opened(at)[0].batches(3, size=(8, 8), rank=1, world_size=2),
    "a mix": lambda at: shardkit.mix(opened(at)).batches(7, size=(8, 8)),
    "whole shares": lambda at: shardkit.mix(opened(at), [0.7, 0.3], samples_per_epoch=50).batches(7, size=(8, 8)),
}
MENDED = {
    "trainval": lambda at: opened(at)[1].batches(7, size=(8, 8)),
    "unshuffled shards": lambda at: opened(BUCKET)[1].batches(4, size=(8, 8), shuffle=True),
    "fractions": lambda at: shardkit.mix(opened(at), [1, 2], samples_per_epoch=50).batches(7, size=(8, 8)),
    "a filter": lambda at: shardkit.mix(opened(at)).batches(7, size=(8, 8), max_label_length=3),
}
STRIPPED = {"stripped": lambda at: opened(at, alphabet="abc", unknown="strip")[0].batches(7, size=(8, 8))}


def indices(batches):
    return [batch["index"].tolist() for batch in batches]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, memory = tmp_path_factory.mktemp("first"), fsspec.filesystem("memory")
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(folder)
    memory.pipe({f"{BUCKET}/{name}": data for name, data in tree(folder).items()})
    yield folder
    memory.rm(BUCKET, recursive=True)


def recorded(folder, case):
    return json.loads((folder / "recorded.json").read_text())[case]


@pytest.mark.parametrize("case", UNCHANGED)
def test_unbroken_epochs_keep_their_order(folder, case):
    loader = UNCHANGED[case](folder)
    assert [indices(loader) for _ in range(3)] == recorded(folder, case)["epochs"]


@pytest.mark.parametrize("case", UNCHANGED | MENDED)
def test_a_state_finishes_its_epoch_exactly_and_then_has_the_order_of_today(folder, case):
    build, old = (UNCHANGED | MENDED)[case], recorded(folder, case)
    loader, again, today = build(folder), build(folder), build(folder)
    loader.load_state_dict(old["state"])
    first = indices(islice(loader, 1))
    again.load_state_dict(loader.state_dict())
    assert first + indices(again) == old["epochs"][1][2:]
    today.set_epoch(2)
    assert indices(again) == indices(today)
    assert again.state_dict() == today.state_dict()


@pytest.mark.parametrize("case", MENDED)
def test_the_mended_orders_differ(folder, case):
    loader = MENDED[case](folder)
    assert [indices(loader) for _ in range(3)] != recorded(folder, case)["epochs"]


def test_a_state_that_counted_empty_labels_loads_with_a_warning(folder, caplog):
    loader = STRIPPED["stripped"](folder)
    loader.load_state_dict(recorded(folder, "stripped")["state"])
    assert "stripped to nothing" in caplog.text
    assert len(list(loader)) == len(loader) - 2


def test_other_options_still_refuse_an_old_state(folder):
    with pytest.raises(UsageError, match="shuffle"):
        opened(folder)[1].batches(7, size=(8, 8), shuffle=True).load_state_dict(recorded(folder, "trainval")["state"])


def record(folder):
    corpus = make_corpus(folder / "corpus", 100)
    memory, out, cases = fsspec.filesystem("memory"), folder / "out", {}
    memory.pipe({f"memory://corpus/{name}": data for name, data in tree(corpus.root).items()})
    for split, rows in ("train", corpus.rows[:60]), ("trainval", corpus.rows[60:]):
        memory.pipe(f"memory://corpus/{split}.txt", corpus.listing(folder / "list.txt", rows).read_bytes())
        write(f"memory://corpus/{split}.txt", out, split=split, shuffle=split == "train", resize=4, channels=1)
    memory.pipe({f"{BUCKET}/{name}": data for name, data in tree(out).items()})
    for case, build in (UNCHANGED | MENDED | STRIPPED).items():
        loader = build(out)
        epochs = [indices(loader) for _ in range(3)]
        loader.set_epoch(1)
        indices(islice(loader, 2))
        cases[case] = {"epochs": epochs, "state": loader.state_dict()}
    (out / "recorded.json").write_text(json.dumps(cases))
    shutil.make_archive(ARCHIVE.with_suffix(""), "zip", out)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
