"""What an image is does not depend on how its path is spelled or shown, nor a folder on its name."""

import json
import os
import shutil
from itertools import permutations

import pytest

import shardkit
from helpers import Crash, contents, crashing, encoded, lay, make_corpus, pixels, run, splits, tree, web_site, write
from shardkit.dataset.index import Index
from shardkit.errors import OutputError, TooManyRejects, UsageError
from shardkit.storage import LocalStore
from shardkit.writing import gather, schedule


@pytest.fixture
def own(tmp_path):
    return make_corpus(tmp_path / "images", 60)


def images(location, split):
    return [sample.image for sample in shardkit.open(location, split)]


@pytest.fixture
def reads(monkeypatch):
    """The names of the images that are read from now on."""
    names, read = [], LocalStore._read
    monkeypatch.setattr(LocalStore, "_read", lambda store, asked: names.extend(asked) or read(store, asked))
    return lambda: {name for name in names if name.endswith((".jpg", ".png"))}


@pytest.mark.parametrize("format", ["tfrecord", "webdataset"])
def test_a_holdout_never_has_an_image_on_both_sides(own, tmp_path, out, format):
    shutil.copytree(own.root / "d0", own.root / "copies")
    rows = own.rows + [(path.replace("d0", "copies"), label) for path, label in own.rows]
    report = write(own.listing(own.manifest, rows), out, holdout="val=30%,test=20%", format=format, shard_size=10)
    sides = [set(images(out, split)) for split in ("train", "val", "test")]
    assert sum(map(len, sides)) == len(set.union(*sides)) == 60
    assert len(images(out, "train")) == 2 * len(sides[0])  # both copies drew train, and both stay
    listed = [json.loads(line) for name in report.left_out_files for line in open(name)]  # noqa: SIM115
    stored = {path for split in report.splits for path, _ in contents(out, split)}
    assert {one["path"] for one in listed} == {path for path, _ in rows} - stored
    assert report.on_other_side == report.filtered == len(listed) == 120 - report.written > 20
    assert (report.rejected, report.overlaps) == (0, [])
    assert f"Left out {len(listed)} rows whose image is on another side" in str(report)
    assert shardkit.verify(out, quiet=True).ok


def test_stored_samples_win_over_new_held_out_rows(own, out):
    write(own.manifest, out)
    shutil.copytree(own.root / "d0", own.root / "copies")
    own.listing(own.manifest, [(path.replace("d0", "copies"), "other") for path, _ in own.rows])
    report = write(own.manifest, out, append=True, holdout="val=50%")
    assert report.splits == {"train": 60 - report.on_other_side, "val": 0}
    assert report.conflicts[0].images == report.written > 10


def test_a_held_out_split_stays_apart_when_train_is_replaced(own, out):
    write(own.manifest, out, holdout="val=30%")
    before = splits(out)
    assert write(own.manifest, out, overwrite=True).on_other_side == len(before["val"])
    assert splits(out) == before


FORMS = [{}, {"resize": "8x20"}, {"store": "png", "channels": 1}, {"store": "raw", "resize": 16}]


@pytest.mark.parametrize(("first", "second"), list(permutations(FORMS, 2)))
def test_an_image_is_known_in_whatever_form_it_is_stored(own, tmp_path, out, first, second):
    write(own.manifest, out, holdout="val=30%", **first)
    before = splits(out)
    assert write(own.manifest, out, overwrite=True, **second).on_other_side == len(before["val"])
    assert splits(out) == before
    report = write(own.listing(own.root / "all.txt", own.rows), out, split="test", **first)
    assert {one.split: one.rows for one in report.overlaps} == {name: len(rows) for name, rows in before.items()}


@pytest.mark.parametrize("labels", ["text", "mask"])
def test_a_copy_of_a_copy_knows_its_sources(tmp_path, out, labels):
    files = {f"{at}.jpg": pixels(at) for at in range(20)} | {f"{at}.png": pixels(at) // 100 for at in range(20)}
    source = lay(tmp_path / "a", files | {"m.txt": "".join(f"{at}.jpg\t{at}.png\n" for at in range(20))})
    write(source / "m.txt", tmp_path / "first", labels=labels, resize="20x40", holdout="val=30%")
    write(tmp_path / "first", tmp_path / "second", resize="8x20")
    write(tmp_path / "second", out, format="webdataset")
    report = write(source.rename(tmp_path / "b") / "m.txt", out, labels=labels, append=True)
    assert (report.written, report.skipped) == (0, 20)


def test_resized_images_with_no_hash_of_their_source_are_never_taken_for_others(own, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("shardkit.writing.settings.CHECK_VERSION", None)
        patch.setattr("shardkit.writing.fetch.note_sources", lambda block: None)
        held_out = write(own.manifest, out, holdout="val=30%", resize="8x20").splits["val"]
    with pytest.raises(UsageError, match=r"could not be kept out of 'train'\. Give the same options"):
        write(own.manifest, out, overwrite=True)
    assert write(own.manifest, out, overwrite=True, resize="8x20").on_other_side == held_out


def test_merged_sides_are_a_holdout_no_longer(own, tmp_path, out):
    write(own.listing(own.root / "some.txt", own.rows[:30]), tmp_path / "sides", holdout="val=30%")
    with pytest.raises(UsageError, match="Write to another folder"):
        write(tmp_path / "sides", tmp_path / "sides", ignore_splits=True, overwrite=True)
    write(tmp_path / "sides", out, ignore_splits=True)
    assert write(own.manifest, out, append=True).splits == {"train": 30}


def test_a_rewrite_in_place_is_told_to_overwrite(own, out):
    write(own.manifest, out)
    with pytest.raises(OutputError, match=r"OUT\. Give --overwrite to rewrite it in place\.$"):
        write(out, out, relabel=own.listing(own.root / "fixes.txt", [(own.rows[0][0], "new")]))


def test_a_holdout_of_a_bare_number_is_shown_its_form(own, out):
    with pytest.raises(UsageError, match=r"as in val=2%.*got 0\.3"):
        write(own.manifest, out, holdout=0.3)


def test_the_users_own_splits_are_never_changed_and_what_they_share_is_counted(own, out):
    shutil.copytree(own.root / "d0", own.root / "copies")
    copies = [(path.replace("d0", "copies"), label) for path, label in own.rows[47:]]
    lists = [own.listing(own.root / "train.txt", own.rows[:50]), own.listing(own.root / "test.txt", copies)]
    status, said = run("write", *lists, out, "--quiet")
    assert (status, len(images(out, "train")), len(images(out, "test"))) == (0, 50, 13)
    assert f"Split 'train' also has the images of 3 rows of 'test', such as {own.root}/copies/47.jpg" in said
    with pytest.raises(UsageError, match="'test' of its own"):
        write(own.manifest, out, append=True, holdout="test=10%")


def test_an_append_draws_nothing_into_a_split_that_the_user_has_replaced(own, tmp_path, out):
    write(own.listing(own.root / "a.txt", own.rows[:20]), out, holdout="val=50%")
    write(own.listing(own.root / "b.txt", own.rows[20:25]), out, split="val", overwrite=True)
    assert write(own.listing(own.root / "c.txt", own.rows[25:]), out, append=True).splits == {"train": 35}


def test_one_image_under_many_labels_is_never_silent(own, out):
    own.listing(own.manifest, [*own.rows, own.rows[1], *((own.rows[2][0], word) for word in ("on", "a", "page"))])
    _, said = run("write", own.manifest, out, "--quiet")
    assert f"Split 'train' has 1 image under several labels, such as {own.root}/d0/2.jpg" in said


def test_an_append_from_a_moved_root_adds_nothing(own, tmp_path, out):
    own.listing(own.manifest, own.rows[:50] + [(f"gone{at}.jpg", "x") for at in range(20)])
    write(own.manifest, out, holdout="val=30%", max_bad=20)
    before, moved = splits(out), own.root.rename(tmp_path / "moved")
    report = write(moved / "manifest.txt", out, append=True)
    assert (report.written, report.skipped, report.rejected, splits(out)) == (0, 50, 20, before)
    assert write(own.listing(moved / "manifest.txt", own.rows), out, append=True).written == 10


def test_masks_count_by_their_contents(tmp_path, out):
    for folder, shade in ("a", 100), ("b", 100), ("c", 50):
        lay(tmp_path / folder, {"1.jpg": pixels(1), "m.png": pixels(2) // shade})
        lay(tmp_path / folder, {"m.txt": f"{tmp_path}/{folder}/1.jpg\t{tmp_path}/{folder}/m.png"})
    assert [write(tmp_path / folder / "m.txt", out, append=True).written for folder in "abc"] == [1, 0, 1]


@pytest.mark.parametrize(("first", "second"), [("real", "link"), ("link", "real")])
@pytest.mark.parametrize("paths", ["", "real/", "link/"])
def test_a_folder_is_the_same_under_every_name(own, tmp_path, out, reads, first, second, paths):
    own.root.rename(tmp_path / "real")
    (tmp_path / "link").symlink_to(tmp_path / "real")
    rows = [(f"{tmp_path}/{paths}{path}" if paths else path, label) for path, label in own.rows[:5]]
    own.listing(tmp_path / "real/m.txt", rows)
    write(tmp_path / first / "m.txt", out)
    assert write(tmp_path / second / "m.txt", out).unchanged
    own.listing(tmp_path / "real/m.txt", own.rows[:5])
    seen = reads()
    assert write(tmp_path / second / "m.txt", out, append=True).skipped == 5
    assert reads() == seen
    with pytest.raises(OutputError, match="is stored as"):
        write(own.listing(tmp_path / second / "m.txt", [(rows[0][0], "other")]), out, append=True)


def test_a_link_that_now_leads_elsewhere_is_another_folder(tmp_path, out):
    for batch in 0, 1:
        lay(tmp_path / f"batch{batch}", {"cat/1.jpg": pixels(batch), "dog/1.jpg": pixels(batch + 2)})
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(tmp_path / f"batch{batch}")
        assert write(tmp_path / "current", out, append=True).written == 2


@pytest.mark.parametrize("query", ["id=page{:04}&Signature=hunter{}", "design=p{}&token=hunter{}", "token=page{:04}"])
def test_images_that_only_a_query_tells_apart(own, tmp_path, out, query):
    def listing(numbers, signature, label="x"):
        return own.listing(
            tmp_path / "m.txt", [(f"{url}/crop.jpg?{query.format(at, signature)}", label) for at in numbers]
        )

    def answer(path):
        return own.image(int("".join(filter(str.isdigit, path.partition("&")[0]))))

    with web_site(answer) as (url, asked):
        is_id = not query.startswith("token")
        report = write(listing(range(40), 1), out, holdout="val=30%")
        assert report.written == 40
        asked.clear()
        assert write(listing(range(60), 2), out, append=True).written == 20
        if not is_id:
            return
        assert not any(query.format(7, 2) in path for path in asked)
        write(listing(range(60), 3), tmp_path / "whole", holdout="val=30%")
        assert set(images(out, "val")) == set(images(tmp_path / "whole", "val"))
        assert 8 < len(images(out, "val")) < 28
        write(out, out, relabel=listing([7], 4, "y"), overwrite=True)
        mended = [one.image for split in ("train", "val") for one in shardkit.open(out, split) if one.label == "y"]
        assert mended == [own.image(7)]
        with pytest.raises(OutputError, match="is stored as 'y'"):
            write(listing([7], 5), out, append=True)
    assert not any(b"hunter" in data or b"page0" in data for data in tree(out).values())


def test_a_signature_by_any_name_moves_no_row(own, tmp_path):
    with web_site(lambda path: (own.root / path[1:].partition("?")[0]).read_bytes()) as (url, _):
        write(own.manifest, tmp_path / "plain", holdout="val=30%")
        rows = [(f"{url}/{path}?hmac={os.urandom(8).hex()}", label) for path, label in own.rows]
        write(own.listing(tmp_path / "m.txt", rows), tmp_path / "signed", root=url, holdout="val=30%")
    assert splits(tmp_path / "signed") == splits(tmp_path / "plain")


@pytest.mark.parametrize("after", [8, 14, 25, 40, 60])
def test_a_resume_reads_changed_files_again(own, tmp_path, out, monkeypatch, after):
    monkeypatch.setattr(schedule, "ROUND_ROWS", 15)
    monkeypatch.setattr(gather, "_TASK_SHARDS", 1)
    options = {"shard_size": 5, "holdout": "val=30%"}
    assert crashing(after, lambda: write(own.manifest, out, **options))
    shutil.copytree(out, tmp_path / "undisturbed")
    assert write(own.manifest, tmp_path / "undisturbed", **options).resumed
    for row in range(0, 60, 7):  # each becomes a copy of its neighbour, which may be on the other side
        (own.root / own.rows[row][0]).write_bytes(own.image(row + 1))
    write(own.manifest, out, **options)
    write(own.manifest, tmp_path / "expected", **options)
    assert tree(out) == tree(tmp_path / "expected")


def test_train_is_screened_again_when_a_held_out_image_has_changed(own, tmp_path, out, monkeypatch):
    write(own.manifest, tmp_path / "before", holdout="val=30%")
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Index, "save", lambda *_: (_ for _ in ()).throw(Crash))
        write(own.manifest, out, holdout="val=30%")
    (own.root / contents(tmp_path / "before", "val")[0][0]).write_bytes(images(tmp_path / "before", "train")[0])
    assert write(own.manifest, out, holdout="val=30%").on_other_side == 1
    assert not set(images(out, "train")) & set(images(out, "val"))


def test_a_change_that_keeps_the_size_and_the_time_is_seen(tmp_path, out):
    lay(tmp_path, {f"{at}.bmp": encoded(pixels(at), "BMP") for at in range(40)})
    lay(tmp_path, {"m.txt": "".join(f"{at}.bmp\tx{at}\n" for at in [*range(40), *range(100, 120)])})
    with pytest.raises(TooManyRejects):
        write(tmp_path / "m.txt", out, overwrite=True)
    before = os.stat(tmp_path / "3.bmp")
    lay(tmp_path, {f"{at}.bmp": encoded(pixels(at + 100), "BMP") for at in [3, *range(100, 120)]})
    os.utime(tmp_path / "3.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert write(tmp_path / "m.txt", out, overwrite=True).resumed
    assert [(one.array()[:, :, 0] == pixels(103)).all() for one in shardkit.open(out) if one.label == "x3"] == [True]


@pytest.mark.slow
def test_a_resume_asks_a_bucket_in_bulk(corpus, slow_store, out):
    server = slow_store(corpus.root)
    options = {"root": "s3://data", "storage_options": server.s3, "workers": 1, "shard_size": 100}
    assert crashing(22, lambda: write(corpus.manifest, out, **options))
    server.counts()
    assert write(corpus.manifest, out, **options).resumed
    counts = server.counts()
    assert counts["GET"] + counts["HEAD"] + counts["LIST"] < 40
