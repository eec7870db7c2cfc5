"""A map-style torch dataset, for trainers that bring their own sampler."""

import multiprocessing
import operator
import os
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, SupportsIndex

import cv2
import numpy as np

from shardkit.adapters.callers import is_called_from
from shardkit.adapters.torch import as_tensor, torch
from shardkit.errors import UsageError
from shardkit.loading.decoder import Decoder, offered_specs
from shardkit.loading.options import (
    TORCH_NAMES,
    FieldNames,
    LoaderKeywords,
    LoaderOptions,
    Mixture,
    SampleKeywords,
    arrange,
    names_in,
)
from shardkit.loading.view import View
from shardkit.runtime.arrays import Array, scramble
from shardkit.runtime.validation import whole_number
from shardkit.runtime.workers import pickled
from shardkit.schema.field import Batch

_NO_EPOCH = -1
_SLOTS = 4096
_SMALL_BYTES = 100_000


class SharedEpoch:
    """An epoch that reaches a DataLoader's workers even if they have started already.

    Spawned ranks share this memory too, and may be in different epochs. So each process writes to a slot of its own,
    and a worker reads its parent's.
    """

    def __init__(self) -> None:
        self._own, self._slots = _NO_EPOCH, torch.zeros((_SLOTS, 2), dtype=torch.int64).share_memory_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._own, self._slots = state["_own"], state["_slots"].share_memory_()

    def set(self, epoch: int) -> None:
        self._own = epoch
        self._slots[os.getpid() % _SLOTS] = torch.tensor([os.getpid(), epoch])

    def get(self) -> int:
        if torch.utils.data.get_worker_info() and (parent := multiprocessing.parent_process()) and parent.pid:
            writer, epoch = self._slots[parent.pid % _SLOTS].tolist()
            if writer == parent.pid:
                return int(epoch)
        return self._own


class SmallTensor(torch.Tensor):  # type: ignore[name-defined,misc]
    """Leaves a worker through the pipe, and arrives as a plain tensor. Shared memory costs a millisecond for each."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # what is computed from it is a plain tensor too

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return torch.from_numpy, (self.numpy(),)


def _for_sending(value: Any) -> Any:
    is_small = isinstance(value, torch.Tensor) and value.nbytes < _SMALL_BYTES
    return value.as_subclass(SmallTensor) if is_small else value


class Fetched(Sequence[Any]):
    """Samples that were built as batches. They are cut apart only if something other than `collate` looks at them."""

    def __init__(self, dataset: TorchDataset, batches: list[Batch]) -> None:
        self._dataset, self.batches = dataset, batches

    @cached_property
    def _samples(self) -> list[Any]:
        return [sample for batch in self.batches for sample in self._dataset.samples_of(batch)]

    @property
    def is_one_untouched_batch(self) -> bool:
        return len(self.batches) == 1 and "_samples" not in vars(self)

    def __len__(self) -> int:
        return sum(len(batch["index"]) for batch in self.batches)

    def __getitem__(self, at: Any) -> Any:
        return self._samples[at]

    def __iter__(self) -> Any:
        return iter(self._samples)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._samples,)


def _parse(mixture: Mixture, keywords: SampleKeywords) -> LoaderOptions:
    of_loaders = {*LoaderKeywords.__annotations__, *TORCH_NAMES, "batch_size", "pin_memory"}
    if refused := sorted(of_loaders.intersection(keywords).difference(SampleKeywords.__annotations__)):
        raise UsageError(
            f"torch_dataset takes no {refused[0]}: it is always the whole split, and the DataLoader or the trainer "
            "decides on batches, order, ranks and workers. To have shardkit do that, use torch_loader."
        )
    if mixture.weights or mixture.samples_per_epoch:
        raise UsageError(
            "torch_dataset has each sample once, so it takes no mix with weights or samples_per_epoch. Use "
            "torch_loader, or give the DataLoader a WeightedRandomSampler."
        )
    return LoaderOptions.parse(1, keywords)


class TorchDataset(torch.utils.data.Dataset):  # type: ignore[name-defined,misc]
    """A sample has what a batch of `torch_loader` has, less the padding that depends on its company."""

    def __init__(self, mixture: Mixture, keywords: SampleKeywords) -> None:
        self.options = options = _parse(mixture, keywords)
        offered = offered_specs(mixture, options)
        if options.asks_for("position"):
            raise UsageError('the field "position" is for the loaders, which have one')
        self.view = View(mixture, options)
        names = None
        if options.fields is not None:
            # Cutting a batch apart takes its widths and lengths, whichever fields are asked for.
            lengths = [own.length_name for name, own in offered.items() if own.length_name and options.asks_for(name)]
            names = (*names_in(options.fields), "index", "width", *lengths)
        self.decoder = Decoder(self.view, replace(options, fields=names), channels_first=True)
        self.decoder.check(self.view, batch_size=1)
        self._epoch, self._was_just_set = SharedEpoch(), False
        self._prepared_pid: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The transform may be a lambda. The epoch is left to torch's own pickling, which keeps it shared."""
        return {"epoch": self._epoch, "rest": pickled(vars(self) | {"_epoch": None})}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(pickle.loads(state["rest"]), _epoch=state["epoch"])

    def __repr__(self) -> str:
        return f"<shardkit torch dataset: {len(self):,} samples>"

    def __len__(self) -> int:
        return len(self.view.entries)

    @property
    def left_out(self) -> dict[str, int]:
        """The samples that it lacks, by reason: "unknown", "empty", "too_long" or "missing"."""
        return dict(self.view.limits.left_out)

    def set_epoch(self, epoch: int) -> None:
        """From now on, give the transform the random numbers that the loaders give it in this epoch."""
        # accelerate calls this before each pass with a count of its own, which stands still if a loop breaks and starts
        # from 0 after a resume. That must neither override the caller's epoch nor repeat the last pass's numbers.
        is_automatic = is_called_from("accelerate", "__iter__")
        if not is_automatic:
            self._epoch.set(whole_number("epoch", epoch, 0))
        elif not self._was_just_set:
            self._epoch.set(_NO_EPOCH)
        self._was_just_set = not is_automatic

    def _prepare_in_worker(self) -> None:
        if self._prepared_pid != os.getpid() and torch.utils.data.get_worker_info():
            self._prepared_pid = os.getpid()
            cv2.setNumThreads(0)  # a fork has none of the threads that OpenCV would wait for
            self.decoder.prepare_in_worker()

    def _numbers(self, indices: Iterable[SupportsIndex]) -> Array:
        numbers, count = np.fromiter(map(operator.index, indices), np.int64), len(self)
        if len(outside := numbers[(numbers < -count) | (numbers >= count)]):
            raise IndexError(f"index {outside[0]} is out of range for {count:,} samples")
        return numbers % count

    def _build(self, numbers: Array) -> Batch:
        epoch = self._epoch.get()
        request = self.view.request(max(epoch, 0), numbers)
        if self.view.mixture.is_mix:
            request = request._replace(draws=numbers)
        if self.options.transform and epoch == _NO_EPOCH:
            places = scramble(request.draws, int(torch.randint(2**62, ()))) + np.arange(len(numbers), dtype=np.uint64)
            request = request._replace(draws=places)  # by place too, since a sampler may repeat a sample
        with self.view.naming(request):
            batch = self.decoder(request)
        return {name: as_tensor(self.decoder.specs, None, name, value) for name, value in batch.items()}

    def __getitems__(self, indices: Iterable[SupportsIndex]) -> Sequence[Any]:
        """Fetch a batch's samples together. A DataLoader calls this."""
        self._prepare_in_worker()
        numbers, (height, width) = self._numbers(indices), self.view.shape
        # The caller may have a way of its own to batch what ours refuses to.
        fit_together = height and (width or not self.decoder.refuses_padding) and len(numbers)
        fit_together = fit_together and all(None not in own.spec.shape for own in self.decoder.pictures.values())
        groups = [numbers] if fit_together else numbers.reshape(-1, 1)
        fetched = Fetched(self, list(map(self._build, groups)))
        return list(fetched) if isinstance(self.options.fields, str) else fetched  # `torch.stack` takes only a list

    def __getitem__(self, index: SupportsIndex) -> Any:
        return self.__getitems__([index])[0]

    def _sizes(self, batch: Batch) -> dict[str, list[int]]:
        """Return each sample's own size along the last axis, in the fields that are padded to fit their batch."""
        sizes = {}
        if self.view.shape[1] is None:
            sizes = {name: batch["width"].tolist() for name in ("image", *self.decoder.overlays) if name in batch}
        for name, spec in self.decoder.specs.items():
            if spec.length_name and spec.shape[-1] is None:
                sizes[name] = batch[spec.length_name].tolist()
        return sizes

    def samples_of(self, batch: Batch) -> list[Any]:
        columns = {name: list(values) for name, values in batch.items()}
        for name, sizes in self._sizes(batch).items():
            columns[name] = [value[..., :size] for value, size in zip(columns[name], sizes, strict=True)]
        rows = zip(*columns.values(), strict=True)
        return [arrange(self.options.fields, dict(zip(columns, row, strict=True))) for row in rows]

    def _blank(self, name: str, values: list[Any]) -> Any:
        """Return padding that each of some samples' values fits in."""
        geometries = {"image": self.decoder.geometry} | {
            key: own.geometry for key, own in self.decoder.pictures.items()
        }
        first, widths = values[0], np.array([value.shape[-1] for value in values])
        shape = (len(values), *first.shape[:-1], max(1, int(widths.max())))
        if name not in geometries and name not in self.decoder.overlays:
            return torch.full(shape, self.decoder.specs[name].padding, dtype=first.dtype)
        self.decoder.geometry.height(np.array([value.shape[-2] for value in values]))
        blank = torch.empty(shape, dtype=first.dtype)
        if name in geometries:
            geometries[name].fill(blank.numpy(), channels_first=True)
            return blank
        return blank.fill_(self.decoder.fill_value(self.decoder.overlays[name]))

    def _stack(self, name: str, values: list[Any]) -> Any:
        if not all(isinstance(value, torch.Tensor) for value in values):
            return values
        if len({value.shape for value in values}) == 1 and (values[0].numel() or name not in self.decoder.specs):
            return torch.stack(values)
        if name not in self.decoder.specs:  # a transform has added it
            return values
        batch = self._blank(name, values)
        for place, value in zip(batch, values, strict=True):
            place[..., : value.shape[-1]] = value
        return batch

    def _gather(self, nest: FieldNames, values: list[Any]) -> Any:
        if isinstance(nest, str):
            return self._stack(nest, values)
        if isinstance(nest, dict):
            # By the keys that the samples have, since a trainer may have removed some.
            keys = dict.fromkeys(key for value in values for key in value)
            return {key: self._gather(nest.get(key, key), [value.get(key) for value in values]) for key in keys}
        columns = zip(nest, zip(*values, strict=True), strict=True)
        return tuple(self._gather(branch, list(column)) for branch, column in columns)

    def collate(self, samples: Sequence[Any]) -> Any:
        """Make a batch as `torch_loader` does. Give this to a DataLoader as its `collate_fn`."""
        if isinstance(samples, Fetched) and samples.is_one_untouched_batch:
            [batch] = samples.batches
            if torch.utils.data.get_worker_info():
                batch = {name: _for_sending(value) for name, value in batch.items()}
            return arrange(self.options.fields, batch)
        return self._gather(self.options.fields or {}, list(samples))
