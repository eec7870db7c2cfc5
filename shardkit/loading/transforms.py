"""What a transform gets, and what it may return."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardkit.errors import ShardkitError, UsageError
from shardkit.loading.geometry import as_image
from shardkit.schema.field import FileField


class SampleFailure(ShardkitError):
    """The transform failed on the sample at a position in a request. The loader adds the path."""

    def __init__(self, position: int, trace: str, cause: BaseException | None) -> None:
        super().__init__(position, trace, cause)
        self.position, self.trace, self.cause = position, trace, cause


class TransformInput(dict[str, Any]):
    """A sample as a transform sees it: `sample["image"]` or `sample.image`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def checked_result(result: Any, channels: int, dtype: Any, fields: list[FileField]) -> dict[str, Any]:
    """`dtype` is that of the batch's earlier images, if it has any."""
    wanted = ["image", *(field.file for field in fields)]
    if not isinstance(result, Mapping) or not all(name in result for name in wanted):
        raise UsageError(
            f"a transform returns the sample, with its {' and '.join(wanted)}; got {type(result).__name__}"
        )
    image = as_image(np.asarray(result["image"]))
    dtype = dtype or image.dtype
    if (image.shape[2], image.dtype) != (channels, dtype):
        raise UsageError(f"expected {channels} channels of {dtype}; got {image.shape[2]} of {image.dtype}")
    if "label" in result:
        raise UsageError("the label is made from the text; change that instead")
    made = dict(result, image=image)
    for field in fields:
        made[field.file] = field.checked(result[field.file], image)
    return made
