"""Check an image file of any format, which its bytes tell."""

import numpy as np

from shardkit.errors import BadImage, Fault
from shardkit.images import depth, jpeg, png
from shardkit.images.common import OTHER, Checked, Shape, is_out_of_memory

# Raised whenever the check comes to refuse or repair files that it kept before. A copy then checks them again.
CHECK_VERSION = 2


def check(data: bytes) -> Checked:
    """Check what can be checked without converting the image, or raise `BadImage`."""
    if data.startswith(jpeg.START):
        return jpeg.check(data)
    if data.startswith(png.SIGNATURE):
        return png.check(data)
    if not data:
        raise BadImage(Fault.EMPTY)
    return data, None


def inspect(data: bytes) -> tuple[Shape, float]:
    """Check an image in full. Return the shape that it has upright, and its `least_white`, or 0 if it is not deep."""
    checked, shape = check(data)
    if shape:  # the loaders repair a file that needs it
        return shape, 0
    from shardkit.images import convert

    values, _, indices, _ = convert.read(checked)
    height, width = values.shape[:2] if indices is None else indices.shape
    return (OTHER, height, width, values.shape[2]), 0 if values.dtype == np.uint8 else depth.least_white(values)


def needed_level(data: bytes) -> float:
    """Return a file's `least_white`, or 0 if it is bad or not deep. JPEGs and other PNGs are not even decoded."""
    if data.startswith(jpeg.START) or (data.startswith(png.SIGNATURE) and not png.is_deep(data)):
        return 0
    try:
        return inspect(data)[1]
    except Exception as error:
        fault_of(error)  # the run itself reports it
        return 0


def fault_of(error: Exception) -> Fault:
    """Say why an image could not be stored. An error that is not the image's doing is raised again."""
    if isinstance(error, BadImage):
        return error.fault
    if is_out_of_memory(error):
        return Fault.OUT_OF_MEMORY
    raise error
