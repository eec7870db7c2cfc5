"""Build batches from a request: read the records, decode, transform and resize the images, and collate the fields."""

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate, pairwise, repeat
from operator import itemgetter
from typing import Any

import numpy as np
import psutil

from shardkit.errors import Fault, ShardkitError, UsageError
from shardkit.images import pixels
from shardkit.images.common import is_out_of_memory
from shardkit.loading.geometry import Allocate, Canvas, as_image
from shardkit.loading.options import LoaderOptions, Mixture, names_in
from shardkit.loading.stopwatch import DECODE, IDLE, READ, TRANSFORM, Stopwatch
from shardkit.loading.view import BatchRequest, View
from shardkit.runtime.arrays import Array, T, by_group, pick, scramble
from shardkit.schema.field import Batch, FileField, Spec

_MAX_MAPS = 128  # each holds a file descriptor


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
    has_image = isinstance(result, Mapping) and "image" in result
    if not has_image or (fields and any(field.file not in result for field in fields)):
        wanted = " and ".join(["image", *(field.file for field in fields)])
        raise UsageError(f"a transform returns the sample, with its {wanted}; got {type(result).__name__}")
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


class DecodeFailure(SampleFailure):
    """The sample at a position in a request cannot be decoded. Its `trace` is the reason."""


def _decoded(decodings: Iterator[Array]) -> Iterator[Array]:
    """Pass on a request's decoded files, and say which one has failed."""
    position = 0
    try:
        for array in decodings:
            yield array
            position += 1
    except Exception as error:
        reason = Fault.OUT_OF_MEMORY.detail if is_out_of_memory(error) else str(error).strip()
        raise DecodeFailure(position, reason, None) from None


def batch_specs(mixture: Mixture, options: LoaderOptions, image_shape: tuple[int | None, ...] = ()) -> dict[str, Spec]:
    """Say what a batch holds, or refuse a name in `fields`."""
    offered = {"image": Spec(np.uint8, image_shape)}
    for field in mixture.schema.fields:
        offered |= field.specs(offered["image"], options.max_label_length)
    offered |= {"width": Spec(np.int32), "index": Spec(np.int64)}
    if mixture.is_mix:
        offered["source"] = Spec(np.int32)
    asked = list(offered if options.fields is None else names_in(options.fields))
    if unknown := [name for name in asked if name not in offered]:
        raise UsageError(f"there is no field {unknown[0]!r}; this dataset has {', '.join(offered)}")
    return {name: offered[name] for name in asked}


class Decoder:
    """Each worker gets a copy, so it keeps nothing of the view's size."""

    def __init__(self, view: View, options: LoaderOptions, channels_first: bool) -> None:
        sides: Iterable[int | None] = options.size or (None, None)
        if not options.size and not options.transform:
            sides = [least if least == most else None for least, most in map(view.extent, ("height", "width"))]
        self.specs = batch_specs(view.mixture, options, (*sides, view.geometry.channels))
        self.geometry, self.channels_first = view.geometry, channels_first
        self.transform, self.seed, self.max_label_length = options.transform, options.seed, options.max_label_length
        self.schema = view.mixture.schema
        self.readers = [split.shards.without_sidecars() for split in view.splits]
        self.schemas = [split.schema for split in view.splits]
        self.white_levels = [split.white_level for split in view.splits]
        self.reads_records = bool(self.transform or self.specs.keys() & self.schema.files)
        if self.reads_records and not options.transform and not options.size:
            view.geometry.height(np.array(view.extent("height")))  # which refuses unequal ones now, not in a worker
        # Such shards end up in the page cache whole. Larger ones are read record by record, with hints.
        is_small = sum(shard.size for shard in view.shards) < psutil.virtual_memory().total / 8
        self.worth_mapping = self.readers if is_small and len(view.shards) <= _MAX_MAPS else []

    def __call__(
        self, request: BatchRequest, allocate: Allocate = np.empty, stopwatch: Stopwatch | None = None
    ) -> Batch:
        """Return all of a request's samples as one batch. The image is the only array that comes from `allocate`."""
        stopwatch = stopwatch or Stopwatch()
        cells = {name: texts.tolist() for name, texts in request.cells.items()}
        batch: Batch = {"index": request.indices, "source": request.sources}
        if self.reads_records:
            batch |= self._pixels(request, cells["label"], allocate, stopwatch)  # a transform may change the cells
        else:
            batch["width"] = self.geometry.widths(request.entries["height"], request.entries["width"])
        batch["width"] = batch["width"].astype(np.int32)
        for number, field in enumerate(self.schema.fields):
            normalised = self._by_split(request, partial(self._normalise, number, cells[field.name]))
            batch |= field.collate(normalised, self.max_label_length)
        stopwatch.enter(IDLE)
        return {name: batch[name] for name in self.specs}

    def split(self, whole: Batch, sizes: list[int]) -> Iterator[Batch]:
        """Cut what was built as one into batches of some sizes."""
        for start, stop in pairwise(accumulate(sizes, initial=0)):
            batch = {name: values[start:stop] for name, values in whole.items()}
            if len(sizes) > 1 and not self.max_label_length:
                for field in self.schema.fields:
                    field.trim(batch)
            yield batch

    def _by_split(self, request: BatchRequest, function: Callable[[int, Array], list[T]]) -> list[T]:
        """Call a function with each split and the positions of its samples, and put the results back in order."""
        if len(self.readers) == 1:
            return function(0, np.arange(len(request.entries)))
        return by_group(request.sources, function)

    def _normalise(self, field: int, cells: list[str], split: int, positions: Array) -> list[str]:
        return self.schemas[split].fields[field].normalise(pick(cells, positions.tolist()))

    def _pixels(self, request: BatchRequest, labels: list[str], allocate: Allocate, stopwatch: Stopwatch) -> Batch:
        """Return the images, the fields that follow their geometry, and their widths before padding."""
        stopwatch.enter(READ)
        entries, fields = request.entries, self.schema.file_fields
        records = request.records or self._by_split(
            request, lambda split, at: self.readers[split].read(entries.take(at))
        )
        stopwatch.enter(DECODE)
        files = self.readers[0].files(entries, records)
        shapes = (entries[name].tolist() for name in ("format", "height", "width"))
        channels, white_levels = repeat(self.geometry.channels), pick(self.white_levels, request.sources.tolist())
        # Each file is decoded only when it is asked for, so that it is resized while it is in the CPU's cache.
        decoded = {field.file: _decoded(map(field.decode, files[field.file])) for field in fields}
        decoded["image"] = _decoded(map(pixels.decode, files["image"], *shapes, channels, white_levels))
        if self.transform:
            made = list(self._transformed(request, decoded, labels, stopwatch))
            decoded = {name: map(itemgetter(name), made) for name in decoded}
            heights, widths = np.array([sample["image"].shape[:2] for sample in made]).T
            canvas = Canvas(self.geometry, heights, widths, made[0]["image"].dtype, self.channels_first, allocate)
        else:
            canvas = Canvas(self.geometry, entries["height"], entries["width"], np.uint8, self.channels_first, allocate)
        if self.transform or not canvas.copy_raw(files["image"], entries):
            canvas.draw(decoded["image"])
        batch = {"image": canvas.batch, "width": canvas.widths}
        for field in fields:
            if field.file in self.specs:
                batch[field.file] = field.stack(decoded[field.file], canvas.height, canvas.widths)
        return batch

    def _transformed(
        self, request: BatchRequest, decoded: dict[str, Iterator[Array]], labels: list[str], stopwatch: Stopwatch
    ) -> Iterator[dict[str, Any]]:
        """Yield what the transform makes of each sample, and put its texts in `labels`."""
        assert self.transform
        bits, fields = np.random.Philox(key=0), self.schema.file_fields
        rng, dtype = np.random.Generator(bits), None
        # Setting a key costs a twentieth of making a generator, if the state is held in lists.
        state: Any = bits.state | {"state": {"counter": [0] * 4, "key": [0, 0]}, "buffer": [0] * 4}
        keys = scramble(request.draws, "transform", self.seed, request.epoch).tolist()
        for at, image in enumerate(decoded["image"]):
            state["state"]["key"][0] = keys[at]
            bits.state = state
            index, source = int(request.indices[at]), int(request.sources[at])
            image = image if image.flags.writeable else image.copy()
            sample = TransformInput(image=image, text=labels[at], index=index, source=source, epoch=request.epoch)
            for field in fields:
                sample[field.file] = next(decoded[field.file])
            stopwatch.enter(TRANSFORM)
            try:
                made = checked_result(self.transform(sample, rng), self.geometry.channels, dtype, fields)
                if (text := str(made.get("text", labels[at]))) != labels[at]:
                    labels[at], label = text, self.schemas[source].label
                    label.collate(label.normalise([text]), self.max_label_length)  # to fail with this sample
            except Exception as error:
                raise SampleFailure(at, traceback.format_exc(), error) from None
            stopwatch.enter(DECODE)
            dtype = made["image"].dtype
            yield made
