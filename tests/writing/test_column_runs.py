"""Columns through appends, further splits, copies and relabelling; and holdouts by group."""

import json
import shutil

import pytest

import shardkit
from helpers import contents, crashing, lay, pixels, rejects, run, shard_files, write
from shardkit.errors import ManifestError, OutputError, UsageError


@pytest.fixture
def put(corpus, tmp_path, out):
    """Writes some of the corpus's rows as a table. A column is a function of the row's number."""

    def put(numbers, columns, to=out, name="m.csv", root=corpus.root, **options):
        lines = [["file", "text", *columns]]
        lines += [[corpus.rows[at][0], f"w{at}", *(str(own(at)) for own in columns.values())] for at in numbers]
        manifest = lay(tmp_path, {name: "".join(",".join(line) + "\n" for line in lines)}) / name
        return write(manifest, to, root=root, **options)

    return put


def column(location, name, split="train"):
    return [sample.columns[name] for sample in sorted(shardkit.open(location, split), key=lambda sample: sample.row)]


USUAL = {"writer": lambda at: f"{at % 15:03}", "score": lambda at: at / 4}


def test_an_append_keeps_the_columns_their_types_and_their_ids(put, out):
    put(range(2), {"code": "00{}".format, "kind": ["b", "c"].__getitem__}, keep_columns="code,kind:class")
    put([2], {"KIND": lambda at: "a", "other": str, "code": lambda at: 12}, append=True)
    put([3], {"kind": lambda at: "b", "code": lambda at: 5}, split="val")
    assert (column(out, "code"), column(out, "code", "val")) == (["000", "001", "12"], ["5"])
    assert shardkit.open(out).classes_of("kind") == ["b", "c", "a"]
    assert shardkit.verify(out, quiet=True).ok


@pytest.mark.parametrize(
    ("columns", "keep", "difference"),
    [
        ({"writer": str}, None, "has no column 'score'"),
        (USUAL, "writer", r"only the dataset has 'score' \(float\)"),
        (USUAL | {"page": str}, "all", r"only this run has 'page' \(int\)"),
        (USUAL, "writer,score:text", r"dataset has 'score' \(float\), and only this run has 'score' \(text\)"),
    ],
)
def test_an_append_with_other_columns_names_the_difference(put, out, columns, keep, difference):
    put(range(5), USUAL, keep_columns="all")
    before = shard_files(out)
    with pytest.raises((ManifestError, OutputError), match=difference):
        put(range(5, 9), columns, keep_columns=keep, append=True)
    assert shard_files(out) == before


def test_an_append_compares_values_and_not_their_spellings(put, corpus, tmp_path, out):
    put(range(5), USUAL, keep_columns="all")
    respelled = USUAL | {"score": lambda at: f"{at / 4:.3f}"}
    assert put(range(6), respelled, append=True).written == 1
    assert put(range(7), respelled, append=True, root=shutil.copytree(corpus.root, tmp_path / "moved")).written == 1
    with pytest.raises(OutputError, match=r"stored as '0\.25' in the column 'score', and here it is '9'"):
        put([1], USUAL | {"score": lambda at: 9}, append=True)
    assert put([7, 8, 9], USUAL | {"score": lambda at: "high" if at == 8 else at}, append=True).reasons == {
        "bad_value": 1
    }


def test_scores_are_stored_by_path_and_later_rows_lack_them(put, corpus, tmp_path, out):
    put(range(4), USUAL, keep_columns="writer")
    scores = [f"{corpus.rows[at][0]},guess{at},{loss}\n" for at, loss in ((1, 2), (3, 0.5))]
    lay(tmp_path, {"scores.csv": "".join(["path,prediction,loss\n", *scores])})
    write(out, out, relabel=tmp_path / "scores.csv", keep_columns="loss", overwrite=True)
    assert [label for _, label in contents(out)] == ["w0", "w1", "w2", "w3"]
    assert (column(out, "loss"), column(out, "writer")[3]) == ([None, 2.0, None, 0.5], "003")
    record = {"path": corpus.rows[0][0], "label": "new", "Writer": "12", "note": "7"}
    lay(tmp_path, {"fixes.jsonl": json.dumps(record)})
    write(out, out, relabel=tmp_path / "fixes.jsonl", keep_columns="all", label_column="label", overwrite=True)
    assert shardkit.open(out).columns == {"writer": "text", "loss": "float", "note": "text"}
    assert (contents(out)[0][1], column(out, "writer")[:2], column(out, "note")[:2]) == (
        "new",
        ["12", "001"],
        ["7", None],
    )

    lay(tmp_path, {"scores.csv": f"path,loss\n{corpus.rows[0][0]},high\n"})
    with pytest.raises(ManifestError, match="line 2: the column 'loss' has 'high'"):
        write(out, out, relabel=tmp_path / "scores.csv", keep_columns="loss", overwrite=True)
    with pytest.raises(ManifestError, match="--allow-missing-columns"):
        put(range(1, 6), USUAL, append=True)
    assert put(range(1, 6), USUAL, append=True, allow_missing_columns=True).written == 2
    assert column(out, "loss") == [None, 2.0, None, 0.5, None, None]


@pytest.mark.parametrize(
    ("heading", "options"),
    [
        ("prediction", {}),
        ("Writer", {}),
        ("category", {"keep_columns": "all"}),
        ("loss", {"labels": "float", "label_column": "loss"}),
    ],
)
def test_no_guess_replaces_the_labels(put, corpus, tmp_path, out, heading, options):
    put(range(2), USUAL, keep_columns="writer")
    fixes = lay(tmp_path, {"f.csv": f"path,{heading}\n{corpus.rows[0][0]},1.5\n"}) / "f.csv"
    with pytest.raises((ManifestError, UsageError), match=f"beside them, give --keep-columns (all,)?{heading}"):
        write(out, out, relabel=fixes, overwrite=True, **options)
    code, printed = run("write", out, out, "--relabel", fixes, "--keep-columns", heading, "--overwrite")
    assert (code, [label for _, label in contents(out)]) == (0, ["w0", "w1"]) and "empty label" not in printed


def test_an_append_compares_each_manifest_by_the_columns_that_it_has(put, corpus, tmp_path, out):
    put(range(2), {"score": str}, keep_columns="score")
    records = "\n".join(json.dumps({"file": corpus.rows[at][0], "text": f"w{at}"}) for at in range(3))
    lay(tmp_path, {"lacks.jsonl": records, "other.csv": f"file,text,score\n{corpus.rows[1][0]},w1,2\n"})
    options = {"root": corpus.root, "append": True, "allow_missing_columns": True}
    with pytest.raises(OutputError, match=r"stored as '1' in the column 'score'.*FILE --keep-columns score"):
        write([tmp_path / "lacks.jsonl", tmp_path / "other.csv"], out, **options)
    assert write(tmp_path / "lacks.jsonl", out, **options).written == 1
    assert column(out, "score") == [0, 1, None]


def test_a_copy_keeps_drops_or_converts_columns(put, tmp_path, out):
    put(range(3), USUAL, keep_columns="all")
    for keep, columns in {
        None: {"writer": "text", "score": "float"},
        "score": {"score": "float"},
        "none": {},
        "all,writer:class": {"writer": "class", "score": "float"},
    }.items():
        assert write(out, tmp_path / f"copy-{keep}", keep_columns=keep).columns == columns
    assert column(tmp_path / "copy-all,writer:class", "writer") == ["000", "001", "002"]
    with pytest.raises(ManifestError, match=r"would be lost: the column 'score' has '0\.\d+'"):
        write(out, tmp_path / "refused", keep_columns="score:int")
    with pytest.raises(UsageError, match="cannot become image"):
        write(out, tmp_path / "refused", keep_columns="writer:image")


def test_several_sources_agree_on_their_columns(put, corpus, tmp_path, out):
    put([0], {"x": lambda at: 1}, to=tmp_path / "ints", name="a.csv", keep_columns="x")
    put([1], {"x": lambda at: 0.5, "y": str}, to=tmp_path / "floats", name="b.csv", keep_columns="x")
    lists, datasets = [tmp_path / "a.csv", tmp_path / "b.csv"], [tmp_path / "ints", tmp_path / "floats"]
    with pytest.raises(ManifestError, match=r"a\.csv has no column 'y'"):
        write(lists, out, root=corpus.root, keep_columns="all")
    write(lists, out, root=corpus.root, keep_columns="all", allow_missing_columns=True)
    assert repr((column(out, "x"), column(out, "y"))) == repr(([1.0, 0.5], [None, 1]))
    with pytest.raises(UsageError, match=r"'x' holds float in .* and int in another"):
        write(datasets, tmp_path / "merged")
    write(datasets, tmp_path / "merged", keep_columns="all,x:float")
    assert column(tmp_path / "merged", "x") == [1.0, 0.5]


def test_a_killed_write_ends_in_the_same_bytes_on_any_workers(put, tmp_path, out):
    options = {"keep_columns": "all", "shard_size": 20}
    put(range(100), USUAL, to=tmp_path / "whole", workers=2, **options)
    crashing(25, lambda: put(range(100), USUAL, workers=1, **options))
    assert put(range(100), USUAL, **options).resumed
    assert shard_files(out) == shard_files(tmp_path / "whole")
    with pytest.raises(OutputError, match="already has a split"):
        put(range(100), USUAL, keep_columns="all,writer:class", shard_size=20)


def writers(location):
    return {split: set(column(location, "writer", split)) for split in shardkit.info(location).splits}


def are_apart(sides):
    return sum(map(len, sides.values())) == len(set.union(*sides.values()))


def test_a_group_stays_on_one_side_through_appends_and_copies(put, tmp_path, out):
    put(range(60), USUAL, holdout="val=30%", holdout_by="writer")
    first = writers(out)
    assert are_apart(first) and sum(map(len, first.values())) == 15
    put(range(200), USUAL, to=tmp_path / "whole", holdout="val=30%", holdout_by="Writer", keep_columns="writer")
    assert writers(tmp_path / "whole") == first
    write(out, tmp_path / "copy", keep_columns="none")
    for location in out, tmp_path / "copy":
        assert put(range(90), USUAL, to=location, append=True).written == 30
        assert put(range(120), USUAL, to=location, append=True, holdout="val=90%").written == 30
        assert writers(location) == first
    put(range(120, 300), {"writer": lambda at: f"{at % 60:03}"}, append=True, holdout="test=5%")
    assert are_apart(writers(out)) and writers(out)["val"] > first["val"]


def test_stored_groups_win_over_a_new_holdout_and_missing_values_stay_in_train(put, out):
    put(range(15), USUAL, keep_columns="writer")
    wider = {"writer": lambda at: f"{at % 40:03}" if at % 7 else ""}
    put(range(15, 300), wider, append=True, holdout="val=50%", holdout_by="writer")
    sides = writers(out)
    assert are_apart(sides) and None in sides["train"] and min(sides["val"]) >= "015"


def test_what_would_part_a_group_is_refused(put, corpus, tmp_path, out):
    put(range(60), USUAL, holdout="val=30%", holdout_by="writer", keep_columns="all")
    before, fixes = writers(out), lay(tmp_path, {"f.csv": f"path,writer\n{corpus.rows[0][0]},001\n"}) / "f.csv"
    with pytest.raises(UsageError, match="would replace 'train' alone"):
        put(range(90), USUAL, keep_columns="all", overwrite=True)
    with pytest.raises(UsageError, match="held out by writer"):
        put(range(90), USUAL, append=True, holdout_by="score")
    with pytest.raises(ManifestError, match="--ignore-splits"):
        write(out, out, relabel=fixes, keep_columns="writer", overwrite=True)
    assert writers(out) == before
    anew = {"ignore_splits": True, "holdout": "val=30%", "holdout_by": "writer"}
    write(out, tmp_path / "anew", relabel=fixes, keep_columns="writer", **anew)
    assert writers(tmp_path / "anew") == before
    with pytest.raises(UsageError, match="Give that too"):
        put(range(60), USUAL, to=tmp_path / "refused", holdout_by="writer")
    with pytest.raises(UsageError, match="no value of the column 'writer' was drawn"):
        put(range(60), {"writer": lambda at: "ada"}, to=tmp_path / "refused", holdout="val=30%", holdout_by="writer")


def test_no_later_run_puts_a_group_on_two_sides(put, tmp_path, out):
    columns = {"writer": lambda at: f"{at % 10:0{1 + at // 10 % 2}}"}  # 1 and 01 are two writers
    put(range(60), columns, holdout="val=40%", holdout_by="writer")
    put(range(60, 90), columns, to=tmp_path / "other", keep_columns="writer")
    before = shard_files(out)
    with pytest.raises(UsageError, match="would replace 'val' alone"):
        put(range(60, 90), columns, split="val", keep_columns="writer", overwrite=True)
    with pytest.raises(UsageError, match="would replace 'train' alone"):
        write(tmp_path / "other", out, overwrite=True)
    with pytest.raises(UsageError, match="would be in both 'val' and 'train'"):
        put(range(60, 90), columns, split="val", append=True)
    with pytest.raises(UsageError, match=r"would be in both.*--ignore-splits"):
        put(
            range(60, 80),
            {"writer": lambda at: f"new{at // 2}", "split": lambda at: ["train", "val"][at % 2]},
            append=True,
        )
    with pytest.raises(UsageError, match="would be in both"):
        write(out, tmp_path / "ints", keep_columns="writer:int")
    assert shard_files(out) == before
    held_out = min(writers(out)["val"])
    assert put([60], {"writer": lambda at: held_out}, split="val", append=True).splits == {"val": 1}
    write(out, out, only_split="val", resize="8x8", overwrite=True)
    assert are_apart(writers(out))


def test_other_spellings_of_a_value_are_its_group(put, out):
    put(range(20), {"writer": lambda at: at // 2 if at % 2 else f"w{at}"}, holdout="val=50%", holdout_by="writer")
    first = writers(out)
    put(range(20, 40), {"writer": lambda at: f"{at // 2 - 10}.0" if at % 2 else f"W{at - 20} "}, append=True)
    assert {side: len(own) for side, own in writers(out).items()} == {side: 2 * len(own) for side, own in first.items()}
    assert all(f"{name}.0" in own for own in writers(out).values() for name in own if name.isdigit())


def test_a_column_that_is_held_out_by_may_be_the_path_or_the_label(put, tmp_path, out):
    options = {"holdout": "val=50%", "holdout_by": "text"}
    with pytest.raises(ManifestError, match="as in --label-column text"):
        put(range(20), {"writer": str}, **options)
    put(range(20), {"writer": str}, label_column="text", **options)
    put(range(20), {"writer": str}, to=tmp_path / "by_path", **options | {"holdout_by": "file"})
    assert all(sample.label[0] == "w" for location in (out, tmp_path / "by_path") for sample in shardkit.open(location))


def test_a_holdout_by_the_label(corpus, tmp_path, out):
    rows = [(path, f"person{at % 20}") for at, (path, _) in enumerate(corpus.rows[:100])]
    write(
        corpus.listing(tmp_path / "m.txt", rows),
        out,
        root=corpus.root,
        labels="class",
        holdout="val=30%",
        holdout_by="label",
    )
    assert are_apart({split: {label for _, label in contents(out, split)} for split in ("train", "val")})


@pytest.mark.parametrize("format", ["tfrecord", "webdataset"])
def test_further_files_are_checked_and_each_pair_is_a_sample(tmp_path, out, format):
    files = {f"{at}.png": pixels(at) for at in range(4)} | {"cut.png": b"\x89PNG", "small.png": pixels(0, 8, 8) // 99}
    rows = ["0.png,a,1.png,", "0.png,a,gone.png,", "0.png,a,cut.png,", "1.png,a,,small.png", "1.png,a,,3.png"]
    manifest = lay(tmp_path, files | {"m.csv": "\n".join(["file,text,pair,mask", *rows])}) / "m.csv"
    keep = {"keep_columns": "pair:image,mask:mask"}
    assert shardkit.check(manifest, quiet=True, **keep).missing == 1
    write(manifest, out, format=format, max_bad=3, **keep)
    assert [(one["reason"], one["detail"].partition("(")[2]) for one in rejects(out)] == [
        ("column_file_missing", "the column 'pair' has 'gone.png')"),
        ("column_file_bad", "the column 'pair' has 'cut.png')"),
        ("mask_size", "the column 'mask' has 'small.png')"),
    ]
    lay(tmp_path, {"m.csv": "file,text,pair,mask\n0.png,a,1.png,\n0.png,a,2.png,\n"})
    assert write(manifest, out, append=True).written == 1
    assert column(out, "pair") == [(tmp_path / "1.png").read_bytes(), None, (tmp_path / "2.png").read_bytes()]
    [masked] = (sample for sample in shardkit.open(out) if sample.mask)
    assert (masked.mask_array() == pixels(3)).all() and run("verify", out)[0] == 0


def test_a_further_image_of_16_bits_gets_the_runs_white_level(tmp_path, out):
    files = {
        "a.png": pixels(0),
        "depth.png": pixels(1).astype("u2") * 16,
        "m.csv": "file,text,depth\na.png,a,depth.png\n",
    }
    assert write(lay(tmp_path, files) / "m.csv", out, keep_columns="depth:image").white_level == 4095
