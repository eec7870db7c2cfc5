"""Turn manifests of images and labels into shards, and feed the shards to training.

Names load on first use, so importing shardkit loads neither NumPy nor any framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from shardkit.errors import ShardkitError

if TYPE_CHECKING:
    from shardkit.adapters.keras_checkpoint import KerasCheckpoint as KerasCheckpoint
    from shardkit.adapters.keras_watch import KerasWatch as KerasWatch
    from shardkit.loading.geometry import preprocess
    from shardkit.loading.loader import Loader
    from shardkit.loading.watch import watch
    from shardkit.reading import Dataset, Mix, Sample, mix, open
    from shardkit.schema.alphabet import Alphabet
    from shardkit.tools.check import CheckReport, check, stat
    from shardkit.tools.doctor import doctor
    from shardkit.tools.indexing.api import index
    from shardkit.tools.info import info
    from shardkit.tools.preview import preview
    from shardkit.tools.verify import verify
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
    "adapters.keras_checkpoint": ["KerasCheckpoint"],
    "adapters.keras_watch": ["KerasWatch"],
    "loading.geometry": ["preprocess"],
    "loading.loader": ["Loader"],
    "loading.watch": ["watch"],
    "reading": ["Dataset", "Mix", "Sample", "mix", "open"],
    "schema.alphabet": ["Alphabet"],
    "tools.check": ["CheckReport", "check", "stat"],
    "tools.doctor": ["doctor"],
    "tools.indexing.api": ["index"],
    "tools.info": ["info"],
    "tools.preview": ["preview"],
    "tools.verify": ["verify"],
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
