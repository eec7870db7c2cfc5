"""Worker processes, and the cores that they may use."""

import os
import subprocess
import sys
from functools import partial

import psutil
import pytest

from helpers import wait_until
from shardkit.errors import WorkerError
from shardkit.runtime import machine
from shardkit.runtime.workers import Pool

# The task stops the driver, so that its long answer fills the socket, and is ended by an alarm while it waits there.
TASKS = """
import os, signal

def die_while_answering():
    os.kill(os.getppid(), signal.SIGSTOP)
    signal.setitimer(signal.ITIMER_REAL, 1)
    return bytes(5_000_000)
"""
DRIVER = """
import time
from functools import partial
from shardkit import ShardkitError
from shardkit.runtime.workers import Pool
from tasks import die_while_answering

try:
    with Pool(2, None, []) as pool:
        pool.start()
        list(pool.run([(0, partial(time.sleep, 100)), (1, die_while_answering)]))
except ShardkitError as error:
    raise SystemExit(str(error))
"""


@pytest.mark.slow
@pytest.mark.parametrize("preamble", ["", "import fsspec"], ids=["forked", "spawned"])
def test_a_worker_that_dies_half_way_through_its_answer_ends_the_run(tmp_path, preamble):
    (tmp_path / "tasks.py").write_text(TASKS)
    (tmp_path / "driver.py").write_text(preamble + DRIVER)
    driver = psutil.Popen([sys.executable, tmp_path / "driver.py"], stderr=subprocess.PIPE, text=True)
    try:
        wait_until(lambda: any(child.status() == psutil.STATUS_ZOMBIE for child in driver.children()))
        workers = driver.children()
        driver.resume()
        assert driver.wait(60) == 1
    finally:
        if driver.is_running():
            driver.kill()
    assert driver.stderr.read().startswith("a worker process died")
    assert not any(worker.is_running() for worker in workers)


def test_large_tasks_and_answers_pass_each_other_and_errors_keep_their_type():
    with Pool(2, None, []) as pool:
        pool.start()
        tasks = [(number, (b"a" * 1_000_000 * number).upper) for number in range(8)]
        assert dict(pool.run(tasks)) == {number: b"A" * 1_000_000 * number for number in range(8)}
        with pytest.raises(ZeroDivisionError):
            list(pool.run([(0, partial(divmod, 1, 0))]))


def test_a_worker_that_exits_fails_the_run():
    with Pool(2, None, []) as pool, pytest.raises(WorkerError, match="died"):
        pool.start()
        list(pool.run([(0, partial(os._exit, 1))]))


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CONTROL_GROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(8), raising=False)
    assert machine.usable_cores() == cores


def test_a_worker_that_is_thrown_out_of_a_task_says_why(capfd):
    with Pool(2, None, []) as pool, pytest.raises(WorkerError):
        pool.start()
        list(pool.run([(0, partial(exec, "raise GeneratorExit('the cause')"))]))
    assert "GeneratorExit: the cause" in capfd.readouterr().err
