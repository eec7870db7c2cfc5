"""A real Dask cluster of separate processes."""

import subprocess

import psutil
import pytest

from bench.remote import dask_cluster
from helpers import COMMAND, shard_files, tree, wait_until, write
from servers import free_port
from shardkit.errors import TooManyRejects, WorkerError


@pytest.fixture
def cluster(tmp_path):
    with dask_cluster(tmp_path) as running:
        yield running


@pytest.mark.slow
def test_a_lost_worker_costs_only_its_task(cluster, corpus, tmp_path, out):
    address, workers = cluster
    manifest = corpus.repeated(tmp_path / "m.txt", 30_000)
    write(manifest, tmp_path / "expected", root=corpus.root, shard_size="3MB")
    arguments = ["write", manifest, out, "--root", corpus.root, "--shard-size", "3MB", "--cluster", address]
    driver = psutil.Popen([*COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, text=True)
    wait_until(lambda: len(list(out.glob("__shardkit__/work-train/*.part"))) > 4)
    workers[0].kill()
    assert not (out / "shardkit.json").exists()
    assert driver.wait() == 0, driver.stderr.read()
    assert tree(out) == tree(tmp_path / "expected")


@pytest.mark.slow
def test_buckets_in_and_out_and_errors_from_the_cluster(cluster, corpus, place, tmp_path, out, monkeypatch):
    address, workers = cluster
    rows = corpus.rows[:40]
    manifest = corpus.listing(tmp_path / "m.txt", [*rows, ("gone.jpg", "x")])
    bucket = place("s3", {path: corpus.image(row) for row, (path, _) in enumerate(rows)})
    options = {"root": bucket.url, "storage_options": bucket.options, "cluster": address}
    with pytest.raises(TooManyRejects):
        write(manifest, tmp_path / "strict", max_bad=0, **options)
    write(manifest, bucket / "out", **options)
    write(manifest, out, root=corpus.root)
    assert (
        shard_files(out).items() <= {name.removeprefix("out/"): data for name, data in bucket.files().items()}.items()
    )

    table = [
        ("file", "text\tscore\tkind\tpair"),
        *((path, f"a\t{at},5\tk{at % 3}\t{rows[0][0]}") for at, (path, _) in enumerate(rows)),
    ]
    given = {"root": corpus.root, "keep_columns": "score:float,kind:class,pair:image"}
    write(corpus.listing(tmp_path / "table.txt", table), tmp_path / "far", cluster=address, **given)
    write(tmp_path / "table.txt", tmp_path / "near", **given)
    assert tree(tmp_path / "far") == tree(tmp_path / "near")

    monkeypatch.setattr("shardkit.runtime.cluster.__version__", "0.0.0")
    with pytest.raises(WorkerError, match=r"the driver 0\.0\.0"):
        write(manifest, tmp_path / "other", **options)
    monkeypatch.setattr("shardkit.runtime.cluster._NO_WORKER_SECONDS", 1)
    for worker in workers:
        worker.kill()
        worker.wait()
    with pytest.raises(WorkerError, match="no worker"):
        write(manifest, tmp_path / "other", **options)


def test_no_scheduler(corpus, out, monkeypatch):
    monkeypatch.setattr("shardkit.runtime.cluster._CONNECT_SECONDS", 0.2)
    with pytest.raises(WorkerError, match="cannot reach a Dask scheduler"):
        write(corpus.manifest, out, cluster=f"127.0.0.1:{free_port()}")
