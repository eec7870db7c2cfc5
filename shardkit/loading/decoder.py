"""Build batches from a request: read the records, decode, transform and resize the images, and collate the fields."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, pairwise, repeat
from typing import Any

import numpy as np
import psutil

from shardkit.errors import Fault, UsageError
from shardkit.images import pixels
from shardkit.images.common import is_out_of_memory
from shardkit.loading.failures import DecodeFailure, TransformFailure
from shardkit.loading.generators import Generators
from shardkit.loading.geometry import Allocate, Canvas
from shardkit.loading.options import LoaderOptions, Mixture, names_in
from shardkit.loading.pictures import PictureColumn
from shardkit.loading.stopwatch import DECODE, IDLE, READ, TRANSFORM, Stopwatch
from shardkit.loading.transform import (
    INPUT_KEYS,
    TransformInput,
    added_value,
    checked_image,
    is_same_value,
    sample_generators,
    stacked,
)
from shardkit.loading.view import BatchRequest, View
from shardkit.runtime.arrays import Array, by_group, pick, scramble, slices_by_size
from shardkit.schema.field import Batch, Field, FileField, OverlayField, Spec
from shardkit.schema.values import ValueField

_MAX_MAPS = 128  # each holds a file descriptor
_READ_BYTES = 8_000_000  # of records, at a time
_ON_REQUEST = {"path": Spec(np.object_), "position": Spec(np.int64, (2,))}  # only if `fields` names them

Files = dict[str, list[bytes]]  # for some samples: the images, and any other files


def _decoded(decode: Callable[[bytes], Array], data: bytes) -> Array | None:
    return decode(data) if data else None


def _naming_failures[T](decodings: Iterator[T], position: int) -> Iterator[T]:
    """Pass on a request's decoded files from some position on, and say which one has failed."""
    try:
        for array in decodings:
            yield array
            position += 1
    except Exception as error:
        reason = Fault.OUT_OF_MEMORY.detail if is_out_of_memory(error) else str(error).strip()
        raise DecodeFailure(position, reason) from None


def offered_specs(mixture: Mixture, options: LoaderOptions, shape: tuple[int | None, ...] = ()) -> dict[str, Spec]:
    """Say what a batch can hold, beside what a transform adds. `shape` is that of an image."""
    offered = {"image": Spec(np.uint8, shape)}
    for field in mixture.schema.fields:
        offered |= field.specs(offered["image"], options.max_label_length)
    offered |= {"width": Spec(np.int32), "index": Spec(np.int64)}
    if mixture.is_mix:
        offered["source"] = Spec(np.int32)
    if options.fields is None:
        return offered
    offered |= _ON_REQUEST
    if not options.transform:
        _refuse_unknown(names_in(options.fields), offered, "this dataset has")
    return offered


def _refuse_unknown(asked: Iterable[str], offered: Iterable[str], whose: str) -> None:
    if unknown := [name for name in asked if name not in offered]:
        raise UsageError(f"there is no field {unknown[0]!r}; {whose} {', '.join(offered)}")


class Decoder:
    """Each worker gets a copy, so it keeps nothing of the view's size."""

    def __init__(self, view: View, options: LoaderOptions, channels_first: bool) -> None:
        self.geometry, self.channels_first, self.schema = view.geometry, channels_first, view.mixture.schema
        self.transform, self.seed, self.max_label_length = options.transform, options.seed, options.max_label_length
        self.generators = Generators()
        self.offered = offered_specs(view.mixture, options, (*view.shape, view.geometry.channels))
        in_batch = [self.schema.label, *view.columns]
        self._pictures = {
            field.key: PictureColumn(field, self.geometry, options.channels, view.sidecars())
            for field in self.schema.pictures
            if options.transform or field in in_batch
        }
        self.offered |= {name: own.spec for name, own in self._pictures.items()}
        self.asked = None if options.fields is None else list(names_in(options.fields))
        self.specs = self._specs(view.columns)
        self.pictures = {name: own for name, own in self._pictures.items() if name in self.specs}
        self.overlays = {field.key: field for field in self.schema.overlays if field.key in self.specs}
        self._collated = [field for field in view.columns if isinstance(field, ValueField)]
        self.readers = [split.shards.without_sidecars() for split in view.splits]
        self.schemas = [split.schema for split in view.splits]
        self.white_levels = [split.white_level for split in view.splits]
        self.reads_records = bool(self.transform or "image" in self.specs or self.overlays or self.pictures)
        if options.mask_fill is not None and not self.schema.overlays:
            raise UsageError("mask_fill is for masks, and this dataset has none. The image's padding is pad_value.")
        self._fill_values = dict.fromkeys(self.overlays, options.mask_fill)
        if options.mask_fill is None and (view.shape[1] is None or options.padded_width):
            self._fill_values = {name: field.default_fill(view.sidecars()) for name, field in self.overlays.items()}
        # Such shards end up in the page cache whole. Larger ones are read record by record, with hints.
        is_small = sum(shard.size for shard in view.shards) < psutil.virtual_memory().total / 8
        self._worth_mapping = self.readers if is_small and len(view.shards) <= _MAX_MAPS else []

    def _specs(self, columns: list[Field]) -> dict[str, Spec]:
        """Return what is built. A list of numbers comes with its length, by which its padding is taken off."""
        left_out = self.schema.columns.keys() - {field.key for field in columns}
        names = self.asked or [name for name in self.offered if name not in left_out]
        of_lists = (self.offered[field.key].length_name for field in self.schema.fields if field.takes_several)
        lengths = [name for name in of_lists if name and name.removesuffix("_length") in names]
        return {name: self.offered[name] for name in [*names, *lengths] if name in self.offered}

    def prepare_in_worker(self) -> None:
        for reader in self._worth_mapping:
            reader.map_into_memory()
        self.generators = Generators(self.transform)

    @property
    def refuses_padding(self) -> bool:
        return None in self._fill_values.values()

    def fill_value(self, field: OverlayField) -> int:
        """Return what a field's arrays are padded with, or refuse to pad them."""
        if (value := self._fill_values[field.key]) is None:
            raise UsageError(field.needs_fill)
        return value

    def check(self, view: View, batch_size: int) -> None:
        """Refuse now what would fail in some batch, as far as the stored sizes tell."""
        if not self.reads_records or self.transform:
            return
        geometry, (height, width) = self.geometry, view.shape
        geometry.check_pad_value(np.uint8)
        if batch_size > 1 and height is None:
            geometry.height(np.array(view.extent("height")))
        if geometry.padded_width or (batch_size > 1 and width is None):
            widths = view.widths(slice(None))
            widest = int(widths.argmax())
            if widths.min() < (width or widths[widest]):
                for field in self.overlays.values():
                    self.fill_value(field)
            with view.naming(view.request(0, np.array([widest]))):
                geometry.check_padding(min(batch_size, len(widths)), height or 1, widths, np.uint8, position=0)

    def __call__(
        self, request: BatchRequest, allocate: Allocate = np.empty, stopwatch: Stopwatch | None = None
    ) -> Batch:
        """Return all of a request's samples as one batch. The image is the only array that comes from `allocate`."""
        stopwatch = stopwatch or Stopwatch()
        cells = {name: texts.tolist() for name, texts in request.cells.items()}
        batch: Batch = {"index": request.indices, "source": request.sources, "path": cells.get("path")}
        added: Batch = {}
        if self.transform:
            made, added = self._transformed(request, cells, stopwatch)  # which may change the cells
            batch |= self._draw_transformed(made, allocate)
        elif self.reads_records:
            batch |= self._draw_stored(request, allocate, stopwatch)
        else:
            batch["width"] = self.geometry.widths(request.entries["height"], request.entries["width"])
        batch["width"] = batch["width"].astype(np.int32)
        labels = self._by_split(request.sources, partial(self._normalise, cells["label"]))
        batch |= self.schema.label.collate(labels, self.max_label_length)
        for field in self._collated:
            batch |= field.collate(cells[field.name], None)
        if "position" in self.specs:
            after = [(request.epoch, request.step + done) for done in range(1, len(request.sizes) + 1)]
            batch["position"] = np.repeat(after, request.sizes, axis=0)
        stopwatch.enter(IDLE)
        if self.asked and self.transform:
            _refuse_unknown(self.asked, self.offered | added, "for this batch, the dataset and the transform give")
            added = {name: values for name, values in added.items() if name in self.asked}
        return {name: batch[name] for name in self.specs} | {name: stacked(values) for name, values in added.items()}

    def split(self, whole: Batch, sizes: list[int]) -> Iterator[Batch]:
        """Cut what was built as one into batches of some sizes."""
        for start, stop in pairwise(accumulate(sizes, initial=0)):
            batch = {name: values[start:stop] for name, values in whole.items()}
            if len(sizes) > 1:
                for field in self._collated if self.max_label_length else [self.schema.label, *self._collated]:
                    field.trim(batch)
            yield batch

    def _by_split[T](self, sources: Array, function: Callable[[int, Array], list[T]]) -> list[T]:
        """Call a function with each split and the positions of its samples, and put the results back in order."""
        if len(self.readers) == 1:
            return function(0, np.arange(len(sources)))
        return by_group(sources, function)

    def _normalise(self, cells: list[str], split: int, positions: Array) -> list[str]:
        own = cells if len(positions) == len(cells) else pick(cells, positions.tolist())
        return self.schemas[split].label.normalise(own)

    def _read(self, request: BatchRequest, piece: slice, stopwatch: Stopwatch) -> Files:
        stopwatch.enter(READ)
        entries = request.entries[piece]
        if request.records:
            records = request.records[piece]
        else:
            sources = request.sources[piece]
            records = self._by_split(sources, lambda split, at: self.readers[split].read(entries.take(at)))
        stopwatch.enter(DECODE)
        return self.readers[0].files(entries, records)

    def _decode_images(self, request: BatchRequest, piece: slice, files: Files) -> Iterator[Array]:
        """Each file is decoded only when it is asked for, so that it is resized while it is in the CPU's cache."""
        shapes = (request.entries[name][piece].tolist() for name in ("format", "height", "width"))
        white_levels = pick(self.white_levels, request.sources[piece].tolist())
        images = map(pixels.decode, files["image"], *shapes, repeat(self.geometry.channels), white_levels)
        return _naming_failures(images, piece.start)

    def _decode_files(self, piece: slice, files: Files) -> dict[str, Iterator[Any]]:
        """Decode the masks and further images that a batch or a transform gets. A missing one is None."""
        overlays = self.schema.overlays if self.transform else self.overlays.values()
        decoders: dict[FileField, Callable[[bytes], Array]] = {field: field.decode for field in overlays}
        decoders |= {own.field: own.decode for own in self._pictures.values()}
        return {
            field.key: _naming_failures(map(partial(_decoded, decode), files[field.file]), piece.start)
            for field, decode in decoders.items()
        }

    def _blank(self, heights: Array, widths: Array, dtype: Any, allocate: Allocate) -> tuple[Canvas, Batch]:
        """Return the arrays that are drawn into: the images, and the fields that follow their geometry."""
        canvas = Canvas(self.geometry, heights, widths, dtype, self.channels_first, allocate)
        batch = {"image": canvas.batch, "width": canvas.widths}
        for name, field in self.overlays.items():
            batch[name] = np.empty((len(widths), canvas.height, canvas.width), self.specs[name].dtype)
            if canvas.is_padded:
                batch[name].fill(self.fill_value(field))
        return canvas, batch

    def _draw_overlays(self, batch: Batch, piece: slice, arrays: dict[str, Any]) -> None:
        for name, field in self.overlays.items():
            places, widths = batch[name][piece], batch["width"][piece].tolist()
            for place, width, array in zip(places, widths, arrays[name], strict=True):
                place[:, :width] = field.resized(array, len(place), width)

    def _stack_pictures(self, resized: dict[str, list[Array]]) -> Batch:
        return {name: own.stacked(resized[name], self.channels_first) for name, own in self.pictures.items()}

    def _draw_stored(self, request: BatchRequest, allocate: Allocate, stopwatch: Stopwatch) -> Batch:
        entries = request.entries
        canvas, batch = self._blank(entries["height"], entries["width"], np.uint8, allocate)
        pictures: dict[str, list[Array]] = {name: [] for name in self.pictures}
        for piece in slices_by_size(entries["length"], _READ_BYTES):
            files = self._read(request, piece, stopwatch)
            if not canvas.copy_raw(files["image"], entries[piece], piece.start):
                canvas.draw(self._decode_images(request, piece, files), piece.start)
            self._draw_overlays(batch, piece, decoded := self._decode_files(piece, files))
            for name, own in self.pictures.items():
                pictures[name] += map(own.resized, decoded[name])
        return batch | self._stack_pictures(pictures)

    def _draw_transformed(self, made: dict[str, list[Array]], allocate: Allocate) -> Batch:
        images = made["image"]
        heights, widths = np.array([image.shape[:2] for image in images]).T
        canvas, batch = self._blank(heights, widths, images[0].dtype, allocate)
        canvas.draw(images)
        self._draw_overlays(batch, slice(None), made)
        return batch | self._stack_pictures(made)

    def _inputs(
        self, request: BatchRequest, cells: dict[str, list[str]], stopwatch: Stopwatch
    ) -> Iterator[TransformInput]:
        indices, sources, epoch = request.indices.tolist(), request.sources.tolist(), request.epoch
        texts, paths = cells["label"], cells.get("path")
        for piece in slices_by_size(request.entries["length"], _READ_BYTES):
            files = self._read(request, piece, stopwatch)
            decoded = self._decode_files(piece, files)
            for at, image in enumerate(self._decode_images(request, piece, files), piece.start):
                image = image if image.flags.writeable else image.copy()
                sample = TransformInput(image=image, text=texts[at], index=indices[at], source=sources[at], epoch=epoch)
                for name, arrays in decoded.items():
                    sample[name] = next(arrays)
                if paths:
                    sample["path"] = paths[at]
                yield sample

    def _transformed(
        self, request: BatchRequest, cells: dict[str, list[str]], stopwatch: Stopwatch
    ) -> tuple[dict[str, list[Array]], dict[str, list[Any]]]:
        """Return the arrays that the transform makes, and the values that it adds. Its texts go into `cells`.

        Each array is resized at once, so that only one sample at a time is held at full size.
        """
        assert self.transform
        files, texts, dtype = [*self.overlays, *self.pictures], cells["label"], None
        fields = [field for field in self.schema.fields if isinstance(field, ValueField)]
        made: dict[str, list[Array]] = {name: [] for name in ("image", *files)}
        added: dict[str, list[Any]] = defaultdict(lambda: [None] * len(texts))
        given = INPUT_KEYS.union([field.key for field in fields + self.schema.file_fields], cells.keys() & {"path"})
        keys = scramble(request.draws, "transform", self.seed, request.epoch).tolist()
        self.generators.seed(keys[0])
        samples = zip(self._inputs(request, cells, stopwatch), sample_generators(keys), strict=True)
        for at, (sample, rng) in enumerate(samples):
            values = self._give_values(sample, fields, cells, at) if fields else []
            stopwatch.enter(TRANSFORM)
            try:
                result = self.transform(sample, rng)
                stopwatch.enter(DECODE)
                image = checked_image(result, self.geometry.channels, dtype, files)
                made["image"].append(resized := self.geometry.resized(image))
                if files:
                    self._take_files(result, image, resized, made)
                if (text := str(result.get("text", texts[at]))) != texts[at]:
                    texts[at], label = text, self.schemas[request.sources[at]].label
                    label.collate(label.normalise([text]), self.max_label_length)  # to fail with this sample
                for field, value in zip(fields, values, strict=True):
                    self._take_value(field, result.get(field.key, value), value, cells[field.name], at)
                if not given.issuperset(result):
                    for name in result:
                        if name not in given:
                            added[self._free_name(name)][at] = added_value(result[name])
            except Exception as error:
                raise TransformFailure(at, traceback.format_exc(), error) from None
            if dtype is None:
                dtype = image.dtype
                self.generators.seed_late_ones(keys[0])
        return made, added

    def _give_values(
        self, sample: TransformInput, fields: list[ValueField], cells: dict[str, list[str]], at: int
    ) -> list[Any]:
        for field in fields:
            sample[field.key] = field.value(cell) if (cell := cells[field.name][at]) else None
        values = (sample[field.key] for field in fields)
        return [list(value) if type(value) is list else value for value in values]

    def _take_value(self, field: ValueField, returned: Any, given: Any, cells: list[str], at: int) -> None:
        """Put what a transform has made of a field into the cells, if the batch has that field."""
        if field.key not in self.specs:
            return
        if not is_same_value(returned, given):
            cells[at] = field.cell_for(returned.tolist() if hasattr(returned, "tolist") else returned)
            if cells[at]:
                field.collate([cells[at]], None)  # to fail with this sample
        if not cells[at] and field.needs_value:
            raise UsageError(field.lacked_by("it"))

    def _take_files(self, result: Any, image: Array, resized: Array, made: dict[str, list[Array]]) -> None:
        for field in self.schema.file_fields:
            if field.key in made and result[field.key] is None:
                raise UsageError(field.lacked_by("it"))
        for name, overlay in self.overlays.items():
            made[name].append(overlay.resized(overlay.checked(result[name], image), *resized.shape[:2]).copy())
        for name, own in self.pictures.items():
            made[name].append(own.resized(result[name]))

    def _free_name(self, name: str) -> str:
        if name in self.specs or (name in self.offered and name not in _ON_REQUEST):
            raise UsageError(
                f"{name!r} is made from the text and the image that the transform returns. "
                "Change those, or add the value under another name."
            )
        return name
