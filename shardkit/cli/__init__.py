"""The command line. Heavy modules load only once a command needs them."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import shardkit
from shardkit.cli.arguments import parse, storage_options
from shardkit.errors import ShardkitError, UsageError
from shardkit.runtime.display import json_line, logger, safe_lines


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return safe_lines(record.getMessage())


def _run(command: str, arguments: dict[str, Any]) -> int:
    if command == "ls":
        from shardkit.tools.info import listing

        sys.stdout.writelines(listing(**arguments))
        return 0
    as_json = arguments.pop("json", False)
    result = getattr(shardkit, command)(**arguments)
    if as_json:
        print(json_line(asdict(result)))
    elif command != "write" or not arguments.get("quiet") or result.rejected or result.overlaps:
        print(safe_lines(str(result)))
    return 0 if getattr(result, "ok", True) else 1


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(sys.argv[1:] if argv is None else argv)
    command = arguments.pop("command")
    # NumPy's BLAS threads spin as they start, and nothing here uses them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Looking for cycles while modules load, and again as Python exits, would be a fifth of a small job.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING if arguments.get("quiet") else logging.INFO)
    # The libraries under us log the failures that we retry or report, some with tracebacks and whole URLs.
    logging.lastResort = logging.NullHandler()
    try:
        arguments["storage_options"] = storage_options(arguments.pop("storage_option", ()))
        status = _run(command, arguments)
        sys.stdout.flush()
        return status
    except ShardkitError as error:
        print(f"shardkit: {safe_lines(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        advice = " The same command resumes." if command == "write" else ""
        print(f"shardkit: interrupted.{advice}", file=sys.stderr)
        return 130
    except BrokenPipeError:  # whoever read the output has gone, which is fine only for `ls | head`
        for stream in sys.stdout, sys.stderr:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 0 if command == "ls" else 1
    finally:
        logger.removeHandler(handler)
