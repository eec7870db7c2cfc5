#!/usr/bin/env python3
"""Time shardkit beside its peers, and print medians and ratios as Markdown.

    benchmark.py FOLDER [SUITE[:REPEATS]...]

Corpora are generated in FOLDER and kept for the next run. The corpus `real` is
used where SHARDKIT_REAL_DATA names the public data. Needs Linux and the `dev` extra,
and then: pip install matplotlib; pip install --no-deps litdata lightning-utilities
"""

import argparse
import compileall
import os
from dataclasses import replace
from pathlib import Path

from bench import columns, full_size, inspecting, parsing, reading, remote, summary, writing
from bench.harness import SCRIPTS, Bench, stay_on_loopback

SUITES = {
    suite.__name__.replace("_", "-"): suite
    for module in (parsing, writing, remote, reading, columns, inspecting, full_size)
    for suite in module.SUITES
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"default: all of {', '.join(SUITES)}")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of every corpus")
    parser.add_argument("--seed", type=int, default=0, help="of the corpora")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the races against their fastest peers")
    args = parser.parse_args()
    if unknown := {suite.partition(":")[0] for suite in args.suites} - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    stay_on_loopback()
    compileall.compile_dir(SCRIPTS.parent / "shardkit", quiet=1)  # as pip does, for the peers too
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
    bench = Bench(args.folder.resolve(), args.repeats, args.scale, args.seed)
    for name, _, repeats in (suite.partition(":") for suite in args.suites or SUITES):
        SUITES[name](replace(bench, repeats=int(repeats or args.repeats)))
    bench.clear()
    print(f"\n{summary.table(bench.races)}")
    if args.plot:
        summary.plot(bench.races, args.plot)


if __name__ == "__main__":
    main()
