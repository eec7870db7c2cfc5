"""One conformance suite for every kind of store."""

import io
import random
import zipfile

import pytest

import shardkit
from helpers import Crash, contents, encoded, indices, pixels, shard_files, tree, write
from servers import REAL, stamps_now, stamps_read
from shardkit.dataset.index import Index
from shardkit.errors import DatasetError, Fault, OutputError, StorageError
from shardkit.storage import Root, connect, connect_images
from shardkit.storage.base import Backoff

WRITABLE = ["local", "s3", "gs", "sftp"] + (["az"] if "az" in REAL else [])
KINDS = [*WRITABLE, "http", "zip", "tar"]
NAMES = [
    "a[1].jpg",
    "a1.jpg",
    "*.jpg",
    "q?x=1.jpg",
    "h#1.jpg",
    "p%41.jpg",
    "pA.jpg",
    "c::d.jpg",
    "s p+a.jpg",
    "字/图.jpg",
]
IMAGES = {name: encoded(pixels(seed)) for seed, name in enumerate(NAMES)}


def store_of(place):
    return connect(place.url + place.suffix, place.options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_names_are_literal_and_absence_is_told(place, kind):
    store = store_of(place(kind, IMAGES | {"empty": b""}))
    names = [*NAMES, "./字/../a1.jpg", "empty", "a?.jpg", "no/such.jpg"]
    expected = [*IMAGES.values(), IMAGES["a1.jpg"], b"", Fault.MISSING, Fault.MISSING]
    assert dict(store.read(names, ["a1.jpg"])) == dict(enumerate(expected))
    assert dict(store.stat(names)) == {
        at: len(one) if isinstance(one, bytes) else one for at, one in enumerate(expected)
    }
    data = IMAGES["h#1.jpg"]
    spans = [("h#1.jpg", 5, 20), ("h#1.jpg", len(data) - 3, 10**5), ("gone", 0, 1)]
    assert store.ranges(spans) == [data[5:20], data[-3:], Fault.MISSING]
    with store.open("*.jpg") as file:
        assert file.read() == IMAGES["*.jpg"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_file_among_small_ones(place, kind):
    files = {"small": b"s", "large": bytes(range(256)) * 20_000}
    assert dict(store_of(place(kind, files)).read(list(files))) == dict(enumerate(files.values()))


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITABLE)
def test_a_file_of_several_pieces_goes_there_and_back(place, kind):
    folder, data = place(kind), random.Random(0).randbytes(12_000_000)
    store = store_of(folder)
    store.put("new", data)
    store.move([("new", "large")])
    assert folder.files() == {"large": data}
    with store.open("large") as file:
        assert file.read() == data
    assert store.ranges([("large", 11_000_000, 13_000_000)]) == [data[11_000_000:]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3", "gs"] + (["az"] if "az" in REAL else []))
def test_rows_that_are_urls_and_an_archive_in_a_bucket(place, kind):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("a", b"member")
    folder = place(kind, {"h#1": b"one", "data.zip": packed.getvalue()})
    root = Root(connect("."), folder.options)
    assert dict(root.read([folder / "h#1", folder / "gone"])) == {0: b"one", 1: Fault.MISSING}
    assert connect_images(folder / "data.zip", folder.options).get("a") == b"member"


@pytest.mark.skipif(not REAL, reason="the stand-ins take any key")
@pytest.mark.parametrize(("kind", "cause"), [("s3", "SignatureDoesNotMatch"), ("az", "Authorization|Authentication")])
def test_a_wrong_key_fails_at_once(place, kind, cause, monkeypatch):
    monkeypatch.setattr(Backoff, "wait", lambda *_: pytest.fail("it waited"))
    folder = place(kind, {"a": b"a"})
    if kind == "s3":
        wrong = {"key": "testing", "secret": "wrong"}
    else:
        wrong = {"connection_string": folder.options["connection_string"].replace("AccountKey=", "AccountKey=AAAA")}
    store = connect(folder.url, folder.options | wrong)
    for call in lambda: store.get("a"), lambda: store.put("b", b"b"), store.list:
        with pytest.raises(StorageError, match=cause):
            call()


@pytest.mark.slow
@pytest.mark.skipif(not REAL, reason="the stand-ins take too long to fill")
@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ["s3", "az", "sftp"])
def test_a_listing_of_several_pages(place, kind):
    files = {f"d/{number}": b"x" * (number % 7) for number in range(5100 if kind == "az" else 1100)}
    folder = place(kind, files)
    assert sorted(store_of(folder).list("d")) == sorted(name[2:] for name in files)
    sizes = shardkit.stat([*files, "d/gone"], root=folder.url, storage_options=folder.options)
    assert sizes == [*map(len, files.values()), None]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_stamp_changes_with_its_file(place, kind):
    files = {f"listed/{number}": b"old" for number in range(9)} | {"alone": b"old"}
    folder, names = place(kind, files), [*files, "listed/gone"]
    before = stamps_read(Root(store_of(folder)), names)
    assert stamps_now(Root(store_of(folder)), names) == before
    assert [stamp > 0 for stamp in before] == [True] * 10 + [False]
    folder.put({"listed/4": b"new", "alone": b"new"})
    after = stamps_now(Root(store_of(folder)), names)
    assert stamps_read(Root(store_of(folder)), names) == after
    changed = [name for name, old, new in zip(names, before, after, strict=True) if old != new]
    assert changed == (list(files) if kind == "tar" else ["listed/4", "alone"])


@pytest.mark.parametrize("kind", WRITABLE)
def test_files_appear_whole_or_not_at_all(place, kind):
    folder = place(kind, {"b[1]": b"old", "b1": b"other"})
    store = store_of(folder)
    with pytest.raises(Crash), store.create("b[1]") as file:
        file.write(b"half")
        raise Crash
    store.put("d/a*", b"new")
    assert folder.files() == {"b[1]": b"old", "b1": b"other", "d/a*": b"new"}
    assert (store.list("d"), store.list("none")) == (["a*"], [])
    store.move([("d/a*", "b[1]"), ("gone", "b1")])
    assert folder.files() == {"b[1]": b"new", "b1": b"other"}
    store.remove(["b[1]", "gone"])
    assert folder.files() == {"b1": b"other"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_write_and_check_from(place, kind, tmp_path):
    rows = [*((name, "word") for name in NAMES), ("gone.jpg", "x"), ("empty.jpg", "x"), ("./a1.jpg", "again")]
    files = IMAGES | {"empty.jpg": b"", "list.txt": "".join(f"{path}\t{label}\n" for path, label in rows).encode()}
    source = place(kind, files)
    report = write(source / "list.txt", tmp_path / "out", storage_options=source.options)
    write(place("local", files) / "list.txt", tmp_path / "expected")
    assert report.reasons == {"missing": 1, "empty": 1}
    assert shard_files(tmp_path / "out") == shard_files(tmp_path / "expected")
    found = shardkit.check(source / "list.txt", storage_options=source.options, quiet=True)
    assert (found.rows, found.missing, found.empty, found.repeated, found.ok) == (13, 1, 1, 1, False)
    assert found.bytes == sum(map(len, IMAGES.values())) + len(IMAGES["a1.jpg"])
    assert [(one.line, one.reason) for one in found.first_problems + found.first_repeats] == [
        (11, "missing"),
        (12, "empty"),
        (13, "repeated"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITABLE)
def test_write_to(place, kind, corpus, tmp_path, out, monkeypatch):
    manifest, target = corpus.listing(tmp_path / "m.txt", corpus.rows[:40]), place(kind)
    options = {"root": corpus.root, "shard_size": 15}
    write(manifest, out, **options)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Index, "save", lambda *_: (_ for _ in ()).throw(Crash))
        write(manifest, target.url, storage_options=target.options, **options)
    with pytest.raises(DatasetError, match="unfinished"):
        shardkit.open(target.url, storage_options=target.options)
    assert write(manifest, target.url, storage_options=target.options, **options).resumed
    assert target.files() == tree(out)
    options["shard_size"] = 30
    with pytest.raises(OutputError, match="--overwrite"):
        write(manifest, target.url, storage_options=target.options, **options)
    write(manifest, target.url, storage_options=target.options, overwrite=True, **options)
    write(manifest, out, overwrite=True, **options)
    assert target.files() == tree(out)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_opens_and_feeds(place, kind, data, corpus):
    copy = place(kind, tree(data.shards.store.url))
    remote = shardkit.open(copy.url + copy.suffix, storage_options=copy.options)
    assert remote[123] == data[123]
    assert contents(copy.url + copy.suffix, storage_options=copy.options) == corpus.rows
    ours, local = (one.batches(64, size=(8, 8), shuffle="blocks") for one in (remote, data))
    assert indices(ours) == indices(local)
    assert [batch["image"].tobytes() for batch in ours] == [batch["image"].tobytes() for batch in local]


@pytest.mark.parametrize("kind", ["http", "zip"])
def test_read_only_stores_refuse_output(place, kind, corpus):
    target = place(kind, {"a": b"a"})
    with pytest.raises(StorageError, match="read-only"):
        write(corpus.manifest, target / "out")
