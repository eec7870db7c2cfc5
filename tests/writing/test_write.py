"""Guarantees 1 to 3 and 7, and what may be written where."""

import json
import os
import shutil

import pytest
from hypothesis import given, settings, strategies as st

import shardkit
from helpers import (
    A_JPEG,
    GOOD_IMAGES,
    contents,
    encoded,
    make_corpus,
    pixels,
    rejects,
    script,
    shard_files,
    tree,
    write,
)
from shardkit.errors import DatasetError, ManifestError, OutputError, TooManyRejects, UsageError
from shardkit.writing import fetch, gather, parts, schedule


def record_sizes(out):
    shards = shardkit.open(out).shards
    return shards.shards, [columns["length"].tolist() for columns in shards.sidecars(range(len(shards.names)))]


@settings(max_examples=40)
@given(
    picks=st.lists(st.integers(-40, 299), min_size=1, max_size=200).map(lambda picks: [*picks, 0]),
    size=st.one_of(st.integers(1, 60), st.integers(1, 60_000).map(lambda size: f"{size}B")),
    format=st.sampled_from(["tfrecord", "webdataset"]),
    shuffle=st.booleans(),
    round_rows=st.integers(3, 100),
    task_rows=st.integers(1, 30),
)
def test_counts_sizes_and_bytes_are_exact(
    corpus, tmp_path_factory, picks, size, format, shuffle, round_rows, task_rows
):
    folder = tmp_path_factory.mktemp("exact")
    rows = [corpus.rows[pick] if pick >= 0 else (f"gone{pick}.jpg", "x") for pick in picks]
    manifest = corpus.listing(folder / "m.txt", rows)
    options = {
        "root": corpus.root,
        "shard_size": size,
        "format": format,
        "shuffle": shuffle,
        "max_bad": "100%",
        "labels": "text",
    }
    report = write(manifest, folder / "a", **options)

    bad = [row for row, pick in enumerate(picks) if pick < 0]
    assert (report.rows, report.written, report.rejected) == (len(rows), len(rows) - len(bad), len(bad))
    assert contents(folder / "a") == [row for row, pick in zip(rows, picks, strict=True) if pick >= 0]
    assert not bad or [(one["line"], one["path"]) for one in rejects(folder / "a")] == [
        (row + 1, rows[row][0]) for row in bad
    ]
    stored = [sample.row for sample in shardkit.open(folder / "a")]
    assert shuffle or stored == sorted(stored)

    shards, lengths = record_sizes(folder / "a")
    assert [shard.size for shard in shards] == [(folder / "a" / shard.name).stat().st_size for shard in shards]
    if isinstance(size, int):
        assert [shard.count for shard in shards[:-1]] == [size] * (len(shards) - 1)
        assert 0 < shards[-1].count <= size
    else:
        assert all(shard.size <= int(size[:-1]) or shard.count == 1 for shard in shards)
        assert all(shard.size + after[0] > int(size[:-1]) for shard, after in zip(shards, lengths[1:], strict=False))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "ROUND_ROWS", round_rows)
        patch.setattr(schedule, "TASK_ROWS", task_rows)
        patch.setattr(gather, "_SLICE_ROWS", 7)
        patch.setattr(gather, "_TASK_SHARDS", 2)
        patch.setattr(fetch, "_BLOCK_BYTES", 2000)
        patch.setattr(parts, "_SECTION_BYTES", 5000)
        patch.setattr(gather, "_DISK_WINDOW_BYTES", 6000)
        write(manifest, folder / "b", **options)
    assert tree(folder / "b") == tree(folder / "a")
    shutil.rmtree(folder)


@settings(max_examples=3)
@given(st.integers(2, 4), st.integers(0, 99), st.sampled_from(["tfrecord", "webdataset"]))
def test_any_worker_count_gives_the_same_bytes(corpus, tmp_path_factory, workers, seed, format):
    folder = tmp_path_factory.mktemp("workers")
    manifest = corpus.listing(folder / "m.txt", [*corpus.rows, ("gone.jpg", "x")])
    for count in 1, workers:
        write(
            manifest, folder / str(count), root=corpus.root, workers=count, seed=seed, format=format, shard_size="50KB"
        )
    assert tree(folder / "1") == tree(folder / str(workers))


def test_the_shuffle_is_global_seeded_and_pinned(corpus, tmp_path):
    orders = []
    for seed in 0, 1:
        write(corpus.manifest, tmp_path / str(seed), seed=seed, shard_size=50)
        orders.append([sample.row for sample in shardkit.open(tmp_path / str(seed))])
    assert orders[0][:6] == [144, 218, 31, 239, 282, 195] != orders[1][:6]
    assert {row // 50 for row in orders[0][:50]} == set(range(6))


def test_only_shards_and_the_index_are_left(corpus, out):
    write(corpus.manifest, out, shard_size=200)
    shards = ["train-00000.tfrecord", "train-00001.tfrecord"]
    assert sorted(os.listdir(out)) == ["__shardkit__", "shardkit.json", *shards]
    assert sorted(os.listdir(out / "__shardkit__")) == [f"{name}.npy" for name in shards]


def test_each_reject_is_listed_with_its_reason(tmp_path, out):
    corpus = make_corpus(tmp_path, 20)
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "cut.jpg").write_bytes(corpus.image(0)[:-40])
    os.mkfifo(tmp_path / "pipe.jpg")
    with open(tmp_path / "big.jpg", "wb") as big:
        big.truncate(256_000_001)
    bad = {
        "gone.jpg": "missing",
        "empty.jpg": "empty",
        "cut.jpg": "truncated",
        "d0": "not_a_file",
        "pipe.jpg": "not_a_file",
    }
    bad |= {"big.jpg": "file_too_large", "manifest.txt": "not_an_image"}
    corpus.listing(corpus.manifest, corpus.rows + [(path, "x") for path in bad])
    report = write(corpus.manifest, out)
    assert [(one["manifest"], one["line"], one["path"], one["reason"]) for one in rejects(out)] == [
        (str(corpus.manifest), line, *pair) for line, pair in enumerate(bad.items(), 21)
    ]
    assert contents(out) == corpus.rows
    assert "line 23: 'cut.jpg': the image is cut short" in str(report)


@pytest.mark.parametrize(
    ("rows", "max_bad", "tolerated"), [(8, None, 4), (300, None, 10), (2000, None, 20), (300, 0, 0), (300, "20%", 60)]
)
def test_the_limit_on_rejects(corpus, tmp_path, rows, max_bad, tolerated):
    def attempt(bad):
        listed = [("lost/a.jpg", "x")] * bad + [corpus.rows[0]] * (rows - bad)
        return write(corpus.listing(tmp_path / "m.txt", listed), tmp_path / str(bad), root=corpus.root, max_bad=max_bad)

    assert attempt(tolerated).rejected == tolerated
    with pytest.raises(TooManyRejects, match=r"(?s)no such file.*all under 'lost'.*--max-bad"):
        attempt(tolerated + 1)


def test_a_wrong_root_fails_at_once_and_leaves_nothing(corpus, tmp_path, out):
    with pytest.raises(TooManyRejects, match=r"(?s)m.txt, line \d+: 'd0/.*no such file.*--root"):
        write(corpus.repeated(tmp_path / "m.txt", 5000), out)
    assert not tree(out)


def test_absolute_repeated_and_windows_paths_are_kept_as_spelled(corpus, tmp_path, out):
    rows = [(str(corpus.root / "d0/0.jpg"), "a"), ("d0\\0.jpg", "b"), ("./d0/0.jpg", "c"), ("./d0/0.jpg", "c")]
    write(corpus.listing(tmp_path / "m.txt", rows), out, root=corpus.root)
    assert contents(out) == rows
    assert {sample.image for sample in shardkit.open(out)} == {corpus.image(0)}


def test_splits_share_row_numbers_and_one_alphabet(corpus, tmp_path, out):
    for split, label in ("train", "cb"), ("val", "zab"):
        write(corpus.listing(tmp_path / "m.txt", [("d0/0.jpg", label)] * 2), out, root=corpus.root, split=split)
    assert shardkit.open(out).alphabet.characters == "bcaz"
    assert sorted(sample.row for sample in shardkit.open(out, "val")) == [2, 3]
    with pytest.raises(OutputError, match="labelled with text"):
        write(tmp_path / "m.txt", out, root=corpus.root, split="test", labels="class")


def test_several_manifests_each_have_their_root(tmp_path, out):
    first, second = make_corpus(tmp_path / "a", 5), make_corpus(tmp_path / "b", 30, seed=1)
    write([first.manifest, second.manifest], out)
    images = [sample.image for sample in sorted(shardkit.open(out), key=lambda sample: sample.row)]
    assert images == [*map(first.image, range(5)), *map(second.image, range(30))]


def test_class_ids_are_never_renumbered(corpus, tmp_path, out):
    write(
        corpus.listing(tmp_path / "m.txt", [("d0/0.jpg", 77), ("d0/1.jpg", 1)]), out, root=corpus.root, labels="class"
    )
    assert contents(out) == [("d0/0.jpg", 77), ("d0/1.jpg", 1)]
    corpus.listing(tmp_path / "m.txt", [("d0/0.jpg", label) for label in (1, 2, 3, -1)])
    with pytest.raises(ManifestError, match="'-1'"):
        write(tmp_path / "m.txt", tmp_path / "other", root=corpus.root, labels="class")


def test_repeating_a_run_changes_nothing_and_another_is_refused(corpus, out):
    write(corpus.manifest, out)
    before = tree(out), (out / "shardkit.json").stat().st_mtime_ns
    again = write(corpus.manifest, out, workers=2, max_bad=5)
    assert again.unchanged
    assert "--overwrite" in str(again)
    with pytest.raises(OutputError, match="--overwrite"):
        write(corpus.manifest, out, seed=1)
    assert (tree(out), (out / "shardkit.json").stat().st_mtime_ns) == before
    os.truncate(out / "train-00000.tfrecord", 100)
    with pytest.raises(OutputError, match="wrong size"):
        write(corpus.manifest, out)
    (out / "train-00000.tfrecord").unlink()
    with pytest.raises(OutputError, match=r"train-00000\.tfrecord is missing"):
        write(corpus.manifest, out)


def test_overwrite_replaces_one_split_and_spares_other_files(corpus, tmp_path, out):
    write(corpus.listing(tmp_path / "m.txt", [*corpus.rows, ("gone.jpg", "x")]), out, root=corpus.root, shard_size=40)
    write(corpus.manifest, out, split="val")
    (out / "notes.txt").write_text("mine")
    write(corpus.manifest, out, format="webdataset", overwrite=True)
    shards = ["train-00000.tar", "val-00000.tfrecord"]
    assert set(tree(out)) == {"notes.txt", "shardkit.json", *shards, *(f"__shardkit__/{name}.npy" for name in shards)}
    assert contents(out) == contents(out, "val") == corpus.rows


def test_other_peoples_files_are_never_replaced(corpus, out):
    out.mkdir()
    (out / "train-00000.tfrecord").write_text("theirs")
    with pytest.raises(OutputError, match="holds other files"):
        write(corpus.manifest, out)
    with pytest.raises(OutputError, match="not written by shardkit"):
        write(corpus.manifest, out, overwrite=True)
    assert tree(out) == {"train-00000.tfrecord": b"theirs"}


def test_a_doctored_index_removes_nothing_outside(corpus, tmp_path, out):
    write(corpus.manifest, out)
    index = json.loads((out / "shardkit.json").read_text())
    (tmp_path / "keep").touch()
    (out / "shardkit.json").write_text(json.dumps(index | {"swap": {"splits": ["train"], "remove": ["../keep"]}}))
    with pytest.raises(OutputError, match="damaged"):
        write(corpus.manifest, out, overwrite=True)
    index["splits"]["train"]["shards"][0]["name"] = "../keep"
    (out / "shardkit.json").write_text(json.dumps(index))
    with pytest.raises(DatasetError, match="damaged"):
        write(corpus.manifest, out, overwrite=True)
    assert (tmp_path / "keep").exists()


@pytest.mark.parametrize(
    "option",
    [
        {"shard_size": "12 apples"},
        {"shard_size": 0},
        {"format": "zip"},
        {"split": "../x"},
        {"workers": 0},
        {"max_bad": "200%"},
        {"encoding": "rot13"},
        {"resize": "0x5"},
        {"seed": -1},
    ],
    ids=str,
)
def test_wrong_options_are_named(corpus, out, option):
    with pytest.raises(UsageError, match=next(iter(option)).replace("_", "-")):
        write(corpus.manifest, out, **option)
    assert not out.exists()


def test_a_script_needs_no_guard_and_loads_no_framework(corpus, tmp_path, out):
    text = """
import sys, psutil, shardkit
print(shardkit.write(sys.argv[1], sys.argv[2], workers=2).written)
print({"tensorflow", "torch", "keras"} & set(sys.modules))
print(psutil.Process().children())
"""
    assert script(tmp_path, text, corpus.manifest, out).stdout.split() == ["300", "set()", "[]"]
    assert len(shard_files(out)) == 2


def test_class_labels_as_floats_or_as_names(corpus, tmp_path):
    def labels(out, given, **options):
        manifest = corpus.listing(tmp_path / "m.txt", [("d0/0.jpg", label) for label in given])
        write(manifest, tmp_path / out, root=corpus.root, **{"labels": "class"} | options)
        return [label for _, label in contents(tmp_path / out, options.get("split"))]

    assert labels("floats", ["2.0", "10.0", "0.000"]) == [2, 10, 0]
    for unclear in "012A", ["1.5", "2.5"], ["1 2", "3 4"]:
        with pytest.raises(ManifestError, match="--labels class-names"):
            labels("names", unclear)
    assert labels("names", "A521", labels="class-names") == [3, 2, 1, 0]
    assert labels("names", "51", split="val") == [2, 0]


def test_adding_overwrite_reads_an_unfinished_runs_images_again(tmp_path, out):
    corpus = make_corpus(tmp_path / "images", 40)
    corpus.listing(corpus.manifest, [*corpus.rows, ("gone.jpg", "x")])
    with pytest.raises(TooManyRejects):
        write(corpus.manifest, out, max_bad=0, shuffle=False)
    (corpus.root / "d0/0.jpg").write_bytes(corpus.image(1))
    write(corpus.manifest, out, shuffle=False, overwrite=True)
    assert shardkit.open(out)[0].image == corpus.image(1)


def test_a_truncated_jpeg_is_caught_with_its_path_and_line(write_images, out):
    report = write_images(GOOD_IMAGES | {"cut.jpg": A_JPEG[: len(A_JPEG) * 3 // 4]})
    assert [(one["path"], one["line"], one["reason"]) for one in rejects(out)] == [("cut.jpg", 7, "truncated")]
    assert "m.txt, line 7: 'cut.jpg'" in str(report)


def test_a_corrupt_image_leaves_no_shard_short(write_images, out):
    report = write_images({"bad.jpg": A_JPEG[:300] + bytes(900)} | GOOD_IMAGES, shard_size=3, shuffle=False)
    assert (report.rows, report.written, report.rejected) == (7, 6, 1)
    assert [shard.count for shard in shardkit.open(out).shards.shards] == [3, 3]


def test_empty_and_broken_files_have_their_own_reasons(write_images):
    assert write_images(GOOD_IMAGES | {"0.jpg": b"", "1.png": encoded(pixels(1), "PNG")[:70]}).reasons == {
        "empty": 1,
        "truncated": 1,
    }
