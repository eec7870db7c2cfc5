"""Keras takes `batches` on every back end, and `KerasCheckpoint` is exact there."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from helpers import script
from shardkit.errors import UsageError


def journal(steps):
    """When each sample came last, and how often, as keras_program.py notes it."""
    last, times = np.zeros(300), np.zeros(300)
    for clock, indices in enumerate(steps, 1):
        last[indices] = clock
        times[indices] += 1
    return [last.tolist(), times.tolist()]


@pytest.mark.slow
@pytest.mark.parametrize("back_end", ["torch", "jax", "tensorflow"])
def test_fit_and_resume(data, tmp_path, back_end):
    text, environment = Path(__file__).with_name("keras_program.py").read_text(), {"KERAS_BACKEND": back_end}
    results = json.loads(script(tmp_path, text, data.shards.store, tmp_path, env=os.environ | environment).stdout)
    loader = data.batches(20, fields="index")
    steps = [indices for _ in range(3) for indices in loader]
    seen = lambda run: [run["last"], run["times"]]  # noqa: E731

    unbroken = results["unbroken"]
    assert (seen(unbroken), unbroken["validations"], results["in order"]) == (journal(steps), 3, True)
    for run in *results["resumed"], results["in thirds"]:
        assert (seen(run), run["weight"]) == (seen(unbroken), pytest.approx(unbroken["weight"], abs=1e-6))
    assert seen(results["from a step"]) == journal(steps[11:])
    assert results["evaluations"][0] == results["evaluations"][2] != results["evaluations"][1]
    assert results["second fit"]["times"] == [1] * 300
    if back_end == "jax":
        assert seen(results["rank 1 of 2"]) == journal([indices[10:] for indices in steps[:15]])


def test_nothing_but_keras_can_index_a_loader(data):
    loader = data.batches(20, fields="index")
    with pytest.raises(UsageError, match="torch_dataset"):
        [loader[step] for step in range(len(loader))]
