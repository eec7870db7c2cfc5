"""A loader of torch tensors."""

from typing import Any

from shardkit.errors import MissingExtra
from shardkit.loading.loader import Loader
from shardkit.loading.options import LoaderOptions, Mixture
from shardkit.runtime.arrays import Array

torch = MissingExtra.load("torch", "torch_loader", "torch")


def _as_tensor(value: Array | list[str]) -> Any:
    return value if isinstance(value, list) else torch.from_numpy(value)


def torch_loader(mixture: Mixture, options: LoaderOptions) -> Loader:
    return Loader(mixture, options, _as_tensor, channels_first=True)
