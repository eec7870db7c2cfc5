"""How a loader finds its rank, and what it does if it cannot. tests/adapters/test_launchers.py has real groups."""

import json
import pickle

import pytest

import shardkit
from helpers import indices, script
from shardkit.errors import UsageError
from shardkit.loading import ranks
from shardkit.runtime import machine

LIGHT = {"size": (8, 8), "fields": None, "workers": 0}
CLUSTER = {"cluster": {"chief": ["127.0.0.1:1"], "worker": ["127.0.0.1:2"]}, "task": {"type": "worker", "index": 0}}


@pytest.fixture
def variables(monkeypatch):
    def variables(given):
        for name, value in given.items():
            monkeypatch.setenv(name, str(value))

    return variables


@pytest.fixture
def group(monkeypatch):
    def group(*place):
        monkeypatch.setattr(ranks, "live_group", lambda: ranks.Placement(*place, "a group") if place else None)

    return group


def share(data, rank, world_size, **options):
    return indices(data.batches(10, rank=rank, world_size=world_size, **LIGHT, **options))


def test_options_come_before_a_group_and_a_group_before_variables(data, variables, group, caplog):
    loader = data.batches(10, **LIGHT)
    variables({"RANK": 3, "WORLD_SIZE": 4})
    assert indices(loader) == share(data, 3, 4)
    group(1, 2)
    assert (len(loader), indices(loader)) == (15, share(data, 1, 2, epoch=1))
    assert len(share(data, 0, 1)) == len(list(data.batches(10, world_size=1, **LIGHT))) == 30
    group()
    assert indices(loader) == share(data, 1, 2, epoch=2)
    assert "that has ended" in caplog.messages[-1]
    assert [message.split(";")[0] for message in caplog.messages] == [
        "shardkit: rank 3 of 4 reads 75 of 300 samples, in 8 steps",
        "shardkit: rank 1 of 2 reads 150 of 300 samples, in 15 steps",
        "shardkit: rank 1 of 2 reads 150 of 300 samples, in 15 steps",
    ]


@pytest.mark.parametrize(
    "given",
    [
        {"WORLD_SIZE": 2, "LOCAL_RANK": 1, "NODE_RANK": 0},
        {"SLURM_STEP_NUM_TASKS": 2, "SLURM_NTASKS": 8, "SLURM_PROCID": 0},
        {"SLURM_NTASKS": 2, "SLURM_STEP_ID": 0, "SLURM_PROCID": 0},
        {"OMPI_COMM_WORLD_SIZE": 2},
        {"PMI_SIZE": 2},
        {"TF_CONFIG": json.dumps(CLUSTER)},
    ],
)
def test_several_processes_with_no_rank_are_refused_at_the_second_batch(data, variables, given):
    state = data.batches(10, rank=0, world_size=2, start_step=3, **LIGHT).state_dict()
    variables(given)
    loader = data.batches(10, **LIGHT)
    assert len(loader) == 30
    loader.load_state_dict(state)
    next(batches := iter(loader))
    with pytest.raises(UsageError, match=rf"{next(iter(given))} shows 2 processes.*rank=0, world_size=1"):
        next(batches)
    assert len(share(data, 0, 1)) == 30


@pytest.mark.parametrize(
    "given",
    [
        {"SLURM_NTASKS": 4, "SLURM_PROCID": 0},
        {"SLURM_NTASKS": 4, "SLURM_PROCID": 0, "SLURM_STEP_ID": 4294967290},
        {"SLURM_NTASKS": 4, "SLURM_STEP_NUM_TASKS": 1, "SLURM_STEP_ID": 2},
        {"WORLD_SIZE": 1},
        {"TF_CONFIG": "{}"},
        {"TF_CONFIG": json.dumps(CLUSTER | {"task": {"type": "evaluator", "index": 0}})},
    ],
)
def test_one_process_is_left_alone(data, variables, given, caplog):
    variables(given)
    assert (len(list(data.batches(10, **LIGHT))), caplog.text) == (30, "")


def test_a_state_may_load_before_the_group_and_must_fit_it(data, group):
    state = data.batches(10, rank=0, world_size=2, epoch=1, start_step=12, **LIGHT).state_dict()
    fitting, alone, too_many = loaders = [data.batches(10, **LIGHT) for _ in range(3)]
    for loader in loaders:
        loader.load_state_dict(state)
        assert loader.state_dict() == state
    with pytest.raises(UsageError, match="global_batch_size is 20, and here it is 10"):
        list(alone)
    alone.set_epoch(0)
    assert len(list(alone)) == 30
    next(iter(fitting))
    group(1, 2)
    assert indices(fitting) == share(data, 1, 2, epoch=1)[12:]
    group(1, 3)
    with pytest.raises(UsageError, match="global_batch_size is 20, and here it is 30"):
        next(iter(too_many))


def test_a_group_that_starts_within_a_pass_is_refused(data, group):
    batches = iter(data.batches(10, **LIGHT))
    next(batches), next(batches)
    group(0, 2)
    with pytest.raises(UsageError, match="in the middle of a pass"):
        next(batches)


def test_a_pickled_loader_keeps_its_position_and_finds_its_own_rank(data, group):
    group(0, 2)
    loader = data.torch_loader(10, transform=lambda sample, rng: sample, epoch=2, start_step=4, **LIGHT)
    next(iter(loader))
    group(1, 2)
    assert indices(pickle.loads(pickle.dumps(loader))) == share(data, 1, 2, epoch=2)[4:]


@pytest.mark.parametrize(("count", "world_size"), [(37, 2), (5, 4), (3, 5)])
def test_evaluation_has_every_image_once_at_its_own_size(dataset, corpus, tmp_path, out, count, world_size):
    rows = corpus.rows[:count]
    shardkit.write(corpus.listing(tmp_path / "m.txt", rows), out, root=corpus.root, split="val", quiet=True)
    data = shardkit.open(out)
    loaders = [data.batches(1, rank=rank, world_size=world_size) for rank in range(world_size)]
    for _ in range(2):
        passes = list(map(list, loaders))
        assert list(map(len, passes)) == list(map(len, loaders))
        seen = [(batch["index"][0], batch["image"].shape[1:3]) for one in passes for batch in one]
        assert sorted(seen) == [(index, (sample.height, sample.width)) for index, sample in enumerate(data)]
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
    with pytest.raises(UsageError, match="drop_remainder"):
        data.batches(1, rank=0, world_size=world_size, shuffle=True)


@pytest.mark.parametrize(
    ("usable", "given", "place", "expected"),
    [
        (32, {}, (), 32),
        (16, {"LOCAL_WORLD_SIZE": 4}, (0, 8), 4),
        (32, {}, (0, 4), 8),
        (32, {"OMPI_COMM_WORLD_LOCAL_SIZE": 4}, (0, 16), 8),
        (8, {"SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, (0, 8), 8),
        (16, {"SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": 16}, (), 4),
        (32, {}, (0, 64), 1),
    ],
)
def test_cores_are_shared_among_a_machines_ranks(monkeypatch, variables, group, usable, given, place, expected):
    monkeypatch.setattr(machine, "usable_cores", lambda: usable)
    monkeypatch.setattr(machine, "all_cores", lambda: 32)
    variables(given)
    group(*place)
    assert ranks.own_cores() == expected


@pytest.mark.slow
def test_no_framework_is_imported_or_started(data, tmp_path):
    text = """
import sys, shardkit
data = shardkit.open(sys.argv[1])
list(data.batches(100, size=(8, 8)))
print({"torch", "jax", "tensorflow", "keras"} & sys.modules.keys())
import jax
list(data.batches(100, size=(8, 8)))
print(jax._src.xla_bridge.backends_are_initialized())
jax.devices()
print(len(list(data.batches(100, size=(8, 8)))))
"""
    assert script(tmp_path, text, data.shards.store).stdout.split() == ["set()", "False", "3"]
