"""A read and a survey give a file the same stamp, which changes when the file does."""

import os
import subprocess
import sys

import pytest

from servers import stamps_now, stamps_read
from shardkit.sources.readers.database import LmdbFiles
from shardkit.storage import Root, connect


def test_a_disk_sees_a_rewrite_that_keeps_the_time_and_other_processes_agree(tmp_path):
    names = [f"{number}.jpg" for number in range(300)]
    for name in names:
        (tmp_path / name).write_bytes(b"old")
    root, target = Root(connect(tmp_path)), tmp_path / names[7]
    before, status = stamps_read(root, names), target.stat()
    while target.stat().st_ctime_ns == status.st_ctime_ns:
        target.write_bytes(b"new")
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = stamps_now(root, names)
    assert [at for at in range(300) if before[at] != after[at]] == [7]
    assert stamps_read(root, [f"file://{tmp_path}/{name}" for name in names]) == after
    code = f"from shardkit.storage import connect; print(next(connect({str(tmp_path)!r}).status(['7.jpg']))[1].stamp)"
    assert int(subprocess.check_output([sys.executable, "-c", code])) == after[7]


def test_an_entry_of_a_database(tmp_path):
    import lmdb

    def stamps(value):
        with lmdb.open(str(tmp_path / "db"), subdir=False) as database, database.begin(write=True) as transaction:
            transaction.put(b"a", value)
            transaction.put(b"b", b"same")
        root = Root(LmdbFiles(str(tmp_path / "db")))
        found = stamps_read(root, ["a", "b", "gone"])
        assert found == stamps_now(root, ["a", "b", "gone"])
        return found

    old, new = stamps(b"old"), stamps(b"new")
    assert (old[0] != new[0], old[1] == new[1] > 0, new[2]) == (True, True, 0)


@pytest.mark.slow
def test_a_time_in_whole_seconds_counts_only_once_it_is_past(place):
    folder = place("sftp")
    folder.put({"a": b"old"}, age=-60)
    root = Root(connect(folder.url, folder.options))
    assert stamps_read(root, ["a"]) == stamps_now(root, ["a"]) == [0]
