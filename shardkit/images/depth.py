"""Deep images, which have more than 8 bits a sample, and the one scale on which a run brings them to 8."""

import math
from typing import NamedTuple

import numpy as np

from shardkit.errors import BadImage, Fault, UnclearDepth, UsageError
from shardkit.runtime.arrays import Array, cache_sized

FULL_RANGE = 65535
_SENSOR_LEVELS = (255, 1023, 4095, 16383, FULL_RANGE)
_OVERSHOOT = 0.1  # of white; resampling leaves floats a little outside their range
_TOO_DARK = 16  # an image that needs under this part of the scale may well be on another one
NO_LEVEL = math.inf  # for values that fit no usual scale


def least_white(values: Array) -> float:
    """Return the lowest usual white level that holds an image's values, or 0 if it is black on every scale."""
    lowest, highest = float(values.min()), float(values.max())
    if lowest == highest == 0:
        return 0
    if values.dtype.kind != "f":
        return NO_LEVEL if lowest < 0 else next((level for level in _SENSOR_LEVELS if highest <= level), NO_LEVEL)
    for level in 1, *_SENSOR_LEVELS:
        if highest <= level * (1 + _OVERSHOOT):
            return level if lowest >= -level * _OVERSHOOT and highest * _TOO_DARK > level - 1 else NO_LEVEL
    return NO_LEVEL


def to_8_bits(values: Array, white: float) -> Array:
    """Values below 0 become black, and those above `white` white."""
    levels = np.empty(values.shape, np.uint8)
    with np.errstate(all="ignore"):
        for rows in cache_sized(len(values), 4 * values.size):
            scaled = values[rows].astype(np.float32)
            scaled *= 255 / white
            levels[rows] = np.rint(scaled.clip(0, 255, out=scaled), out=scaled)
    return levels


class WhiteLevel(NamedTuple):
    """The value that is white in deep images. One that the user gave is followed; any other must fit each image."""

    value: float | None = None
    is_given: bool = False

    @classmethod
    def given(cls, value: float | None, option: str = "--white-level") -> WhiteLevel:
        if value is None:
            return cls()
        if isinstance(value, bool) or not isinstance(value, int | float | np.number) or not 0 < value < math.inf:
            raise UsageError(f"{option} must be a number above 0, as in 4095 for 12 bits; got {value!r}")
        return cls(int(value) if value == int(value) else float(value), is_given=True)

    def fits(self, least: float) -> bool:
        """Say whether an image with this `least_white` is on this scale beyond doubt."""
        if self.is_given or least == 0:
            return True
        return self.value is not None and least <= self.value < least * _TOO_DARK

    def apply(self, values: Array) -> Array:
        if not self.fits(least_white(values)):
            raise BadImage(Fault.UNCLEAR_DEPTH)
        return to_8_bits(values, self.value or FULL_RANGE)


def common_level(places: dict[float, str], datasets_level: float | None) -> float | None:
    """Return the one level for some deep images, or refuse. `places` names an image for each `least_white`."""
    if NO_LEVEL in places:
        cause = "its values are negative, or their range is none of 0 to 1, 255, 1023, 4095, 16383 and 65535"
        raise UnclearDepth.at(places[NO_LEVEL], cause)
    if not places:
        return None
    level = datasets_level or max(places)
    for least, place in places.items():
        if not WhiteLevel(level).fits(least):
            other = "the dataset has" if datasets_level else f"{places[level]} needs"
            raise UnclearDepth.at(place, f"its values need a level of {least}, but {other} {level}")
    return level
