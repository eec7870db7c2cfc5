"""What a transform is given, what it may return, and how the keys that it adds become part of a batch."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from operator import is_
from typing import Any

import numpy as np

from shardkit.errors import UsageError
from shardkit.loading.geometry import as_image
from shardkit.runtime.arrays import Array

INPUT_KEYS = frozenset({"image", "text", "index", "source", "epoch"})  # and the fields' own


class TransformInput(dict[str, Any]):
    """A sample as a transform sees it: `sample["image"]` or `sample.image`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


@lru_cache(maxsize=8)
def _generator_of(thread: int) -> tuple[np.random.Generator, Any]:
    """Return a generator, and a state for it that is held in lists, which are faster to set."""
    bits = np.random.Philox(key=0)
    return np.random.Generator(bits), {**bits.state, "state": {"counter": [0] * 4, "key": [0, 0]}, "buffer": [0] * 4}


def sample_generators(keys: list[int]) -> Iterator[np.random.Generator]:
    """Yield a generator for each key. It is one object, since setting a key costs a twentieth of making another."""
    rng, state = _generator_of(threading.get_ident())
    bits = rng.bit_generator
    for key in keys:
        state["state"]["key"][0] = key
        bits.state = state
        yield rng


def checked_image(result: Any, channels: int, dtype: Any, files: list[str]) -> Array:
    """Return the image in what a transform has returned. `dtype` is that of the batch's earlier images, if any."""
    has_image = isinstance(result, (dict, Mapping)) and "image" in result
    if not has_image or (files and any(name not in result for name in files)):
        wanted = " and ".join(["image", *files])
        raise UsageError(f"a transform returns the sample, with its {wanted}; got {type(result).__name__}")
    image = as_image(np.asarray(result["image"]))
    if image.shape[2] != channels or (dtype is not None and image.dtype != dtype):
        expected = image.dtype if dtype is None else dtype
        raise UsageError(f"expected {channels} channels of {expected}; got {image.shape[2]} of {image.dtype}")
    return image


def is_same_value(returned: Any, given: Any) -> bool:
    """Say whether a transform has left a column's value alone. It may have changed a list in place.

    `given` is a shallow copy, if it is a list.
    """
    if type(given) is not list:
        return returned is given and not isinstance(given, dict)
    is_flat = not {list, dict} & set(map(type, given))
    return (
        is_flat
        and type(returned) is list
        and len(returned) == len(given)
        and all(map(is_, returned, given, strict=True))
    )


def added_value(value: Any) -> Any:
    """Return numbers as an array of their own, and anything else as it is."""
    if not isinstance(value, str):
        with suppress(ValueError, TypeError):  # such as lists of unequal lengths
            if (array := np.asarray(value)).dtype.kind in "biuf":
                return array.copy()
    return value


def stacked(values: list[Any]) -> Array | list[Any]:
    """Stack some samples' values if they are arrays of one shape. No padding is made up for others."""
    if not all(isinstance(value, np.ndarray) and value.dtype.kind in "biuf" for value in values):
        return values
    if len({value.shape for value in values}) == 1:
        return np.array(values)
    dtype = np.result_type(*{value.dtype for value in values if value.size} or [np.int64])  # NumPy takes [] for floats
    return [value.astype(dtype, copy=False) for value in values]
