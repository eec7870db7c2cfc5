"""Guarantee 6, the cost in requests, credentials and secrets."""

import http.server
import json
import shutil
import signal
import threading
import time
from contextlib import contextmanager
from functools import partial

import pytest

import shardkit
from helpers import cli, contents, make_corpus, rejects, shard_files, tree, wait_until, write
from servers import PASSWORD, free_port
from shardkit.errors import Fault, StorageError
from shardkit.redaction import redact
from shardkit.storage import LocalStore, connect, local, window


def roots(server):
    return {"s3": {"root": "s3://data", "storage_options": server.s3}, "http": {"root": f"{server.url}/data"}}


@pytest.fixture(scope="module")
def expected(corpus, tmp_path_factory):
    write(corpus.manifest, folder := tmp_path_factory.mktemp("expected"))
    return shard_files(folder)


@pytest.mark.parametrize("kind", ["s3", "http"])
def test_one_request_an_image(corpus, slow_store, out, kind, expected):
    server = slow_store(corpus.root)
    write(corpus.manifest, out, **roots(server)[kind])
    counts = server.counts()
    assert 300 <= counts["GET"] + counts["HEAD"] + counts["LIST"] <= 306
    assert shard_files(out) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3", "http"])
@pytest.mark.parametrize("outage", ["busy", "expired", "forbidden", "gone", "drop"])
def test_a_short_outage_loses_nothing(corpus, slow_store, out, kind, outage, expected, monkeypatch):
    monkeypatch.setenv("SHARDKIT_RETRY_SECONDS", "30")
    server = slow_store(corpus.root, "--fail-every", 50, "--down-after", 150, "--down-for", 0.5, "--outage", outage)
    write(corpus.manifest, out, max_bad="100%", workers=1, **roots(server)[kind])
    assert shard_files(out) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3", "http"])
@pytest.mark.parametrize(
    ("outage", "cause"),
    [("busy", "Slow ?Down"), ("expired", "(?i)expired"), ("forbidden", "expired"), ("gone", "gone away")],
)
def test_a_long_outage_stops_the_run_which_resumes(corpus, slow_store, out, kind, outage, cause, expected, monkeypatch):
    monkeypatch.setenv("SHARDKIT_RETRY_SECONDS", "0.3")
    server = slow_store(corpus.root, "--down-after", 150, "--down-for", 2, "--outage", outage)
    source = roots(server)[kind]
    with pytest.raises(StorageError, match=cause):
        write(corpus.manifest, out, max_bad="100%", workers=1, **source)
    monkeypatch.setenv("SHARDKIT_RETRY_SECONDS", "30")
    wait_until(lambda: not isinstance(dict(connect(server.url).stat(["data/manifest.txt"]))[0], Fault))
    assert write(corpus.manifest, out, workers=1, **source).resumed
    assert shard_files(out) == expected


def test_an_unreachable_store_is_unknown_and_never_missing(corpus, out, monkeypatch):
    monkeypatch.setenv("SHARDKIT_RETRY_SECONDS", "0.2")
    root = f"http://127.0.0.1:{free_port()}"
    for command in ["check", corpus.manifest], ["write", corpus.manifest, out, "--max-bad", "100%"]:
        done = cli(*command, "--root", root, "--json")
        assert (done.returncode, done.stdout) == (1, "")
        assert "Cannot connect" in done.stderr
    with pytest.raises(StorageError):
        shardkit.stat([f"{root}/a.jpg"])


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("crowd")
    (folder / "p").mkdir()
    for number in range(6000):
        (folder / f"p/{number}.jpg").write_bytes(b"x" * (number % 9))
    return folder


@pytest.mark.parametrize("options", [{}, {"config_kwargs": {"signature_version": "s3v4"}}], ids=["obstore", "s3fs"])
def test_stat_lists_where_that_is_cheaper(crowd, slow_store, options):
    server = slow_store(crowd)
    stat = partial(shardkit.stat, root="s3://data", storage_options=server.s3 | options)
    assert stat(f"p/{number}.jpg" for number in range(6050)) == [number % 9 for number in range(6000)] + [None] * 50
    counts = server.counts()
    assert counts["LIST"] <= 7
    assert counts["HEAD"] <= 32
    assert stat(f"p/{number}.jpg" for number in range(0, 6000, 100)) == [number % 9 for number in range(0, 6000, 100)]
    counts = server.counts()
    assert (counts["LIST"], counts["GET"]) == (1, 0)


def test_a_store_that_forbids_listing(crowd, slow_store):
    server = slow_store(crowd, "--no-listing")
    urls = [f"s3://data/p/{number}.jpg" for number in range(5950, 6001)]
    assert shardkit.stat(urls, storage_options=server.s3) == [number % 9 for number in range(5950, 6000)] + [None]
    with pytest.raises(StorageError, match="credentials"):
        shardkit.stat(urls[-1:], storage_options=server.s3)


def test_check_as_a_command(corpus, tmp_path):
    assert cli("check", corpus.manifest).returncode == 0
    manifest = corpus.listing(tmp_path / "m.txt", [*corpus.rows[:3], ("gone.jpg", 1), corpus.rows[0]])
    done = cli("check", manifest, "--root", corpus.root, "--json", "--list", tmp_path / "bad.jsonl")
    report = json.loads(done.stdout)
    assert (done.returncode, report["rows"], report["missing"]) == (1, 5, 1)
    assert report["bytes"] == sum(len(corpus.image(row)) for row in (0, 1, 2, 0))
    listed = map(json.loads, (tmp_path / "bad.jsonl").read_text().splitlines())
    assert [(one["line"], one["reason"]) for one in listed] == [(4, "missing"), (5, "repeated")]
    assert cli("check", manifest, "--list", manifest).returncode == 2


@contextmanager
def web_server(folder):
    """Python's own server, which ignores ranges. Yields its address, and the headers of the requests."""
    seen = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            seen.append((self.path, dict(self.headers)))

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", seen
        server.shutdown()


def test_a_server_that_ignores_ranges(data):
    with web_server(data.shards.store.url) as (host, _):
        assert shardkit.open(f"http://{host}")[100] == data[100]


@pytest.mark.slow
def test_signatures_reach_the_server_and_nothing_else(corpus, tmp_path, out):
    with web_server(corpus.root) as (host, seen):
        query = "?v=2&X-Amz-Signature=SECRET%2F1&s=SECRETSECRETSECRET"
        rows = [(f"http://ada:SECRET@{host}/d0/{name}.jpg{query}", "x") for name in (0, 1, "gone")]
        manifest = corpus.listing(tmp_path / "m.txt", rows)
        said = [cli("write", manifest, out), cli("check", manifest)]
        said.append(cli("write", f"http://{host}/manifest.txt{query}", out, "--split", "val"))
    assert f"/d0/0.jpg{query}" in dict(seen)
    assert contents(out) == [(f"http://{host}/d0/{name}.jpg?v=2", "x") for name in (0, 1)]
    assert rejects(out)[0]["path"] == f"http://{host}/d0/gone.jpg?v=2"
    assert len(shardkit.open(out, "val")) == 300
    said.append(cli("write", manifest, tmp_path / "down"))
    assert [done.returncode for done in said] == [0, 1, 0, 1]
    assert not any("SECRET" in done.stdout + done.stderr for done in said)
    assert not any(b"SECRET" in data for data in tree(out).values())


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://ada:p@ss@host/a?b.jpg", "sftp://host/a?b.jpg"),
        ("https://h/a.jpg?sv=1&sig=abc", "https://h/a.jpg?sv=1"),
        (
            "https://h/get?file=a/long/name/of/crop.jpg&Expires=1&Signature=a=",
            "https://h/get?file=a/long/name/of/crop.jpg",
        ),
        ("https://h/a.jpg?md5=YWJjZGVmZ2hpamtsbW5vcA==", "https://h/a.jpg"),
        ("zip://a::https://t0ken@h/a.zip?token=1", "zip://a::https://h/a.zip"),
        ("sftp://bob:ab/cd@host/x", "sftp://host/x"),
        ("http://h:80/a@2x.jpg?s=9f8e7d6c5b4a&id=123456789", "http://h:80/a@2x.jpg?id=123456789"),
        ("s3://bucket/a@b?key=1.jpg", "s3://bucket/a@b?key=1.jpg"),
    ],
)
def test_redaction(url, shown):
    assert redact(url) == shown


def test_secrets_in_rows_that_do_not_parse_and_in_wrong_urls(corpus, tmp_path, out):
    odd = "http://127.0.0.1:9/my file.jpg?Signature=SECRET\nhttp://u:it'SECRET@127.0.0.1:9/1.jpg\n"
    (tmp_path / "m.txt").write_text("d0/0.jpg\ta\n" * 5 + odd)
    said = [
        cli("write", tmp_path / "m.txt", out, "--root", root)
        for root in (corpus.root, "s3://K:a/SECRET@b", "s3://K:SECRET@b")
    ]
    assert [done.returncode for done in said] == [0, 2, 2]
    assert len(rejects(out)) == 2
    assert "SECRET" not in repr([said[0].stdout, [done.stderr for done in said], tree(out)])


def test_headers_go_only_to_the_roots_host(corpus, tmp_path, out):
    with web_server(corpus.root) as (home, at_home), web_server(corpus.root) as (other, elsewhere):
        manifest = corpus.listing(tmp_path / "m.txt", [("d0/0.jpg", "a"), (f"http://{other}/d0/1.jpg", "b")])
        done = cli(
            "write", manifest, out, "--root", f"http://{home}", "--storage-option", "headers.Authorization=123456"
        )
    assert done.returncode == 0
    assert {headers.get("Authorization") for _, headers in at_home} == {"123456"}
    assert {headers.get("Authorization") for _, headers in elsewhere} == {None}


def test_both_s3_clients_use_the_profiles_keys_and_endpoint(tmp_path, monkeypatch):
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/a").write_text("contents")
    with web_server(tmp_path) as (host, seen):
        (tmp_path / "config").write_text(
            f"[profile work]\naws_access_key_id=WORKKEY\naws_secret_access_key=s\nregion=eu-west-3\nendpoint_url=http://{host}\n"
        )
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.delenv("AWS_ENDPOINT_URL")
        monkeypatch.delenv("AWS_DEFAULT_REGION")
        store = connect("s3://bucket", {"s3": {"profile": "work"}, "http": {"unused": 1}})
        assert store.get("a") == b"contents"
        with store.open("a") as file:
            assert file.read() == b"contents"
    sent = [{name.lower(): value for name, value in headers.items()} for _, headers in seen]
    assert ["botocore" in headers["user-agent"] for headers in sent] == [False, True]
    assert all("WORKKEY" in headers["authorization"] and "eu-west-3" in headers["authorization"] for headers in sent)


def test_sftp_refuses_unknown_hosts_and_keeps_the_password(place, corpus, tmp_path, out):
    source = place("sftp", {"0.jpg": corpus.image(0), "m.txt": b"0.jpg\ta\n0.jpg\ta\ngone.jpg\tb\n"})
    (tmp_path / "none").touch()
    with pytest.raises(StorageError, match="known_hosts") as refusal:
        write(source / "m.txt", out, storage_options=source.options | {"known_hosts": str(tmp_path / "none")})
    with pytest.raises(StorageError, match="cannot log in"):
        write((source / "m.txt").replace(PASSWORD, "wrong"), out, storage_options=source.options)
    report = write(source / "m.txt", out, storage_options=source.options, workers=2)
    assert report.written == 2
    assert PASSWORD not in f"{refusal.value}{report!r}{tree(out)}"


@pytest.mark.slow
def test_a_zip_as_root_here_or_in_a_bucket(corpus, place, tmp_path, expected):
    archive = shutil.make_archive(tmp_path / "images", "zip", corpus.root)
    bucket = place("s3", {"images.zip": (tmp_path / "images.zip").read_bytes()})
    write(corpus.manifest, tmp_path / "a", root=archive, workers=2)
    write(corpus.manifest, tmp_path / "b", root=bucket / "images.zip", storage_options=bucket.options, workers=1)
    assert shard_files(tmp_path / "a") == shard_files(tmp_path / "b") == expected


def test_bytes_in_flight_are_bounded_when_sizes_jump(monkeypatch):
    monkeypatch.setattr(window, "BUDGET", 100_000)
    sizes, held, peak = [10] * 200 + [40_000] * 40, set(), []

    def call(position, transfer):
        time.sleep(0.005)
        transfer.admit(sizes[position])
        held.add(position)
        peak.append(sum(sizes[one] for one in list(held)))
        return bytes(sizes[position])

    found = {}
    for position, data in window.in_threads(call, range(len(sizes)), window.Window(64), 10):
        held.discard(position)
        found[position] = len(data)
    assert found == dict(enumerate(sizes))
    assert max(peak) <= 140_000  # the budget, and the one that is being handed over


def test_concurrency_follows_the_latency_of_a_local_path(corpus, monkeypatch):
    threads, read = set(), local.read_file

    def slow(*arguments):
        threads.add(threading.get_ident())
        time.sleep(0.01)
        return read(*arguments)

    monkeypatch.setattr(local, "read_file", slow)
    found = dict(LocalStore(str(corpus.root)).read([path for path, _ in corpus.rows]))
    assert found == {row: corpus.image(row) for row in range(300)}
    assert len(threads) > 30


@pytest.mark.slow
@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_a_mount_that_goes_away(slow_mount, tmp_path, out, end, monkeypatch):
    corpus = make_corpus(tmp_path / "images", 200)
    write(corpus.manifest, tmp_path / "expected")
    monkeypatch.setenv("SHARDKIT_RETRY_SECONDS", "0.3")
    monkeypatch.setattr("shardkit.storage.local._SILENT_SECONDS", 1)
    read, calls = local.read_file, []
    with slow_mount(corpus.root, 2) as (point, server), monkeypatch.context() as patch:
        patch.setattr(
            local,
            "read_file",
            lambda *given: calls.append(len(calls) == 100 and server.send_signal(end)) or read(*given),
        )
        with pytest.raises(StorageError, match="still fails"):
            write(corpus.manifest, out, root=point, max_bad="100%", workers=1)
    with slow_mount(corpus.root, 2) as (point, _):
        assert write(corpus.manifest, out, root=point, workers=1).resumed
    assert shard_files(out) == shard_files(tmp_path / "expected")
