"""Few open files, little memory, and output that goes nowhere."""

import errno
import os
import subprocess

import pytest

from helpers import COMMAND, contents, script


def in_shell(before, *arguments, after=""):
    command = ["bash", "-c", f'{before} "$@" {after}', "-", *COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_few_open_files_cause_no_retry(corpus, tmp_path, out):
    program = f"""
import resource, shardkit
from shardkit.storage import base, connect
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
held = [open("/dev/null") for _ in range(30)]
del base.Backoff.wait
names = {[path for path, _ in corpus.rows]!r}
print(len(connect({str(corpus.root)!r}).spans(names, [0] * 300, [1] * 300)))
print(shardkit.write({str(corpus.manifest)!r}, {str(out)!r}, quiet=True, workers=2).written)
"""
    assert script(tmp_path, program).stdout.split() == ["300", "300"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
@pytest.mark.parametrize(
    ("streams", "status", "said"),
    [
        (">&- 2>&-", 0, ""),
        ("2>/dev/full", 0, ""),
        (">/dev/full", 1, "shardkit: cannot write to standard output: No space left on device."),
    ],
)
def test_output_that_goes_nowhere_costs_no_dataset(corpus, out, streams, status, said):
    done = in_shell("", "write", corpus.manifest, out, after=streams)
    assert done.returncode == status
    assert said in done.stderr
    assert "Traceback" not in done.stderr
    assert contents(out) == corpus.rows


@pytest.mark.skipif(not os.path.exists("/proc/self"), reason="needs Linux")
def test_a_limit_on_addresses_leaves_room_for_workers(corpus, out):
    assert in_shell("ulimit -v 500000;", "write", corpus.manifest, out, "--workers", 8).returncode == 0


@pytest.mark.parametrize(
    ("error", "said"),
    [
        ("MemoryError()", "out of memory"),
        ("ImportError('cv2.so: failed to map segment from shared object')", "out of memory"),
        ('RuntimeError("can\'t start new thread")', "cannot start a thread"),
        (f"OSError({errno.EMFILE}, '')", "too many open files"),
    ],
)
def test_a_shortage_is_one_line(tmp_path, error, said):
    program = f"""
import shardkit, shardkit.cli
def verify(**options): raise {error}
shardkit.verify = verify
print(shardkit.cli.main(["verify", "x"]))
"""
    done = script(tmp_path, program)
    assert (done.stdout, done.stderr.count("\n")) == ("1\n", 1)
    assert done.stderr.startswith(f"shardkit: {said}")
