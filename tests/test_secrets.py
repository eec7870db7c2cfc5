"""Guarantee 7: no password or signature leaves, however its URL is spelled."""

import json
from dataclasses import asdict
from urllib.parse import quote

import pytest
from hypothesis import given, strategies as st

import shardkit
from helpers import contents, lay, run, tree, web_site, write
from shardkit.errors import ShardkitError
from shardkit.redaction import redact, redact_image, redact_line, redact_within
from shardkit.runtime.display import logger

SPELLINGS = {
    "plain": str,
    "JSON with escaped slashes": lambda url: url.replace("/", "\\/"),
    "JSON from Go": lambda url: url.replace("&", "\\u0026").replace("/", "\\u002F"),
    "pathlib": lambda url: url.replace("//", "/", 1),
    "Windows": lambda url: url.replace("/", "\\"),
    "Windows, in JSON": lambda url: url.replace("/", "\\\\"),
    "capitals": lambda url: url[:5].upper() + url[5:],
    "below a folder": lambda url: "/data/" + url.replace("//", "/", 1),
    "behind a proxy": lambda url: "https://127.0.0.1:9/get?url=" + quote(url, safe=""),
}
URLS = ["https://bob:SECRET@127.0.0.1:9/a.jpg", "https://127.0.0.1:9/a.jpg?v=1&Signature=SECRET"]


@given(st.sampled_from(URLS), st.sampled_from(list(SPELLINGS.values())), st.integers(1, 120))
def test_a_url_that_is_cut_anywhere_loses_its_secret(url, spell, length):
    spelled = spell(url)
    for shown in redact(spelled), redact_image(spelled), redact_line(f'{{"file": "{spelled[:length]}'):
        assert "SEC" not in shown
    assert redact(redact(spelled)) == redact(spelled)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("bob:SECRET@host:/data/a.jpg", "host:/data/a.jpg"),
        ("https://h/a.jpg#access_token=SECRET", "https://h/a.jpg"),
        ("https://h/a.jpg;jsessionid=SECRET?v=1", "https://h/a.jpg?v=1"),
        ("https://h/a;v=2;token=SECRET/b.jpg", "https://h/a;v=2/b.jpg"),
        *((plain, plain) for plain in ["a.jpg?token=1", "C:/a;sid=1.jpg", "s3://b/a;sid=1.jpg"]),
        ("az://crops/a.jpg?sv=1&sig=SECRET", "az://crops/a.jpg?sv=1"),
        *(
            (plain, plain)
            for plain in ["abfss://crops@acct.dfs.core.windows.net/a", "C:\\a@2x\\b.jpg", "at 12:30@2x.jpg"]
        ),
        *((plain, plain) for plain in ["http:\\\\h\\a.jpg?v=1", "tcp://127.0.0.1:8786.", "https://h/a.jpg#page"]),
    ],
)
def test_only_secrets_go(text, shown):
    assert redact(text) == shown


def test_every_error_and_log_record_is_redacted(caplog):
    logger.warning("cannot reach %s", URLS[0])
    assert "SECRET" not in caplog.text + repr(ShardkitError(f"cannot read {URLS[1]}, sorry"))
    assert "127.0.0.1:9/a.jpg" in caplog.text


def test_rows_that_lead_nowhere_are_listed_without_secrets(corpus, tmp_path, out):
    rows = [json.dumps({"file_name": path, "text": label}) for path, label in corpus.rows[:30]]
    rows += [f'{{"file_name": "{spell(url)}", "text": "x' for url in URLS for spell in SPELLINGS.values()]
    rows += [json.dumps({"file_name": SPELLINGS["pathlib"](url), "text": "x"}) for url in URLS]
    manifest = lay(tmp_path, {"m.jsonl": "\n".join(rows)}) / "m.jsonl"
    report = write(manifest, out, root=corpus.root, max_bad=20)
    said = run("write", manifest, tmp_path / "refused", "--root", corpus.root, "--max-bad", 0)
    checked = shardkit.check(manifest, root=corpus.root, quiet=True, list_file=out / "list")
    assert (report.rejected, said[0]) == (20, 1)
    assert "SECRET" not in repr([asdict(report), said, checked, tree(out)])


def test_a_dropped_prefix_and_windows_urls_keep_no_password(corpus, tmp_path, out):
    prefix = "https://bob:SECRET@127.0.0.1:9/"
    manifest = corpus.listing(tmp_path / "m.txt", [(prefix + path, label) for path, label in corpus.rows[:9]])
    write(manifest, out, root=corpus.root, drop_prefix=prefix)
    assert write(corpus.manifest, out, append=True).skipped == 9
    with web_site(lambda path: corpus.image(0)) as (url, _):
        spelled = f"{url}/a.jpg".replace("//", "//bob:SECRET@").replace("/", "\\")
        write(corpus.listing(manifest, [(spelled, "x")]), out, split="val")
    assert contents(out, "val") == [(f"{url}/a.jpg", "x")]
    assert "SECRET" not in repr(tree(out))


@pytest.mark.parametrize("path", ["//h/a.png", "h:80/a.png", "a.png", "get", "http://h/it's.png", "http://h/a b.png"])
@pytest.mark.parametrize("secret", ["?token=SECRET", "?flag&sig=SECRET", ";jsessionid=SECRET"])
def test_a_message_loses_the_secret_of_any_path(path, secret):
    kept = "?flag" if "flag" in secret else ""
    assert redact_within(f"is '{path}{secret}' there? No") == f"is '{path}{kept}' there? No"


def test_a_path_with_no_scheme_is_stored_as_it_is_and_rejected_without_its_query(tmp_path, out):
    lay(tmp_path, {"a?key=1.png": None})
    missing = "".join(f"{start}b.png?token=SECRET\tx\n" for start in ("", "//127.0.0.1:9/", "127.0.0.1:9/"))
    manifest = lay(tmp_path, {"m.txt": "a?key=1.png\tx\n" + missing}) / "m.txt"
    said = run("write", manifest, out, "--max-bad", 3)
    assert contents(out) == [("a?key=1.png", "x")]
    assert "SECRET" not in repr([said, tree(out)])
