"""Give the random generators that a transform brings along a new seed for each batch.

Each worker has a copy of the transform, or imports it anew. Left alone, all copies would draw the same numbers, and
draw them again in every pass.
"""

import gc
import random
import sys
import sysconfig
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import cv2
import numpy as np

_PLAIN = {str, bytes, int, float, bool, type(None), np.ndarray}
_STRIDE = 0x9E3779B97F4A7C15  # between the seeds of one batch, so that they differ in their low bits too
_LIBRARIES = (sysconfig.get_path("stdlib"), "<frozen")


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _used_by(function: FunctionType) -> list[Any]:
    """Return the global values that a function names, also by way of modules, as in `settings.rng`."""
    names, values = list(_names_in(function.__code__)), []
    namespaces = [function.__globals__, sys.modules]  # the second for what it imports itself
    cells = [value for cell in function.__closure__ or () for value in gc.get_referents(cell)]
    namespaces += [vars(value) for value in cells if issubclass(type(value), ModuleType)]
    for namespace in namespaces:
        for value in (namespace[name] for name in names if name in namespace):
            if not issubclass(type(value), ModuleType):
                values.append(value)
            elif not any(vars(value) is known for known in namespaces):
                namespaces.append(vars(value))
    return values


def _package(value: object) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _is_library_code(function: FunctionType, own_package: str) -> bool:
    file = function.__code__.co_filename
    return (file.startswith(_LIBRARIES) or "-packages" in file) and _package(function) != own_package


def _find(transform: object, kinds: tuple[type, ...]) -> Iterator[Any]:
    """Yield what a transform can reach: in its attributes, its closures, and the globals that the user's code names."""
    seen, waiting, own_package = dict[int, object](), [transform], _package(getattr(transform, "func", transform))
    while waiting:
        value = waiting.pop()
        kind = type(value)  # `isinstance` would wake lazy proxies
        if kind in _PLAIN or id(value) in seen or issubclass(kind, ModuleType | FrameType):
            continue
        seen[id(value)] = value
        if issubclass(kind, kinds):
            yield value
        elif kind is FunctionType:
            assert isinstance(value, FunctionType)
            waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
            if not _is_library_code(value, own_package):
                waiting += _used_by(value)
        else:
            waiting += gc.get_referents(value)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif isinstance(generator, np.random.RandomState) or generator is np.random:
        generator.seed(divmod(seed, 2**32))
    elif isinstance(generator, random.Random) or generator is random:
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


class Generators:
    """Seeds those of a worker's transform. In the caller's own process, the training loop may be drawing from them."""

    def __init__(self, transform_in_worker: object = None) -> None:
        self._transform, self._found = transform_in_worker, dict[int, Any]()
        self._has_run = transform_in_worker is None
        if transform_in_worker is not None:
            self._search()

    def _search(self) -> None:
        """Find the transform's own generators, and the global ones of Python, NumPy and torch."""
        found: list[Any] = [random, np.random]
        kinds = [random.Random, np.random.RandomState, np.random.BitGenerator]
        if torch := sys.modules.get("torch"):
            found.append(torch.default_generator)
            kinds.append(torch.Generator)
        found += _find(self._transform, tuple(kinds))
        self._found |= {id(generator): generator for generator in found}

    def _seed_from(self, first: int, key: int) -> None:
        for number, generator in islice(enumerate(self._found.values()), first, None):
            _seed(generator, (key + number * _STRIDE) % 2**64)

    def seed(self, key: int) -> None:
        cv2.setRNGSeed(key % 2**31)  # OpenCV's starts from one fixed seed in every thread
        self._seed_from(0, key)

    def seed_late_ones(self, key: int) -> None:
        """Seed those that the transform has made or imported in its first call."""
        if not self._has_run:
            self._has_run, known = True, len(self._found)
            self._search()
            self._seed_from(known, key)
