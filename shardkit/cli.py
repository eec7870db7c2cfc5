"""The command line. Heavy modules load only once a command needs them."""

import argparse
import io
import json
import logging
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import shardkit
from shardkit import options
from shardkit.errors import ShardkitError, UsageError
from shardkit.text import SECRET_NAME, json_line, printable, redact_within


def _safe(message: str) -> str:
    return "\n".join(map(printable, redact_within(message).split("\n")))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        self.exit(2, f"{self.prog}: {_safe(message)}\nSee '{self.prog} --help'.\n")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _safe(record.getMessage())


def _show(result: Any, as_json: bool) -> None:
    print(json_line(asdict(result)) if as_json else _safe(str(result)))


def _write(arguments: dict[str, Any]) -> int:
    as_json = arguments.pop("json", False)
    report = shardkit.write(**arguments)
    if as_json or report.rejected or report.overlaps or not arguments.get("quiet"):
        _show(report, as_json)
    return 0


def _check(arguments: dict[str, Any]) -> int:
    as_json = arguments.pop("json", False)
    report = shardkit.check(**arguments)
    _show(report, as_json)
    return 0 if report.ok else 1


def _ls(arguments: dict[str, Any]) -> int:
    from shardkit.reading.listing import listing

    sys.stdout.writelines(listing(**arguments))
    return 0


def _storage_options(pairs: Iterable[str]) -> dict[str, Any]:
    """Read KEY=VALUE pairs. Dots in a key nest it, and a value that is JSON is taken as such."""
    found: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        *parents, leaf = key.split(".")
        level = found
        for parent in parents:
            level = level.setdefault(parent, {}) if isinstance(level, dict) else level
        if not equals or not isinstance(level, dict):
            raise UsageError("--storage-option takes KEY=VALUE, as in anon=true or s3.profile=work")
        try:
            # A password may well look like a number.
            level[leaf] = (
                text
                if SECRET_NAME.search(leaf) or "name" in leaf
                else json.loads({"True": "true", "False": "false"}.get(text, text))
            )
        except ValueError:
            level[leaf] = text
    return found


def _add_manifest_options(parser: argparse.ArgumentParser) -> Any:
    parser.add_argument("manifests", metavar="MANIFEST", nargs="+", help="a list of images and labels, or a folder")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--quiet", action="store_true", help="show no progress and no remarks")
    group = parser.add_argument_group(
        "manifests", "Give each once, or once for each manifest, with auto for the default."
    )
    add = partial(group.add_argument, action="append")
    add("--root", metavar="DIR_OR_URL", help="what relative paths start from (default: the manifest's folder)")
    add("--drop-prefix", metavar="PREFIX", help="take this folder, from another machine, off the paths")
    add("--dialect", metavar="NAME", help=f"one of {', '.join(options.DIALECTS)} (default: from evidence)")
    add("--path-column", metavar="NAME_OR_N", help="a heading or key, or a number from 1")
    add("--label-column", metavar="NAME_OR_N")
    add("--encoding", metavar="NAME", help="default: UTF-8, or as a byte order mark says")
    add("--labels", choices=(*options.LABELS, "auto"), help="what the labels are (default: from evidence, else text)")
    return add


def _add_write_options(parser: argparse.ArgumentParser) -> None:
    _add_manifest_options(parser)("--lexicon", metavar="FILE", help="the labels are line numbers in this file")
    parser.add_argument("out", metavar="OUT", help="the folder or URL of the dataset")
    add = parser.add_argument_group("labels").add_argument
    add("--strip-labels", action="store_true", help="remove spaces at the start and end of each")
    add("--charset", metavar="FILE", help="one character a line, which fixes the ids")
    add("--charset-encoding", metavar="NAME", help="of the charset or lexicon (default: UTF-8)")
    add("--first-id", type=int, choices=(0, 1), help="the number of the first line of the charset or lexicon")
    add("--extend-charset", action="store_true", help="give new ids to characters that the charset lacks")
    add("--mask-threshold", type=int, metavar="N", help="a mask's pixels from this level up are 1, and the rest 0")
    add("--mask-map", metavar="PAIRS", help="as in 0=0,255=1 or '#000000=0,#800000=1,*=255'")
    add("--relabel", metavar="FILE", help="a list of paths and new labels, where the source is a dataset")
    add = parser.add_argument_group("shards").add_argument
    add("--format", choices=options.FORMATS, help="default: tfrecord")
    add("--shard-size", metavar="SIZE", help="samples (10000) or bytes (128MB, the default)")
    add("--split", metavar="NAME", help="default: train; from a dataset, all of its splits")
    add("--holdout", metavar="NAME=SHARE", action="append", help="as in val=2%%; a row's path alone decides its side")
    add("--seed", type=int, metavar="N", help="of the global shuffle (default: 0)")
    add("--no-shuffle", dest="shuffle", action="store_false", help="keep the manifest's order")
    add("--resize", metavar="SIZE", help="height x width (32x100), or a height that keeps the aspect (32)")
    add("--channels", type=int, choices=(1, 3), help="store every image as grey or as RGB")
    add("--store", choices=options.STORES, help="default: original bytes")
    add = parser.add_argument_group("the run").add_argument
    add("--max-bad", metavar="N", help="rejects tolerated, as rows (500) or a share (1%%)")
    add("--append", action="store_true", help="add the rows that are new, with the stored settings")
    add("--overwrite", action="store_true", help="replace the split; the old one opens until the new one is whole")
    add("--workers", type=int, metavar="N", help="processes (default: all usable cores)")
    add("--cluster", metavar="ADDRESS", help="run on this Dask scheduler's workers")


def _add_check_options(parser: argparse.ArgumentParser) -> None:
    _add_manifest_options(parser)
    parser.add_argument(
        "--list", dest="list_file", metavar="FILE", help="write every bad or repeated row to a new file"
    )


def _add_ls_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("location", metavar="OUT", help="the folder or URL of the dataset")
    parser.add_argument("--split", metavar="NAME", help="default: every split")


_COMMANDS = {
    "write": ("check images and write them as shards; run it again to resume", _add_write_options, _write),
    "check": ("find missing, empty and repeated images without reading any", _add_check_options, _check),
    "ls": ("print one JSON line per sample", _add_ls_options, _ls),
}


def _parse(argv: Sequence[str]) -> dict[str, Any]:
    parser = _Parser(prog="shardkit", description="Turn lists of images and labels into TFRecord or WebDataset shards.")
    parser.add_argument("--version", action="version", version=f"shardkit {shardkit.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, (summary, add_options, run) in _COMMANDS.items():
        # Options that are not given stay out, so that the defaults live in the Python functions alone.
        command = commands.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)
        add_options(command)
        command.add_argument(
            "--storage-option",
            dest="storage_options",
            action="append",
            metavar="KEY=VALUE",
            help="for fsspec, as in anon=true or s3.profile=work; may be repeated",
        )
        command.set_defaults(run=run)
        if argv and argv[0] == name:  # only a command's own parser takes options between the manifests
            return vars(command.parse_intermixed_args(argv[1:]))
    return vars(parser.parse_args(argv))


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    run = arguments.pop("run")
    # NumPy's BLAS threads spin as they start, and nothing here uses them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    handler, logger = logging.StreamHandler(), logging.getLogger("shardkit")
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING if arguments.get("quiet") else logging.INFO)
    # The libraries under us log the failures that we retry or report, some with tracebacks and whole URLs.
    logging.lastResort = logging.NullHandler()
    try:
        arguments["storage_options"] = _storage_options(arguments.get("storage_options", ()))
        status: int = run(arguments)
        sys.stdout.flush()
        return status
    except ShardkitError as error:
        print(f"shardkit: {_safe(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("shardkit: interrupted." + " The same command resumes." * (run is _write), file=sys.stderr)
        return 130
    except BrokenPipeError:  # whoever read the output has gone, which is fine only for `ls | head`
        for stream in sys.stdout, sys.stderr:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 0 if run is _ls else 1
    finally:
        logger.removeHandler(handler)
