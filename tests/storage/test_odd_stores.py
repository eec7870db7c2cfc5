"""Servers, archives, databases and machines that differ from the usual ones."""

import json
import os
import shutil
import socket
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import cli, contents, encoded, pixels, write
from servers import PASSWORD
from shardkit.errors import OutputError
from shardkit.sources.readers.database import LmdbFiles
from shardkit.storage import connect, connect_images, lease


def test_an_sftp_server_without_posix_rename(place, monkeypatch):
    import asyncssh

    def unsupported(*arguments):
        raise asyncssh.SFTPOpUnsupported("no such extension")

    monkeypatch.setattr(asyncssh.SFTPServer, "posix_rename", unsupported)
    folder = place("sftp", {"a": b"old", "b": b"kept"})
    store = connect(folder.url, folder.options)
    store.put("a", b"new")
    store.put("c", b"added")
    store.move([("gone", "b")])
    assert folder.files() == {"a": b"new", "b": b"kept", "c": b"added"}


def test_an_ssh_alias_keeps_its_capitals(ssh_server, tmp_path):
    port, known = ssh_server
    (tmp_path / "config").write_text(f"Host *\n  HostName 127.0.0.1\nHost MyBox\n  Port {port}\nHost *\n  Port 9\n")
    (tmp_path / "a").write_bytes(b"x")
    options = {"known_hosts": known, "client_keys": None, "config": [str(tmp_path / "config")]}
    assert connect(f"sftp://ada:{PASSWORD}@MyBox{tmp_path}", options).get("a") == b"x"


@pytest.mark.parametrize(("name", "encoding"), [("café", "utf-8"), ("猫", "utf-8"), ("café", "cp437")])
def test_zip_names_without_the_flag_for_utf8(tmp_path, name, encoding):
    spelled = name.encode(encoding)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("Q" * len(spelled), b"x")
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"Q" * len(spelled), spelled))
    store = connect_images(tmp_path / "a.zip")
    assert (store.list(), store.get(name)) == ([name], b"x")


@pytest.fixture
def database(tmp_path):
    import lmdb

    with lmdb.open(str(tmp_path / "db")) as environment, environment.begin(write=True) as transaction:
        transaction.put(b"num-samples", b"3")
        for number in 1, 2, 3:
            transaction.put(b"image-%09d" % number, encoded(pixels(number)))
            transaction.put(b"label-%09d" % number, b"word%d" % number)
    return tmp_path / "db"


def test_threads_share_a_database(database):
    files, names = LmdbFiles(str(database / "data.mdb")), ["label-000000001", "label-000000002"]
    unfinished = files.read(names)
    assert next(unfinished) == (0, b"word1")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: dict(files.read(names)), range(200))) == [{0: b"word1", 1: b"word2"}] * 200


def test_a_database_that_the_caller_has_open(database, out):
    import lmdb

    with lmdb.open(str(database), readonly=True) as environment:
        write(database, out, shuffle=False, workers=2)
        assert environment.stat()["entries"] == 7
    assert [label for _, label in contents(out)] == ["word1", "word2", "word3"]


@pytest.mark.parametrize("is_here", [True, False], ids=["this machine", "a namesake"])
def test_a_lease_of_a_process_that_is_not_seen_here(tmp_path, monkeypatch, is_here):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    store, name = connect(tmp_path), f"{lease.FOLDER}/other.lease"
    with lease.hold(store) as own:
        owner = json.loads(store.get(own.name))
    assert (owner["host"], owner["pid"]) == (socket.gethostname(), os.getpid())
    store.put(name, json.dumps(owner | {"pid": ended.pid} | ({} if is_here else {"process_table": "x"})).encode())
    monkeypatch.setattr(lease, "_is_beating", lambda *_: True)
    if is_here:
        with lease.hold(store):
            assert not store.exists(name)
    else:
        with pytest.raises(OutputError, match="being written"), lease.hold(store):
            pass
        assert store.exists(name)


def test_a_command_that_reads_a_zip_ends_in_silence(corpus, tmp_path, out):
    done = cli(
        "write", shutil.make_archive(tmp_path / "images", "zip", corpus.root), out, "--labels", "none", "--quiet"
    )
    assert (done.returncode, done.stderr) == (0, "")
