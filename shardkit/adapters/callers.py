"""Look up the call stack for what a framework knows and does not pass on."""

import sys
import traceback
from collections.abc import Iterator
from typing import Any


def arguments_of_callers() -> Iterator[dict[str, Any]]:
    """Yield the arguments of each function that is under way in this thread, by name, the innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        names, values = frame.f_code.co_varnames[: frame.f_code.co_argcount], frame.f_locals
        yield {name: values[name] for name in names if name in values}


def is_called_from(package: str, function: str) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code.co_name == function)
    return any(frame.f_globals.get("__package__") == package for frame in frames)
