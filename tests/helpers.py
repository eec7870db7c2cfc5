"""Fixtures' raw material, and ways to run and watch the product."""

import io
import itertools
import json
import logging
import os
import random
import subprocess
import sys
import threading
import time
import zlib
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

import shardkit
from shardkit.cli import main
from shardkit.errors import Fault
from shardkit.runtime.display import logger
from shardkit.sources.charsets import Charset
from shardkit.sources.manifest import Manifest
from shardkit.sources.options import per_manifest
from shardkit.sources.reading import ManifestReader
from shardkit.sources.sniffing import LabelOptions

COMMAND = [sys.executable, "-m", "shardkit"]


def pixels(seed, height=32, width=64, channels=1):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 4 + 1, width // 4 + 1, channels), np.uint8)
    image = Image.fromarray(coarse[:, :, 0] if channels == 1 else coarse).resize((width, height))
    return np.asarray(image)


def encoded(image, format="JPEG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, format, **options)
    return file.getvalue()


@dataclass
class Corpus:
    root: Path
    rows: list  # (path, label)

    @property
    def manifest(self):
        return self.root / "manifest.txt"

    def image(self, row):
        return (self.root / self.rows[row][0]).read_bytes()

    def listing(self, file, rows):
        """Write another manifest, for use with `root=self.root`."""
        file.write_text("".join(f"{path}\t{label}\n" for path, label in rows), encoding="utf-8")
        return file

    def repeated(self, file, count):
        return self.listing(file, [(self.rows[row % len(self.rows)][0], f"row{row}") for row in range(count)])


def make_corpus(root, count, seed=0):
    pick, rows = random.Random(seed), []
    for row in range(count):
        label = "".join(pick.choices("abcdeABC 01é字", k=pick.randint(1, 12))).strip() or "a"
        kind = "png" if row % 7 == 3 else "jpg"
        path = root / f"d{row // 100}" / f"{row}.{kind}"
        path.parent.mkdir(parents=True, exist_ok=True)
        image = pixels([seed, row], 32 if row % 11 else 40, 8 + 12 * len(label), 3 if row % 5 == 1 else 1)
        path.write_bytes(encoded(image, "PNG" if kind == "png" else "JPEG"))
        rows.append((str(path.relative_to(root)), label))
    corpus = Corpus(root, rows)
    corpus.listing(corpus.manifest, rows)
    return corpus


def read(location, charset=None, charset_encoding="utf-8", first_id=None, **options):
    """A manifest's (path, label) pairs, with (line, fault) for a bad row."""
    charset = charset and Charset.load(charset, charset_encoding, first_id, None)
    manifest = Manifest(*per_manifest(location, options)[0], None)
    return [
        (line, Fault(fault)) if fault else (path, label)
        for block in ManifestReader(manifest, LabelOptions(charset, None, charset_encoding, first_id))
        for path, label, line, fault in zip(block.paths, block.labels, block.lines.tolist(), block.faults, strict=True)
    ]


def lay(folder, files):
    """Make files from text, bytes or pixels. None stands for any image."""
    for number, (name, content) in enumerate(files.items()):
        content = pixels(number) if content is None else content
        if not isinstance(content, str | bytes):
            content = encoded(content, "PNG" if name.endswith(".png") else "JPEG")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def write(*arguments, **options):
    return shardkit.write(*arguments, quiet=True, **options)


def tree(folder):
    """Every file below a folder, with its bytes."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def shard_files(folder):
    return {name: data for name, data in tree(folder).items() if name.endswith((".tfrecord", ".tar", ".npy"))}


def contents(location, *arguments, **options):
    """A split's (path, label) pairs, in manifest order."""
    samples = sorted(shardkit.open(location, *arguments, **options), key=lambda sample: sample.row)
    return [(sample.path, sample.label) for sample in samples]


def rejects(out, split="train"):
    text = (out / "__shardkit__" / f"rejects-{split}.jsonl").read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()]


def cli(*arguments, **options):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, encoding="utf-8", **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def script(folder, text, *arguments, **options):
    """Run Python code as a user's script, with no `__main__` guard."""
    (folder / "script.py").write_text(text)
    done = subprocess.run(
        [sys.executable, folder / "script.py", *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)
    return found


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def children(marker, parent=None):
    """The live descendants whose command line has a marker."""
    found = []
    for child in psutil.Process(parent).children(recursive=True):
        with suppress(psutil.Error):
            if marker in " ".join(child.cmdline()):
                found.append(child)
    return found


def indices(loader):
    return [batch["index"].tolist() for batch in loader]


@contextmanager
def web_site(answer):
    """Serve `answer(path and query)`, which gives bytes or None, on loopback. Yield the URL and the paths asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            asked.append(self.path)
            body = answer(self.path)
            self.send_response(404 if body is None else 200)
            self.send_header("ETag", f'"{zlib.crc32(body or b"")}"')
            self.send_header("Content-Length", len(body or b""))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


def splits(location):
    """Each split's labels, in manifest order."""
    return {name: [label for _, label in contents(location, name)] for name in shardkit.info(location).splits}


def run(*arguments):
    """Run the command line in this process. Return its status and all that it said."""
    said = io.StringIO()
    with redirect_stdout(said), redirect_stderr(said), pytest.MonkeyPatch.context() as patch:
        patch.setattr(logger, "level", logger.level)
        patch.setattr(logging, "lastResort", logging.lastResort)
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
    logger.setLevel(logger.level)  # which also clears its cache
    return status, said.getvalue()


class Crash(BaseException):
    pass


def crashing(after, call):
    """Make a call in which the file system takes `after` changes and then none. Say whether it crashed."""
    changes = itertools.count()

    def guarded(change):
        def attempt(path, *arguments, **options):
            if "/locks/" not in str([path, *arguments]) and next(changes) >= after:
                raise Crash
            return change(path, *arguments, **options)

        return attempt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", guarded(os.replace))
        patch.setattr(os, "unlink", guarded(os.unlink))
        try:
            call()
        except Crash:
            return True
    return False


A_JPEG = encoded(pixels(0, 64, 256))


GOOD_IMAGES = {f"good/{number}.jpg": A_JPEG for number in range(6)}

WORDS = ["Gate", "no.7!", "aa", "ß字", "", "bookkeeper"]
LOWER = shardkit.Alphabet("0123456789abcdefghijklmnopqrstuvwxyz", blank="last")
