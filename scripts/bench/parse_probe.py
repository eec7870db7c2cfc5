"""Parse one manifest, and print the seconds, those of a bare loop, and the bytes by which memory grew.

parse_probe.py NAME MANIFEST CHARSET BARE_FILE SEPARATOR
"""

import os
import sys
import time

import psutil

from shardkit.sources.charsets import Charset
from shardkit.sources.manifest import Manifest
from shardkit.sources.options import Parsing
from shardkit.sources.readers import records  # noqa: F401
from shardkit.sources.reading import ManifestReader
from shardkit.sources.sniffing import LabelOptions


def bare_loop(file: str, separator: str) -> float:
    """For a folder: list it, and read its label files."""
    started = time.perf_counter()
    if os.path.isdir(file):
        for folder, _, names in os.walk(file):
            for name in (name for name in sorted(names) if name.endswith(".txt")):
                with open(f"{folder}/{name}", "rb", buffering=0) as label:
                    label.read().decode()
        return time.perf_counter() - started
    with open(file, encoding="utf-8") as lines:
        for line in lines:
            line.split(separator)
    return time.perf_counter() - started


def parse(name: str, file: str, charset: str) -> tuple[float, int]:
    process, started = psutil.Process(), time.perf_counter()
    before = peak = process.memory_info().rss
    manifest = Manifest(file, Parsing(lexicon=charset if name == "lexicon" else None), None)
    options = LabelOptions(Charset.load(charset, "utf-8", None, None) if name == "char-ids" else None)
    for block in ManifestReader(manifest, options):
        assert not block.faults.any()
        peak = max(peak, process.memory_info().rss)
    return time.perf_counter() - started, peak - before


if __name__ == "__main__":
    bare = min(bare_loop(*sys.argv[4:]) for _ in range(2))
    seconds, grown = parse(*sys.argv[1:4])
    print([seconds, bare, grown])
