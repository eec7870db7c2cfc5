"""Turn manifests of images and labels into shards, and feed the shards to training.

Names load on first use, so importing shardkit loads neither NumPy nor any framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from shardkit.errors import ShardkitError as ShardkitError

if TYPE_CHECKING:
    from shardkit.adapters.keras import KerasCheckpoint as KerasCheckpoint, KerasWatch as KerasWatch
    from shardkit.alphabet import Alphabet as Alphabet
    from shardkit.loading.loader import Loader as Loader
    from shardkit.loading.preprocess import preprocess as preprocess
    from shardkit.loading.watch import watch as watch
    from shardkit.opening import Dataset as Dataset, Mix as Mix, Sample as Sample, mix as mix, open as open
    from shardkit.tools.check import CheckReport as CheckReport, check as check, stat as stat
    from shardkit.tools.doctor import doctor as doctor
    from shardkit.tools.index import index as index
    from shardkit.tools.info import info as info
    from shardkit.tools.preview import preview as preview
    from shardkit.tools.verify import verify as verify
    from shardkit.writing.api import write as write
    from shardkit.writing.report import Report as Report

__version__ = "0.1.0"
_HOMES = {
    "adapters.keras": ["KerasCheckpoint", "KerasWatch"],
    "alphabet": ["Alphabet"],
    "errors": ["ShardkitError"],
    "loading.preprocess": ["preprocess"],
    "loading.loader": ["Loader"],
    "loading.watch": ["watch"],
    "opening": ["Dataset", "Mix", "Sample", "mix", "open"],
    "tools.check": ["CheckReport", "check", "stat"],
    "tools.doctor": ["doctor"],
    "tools.index": ["index"],
    "tools.info": ["info"],
    "tools.preview": ["preview"],
    "tools.verify": ["verify"],
    "writing.api": ["write"],
    "writing.report": ["Report"],
}
# The Keras callbacks are left out, or `import *` would load Keras.
__all__ = sorted(name for home, names in _HOMES.items() if home != "adapters.keras" for name in names)


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"shardkit.{home}"), name)
    raise AttributeError(f"module 'shardkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
