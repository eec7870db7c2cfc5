"""Guarantee 5: after any interruption, the same command ends in the same bytes."""

import itertools
import json
import os
import resource
import shutil
import signal
import subprocess

import psutil
import pytest

import shardkit
from helpers import COMMAND, cli, contents, crashing, is_alive, lay, make_corpus, tree, wait_until, write
from shardkit.errors import DatasetError, OutputError, TooManyRejects
from shardkit.storage import LocalStore, connect, lease
from shardkit.writing import gather, parts, schedule


@pytest.fixture(scope="module")
def large(corpus, tmp_path_factory):
    """The arguments of a run that lasts long enough to be killed, and the files that it ends in."""
    folder = tmp_path_factory.mktemp("large")
    arguments = ["write", corpus.repeated(folder / "m.txt", 40_000), "--root", corpus.root, "--shard-size", "2MB"]
    assert cli(*arguments[:2], folder / "out", *arguments[2:]).returncode == 0
    return lambda out: [*arguments[:2], out, *arguments[2:], "--workers", 2], tree(folder / "out")


def start(arguments, out, sign):
    process = psutil.Popen([*COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, text=True, start_new_session=True)
    wait_until(lambda: any(out.glob(sign)))
    return process


@pytest.mark.slow
@pytest.mark.parametrize("sign", ["__shardkit__/work-train/*.part", "*.tfrecord"], ids=["encoding", "gathering"])
@pytest.mark.parametrize("is_spawned", [False, True], ids=["forked", "spawned"])
@pytest.mark.parametrize("victim", ["parent", "worker", "ctrl-c"])
def test_real_kills(large, out, victim, sign, is_spawned, tmp_path, monkeypatch):
    if is_spawned:  # as in a process that has loaded a library with threads
        monkeypatch.setenv("PYTHONPATH", str(lay(tmp_path, {"sitecustomize.py": "import fsspec"})))
    arguments, expected = large
    process = start(arguments(out), out, sign)
    process.suspend()  # or it might finish while its family is looked up
    workers = process.children(recursive=True)
    assert len(workers) == 2
    if victim == "ctrl-c":
        os.killpg(process.pid, signal.SIGINT)
    else:
        for target in [process] if victim == "parent" else workers:
            target.kill()
    process.resume()
    assert process.wait() == {"parent": -9, "worker": 1, "ctrl-c": 130}[victim]
    wait_until(lambda: not any(map(is_alive, workers)), 5)
    message = process.stderr.read()
    assert "Traceback" not in message
    assert victim == "parent" or "same command resumes" in message
    assert all(data == expected[name] for name, data in tree(out).items() if name.endswith((".tfrecord", ".npy")))
    with pytest.raises(DatasetError, match="unfinished"):
        shardkit.open(out)
    assert json.loads(cli(*arguments(out), "--json").stdout)["resumed"]
    assert tree(out) == expected


def test_a_second_writer_is_refused(large, corpus, out):
    arguments, expected = large
    process = start(arguments(out), out, "__shardkit__/work-train/*.part")
    process.suspend()
    with pytest.raises(OutputError, match=f"being written by process {process.pid}"):
        write(corpus.manifest, out, overwrite=True)
    process.resume()
    process.communicate()
    assert tree(out) == expected


def test_a_refused_write_is_reported_and_resumes(large, out):
    arguments, expected = large
    done = cli(*arguments(out), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1_900_000,) * 2))
    assert done.returncode == 1
    assert "Free some space" in done.stderr
    assert cli(*arguments(out)).returncode == 0
    assert tree(out) == expected


def test_a_full_disk(large, tmp_path):
    arguments, expected = large
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    try:
        done = cli(*arguments(tmp_path / "out"))
        assert done.returncode == 1
        assert "No space left on device. Free some space" in done.stderr
        subprocess.run(["mount", "-o", "remount,size=400m", tmp_path], check=True)
        assert json.loads(cli(*arguments(tmp_path / "out"), "--json").stdout)["resumed"]
        assert tree(tmp_path / "out") == expected
    finally:
        subprocess.run(["umount", "-l", tmp_path], check=True)


@pytest.fixture
def small_rounds(monkeypatch):
    monkeypatch.setattr(schedule, "ROUND_ROWS", 15)
    monkeypatch.setattr(gather, "_TASK_SHARDS", 1)


@pytest.mark.slow
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_crash_at_every_step(corpus, tmp_path, out, small_rounds, overwrite):
    old, new = corpus.rows[100:130], [*corpus.rows[:20], ("gone.jpg", "x"), *corpus.rows[20:40]]
    manifest, options = (
        corpus.listing(tmp_path / "new.txt", new),
        {"root": corpus.root, "shard_size": 9, "overwrite": overwrite},
    )
    write(manifest, tmp_path / "expected", **options)
    write(corpus.listing(tmp_path / "old.txt", old), tmp_path / "old", root=corpus.root, shard_size=5)
    seen = []
    for after in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        if overwrite:
            shutil.copytree(tmp_path / "old", out)
        has_crashed = crashing(after, lambda: write(manifest, out, **options))
        try:
            seen.append({repr(old): "old", repr(corpus.rows[:40]): "new"}[repr(contents(out))])
        except DatasetError as error:
            seen.append(
                "refused" if "unfinished" in str(error) or "overwrite" in str(error) or after < 2 else str(error)
            )
        write(manifest, out, **options)
        assert tree(out) == tree(tmp_path / "expected"), after
        if not has_crashed:
            break
    assert [state for state, _ in itertools.groupby(seen)] == ["old"] * overwrite + ["refused", "new"]


def test_resuming_reads_only_what_is_left_and_remakes_a_spoilt_part(corpus, tmp_path, out, monkeypatch):
    write(corpus.manifest, tmp_path / "expected")
    assert crashing(12, lambda: write(corpus.manifest, out))
    done = sorted(out.glob("__shardkit__/work-train/*.part"))
    done[0].write_bytes(bytes(100) + done[0].read_bytes()[100:])
    made, make = [], parts._make
    monkeypatch.setattr(
        parts, "_make", lambda *arguments: made.append(arguments[-1].rpartition("/")[2]) or make(*arguments)
    )
    write(corpus.manifest, out)
    assert len(done) > 5
    assert set(made) & {part.name for part in done} == {done[0].name}
    assert tree(out) == tree(tmp_path / "expected")


def test_images_that_are_mended_between_attempts_are_not_left_out(tmp_path, out, small_rounds):
    corpus = make_corpus(tmp_path / "corpus", 120)
    write(corpus.manifest, tmp_path / "expected", shard_size=5)
    hidden = [corpus.root / path for path, _ in corpus.rows[::9]]
    for file in hidden:
        file.rename(f"{file}.away")
    with pytest.raises(TooManyRejects):
        write(corpus.manifest, out, shard_size=5)
    assert any(out.glob("*.tfrecord"))
    for file in hidden:
        os.rename(f"{file}.away", file)
    write(corpus.manifest, out, shard_size=5)
    assert tree(out) == tree(tmp_path / "expected")


def test_an_unfinished_run_blocks_another_only_once_it_has_a_shard(corpus, tmp_path, out):
    write(corpus.manifest, tmp_path / "expected", seed=1)
    assert crashing(5, lambda: write(corpus.manifest, out, shard_size=10))
    write(corpus.manifest, out, seed=1)
    assert tree(out) == tree(tmp_path / "expected")
    shutil.rmtree(out)
    assert crashing(40, lambda: write(corpus.manifest, out, shard_size=10))
    with pytest.raises(OutputError, match="unfinished run"):
        write(corpus.manifest, out, seed=1)
    write(corpus.manifest, out, seed=1, overwrite=True)
    assert tree(out) == tree(tmp_path / "expected")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["local", "s3"])
def test_another_machines_lease_holds_while_it_beats(place, kind, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 3)
    monkeypatch.setattr(lease, "_is_running", lambda name, owner: None)
    folder = place(kind)
    with lease.hold(connect(folder.url, folder.options)), pytest.raises(OutputError, match="being written"):
        lease.hold(connect(folder.url, folder.options)).__enter__()
    assert folder.files() == {}

    monkeypatch.setattr(lease, "BEAT_SECONDS", 60)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
    with (
        lease.hold(connect(folder.url, folder.options)) as silent,
        lease.hold(connect(folder.url, folder.options)) as new,
    ):
        new.confirm()
        with pytest.raises(OutputError, match="taken over"):
            silent.confirm()


def test_a_vanished_folder_is_an_outage_and_no_rejects(tmp_path, out, monkeypatch):
    corpus, read, calls = make_corpus(tmp_path / "images", 100), LocalStore._read, itertools.count()
    manifest = shutil.copy(corpus.manifest, tmp_path)

    def vanishing(store, names):
        if store.url == str(corpus.root) and next(calls) == 3:
            corpus.root.rename(tmp_path / "away")
        return read(store, names)

    monkeypatch.setattr(LocalStore, "_read", vanishing)
    monkeypatch.setenv("SHARDKIT_RETRY_SECONDS", "0.2")
    with pytest.raises(shardkit.errors.StorageError, match="mount has gone away"):
        write(manifest, out, root=corpus.root, max_bad="100%")
    (tmp_path / "away").rename(corpus.root)
    assert write(manifest, out, root=corpus.root).written == 100


@pytest.mark.slow
@pytest.mark.parametrize("limit", [0, 10])
def test_no_room_at_all_is_no_traceback(corpus, place, limit):
    bucket = place("s3")
    options = ["--workers", 2, "--storage-option", f"endpoint_url={bucket.options['endpoint_url']}"]
    done = cli(
        "write",
        corpus.manifest,
        bucket.url,
        *options,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit,) * 2),
    )
    assert done.returncode == 1 and "cannot write to" in done.stderr


def test_workers_that_cannot_start(corpus, out, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(11, "Resource temporarily unavailable")

    monkeypatch.setattr(os, "fork", refuse)
    monkeypatch.setattr(subprocess, "Popen", refuse)
    with pytest.raises(shardkit.errors.WorkerError, match="--workers 1"):
        write(corpus.manifest, out, workers=2)


def test_what_another_release_left_unfinished_is_made_afresh(corpus, tmp_path, out, caplog):
    write(corpus.manifest, tmp_path / "expected", shard_size=10)
    assert crashing(40, lambda: write(corpus.manifest, out, shard_size=10))
    assert any(out.glob("*.tfrecord"))
    state = out / "__shardkit__/work-train/run.json"
    identity = {"fingerprint": json.loads(state.read_text())["identity"]["fingerprint"], "context": ["0.1.0", 0, None]}
    state.write_text(json.dumps({"identity": identity | {"staged": False}, "overwrite": False, "plan": {}}))
    with pytest.raises(OutputError, match="unfinished run"):
        write(corpus.manifest, out, shard_size=10, seed=1)
    assert not write(corpus.manifest, out, shard_size=10).resumed
    assert "Starting afresh" in caplog.text
    assert tree(out) == tree(tmp_path / "expected")
