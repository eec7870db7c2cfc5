"""A loader of torch tensors."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np

from shardkit.errors import MissingExtra
from shardkit.loading.loader import Convert, Loader
from shardkit.schema.field import Spec

torch = MissingExtra.load("torch", "torch_loader", "torch")


def as_tensor(specs: Mapping[str, Spec], pin_for: int | None, name: str, value: Any) -> Any:
    """Text stays a list. `pin_for` is the GPU that the tensors are going to, if they are to be in pinned memory."""
    if isinstance(value, list):
        return value if name in specs else [as_tensor(specs, pin_for, name, one) for one in value]
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        return value
    if name in specs and specs[name].torch_dtype:
        value = value.astype(specs[name].torch_dtype)
    if pin_for is None:
        return torch.from_numpy(value)
    with torch.cuda.device(pin_for):  # or this thread would open GPU 0 in every rank
        return torch.from_numpy(value).pin_memory()


class TorchLoader(Loader):
    channels_first = True

    def converter(self) -> Convert:
        pins = self.options.pin_memory and torch.cuda.is_available()
        return partial(as_tensor, self.decoder.specs, torch.cuda.current_device() if pins else None)

    @property
    def dataset(self) -> NoReturn:
        raise AttributeError(
            "a torch_loader has no dataset to sample from. Resume it with load_state_dict or, for a trainer that "
            "brings its own sampler, use data.torch_dataset(...)."
        )
