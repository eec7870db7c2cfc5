"""Turn manifests of images and labels into shards, and feed the shards to training.

Names load on first use, so importing shardkit loads neither NumPy nor any framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from shardkit.errors import ShardkitError

if TYPE_CHECKING:
    from shardkit.writing.api import write
    from shardkit.writing.report import Report

__version__ = "0.1.0"
__all__ = ["Report", "ShardkitError", "write"]

_HOMES = {
    "write": "writing.api",
    "Report": "writing.report",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardkit' has no attribute {name!r}")
    return getattr(import_module(f"shardkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
