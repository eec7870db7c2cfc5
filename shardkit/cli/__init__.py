"""The command line. Heavy modules load only once a command needs them."""

import atexit
import errno
import gc
import io
import logging
import os
import resource
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import shardkit
from shardkit.cli.arguments import parse, storage_options
from shardkit.errors import ImageTooLarge, OutputError, ShardkitError, UsageError, WorkerDied
from shardkit.runtime.display import human_size, json_line, logger, safe_lines

_M_ARENA_MAX = -8


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return safe_lines(record.getMessage())


def _discard(fd: int) -> None:
    if (null := os.open(os.devnull, os.O_WRONLY)) != fd:
        os.dup2(null, fd)
    os.set_inheritable(fd, True)


def _open_closed_streams() -> None:
    """What goes to a closed stream is dropped. Its number must not pass to a shard, which would then get the text."""
    for fd, name in (1, "stdout"), (2, "stderr"):
        if getattr(sys, name) is None:
            _discard(fd)
            setattr(sys, name, open(fd, "w", closefd=False))  # noqa: SIM115


def _drop_unwritten() -> None:
    """Python would try again as it exits, and fail with a status of its own."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:
            _discard(stream.fileno())


def _show(lines: Iterable[str]) -> None:
    try:
        sys.stdout.writelines(lines)
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF):
            raise
        raise OutputError(f"cannot write to standard output: {error.strerror}. Nothing else has failed.") from None


def _complain(message: str) -> None:
    with suppress(OSError):
        print(f"shardkit: {safe_lines(message)}", file=sys.stderr)


def _address_space() -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def _spare_address_space() -> None:
    """glibc reserves 64 MB of addresses for each thread's heap, and 8 MB for its stack. `ulimit -v` counts them all."""
    import ctypes
    import threading

    threading.stack_size(2 << 20)
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _limit_note() -> str:
    limit = _address_space()
    return f" `ulimit -v` allows this process only {human_size(limit)}." if limit else ""


def _shortage(error: Exception) -> str:
    """Say what the machine has run out of, if that is what an error of Python's or of a library's means."""
    number, text = getattr(error, "errno", None), str(error)
    if number in (errno.EMFILE, errno.ENFILE):
        return "too many open files. Raise `ulimit -n`, or give fewer --workers."
    if isinstance(error, MemoryError) or number == errno.ENOMEM or "failed to map segment" in text:
        return f"out of memory. Allow more, or give fewer --workers.{_limit_note()}"
    if "can't start new thread" in text:
        return f"cannot start a thread. Allow more memory or processes, or give fewer --workers.{_limit_note()}"
    return ""


def _run(command: str, arguments: dict[str, Any]) -> int:
    if command == "ls":
        from shardkit.tools.info import listing

        _show(listing(**arguments))
        return 0
    as_json = arguments.pop("json", False)
    result = getattr(shardkit, command)(**arguments)
    if as_json:
        _show([json_line(asdict(result)), "\n"])
    elif command != "write" or not arguments.get("quiet") or result.has_warnings:
        _show([safe_lines(str(result)), "\n"])
    return 0 if getattr(result, "ok", True) else 1


def main(argv: Sequence[str] | None = None) -> int:
    _open_closed_streams()
    arguments = parse(sys.argv[1:] if argv is None else argv)
    command = arguments.pop("command")
    advice = " The same command resumes." if command == "write" else ""
    if _address_space():
        _spare_address_space()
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
        return _run(command, arguments)
    except ShardkitError as error:
        _complain(str(error) + (_limit_note() if isinstance(error, ImageTooLarge | WorkerDied) else ""))
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        _complain(f"interrupted.{advice}")
        return 130
    except BrokenPipeError:  # whoever read the output has gone, which is fine only for `ls | head`
        return 0 if command == "ls" else 1
    except Exception as error:
        if not (shortage := _shortage(error)):
            raise
        _complain(shortage + advice)
        return 1
    finally:
        logger.removeHandler(handler)
        _drop_unwritten()
