"""What a transform gets, and what it may return."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardkit.arrays import Array
from shardkit.errors import ShardkitError, UsageError
from shardkit.reading.geometry import as_image


class SampleFailure(ShardkitError):
    """The transform failed on the sample at a position in a task. The loader adds the path."""

    def __init__(self, position: int, trace: str, cause: BaseException | None) -> None:
        super().__init__(position, trace, cause)
        self.position, self.trace, self.cause = position, trace, cause


class Item(dict[str, Any]):
    """A sample as a transform sees it: `item["image"]` or `item.image`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def _as_mask(value: Any, image: Array) -> Array:
    mask = np.asarray(value)
    mask = mask[:, :, 0] if mask.shape[2:] == (1,) else mask
    if mask.shape != image.shape[:2]:
        raise UsageError(f"the mask must have its image's size, {image.shape[:2]}; got {mask.shape}")
    if mask.dtype != np.uint8 and (mask.dtype.kind not in "biu" or mask.min() < 0 or mask.max() > 255):
        raise UsageError(f"a mask holds whole numbers from 0 to 255; got {mask.dtype} up to {mask.max()}")
    return np.ascontiguousarray(mask, np.uint8)


def checked_result(result: Any, channels: int, kind: Any, has_mask: bool) -> Item:
    """`kind` is the type of the batch's earlier images, if it has any."""
    if not isinstance(result, Mapping) or "image" not in result or (has_mask and "mask" not in result):
        wanted = "its image and mask" if has_mask else "its image"
        raise UsageError(f"a transform returns the sample, with {wanted}; got {type(result).__name__}")
    image = as_image(np.asarray(result["image"]))
    kind = kind or image.dtype
    if (image.shape[2], image.dtype) != (channels, kind):
        raise UsageError(f"expected {channels} channels of {kind}; got {image.shape[2]} of {image.dtype}")
    if "label" in result:
        raise UsageError("the label is made from the text; change that instead")
    made = Item(result, image=image)
    if has_mask:
        made["mask"] = _as_mask(result["mask"], image)
    return made
