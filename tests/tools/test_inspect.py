"""`info`, `verify` and `preview`."""

import base64
import json
import os
import shutil
import subprocess
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import shardkit
from helpers import cli, lay, pixels, tree, write
from shardkit.errors import UsageError

HOSTILE = [
    "<script>document.title='run'</script>",
    '"><img src=x onerror=alert(1)>',
    "\x1b[2J\u202e",
    "营业时间",
    "مرحبا",
]


@pytest.fixture
def copy(written, tmp_path):
    return shutil.copytree(written, tmp_path / "copy")


def test_info_needs_no_shard_and_agrees_with_the_samples(corpus, written, copy):
    samples = list(shardkit.open(written))
    for shard in copy.glob("train-*"):
        shard.unlink()
    found = json.loads(cli("info", copy, "--json").stdout)
    train = found["splits"]["train"]
    assert (found["count"], train["shards"]) == (300, 5)
    assert found["bytes"] == sum(shard.stat().st_size for shard in written.glob("train-*"))
    assert train["frequencies"] == Counter("".join(label for _, label in corpus.rows))
    assert train["images"] == Counter(sample.format for sample in samples)
    for name, values in (
        ("width", [one.width for one in samples]),
        ("label_length", [len(one.label) for one in samples]),
    ):
        assert [train[name][key] for key in ("min", "median", "max")] == [min(values), sorted(values)[149], max(values)]
        assert all(count == sum(low <= one <= high for one in values) for low, high, count in train[name]["histogram"])
        assert sum(count for _, _, count in train[name]["histogram"]) == 300
    assert samples[train["extremes"]["widest"][0]].width == train["width"]["max"]


@pytest.fixture
def hostile(corpus, tmp_path, out):
    rows = [(path, label) for (path, _), label in zip(corpus.rows, HOSTILE, strict=False)] + [("<b>gone.jpg", "x")]
    write(corpus.listing(tmp_path / "m.txt", rows), out, root=corpus.root)
    return out


def test_info_keeps_labels_text(hostile):
    shown = cli("info", hostile).stdout
    assert "Rejected: 1 missing" in shown and "营" in shown
    assert not set("\x1b\u202e") & set(shown)


def test_info_of_classes_and_masks(corpus, tmp_path, out):
    write(
        corpus.listing(tmp_path / "m.txt", [(path, path[:2]) for path, _ in corpus.rows[:120]]),
        out,
        root=corpus.root,
        labels="class",
    )
    assert shardkit.info(out).splits["train"].frequencies == {"d0": 100, "d1": 20}
    masks = {"masks/a.png": np.eye(32, 64, dtype=np.uint8) * 7, "masks/b.png": np.zeros((32, 64), np.uint8)}
    write(lay(tmp_path / "in", {"images/a.png": None, "images/b.png": None} | masks), tmp_path / "seg")
    assert "2 mask values in use; the rarest: '7' 1, '0' 2" in str(shardkit.info(tmp_path / "seg"))


def problems(folder):
    done = cli("verify", folder, "--json")
    found = [
        (os.path.basename(one["file"]), one["record"], one["problem"]) for one in json.loads(done.stdout)["problems"]
    ]
    assert done.returncode == bool(found)
    return found


def test_verify_names_the_file_and_the_record(copy):
    assert problems(copy) == []
    shards = sorted(copy.glob("train-*"))
    columns = [np.load(copy / "__shardkit__" / f"{shard.name}.npy") for shard in shards]
    data = [bytearray(shard.read_bytes()) for shard in shards]
    data[0][int(columns[0]["offset"][17]) + 600] ^= 4
    shards[0].write_bytes(data[0])
    shards[1].write_bytes(data[1][: columns[1]["offset"][40]])
    shards[2].write_bytes(data[3])
    shards[3].write_bytes(data[2])
    shards[4].unlink()
    found = problems(copy)
    assert [one[:2] for one in found] == list(zip((shard.name for shard in shards), [17, 40, 0, 0, 0], strict=True))
    for (_, _, problem), cause in zip(
        found, ["checksum", "cut short", shards[3].name, "swapped", "no such file"], strict=True
    ):
        assert cause in problem
    assert f"{shards[0].name}, record 17" in cli("verify", copy).stdout


def test_verify_sees_a_cut_between_an_image_and_its_label(corpus, out):
    write(corpus.manifest, out, format="webdataset")
    columns, shard = np.load(out / "__shardkit__/train-00000.tar.npy"), out / "train-00000.tar"
    shard.write_bytes(shard.read_bytes()[: columns["offset"][9] - 1024])
    assert problems(out)[0][:2] == (shard.name, 8)


def test_verify_sees_any_flipped_bit(copy):
    pick = np.random.default_rng(0)
    for name, data in tree(copy).items():
        for at in [0, len(data) - 1, *pick.integers(0, len(data), 4)] if name != "shardkit.json" else ():
            (copy / name).write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
            assert [one.file for one in shardkit.verify(copy, quiet=True).problems] == [str(copy / name)]
        (copy / name).write_bytes(data)


@pytest.mark.parametrize(
    ("old", "new"), [('"count": 70', '"count": 69'), ('"é"', '"e"'), ('"written": 300', '"written": 3')]
)
def test_verify_checks_the_index(copy, old, new):
    (copy / "shardkit.json").write_text((copy / "shardkit.json").read_text().replace(old, new, 1))
    assert {name for name, _, _ in problems(copy)} == {"shardkit.json"}


def test_verify_sees_a_shard_that_other_readers_would_take(copy):
    first = min(copy.glob("train-*"))
    shutil.copy(first, copy / f"train-00009{first.suffix}")
    assert "does not list" in problems(copy)[0][2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3", "http", "sftp"])
def test_from_afar(written, place, tmp_path, kind):
    files = tree(written)
    name = max(files)
    folder = place(kind, files | {name: files[name][:5000] + b"?" + files[name][5001:]})
    options = {"storage_options": folder.options}
    assert [one.file.rpartition("/")[2] for one in shardkit.verify(folder.url, quiet=True, **options).problems] == [
        name
    ]
    assert shardkit.info(folder.url, **options).splits == shardkit.info(written).splits
    whole = place(kind, files)
    shardkit.preview(whole.url, output=tmp_path / "p.html", count=3, storage_options=whole.options)
    assert "hunter2" not in (tmp_path / "p.html").read_text()


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href", "onerror")]

    def handle_data(self, text):
        self.texts.append(text)


def test_a_preview_is_one_page_on_which_labels_stay_text(hostile, tmp_path):
    file = tmp_path / "out-preview.html"
    assert cli("preview", hostile, cwd=tmp_path).stdout.strip() == str(file)
    page = Page(file.read_text())
    assert {*HOSTILE[:2], *HOSTILE[3:], "\\u001b[2J\\u202e", "<b>gone.jpg", "Widest", "Longest label"} <= set(
        page.texts
    )
    assert not page.tags & {"script", "b", "link"}
    assert len(page.sources) > 5 and all(source.startswith("data:image/") for source in page.sources)
    shardkit.preview(hostile, output=file)
    file.write_text("mine")
    with pytest.raises(UsageError, match="no preview"):
        shardkit.preview(hostile, output=file)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_preview_in_chromium(hostile, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    page = shardkit.preview(hostile, output=tmp_path / "p.html")
    command = [
        "chromium",
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}/profile",
    ]
    shown = Page(subprocess.run([*command, f"file://{page}"], capture_output=True, text=True, check=True).stdout)
    assert {*HOSTILE[:2], "营业时间", "مرحبا", str(hostile)} <= set(shown.texts)
    assert "run" not in shown.texts


def test_a_preview_lays_masks_over_large_raw_images(tmp_path, out):
    mask = np.zeros((600, 900), np.uint8)
    mask[:, 450:] = 3
    write(lay(tmp_path / "in", {"images/a.png": pixels(0, 600, 900) // 32, "masks/a.png": mask}), out, store="raw")
    shardkit.preview(out, output=tmp_path / "p.html")
    [source] = Page((tmp_path / "p.html").read_text()).sources
    image = shardkit.preprocess(base64.b64decode(source.partition(",")[2]))
    assert image.shape[1] < 450 and image[:, :100].max() < 16 and image[:, -100:].max(axis=2).min() > 100


def test_columns_in_info_preview_and_verify(tmp_path, out):
    files = {f"{at}.png": pixels(at) // 99 for at in range(3)}
    rows = "0.png,1.5,<script>\x1b,-3,1.png,2.png\n1.png,2,b,,,\n2.png,-1,b,9,,\n"
    manifest = lay(tmp_path, files | {"m.csv": f"file,target,<b>kind,page,pair,mask\n{rows}"}) / "m.csv"
    write(manifest, out, labels="float", shard_size=2, keep_columns="<b>kind:class,page,pair:image,mask:mask")
    shown = cli("info", out).stdout
    assert "Label: -1.0 to 2.0" in shown and "Column 'page': int; -3 to 9; 1 missing" in shown and "\x1b" not in shown
    counts = json.loads(cli("info", out, "--json").stdout)["splits"]["train"]["columns"]["<b>kind"]["frequencies"]
    assert counts == {"<script>\x1b": 1, "b": 2}
    page = Page(Path(shardkit.preview(out, output=tmp_path / "page.html")).read_text())
    assert not page.tags & {"script", "b"} and {"<b>kind", "-3"} <= set(page.texts) and len(page.sources) == 5
    index = json.loads((out / "shardkit.json").read_text())
    index["columns"][0]["classes"].remove("b")
    (out / "shardkit.json").write_text(json.dumps(index))
    assert "lacks 'b'" in str(shardkit.verify(out, quiet=True))
