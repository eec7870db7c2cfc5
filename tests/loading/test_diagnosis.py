"""Planted causes are named rightly by `watch`, by the stall reports and by `doctor`."""

import json
import logging
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

import shardkit
from helpers import cli, write
from shardkit.runtime import machine

OPTIONS = {"size": (32, 100), "channels": 1}


def slow_transform(sample, rng):
    time.sleep(0.02)
    return sample


def slowly(count, seconds):
    for step in range(count):
        time.sleep(seconds)
        yield step


@pytest.fixture
def alone(monkeypatch):
    """Other tests run beside these, and are no planted cause."""
    monkeypatch.setattr(machine, "is_crowded", lambda competitors: False)


@pytest.fixture
def hogs(tmp_path):
    (tmp_path / "leftover.py").write_text("print(flush=True)\nwhile True: pass")
    with ExitStack() as stack:
        found = []
        for _ in range(machine.usable_cores()):
            command = [sys.executable, tmp_path / "leftover.py", "--token", "hunter2"]
            found.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(found[-1].kill)
            found[-1].stdout.readline()
        yield found


def stalls(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_watch_takes_any_iterable(capsys):
    watched = shardkit.watch(slowly(10, 0.05))
    assert [time.sleep(0.01) or step for step in watched] == list(range(10))
    assert (watched.verdict.bound, watched.verdict.steps) == ("input", 9)
    assert watched.verdict.most_gain > 1.5
    assert "bound by input" in capsys.readouterr().err
    for _ in shardkit.watch([1, 2, 3, 4]):
        time.sleep(0.05)
    assert "bound by the model" in capsys.readouterr().err


@pytest.mark.slow
def test_watch_gives_its_verdict_when_a_loop_breaks(data):
    verdicts = []
    watched = shardkit.watch(data.batches(10, **OPTIONS), verdicts.append)
    for step, _ in enumerate(watched):
        time.sleep(0.1)
        if step == 9:
            break
    assert [(verdict.bound, verdict.steps) for verdict in verdicts] == [("model", 9)]
    assert (len(watched), watched.state_dict()["step"]) == (30, 10)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_transform(data, caplog, monkeypatch, workers):
    monkeypatch.setenv("SHARDKIT_STALL_SECONDS", "0.6")
    loader = data.batches(
        30, transform=slow_transform, workers=workers, rank=0, world_size=1 if workers else 2, **OPTIONS
    )
    list(watched := shardkit.watch(loader, None))
    assert (watched.verdict.bound, watched.verdict.cause) == ("input", "transform")
    [message] = stalls(caplog)
    assert "waiting for your transform" in message and f"shardkit doctor {data.shards.store}" in message


@pytest.mark.slow
def test_a_slow_store(data, slow_store, caplog, monkeypatch):
    monkeypatch.setenv("SHARDKIT_STALL_SECONDS", "0.2")
    url = slow_store(data.shards.store.url, "--delay-ms", 1200).url + "/data"
    assert len(list(shardkit.open(url).batches(100, **OPTIONS))) == 3
    [message] = stalls(caplog)
    assert f"waiting for storage, reading {url}/train-0" in message


@pytest.mark.slow
def test_a_write_from_a_slow_store(corpus, slow_store, tmp_path, out, caplog, monkeypatch):
    monkeypatch.setenv("SHARDKIT_STALL_SECONDS", "0.06")
    url = slow_store(corpus.root, "--delay-ms", 1200).url + "/data"
    write(manifest := corpus.listing(tmp_path / "m.txt", corpus.rows[:8]), out, root=url, workers=1)
    [message] = stalls(caplog)
    assert f"waiting for storage, reading {url}" in message and f"shardkit doctor {manifest} --root {url}" in message


def test_a_healthy_run_prints_no_warning(corpus, out, caplog):
    write(corpus.manifest, out, workers=2)
    for _ in shardkit.open(out).batches(30, workers=2, **OPTIONS):
        time.sleep(0.02)
    assert stalls(caplog) == []


@pytest.mark.slow
@pytest.mark.parametrize("slow", ["model", "input"])
def test_keras_fit(data, tf, slow):
    import keras

    class Pause(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            time.sleep(0.2 * (slow == "model"))

    transform = slow_transform if slow == "input" else None
    batches = data.tf_dataset(30, fields=("image", "width"), transform=transform, rank=0, world_size=2, **OPTIONS)
    model = keras.Sequential([keras.Input((32, 100, 1)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)])
    model.compile("sgd", "mae")
    watch = shardkit.KerasWatch(batches, None)
    assert len(watch.dataset) == 5
    model.fit(watch.dataset, callbacks=[watch, Pause()], verbose=0, shuffle=False)
    assert (watch.verdict.bound, watch.verdict.steps) == (slow, 4)
    assert watch.verdict.cause == ("transform" if slow == "input" else None)


@pytest.mark.slow
def test_doctor_names_a_slow_model(data):
    found = json.loads(cli("doctor", data.shards.store.url, "--step-ms", 2000, "--json").stdout)
    assert (found["limit"], found["waiting"]) == ("model", 0)


@pytest.mark.slow
def test_doctor_names_a_slow_transform(data):
    found = shardkit.doctor(data.shards.store.url, transform=slow_transform, batch_size=8, step_ms=1)
    assert found.limit == "transform" and found.waiting > 0.5


@pytest.mark.slow
def test_doctor_names_a_slow_store(data, corpus, slow_store):
    shown = cli("doctor", slow_store(data.shards.store.url, "--delay-ms", 500).url + "/data").stdout
    assert 'The limit: storage. Pass cache="' in shown
    root = slow_store(corpus.root, "--delay-ms", 500).url + "/data"
    assert shardkit.doctor(corpus.manifest, root=root).limit == "storage"


@pytest.mark.slow
def test_doctor_gives_a_command_that_helps(data, alone, tmp_path):
    found = shardkit.doctor(data.shards.store.url, size="32x100", channels=1)
    assert found.limit == "decode"
    assert cli(*found.advice.partition("shardkit ")[2].split(), cwd=tmp_path).returncode == 0
    assert {(one.format, one.width) for one in shardkit.open(tmp_path / "NEW")} == {("raw", 100)}


@pytest.mark.slow
def test_doctor_names_a_cpu_hog_and_leaves_it_alone(data, hogs):
    found = shardkit.doctor(data.shards.store.url)
    assert found.limit == "other processes"
    assert all(f"leftover.py (pid {hog.pid})" in str(found) and hog.poll() is None for hog in hogs[:2])
    assert "hunter2" not in repr(found)
