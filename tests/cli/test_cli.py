import json
import subprocess

import pytest

from helpers import COMMAND, cli, script


def test_write_then_ls(corpus, out):
    done = cli("write", corpus.manifest, out, "--shard-size", 128, "--json")
    report = json.loads(done.stdout)
    assert [report[key] for key in ("rows", "written", "rejected", "shards")] == [300, 300, 0, 3]
    assert "300/300" in done.stderr
    assert "rows/s" in done.stderr
    lines = [json.loads(line) for line in cli("ls", out).stdout.splitlines()]
    assert [line["index"] for line in lines] == list(range(300))
    assert sorted((line["row"], (line["path"], line["label"])) for line in lines) == list(enumerate(corpus.rows))


def test_quiet_says_nothing(corpus, out):
    done = cli("write", corpus.manifest, out, "--quiet", "--workers", 2)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("write nothing.txt out", 1, "nothing.txt: No such file"),
        ("write {manifest} file", 1, "file is a file"),
        ("write {manifest} file/out", 1, "file/out is a file, or under one"),
        ("write {manifest} /proc/out", 1, "cannot write to /proc/out"),
        ("write {manifest} .", 1, "holds other files, such as 'file'"),
        ("write {manifest} out --root nowhere", 1, "--root"),
        ("write {manifest} out --shard-size big", 2, "--shard-size"),
        ("write {manifest} nowhere://out", 2, "nowhere"),
        ("write {manifest} out --storage-option anon", 2, "KEY=VALUE"),
        ("write {manifest}", 2, "OUT"),
        ("ls .", 1, "no dataset"),
        ("", 2, "COMMAND"),
    ],
)
def test_mistakes_get_a_message_and_a_status(corpus, tmp_path, arguments, status, message):
    (tmp_path / "file").write_text("mine")
    done = cli(*arguments.format(manifest=corpus.manifest).split(), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr
    assert [file.name for file in tmp_path.rglob("*") if file.is_file()] == ["file"]


def test_labels_and_paths_cannot_drive_the_terminal(corpus, tmp_path, out):
    trick = "\x1b]0;owned\x07\x9b2J\u202e"
    manifest = corpus.listing(tmp_path / "m.txt", [("d0/0.jpg", trick), ("d0/0.jpg", "a"), (f"{trick}.jpg", "a")])
    done, listed = cli("write", manifest, out, "--root", corpus.root, "--no-shuffle"), cli("ls", out)
    assert not set(done.stdout + done.stderr + listed.stdout) & set("\x1b\x07\x9b\u202e")
    assert json.loads(listed.stdout.splitlines()[0])["label"] == trick


def test_ls_into_a_closed_pipe(written):
    with subprocess.Popen([*COMMAND, "ls", written], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_write_that_loses_its_terminal_claims_no_success(corpus, out):
    with subprocess.Popen([*COMMAND, "write", corpus.manifest, out], stderr=subprocess.PIPE) as process:
        process.stderr.close()
    assert (process.returncode == 0) == (out / "shardkit.json").exists()


def test_options_may_stand_between_manifests(corpus, out):
    assert json.loads(cli("write", corpus.manifest, "--json", corpus.manifest, out).stdout)["written"] == 600


def test_errors_can_be_named_straight_after_the_import(tmp_path):
    assert "TransformError" in script(tmp_path, "import shardkit; print(shardkit.errors.TransformError)").stdout


def test_help_loads_nothing_heavy(tmp_path):
    text = "import sys, shardkit.cli; print({'numpy', 'fsspec', 'cv2'} & set(sys.modules))"
    assert script(tmp_path, text).stdout == "set()\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "call", "extra"),
    [
        ("s3fs", "shardkit.open('s3://bucket/a')", "s3"),
        ("gcsfs", "shardkit.open('gs://bucket/a')", "gcs"),
        ("asyncssh", "shardkit.open('sftp://127.0.0.1/a')", "sftp"),
        ("aiohttp", "shardkit.open('http://127.0.0.1/a')", "http"),
        ("distributed", "shardkit.write(sys.argv[2], 'out', cluster='127.0.0.1:9')", "dask"),
        ("tensorflow", "shardkit.open(sys.argv[1]).tf_dataset(2)", "tensorflow"),
        ("torch", "shardkit.open(sys.argv[1]).torch_loader(2)", "torch"),
    ],
)
def test_a_missing_extra_names_its_install_command(tmp_path, data, corpus, module, call, extra):
    text = (
        f"import sys, shardkit\nsys.modules[{module!r}] = None\ntry: {call}\nexcept ImportError as error: print(error)"
    )
    assert (
        f"pip install '.[{extra}]'" in script(tmp_path, text, data.shards.store, corpus.manifest, cwd=tmp_path).stdout
    )
