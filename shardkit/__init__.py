"""Turn manifests of images and labels into shards, and feed the shards to training.

Names load on first use, so importing shardkit loads neither NumPy nor any framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from shardkit.errors import ShardkitError

if TYPE_CHECKING:
    from shardkit.alphabet import Alphabet
    from shardkit.indexing.api import index
    from shardkit.reading.dataset import Dataset, Sample, open
    from shardkit.reading.feed import Mix, mix
    from shardkit.reading.geometry import preprocess
    from shardkit.reading.keras_callback import KerasCheckpoint as KerasCheckpoint
    from shardkit.reading.loader import Loader
    from shardkit.reports.check import CheckReport, check, stat
    from shardkit.reports.doctor import doctor
    from shardkit.reports.info import info
    from shardkit.reports.keras_watch import KerasWatch as KerasWatch
    from shardkit.reports.preview import preview
    from shardkit.reports.verify import verify
    from shardkit.reports.watch import watch
    from shardkit.writing.api import write
    from shardkit.writing.report import Report

__version__ = "0.1.0"
# The Keras callbacks are left out, or `import *` would load Keras.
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
    "doctor",
    "index",
    "info",
    "mix",
    "open",
    "preprocess",
    "preview",
    "stat",
    "verify",
    "watch",
    "write",
]

_HOMES = {
    "alphabet": ["Alphabet"],
    "indexing.api": ["index"],
    "reading.dataset": ["Dataset", "Sample", "open"],
    "reading.feed": ["Mix", "mix"],
    "reading.geometry": ["preprocess"],
    "reading.keras_callback": ["KerasCheckpoint"],
    "reading.loader": ["Loader"],
    "reports.check": ["CheckReport", "check", "stat"],
    "reports.doctor": ["doctor"],
    "reports.info": ["info"],
    "reports.keras_watch": ["KerasWatch"],
    "reports.preview": ["preview"],
    "reports.verify": ["verify"],
    "reports.watch": ["watch"],
    "writing.api": ["write"],
    "writing.report": ["Report"],
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"shardkit.{home}"), name)
    raise AttributeError(f"module 'shardkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
