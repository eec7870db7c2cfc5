"""Build one batch from its records. This is the work that the workers do."""

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from shardkit.arrays import Array, by_group, pick, scramble, texts
from shardkit.errors import Fault
from shardkit.images import masks, pixels
from shardkit.images.common import is_out_of_memory
from shardkit.reading import labels
from shardkit.reading.canvas import Allocate, Canvas
from shardkit.reading.geometry import Geometry
from shardkit.reading.labels import Labelling
from shardkit.reading.options import Transform
from shardkit.reading.stages import DECODE, IDLE, READ, TRANSFORM, Stopwatch
from shardkit.reading.transforms import Item, SampleFailure, checked_result
from shardkit.shards import Records, parts_of

Batch = dict[str, Any]


class Task(NamedTuple):
    """Consecutive batches of one rank, built as one."""

    epoch: int
    sizes: list[int]
    entries: Array
    sources: Array
    indices: Array
    draws: Array
    labels: bytes
    records: list[bytes] | None  # if they were fetched ahead


class DecodeFailure(SampleFailure):
    """The sample at a position in a task cannot be decoded. Its `trace` is the reason."""


def _decoded(decodings: Iterator[Array]) -> Iterator[Array]:
    """Pass on a task's images or masks, and say which one has failed."""
    position = 0
    try:
        for image in decodings:
            yield image
            position += 1
    except Exception as error:
        reason = Fault.OUT_OF_MEMORY.detail if is_out_of_memory(error) else str(error).strip()
        raise DecodeFailure(position, reason, None) from None


@dataclass(frozen=True)
class Assembler:
    members: list[tuple[Records, Labelling]]
    white_levels: list[float | None]  # of each member's deep images, which only adopted shards hold
    geometry: Geometry
    fields: tuple[str, ...]
    channels_first: bool
    label_width: int | None
    transform: Transform | None
    seed: int
    fits_in_memory: bool

    def prepare_worker(self) -> None:
        for records, _ in self.members if self.fits_in_memory else ():
            records.map_into_memory()

    def _by_member(self, task: Task, function: Callable[[int, Array], list[Any]]) -> list[Any]:
        """Call a function with each member and the positions of its samples, and put the results back in order."""
        if len(self.members) == 1:
            return function(0, np.arange(len(task.entries)))
        return by_group(task.sources, function)

    def _records(self, task: Task) -> list[bytes]:
        return task.records or self._by_member(
            task, lambda member, at: self.members[member][0].read(task.entries.take(at))
        )

    def _images(self, task: Task, files: list[bytes]) -> Iterator[Array]:
        shapes = (task.entries[name].tolist() for name in ("format", "height", "width"))
        white_levels = map(self.white_levels.__getitem__, task.sources.tolist())
        return _decoded(map(pixels.decode, files, *shapes, repeat(self.geometry.channels), white_levels))

    def _masks(self, task: Task, records: list[bytes]) -> Iterator[Array]:
        files = parts_of(records, task.entries, "mask") if self.members[0][1].has_masks else ()
        return _decoded(map(masks.decode, files))

    def _transformed(
        self, task: Task, records: list[bytes], strings: list[str], stopwatch: Stopwatch
    ) -> Iterator[Item]:
        """Yield what the transform makes of each sample, and put its texts in `strings`."""
        assert self.transform
        bits = np.random.Philox(key=0)
        rng, state, kind = np.random.Generator(bits), bits.state, None
        keys = scramble(task.draws, "transform", self.seed, task.epoch).tolist()
        stored_masks = self._masks(task, records)
        for at, image in enumerate(self._images(task, parts_of(records, task.entries, "image"))):
            # Setting a key costs a tenth of making a generator.
            state["state"]["key"][0] = keys[at]
            bits.state = state
            item = Item(
                image=image if image.flags.writeable else image.copy(),
                text=strings[at],
                index=int(task.indices[at]),
                source=int(task.sources[at]),
                epoch=task.epoch,
            )
            if (mask := next(stored_masks, None)) is not None:
                item["mask"] = mask
            stopwatch.enter(TRANSFORM)
            try:
                made = checked_result(self.transform(item, rng), self.geometry.channels, kind, mask is not None)
                if (text := str(made.get("text", strings[at]))) != strings[at]:
                    strings[at] = text
                    self._labels(self.members[task.sources[at]][1].normalise([text]))  # to fail with this sample
            except Exception as error:
                raise SampleFailure(at, traceback.format_exc(), error) from None
            stopwatch.enter(DECODE)
            kind = made["image"].dtype
            yield made

    def _pixels(self, task: Task, strings: list[str], allocate: Allocate, stopwatch: Stopwatch) -> Batch:
        """Return a task's images and masks, and their widths before padding."""
        stopwatch.enter(READ)
        entries, records = task.entries, self._records(task)
        stopwatch.enter(DECODE)
        if self.transform:
            made = list(self._transformed(task, records, strings, stopwatch))
            images = [one["image"] for one in made]
            own_masks: Iterator[Array] = (one["mask"] for one in made)
            heights, widths = np.array([image.shape[:2] for image in images]).T
            canvas = Canvas(self.geometry, heights, widths, images[0].dtype, self.channels_first, allocate)
            canvas.draw(images)
        else:
            files, own_masks = parts_of(records, entries, "image"), self._masks(task, records)
            canvas = Canvas(self.geometry, entries["height"], entries["width"], np.uint8, self.channels_first, allocate)
            if not canvas.copy_raw(files, entries):
                canvas.draw(self._images(task, files))
        batch = {"image": canvas.batch, "width": canvas.widths}
        return batch | {"mask": canvas.masks(own_masks)} if "mask" in self.fields else batch

    def _labels(self, strings: list[str]) -> Batch:
        labelling = self.members[0][1]
        if labelling.has_masks:
            return {}
        if labelling.alphabet is None:
            return {"label": np.fromiter(map(labelling.class_id, strings), np.int32)}
        return dict(zip(("label", "label_length"), labels.encode(self._exact, strings, self.label_width), strict=True))

    def __call__(self, task: Task, allocate: Allocate = np.empty, stopwatch: Stopwatch | None = None) -> Batch:
        """Return a task's fields. The image is the only array that comes from `allocate`."""
        stopwatch = stopwatch or Stopwatch()
        strings = texts(task.labels, task.entries["label_length"])
        batch: Batch = {"index": task.indices, "source": task.sources}
        if "image" in self.fields or "mask" in self.fields or self.transform:
            batch |= self._pixels(task, strings, allocate, stopwatch)
        else:
            batch["width"] = self.geometry.widths(task.entries["height"], task.entries["width"])
        batch["width"] = batch["width"].astype(np.int32)
        batch["text"] = self._by_member(
            task, lambda member, at: self.members[member][1].normalise(pick(strings, at.tolist()))
        )
        batch |= self._labels(batch["text"])
        stopwatch.enter(IDLE)
        return {name: value for name, value in batch.items() if name in (*self.fields, "label_length")}

    def split(self, task: Task, whole: Batch) -> Iterator[Batch]:
        """Yield a task's batches, each with labels padded to its own longest."""
        for start, stop in pairwise(accumulate(task.sizes, initial=0)):
            batch = {name: whole[name][start:stop] for name in self.fields}
            if "label" in batch and "label_length" in whole and not self.label_width:
                batch["label"] = batch["label"][:, : whole["label_length"][start:stop].max() or 1].copy()
            yield batch

    @cached_property
    def _exact(self) -> Labelling:
        """For texts that each member has normalised in its own way."""
        return Labelling(self.members[0][1].alphabet)
