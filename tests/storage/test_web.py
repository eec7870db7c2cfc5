"""Redirects, logins, proxies, and bodies of no stated length."""

import base64
import io
import zipfile
from collections import Counter

import pytest

from helpers import encoded, pixels
from shardkit.errors import Fault
from shardkit.storage import connect, connect_images

SECRETS = {
    "headers": {"X-Key": "SECRET"},
    "cookies": {"one": "SECRET"},
    "params": {"key": "SECRET"},
    "client_kwargs": {"headers": {"X-Other": "SECRET"}, "cookies": {"two": "SECRET"}},
}


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


def test_a_redirect_keeps_its_spelling(scripted):
    signed = "/f?type=image%2Fjpeg&name=a%3Bb%2A%27.jpg&Signature=x%7E"
    target = scripted(lambda request: request.reply(200, b"x") if request.path == signed else request.reply(403))
    home = scripted(lambda request: request.reply(302, headers={"Location": target.url + signed}))
    assert connect(home.url).get("a") == b"x"
    assert dict(connect(home.url).stat(["a"])) == {0: 1}


def test_secrets_follow_a_redirect_only_within_their_origin(scripted):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("a", b"member")
    other = scripted(lambda request: request.reply(200, packed.getvalue()))
    home = scripted(lambda one: one.reply(307, headers={"Location": other.url if "next" in one.path else "../next"}))
    url = home.url.replace("//", "//ada:SECRET@")
    assert connect(url, SECRETS).get("d/a") == packed.getvalue()
    assert connect_images(f"{url}/data.zip", SECRETS).get("a") == b"member"
    for request in home.requests:
        assert str(request.headers).count("SECRET") == 4
        assert ("SECRET" in request.path) == ("next" not in request.path)
        assert request.headers["Authorization"] == basic("ada:SECRET")
    for request in other.requests:
        assert "SECRET" not in f"{request.path}{request.headers}"
        assert "Authorization" not in request.headers


def test_endless_redirects_are_a_refusal(scripted):
    server = scripted(
        lambda one: one.reply(200, b"x") if one.path == "/good" else one.reply(302, b"", {"Location": "a"})
    )
    assert dict(connect(server.url).read(["a"], ["good"])) == {0: Fault.REFUSED}


@pytest.mark.parametrize(
    ("login", "options", "sent"),
    [
        ("", {}, basic("saved:word")),
        ("ada:p%40ss@", {}, basic("ada:p@ss")),
        ("", {"headers": {"authorization": "Bearer 1"}}, "Bearer 1"),
        ("ada:word@", {"client_kwargs": {"headers": {"Authorization": "Bearer 2"}, "trust_env": True}}, "Bearer 2"),
    ],
)
def test_which_login_is_sent(scripted, tmp_path, monkeypatch, login, options, sent):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login saved password word\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server = scripted(lambda request: request.reply(200, request.headers["Authorization"].encode()))
    assert connect(server.url.replace("//", f"//{login}"), options).get("a") == sent.encode()


def test_the_environments_proxy_is_used_unless_it_is_ruled_out(scripted, monkeypatch):
    proxy = scripted(lambda request: request.reply(200, b"proxy"))
    first, second = (scripted(lambda request: request.reply(200, b"direct")) for _ in range(2))
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", second.url.removeprefix("http://"))
    assert [connect(server.url).get("a") for server in (first, second)] == [b"proxy", b"direct"]


def test_a_connection_that_drops_where_no_length_is_stated(scripted):
    files = {
        "whole.jpg": encoded(pixels(0)),
        "cut.jpg": encoded(pixels(1)),
        "cut.txt": b"a\n" * 99,
        "cut.bin": b"b" * 99,
    }
    asked = Counter()

    def answer(request):
        asked[name := request.path[1:]] += 1
        request.send_response(200)
        request.send_header("Connection", "close")
        request.end_headers()
        request.wfile.write(files[name][: 50 if "cut" in name and asked[name] == 1 else None])

    store = connect(scripted(answer).url)
    assert dict(store.read(["whole.jpg", "cut.jpg"])) == {0: files["whole.jpg"], 1: files["cut.jpg"]}
    with store.open("cut.txt") as file:
        assert file.read() == files["cut.txt"]
    assert store.ranges([("cut.bin", 40, 60)]) == [b"b" * 20]
    assert asked == {"whole.jpg": 1, "cut.jpg": 2, "cut.txt": 3, "cut.bin": 2}
