"""Passes, positions, pixels and workers, through `batches`."""

import gc
import json
import os
import subprocess
import sys
from itertools import islice

import numpy as np
import psutil
import pytest
from hypothesis import given, settings, strategies as st

import shardkit
from helpers import children, indices, is_alive, script, tree, wait_until, write
from shardkit.errors import TransformError, UsageError, WorkerError
from shardkit.loading import cache

LIGHT = {"fields": None, "size": (8, 16)}
WORKER = "shardkit.runtime.workers"


@pytest.mark.parametrize("size", [(32, 100), (16, None), (40, 20)])
@pytest.mark.parametrize("channels", [1, 3])
def test_batches_hold_what_preprocess_gives(written, corpus, size, channels):
    data = shardkit.open(written)
    for batch in data.batches(64, size=size, channels=channels):
        assert (batch["image"].dtype, batch["label"].dtype) == (np.uint8, np.int32)
        for at, index in enumerate(batch["index"]):
            row, width, length = data[index].row, batch["width"][at], batch["label_length"][at]
            np.testing.assert_array_equal(
                batch["image"][at, :, :width], shardkit.preprocess(corpus.image(row), size, channels)
            )
            assert not batch["image"][at, :, width:].any()
            assert batch["text"][at] == corpus.rows[row][1] == data.alphabet.decode(batch["label"][at])
            assert batch["label"][at, :length].all()
            assert not batch["label"][at, length:].any()


def test_preprocess_agrees_with_tensorflows_resize(tf, corpus):
    image = tf.io.decode_jpeg(corpus.image(1), 3, dct_method="INTEGER_ACCURATE")
    size = 24, image.shape[1] * 2
    assert (
        np.abs(shardkit.preprocess(corpus.root / corpus.rows[1][0], size) - tf.image.resize(image, size).numpy()).max()
        <= 1.5
    )


@pytest.mark.parametrize("store", ["raw", "png"])
@pytest.mark.parametrize(("size", "channels"), [((32, 100), 1), ((16, None), 3)])
@pytest.mark.parametrize("format", ["tfrecord", "webdataset"])
def test_resizing_at_write_time_gives_the_same_pixels(data, corpus, out, store, size, channels, format):
    write(corpus.manifest, out, resize=size, channels=channels, store=store, format=format)
    early = shardkit.open(out).batches(50, shuffle=False)
    for ours, late in zip(early, data.batches(50, shuffle=False, size=size, channels=channels), strict=True):
        np.testing.assert_array_equal(ours["image"], late["image"])
    assert shardkit.open(out)[0].format == store


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.integers(1, 120),
    st.integers(1, 50),
    st.sampled_from([2, 3, 6]),
    st.sampled_from(["global", "blocks", False]),
    st.booleans(),
)
def test_global_batches_do_not_depend_on_ranks_or_shards(
    corpus, tmp_path_factory, extra, shard, ranks, shuffle, by_width
):
    folder = tmp_path_factory.mktemp("ranks")
    write(
        corpus.listing(folder / "m.txt", corpus.rows[: 5 + extra]), folder / "out", root=corpus.root, shard_size=shard
    )
    data, options = (
        shardkit.open(folder / "out"),
        {"shuffle": shuffle, "size": (8, None if by_width else 8), "epoch": 2},
    )
    alone = indices(data.batches(12, **options))
    shares = [indices(data.batches(12 // ranks, rank=rank, world_size=ranks, **options)) for rank in range(ranks)]
    assert [[index for share in step for index in share] for step in zip(*shares, strict=True)] == alone
    assert sorted(index for step in alone for index in step) == list(range(5 + extra))


def test_each_pass_is_a_new_epoch_but_a_peek_is_none(data):
    epochs = [indices(data.batches(10, epoch=epoch, **LIGHT)) for epoch in range(4)]
    assert len({repr(epoch) for epoch in epochs}) == 4
    loader = data.batches(10, **LIGHT)
    unread, held = iter(loader), iter(loader)
    assert indices(islice(held, 3)) == epochs[0][:3]
    assert indices(loader) == epochs[0]
    assert indices(islice(loader, 20)) == epochs[1][:20]
    assert indices(islice(loader, len(loader))) == epochs[2]
    assert indices(unread) == epochs[3]
    loader.set_epoch(1)
    assert indices(loader) == epochs[1]


def test_only_train_is_shuffled_by_default(corpus, out):
    write(corpus.manifest, out, split="val")
    assert indices(shardkit.open(out).batches(300, **LIGHT)) == [list(range(300))]


@pytest.mark.slow
@pytest.mark.parametrize("options", [LIGHT, {"size": (8, None), "shuffle": "blocks"}])
def test_resume_at_every_step_on_other_ranks(data, options):
    loader, states, seen = data.batches(28, **options), [], []
    for _ in range(2):
        for batch in loader:
            seen.append(batch["index"].tolist())
            states.append(json.loads(json.dumps(loader.state_dict())))
    for done, state in enumerate(states[:-1], 1):
        halves = [data.batches(14, rank=rank, world_size=2, **options) for rank in range(2)]
        rest = []
        for half in halves:
            half.load_state_dict(state)
        for epoch in range(state["epoch"], 2):
            halves[0].set_epoch(epoch)
            rest += [first + second for first, second in zip(*map(indices, halves), strict=True)]
        assert rest == seen[done:]
    assert indices(data.batches(28, epoch=1, start_step=4, **options)) == seen[len(loader) + 4 :]


def test_a_state_refuses_another_dataset_or_order(data, corpus, out):
    state = data.batches(10, **LIGHT).state_dict()
    write(corpus.manifest, out, seed=1, shard_size=70)
    for loader, name in (
        (shardkit.open(out).batches(10, **LIGHT), "dataset"),
        (data.batches(20, **LIGHT), "global_batch_size"),
        (data.batches(10, seed=1, **LIGHT), "seed"),
    ):
        with pytest.raises(UsageError, match=name):
            loader.load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 2}, r"32 to 40 pixels high.*size="),
        ({"size": (8, 8), "fields": ("image", "labels")}, "no field 'labels'"),
        ({"size": (8, 8), "num_workers": 2}, "num_workers"),
        ({"size": (8, 8), "rank": 1}, "world_size"),
        ({"size": (8, 8), "rank": 0, "world_size": 7}, "drop_remainder"),
        ({"size": (8, 8), "start_step": 301}, "start_step"),
    ],
)
def test_wrong_options(data, options, message):
    with pytest.raises(UsageError, match=message):
        data.batches(**{"batch_size": 1} | options)


def test_fields_shape_the_batch(data):
    (image, width), label = next(
        iter(data.batches(5, size=(8, None), max_width=9, fields=(("image", "width"), "label")))
    )
    assert (image.shape[:2], image.shape[3], width.shape, len(label)) == ((5, 8), 3, (5,), 5)
    assert image.shape[2] == width.max() <= 9


def noisy(sample, rng):
    sample["image"][0, 0] = 1  # it must be writable
    sample["image"] = (sample["image"] / 255 + rng.random()).astype(np.float32)
    return sample


def by_index(loader):
    return {
        index: image.tobytes() for batch in loader for index, image in zip(batch["index"], batch["image"], strict=True)
    }


def test_a_transforms_randomness_follows_sample_and_epoch(data):
    options = {"size": (8, 16), "transform": noisy}
    loader = data.batches(32, workers=2, **options)
    first, second = by_index(loader), by_index(loader)
    assert first == by_index(data.batches(7, workers=0, shuffle=False, **options))
    assert all(first[index] != second[index] for index in range(300))
    assert next(iter(loader))["image"].dtype == np.float32


def test_a_transform_sees_full_size_and_may_change_size_and_text(data):
    turn = lambda sample, rng: {"image": sample.image.transpose(1, 0, 2), "text": sample.text[::-1]}  # noqa: E731
    batch = next(iter(data.batches(9, size=(16, None), transform=turn, workers=1)))
    for index, width, label in zip(batch["index"], batch["width"], batch["label"], strict=True):
        assert abs(width - 16 * data[index].height / data[index].width) <= 0.5
        assert data.alphabet.decode(label) == data[index].label[::-1]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_transforms_errors_name_the_sample(data, workers):
    fails = lambda sample, rng: sample if sample["index"] != 77 else 1 / 0  # noqa: E731
    with pytest.raises(TransformError, match=f"(?s){data[77].path}.*division by zero") as caught:
        list(data.batches(32, size=(8, 8), transform=fails, workers=workers))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(TransformError, match="float64"):
        list(
            data.batches(32, size=(8, 8), transform=lambda sample, rng: {"image": sample["image"] / 2}, workers=workers)
        )


def test_kept_batches_are_never_overwritten(data):
    loader = data.batches(4, workers=2, **LIGHT)
    kept = [{"index": batch["index"], "image": batch["image"][:, ::-1][:, ::-1]} for batch in loader]
    list(loader)
    assert by_index(kept) == by_index(data.batches(4, workers=0, **LIGHT))


@pytest.mark.slow
def test_workers_stop_and_leave_nothing(data):
    gc.collect()
    before = psutil.Process().num_fds()
    loader = data.batches(4, workers=2, **LIGHT)
    for _ in loader:
        assert len(children(WORKER)) == 2
        break
    assert not children(WORKER)
    with pytest.raises(ZeroDivisionError):
        for _ in loader:
            raise ZeroDivisionError
    assert not children(WORKER)
    list(loader)
    del loader
    assert not children(WORKER)
    wait_until(lambda: psutil.Process().num_fds() <= before, 5)


def test_a_dead_worker_is_an_error(data):
    with pytest.raises(WorkerError, match="signal 9"):
        for step, _ in enumerate(data.batches(1, workers=1, **LIGHT)):
            if step == 1:
                children(WORKER, os.getpid())[-1].kill()


def test_workers_die_with_their_parent_even_in_a_transform(data):
    text = f"""
import shardkit, time
stall = lambda sample, rng: (print(flush=True), time.sleep(600))
list(shardkit.open({data.shards.store.url!r}).batches(4, size=(8, 8), workers=2, transform=stall))
"""
    with psutil.Popen([sys.executable, "-c", text], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        workers = wait_until(lambda: len(found := children(WORKER, parent.pid)) == 2 and found)
        parent.kill()
        wait_until(lambda: not any(map(is_alive, workers)), 5)


@pytest.mark.slow
def test_it_needs_no_room_in_dev_shm(data, tmp_path):
    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    text = """
import sys, shardkit
print(sum(len(batch["image"]) for batch in shardkit.open(sys.argv[1]).batches(150, size=(400, 400), workers=2)))
"""
    confined = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    command = ["unshare", "-m", "sh", "-c", confined, "sh", sys.executable, "-c", text, data.shards.store.url]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "300\n"


def test_a_script_with_no_guard_and_a_function_of_its_own(data, tmp_path):
    text = """
import sys, shardkit
def black(sample, rng):
    sample["image"][:] = LEVEL
    return sample
LEVEL = 7
loader = shardkit.open(sys.argv[1]).batches(100, size=(8, 8), transform=black, workers=2)
print({int(batch["image"].mean()) for batch in loader})
"""
    done = script(tmp_path, text, data.shards.store)
    assert (done.stdout, done.stderr) == ("{7}\n", "")


@pytest.fixture(scope="module")
def many(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    write(corpus.repeated(folder / "m.txt", 12_000), folder / "out", root=corpus.root, shard_size=5000)
    return folder / "out", sum(len(data) for name, data in tree(folder / "out").items() if name.endswith("tfrecord"))


def test_a_rank_fetches_about_its_own_share_in_large_ranges(many, slow_store):
    server = slow_store(many[0])
    loader = shardkit.open("s3://data", storage_options=server.s3).batches(64, rank=1, world_size=4, workers=0, **LIGHT)
    server.counts()
    for _ in range(4):
        list(loader)
    counts = server.counts()
    assert many[1] * 0.9 < counts["bytes"] < many[1] * 1.3  # with what it has ready for the next epoch
    assert counts["GET"] < 12_000 / 25


@pytest.mark.slow
@pytest.mark.parametrize("share", [2, 0.5])
def test_the_disk_cache_is_used_and_bounded(many, slow_store, tmp_path, share):
    server, limit = slow_store(many[0]), int(many[1] * share)
    remote = shardkit.open(server.url + "/data")
    options = {"cache": tmp_path, "cache_size": limit, "workers": 0, **LIGHT}
    expected = by_index(first := remote.batches(256, **options))
    first.close()
    chunk = wait_until(lambda: next(tmp_path.rglob("1"), None))
    chunk.write_bytes(bytes(cache.CHUNK + 4))
    loader = remote.batches(256, **options)
    server.counts()
    assert by_index(loader) == expected
    assert share < 1 or server.counts()["bytes"] <= 2 * cache.CHUNK
    loader.close()
    assert min(limit, many[1]) * 0.9 < sum(map(len, tree(tmp_path).values())) <= limit + 20


def test_a_whole_epoch_follows_the_last_step_and_set_epoch_holds(data):
    epochs = [indices(data.batches(10, epoch=epoch, **LIGHT)) for epoch in range(8)]
    loader = data.batches(10, start_step=29, **LIGHT)
    assert [loader.peek()["index"].tolist()] == indices(islice(loader, 1)) == epochs[0][29:]
    for step, batch in enumerate(loader):
        assert batch["index"].tolist() == epochs[1][step]
        if step == 3:
            loader.set_epoch(7)
    assert indices(loader) == epochs[7]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_transform_follows_a_schedule(data, workers):
    level = {}
    paint = lambda sample, rng: {"image": np.full((1, 1), level["now"] + sample["epoch"], np.uint8)}  # noqa: E731
    loader = data.batches(100, channels=1, transform=paint, workers=workers)
    for epoch, level["now"] in enumerate([10, 20]):
        assert {value for batch in loader for value in batch["image"].ravel()} == {level["now"] + epoch}


def test_a_transforms_bad_text_names_the_sample(data):
    with pytest.raises(TransformError, match=f"(?s){data[0].path}.*'#'"):
        list(data.batches(9, shuffle=False, workers=0, transform=lambda sample, rng: sample | {"text": "#"}, **LIGHT))


def test_look_alike_arguments_are_refused(data, corpus):
    from PIL import Image

    for mistake in (
        lambda: shardkit.preprocess(Image.new("P", (4, 4))),
        lambda: shardkit.open(data.shards.store.url, alphabet="alphabet.json", unknown="strip"),
        lambda: shardkit.mix([data], weights=0.5),
        lambda: data.batches(1, cache=True, **LIGHT),
        lambda: data.batches(1, time_steps=lambda width: None, **LIGHT),
        lambda: data.batches(1, **LIGHT).load_state_dict(None),
    ):
        with pytest.raises(UsageError):
            mistake()


def test_a_bucket_is_read_after_a_fork(data, slow_store, tmp_path):
    text = """
import multiprocessing, sys, shardkit
data = shardkit.open("s3://data", storage_options={"endpoint_url": sys.argv[1]})
data[0]
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(data.__getitem__, [150]).get(30).path)
"""
    assert script(tmp_path, text, slow_store(data.shards.store.url).url).stdout == data[150].path + "\n"
