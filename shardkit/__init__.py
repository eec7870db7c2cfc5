"""Turn manifests of images and labels into shards, and feed the shards to training.

Names load on first use, so importing shardkit loads neither NumPy nor any framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from shardkit.errors import ShardkitError

if TYPE_CHECKING:
    from shardkit.alphabet import Alphabet
    from shardkit.reading.dataset import Dataset, Sample, open
    from shardkit.reading.feed import Mix, mix
    from shardkit.reading.geometry import preprocess
    from shardkit.reading.keras_callback import KerasCheckpoint as KerasCheckpoint
    from shardkit.reading.loader import Loader
    from shardkit.reports.check import CheckReport, check, stat
    from shardkit.writing.api import write
    from shardkit.writing.report import Report

__version__ = "0.1.0"
# KerasCheckpoint is left out, or `import *` would load Keras.
__all__ = [
    "Alphabet",
    "CheckReport",
    "Dataset",
    "Loader",
    "Mix",
    "Report",
    "Sample",
    "ShardkitError",
    "check",
    "mix",
    "open",
    "preprocess",
    "stat",
    "write",
]

_HOMES = {
    "CheckReport": "reports.check",
    "check": "reports.check",
    "stat": "reports.check",
    "Alphabet": "alphabet",
    "Dataset": "reading.dataset",
    "KerasCheckpoint": "reading.keras_callback",
    "Loader": "reading.loader",
    "Mix": "reading.feed",
    "Report": "writing.report",
    "Sample": "reading.dataset",
    "mix": "reading.feed",
    "open": "reading.dataset",
    "preprocess": "reading.geometry",
    "write": "writing.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardkit' has no attribute {name!r}")
    return getattr(import_module(f"shardkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
