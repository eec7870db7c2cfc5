"""Every launcher and trainer, on two real ranks. launched.py is the program that they run."""

import json
import os
import socket
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from helpers import write

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
PROGRAM = Path(__file__).with_name("launched.py")
TRAIN, VAL = 101, 37


def itself(folder):
    return [([sys.executable], {})]


def torchrun(folder):
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, f"--rdzv-endpoint={folder}/agents"]
    return [(command, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})]


def by_variables(rank_variable, **variables):
    both = variables | {"RANK_VARIABLE": rank_variable}
    return lambda folder: [([sys.executable], both | {rank_variable: rank}) for rank in "01"]


srun = by_variables("SLURM_PROCID", SLURM_NTASKS="2", SLURM_STEP_NUM_TASKS="2", SLURM_STEP_ID="0")
mpirun = by_variables("OMPI_COMM_WORLD_RANK", OMPI_COMM_WORLD_SIZE="2", OMPI_COMM_WORLD_LOCAL_SIZE="2")


def tf_config(folder):
    cluster = {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}  # never dialled, as no strategy is made
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}}) for rank in range(2)]
    return [([sys.executable], {"TF_CONFIG": config}) for config in configs]


# The launcher, the trainer in launched.py, and the steps that each checkpoint leaves to do.
OWN_LOOP = {"end-of-epoch": 26, "mid-epoch": 21}
LIGHTNING = {"end-of-epoch": 26, "mid-epoch": 23, "last-step": 26, "after-validation": 13}
CASES = {
    "Lightning's launcher": (itself, "lightning", LIGHTNING),
    "Lightning, torchrun, reloaded": (torchrun, "lightning_late", LIGHTNING),
    "Lightning, 5 steps an epoch": (itself, "lightning_short", dict(zip(LIGHTNING, [10, 7, 10, 5], strict=True))),
    "accelerate": (torchrun, "accelerate", OWN_LOOP),
    "Hugging Face": (torchrun, "hugging_face", OWN_LOOP),
    "mp.spawn": (itself, "spawn", OWN_LOOP),
    "srun": (srun, "plain", OWN_LOOP),
    "mpirun": (mpirun, "plain", OWN_LOOP),
    "JAX": (srun, "jax", OWN_LOOP),
    "TF_CONFIG": (tf_config, "tensorflow", OWN_LOOP),
}


@pytest.fixture(scope="module")
def splits(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("launched")
    for split, rows in ("train", corpus.rows[:TRAIN]), ("val", corpus.rows[-VAL:]):
        write(corpus.listing(folder / f"{split}.txt", rows), folder / "out", root=corpus.root, split=split)
    return folder / "out"


def launch(launcher, trainer, dataset, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    shared |= {"MASTER_PORT": str(port), "COORDINATOR": f"127.0.0.1:{port}"}
    with open(folder / "log", "a") as log:
        processes = [
            psutil.Popen(
                [*command, PROGRAM, trainer, dataset, folder], env=os.environ | shared | own, stdout=log, stderr=log
            )
            for command, own in launcher(folder)
        ]
    try:
        for process in processes:
            assert process.wait(280) == 0, (folder / "log").read_text()
    finally:
        for process in processes:
            with suppress(psutil.Error):
                for one in *process.children(recursive=True), process:
                    one.kill()
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_train_resume_and_evaluate_exactly(case, splits, tmp_path):
    launcher, trainer, steps_left = CASES[case]
    ranks = launch(launcher, trainer, splits, tmp_path)
    assert {address for rank in ranks for address in rank["listening"]} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

    steps = [step for rank in ranks for step in rank["runs"]["unbroken"]]
    epochs = [[index for own, indices, _ in steps if own == epoch for index in indices] for epoch in range(3)]
    assert len({tuple(epoch) for epoch in epochs}) == 3
    for epoch in epochs:
        if trainer == "lightning_short":
            assert len(epoch) == len(set(epoch)) == 40
        else:
            assert set(epoch) == set(range(TRAIN))
            # The Trainer's own sampler fills the last batches with samples from the epoch's start.
            assert len(epoch) == (104 if trainer == "hugging_face" else TRAIN)
    draws = Counter(draw for _, _, own in steps for draw in own)
    assert len(draws) >= sum(len(set(epoch)) for epoch in epochs)

    for rank in ranks:
        for run, left in steps_left.items():
            assert rank["runs"][run] == rank["runs"]["unbroken"][-left:], run
        if plain := rank["runs"].get("no callback"):  # the same samples, and fresh random numbers
            assert [step[:2] for step in plain] == [step[:2] for step in rank["runs"]["mid-epoch"]]
            assert len({draw for _, _, own in plain for draw in own}) == 4 * len(plain)
        if trainer in ("accelerate", "hugging_face"):
            assert rank["gathered"] == list(range(VAL))
    if trainer != "hugging_face":
        assert sorted(ranks[0]["evaluated"] + ranks[1]["evaluated"]) == list(range(VAL))
    if trainer not in ("hugging_face", "tensorflow"):
        assert "rank 1 of 2 reads 51 of 101 samples" in (tmp_path / "log").read_text()
