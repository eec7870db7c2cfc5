"""Each stated limit, under a cap on memory and CPU time; and a system without Linux's extras."""

import gzip
import os
import resource
import struct
import subprocess
import sys
import zlib

import numpy as np
import psutil
import pytest
from PIL import Image

import shardkit
from bench.harness import SCRIPTS
from helpers import cli, encoded, lay, pixels, script, tree, write
from shardkit.errors import ImageTooLarge, ManifestError, OutputError
from shardkit.runtime import machine
from shardkit.schema import sidecar
from shardkit.sources import spool

GOOD = encoded(pixels(0))


def memory_cap(megabytes):
    return lambda: resource.setrlimit(resource.RLIMIT_DATA, (megabytes * 10**6,) * 2)


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (700_000_000,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


def huge_png(height, width):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    sound = encoded(pixels(0), "PNG")
    return sound[:12] + header + zlib.crc32(header).to_bytes(4, "big") + sound[33:]


def huge_jpeg():
    at = GOOD.index(b"\xff\xc0") + 5
    return GOOD[:at] + struct.pack(">HH", 60_000, 60_000) + GOOD[at + 4 :]


def endless(start, piece):
    """Gigabytes of text, in a small file."""
    return gzip.compress(start) + gzip.compress(piece * (10**7 // len(piece))) * 500


CASES = {
    "line": ({"m": endless(b"a.jpg\t", b"x")}, "", "limit of 1 MB"),
    "json entry": ({"m": endless(b'{"a.jpg": "', b"x")}, "", "limit of 1 MB"),
    "json nesting": ({"m": endless(b'{"a.jpg": "x", "b.jpg": ', b"[")}, "", "nested too deeply"),
    "json line nesting": ({"m": b'{"file": "a.jpg", "text": "x"}\n' + b"[" * 900_000}, "--max-bad 0", "line 2"),
    "columns": ({"m": "a.jpg" + ",x" * 400_000}, "", "1,000 columns"),
    "line breaks": ({"m": 'path,text\na.jpg,"' + "\n" * 500_000 + 'x"\n'}, "--dialect csv --max-bad 0", "line 2"),
    "label file": ({"m/a.jpg": GOOD, "m/a.gt.txt": "x" * 2_000_000}, "", "label"),
    "depth": ({"m/" + "d/" * 40 + "a.jpg": GOOD}, "", "32 folders deep"),
    "file size": ({"m": "large\tx\n"}, "--dialect tab", "limit of 256 MB"),
    "charset size": ({"m": "a.jpg 1 1\n"}, "--charset large", "limit of 256 MB"),
    "png pixels": ({"m": "b.png\tx\n", "b.png": huge_png(20_000, 20_000)}, "", "200 megapixels"),
    "png side": ({"m": "b.png\tx\n", "b.png": huge_png(1, 2_000_000)}, "", "1,000,000 a side"),
    "jpeg pixels": ({"m": "b.jpg\tx\n", "b.jpg": huge_jpeg()}, "", "200 megapixels"),
    "mask pixels": ({"m": "a.jpg b.png\n", "b.png": huge_png(20_000, 20_000)}, "", "mask"),
    "mask classes": (
        {"m": "a.jpg b.png\n", "b.png": encoded(np.full((32, 64), 256, np.uint16), "PNG")},
        "",
        "0 to 255",
    ),
    "resize": ({"m": "a.jpg\tx\n"}, "--resize 20000x20000", "100 megapixels"),
    "resize by height": ({"m": "b.png\tx\n", "b.png": pixels(0, 1, 5000)}, "--resize 1000", "megapixels"),
    "splits": ({"m": "a.jpg\tx\n"}, "--holdout " + ",".join(f"s{n}=0.1%" for n in range(101)), "100 splits"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_input_past_a_limit_is_refused(tmp_path, case):
    files, options, message = CASES[case]
    with (lay(tmp_path, files | {"a.jpg": GOOD}) / "large").open("wb") as sparse:
        sparse.truncate(10**10)
    done = cli("write", "m", "out", "--workers", 1, *options.split(), cwd=tmp_path, preexec_fn=capped)
    assert done.returncode in (1, 2)
    assert message in done.stderr


@pytest.mark.slow
def test_input_at_the_limits_is_stored(tmp_path, out):
    label = "字" * 333_000
    lay(tmp_path, {"a.png": np.zeros((1, 10**6), np.uint8), "m": f"a.png\t{label}\n" * 20})
    assert cli("write", tmp_path / "m", out, "--workers", 1, preexec_fn=capped).returncode == 0
    assert {(sample.width, sample.label) for sample in shardkit.open(out)} == {(10**6, label)}
    assert "2,000" in cli("preview", out, "--count", 2001, preexec_fn=capped).stderr


@pytest.mark.parametrize(
    ("module", "limit", "error", "message"),
    [(spool, "MAX_ROWS", ManifestError, "rows a run"), (sidecar, "_MAX_BYTES", OutputError, "smaller --shard-size")],
)
def test_limits_too_large_to_reach_are_enforced(corpus, out, monkeypatch, module, limit, error, message):
    monkeypatch.setattr(module, limit, 299)
    with pytest.raises(error, match=message):
        write(corpus.manifest, out, workers=1)


@pytest.mark.slow
def test_nothing_of_linux_is_needed(corpus, place, tmp_path, out):
    lay(
        tmp_path,
        {
            "site/sitecustomize.py": """
import os
del os.posix_fadvise, os.fork, os.memfd_create, os.sched_getaffinity
is_folder = os.path.isdir
os.path.isdir = lambda path: not str(path).startswith("/proc") and is_folder(path)
"""
        },
    )
    program = """
import sys, shardkit
for out in sys.argv[2:4]:
    options = {"storage_options": {"endpoint_url": sys.argv[4]}}
    shardkit.write(sys.argv[1], out, workers=2, **options)
    assert sum(len(batch["image"]) for batch in shardkit.open(out, **options).batches(50, size=32, workers=2)) == 300
"""
    bucket, environment = place("s3"), os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    script(tmp_path, program, corpus.manifest, out, bucket.url, bucket.options["endpoint_url"], env=environment)
    assert cli("write", corpus.manifest, tmp_path / "cli", "--workers", 2, env=environment).returncode == 0
    write(corpus.manifest, tmp_path / "expected")
    assert tree(out) == bucket.files() == tree(tmp_path / "cli") == tree(tmp_path / "expected")


@pytest.mark.slow
def test_a_few_rounds_of_random_faults():
    done = subprocess.run([sys.executable, SCRIPTS / "faults.py", "--rounds", "6"], capture_output=True, text=True)
    assert "All 6 rounds ended in the bytes of an undisturbed run" in done.stdout, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("name", "mode"), [("big.png", "RGBA"), ("big.tiff", "RGB"), ("big.jpg", "RGB")])
def test_an_image_too_large_for_the_memory_names_its_row_and_the_run_resumes(tmp_path, out, name, mode, workers):
    options = {
        "big.png": {"compress_level": 1},
        "big.tiff": {"compression": "packbits"},
        "big.jpg": {"progressive": True},
    }
    Image.new(mode, (9000, 9000), "grey").save(tmp_path / name, subsampling=0, **options[name])
    lay(tmp_path, {"a.jpg": GOOD, "m": "a.jpg\tx\n" * 50 + f"{name}\tx\n" + "a.jpg\tx\n" * 50})
    arguments = "write", tmp_path / "m", out, "--workers", workers
    done = cli(*arguments, preexec_fn=memory_cap(400))
    assert done.returncode == 1
    assert f"m, line 51: '{name}': the image is too large for the memory at hand" in done.stderr
    assert cli(*arguments).returncode == 0
    assert len(shardkit.open(out)) == 101


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("big.webp", {"method": 0}), ("big.jp2", {})])
def test_a_codec_that_runs_out_of_memory_gives_no_reject(tmp_path, out, name, options):
    Image.new("RGB", (7000, 7000) if name == "big.webp" else (4500, 4500), "grey").save(tmp_path / name, **options)
    lay(tmp_path, {"a.jpg": GOOD, "m": f"a.jpg\tx\n{name}\tx\n"})
    done = cli("write", tmp_path / "m", out, preexec_fn=memory_cap(400))
    assert f"m, line 2: '{name}': the image is too large for the memory at hand" in done.stderr


def test_a_mask_file_that_does_not_fit_in_memory_is_not_taken_for_missing(tmp_path, out):
    lay(tmp_path, {"a.jpg": GOOD, "m": "a.jpg\tbig.png\n", "big.png": b""})
    os.truncate(tmp_path / "big.png", 250_000_000)
    done = cli("write", tmp_path / "m", out, preexec_fn=memory_cap(240))
    assert "m, line 1: 'a.jpg': the image is too large for the memory at hand" in done.stderr


def test_a_containers_limit_is_heeded_before_the_kernel_enforces_it(tmp_path, out, monkeypatch):
    Image.new("RGBA", (5000, 5000)).save(tmp_path / "big.png", compress_level=1)
    lay(tmp_path, {"m": "big.png\tx\n", "memory.max": str(psutil.Process().memory_info().rss + 50_000_000)})
    monkeypatch.setattr(machine, "CONTROL_GROUP", tmp_path)
    with pytest.raises(ImageTooLarge, match=r"line 1: 'big\.png'"):
        write(tmp_path / "m", out)


@pytest.mark.slow
def test_a_grey_image_that_pillow_would_refuse_is_stored_only_if_resized(tmp_path, out):
    Image.new("L", (14_000, 13_000)).save(tmp_path / "big.jpg")
    lay(tmp_path, {"a.jpg": GOOD, "m": "a.jpg\tx\nbig.jpg\tx\n"})
    assert write(tmp_path / "m", out).reasons == {"too_many_pixels": 1}
    assert write(tmp_path / "m", tmp_path / "small", resize=32).written == 2
