"""`shardkit doctor`: how fast this machine can feed a model, and what holds it back.

Each measurement is short, and ends on time whatever hangs.
"""

import copy
import math
import shlex
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import count, cycle
from typing import Unpack

import numpy as np

from shardkit.dataset.index import INDEX_FILE, choose_split, load_index
from shardkit.dataset.paths import file_names
from shardkit.errors import ManifestError, UsageError
from shardkit.images.common import RAW
from shardkit.images.recipe import Recipe
from shardkit.loading.loader import Loader
from shardkit.loading.options import LoaderOptions, Transform
from shardkit.loading.stopwatch import TRANSFORM, Stopwatch
from shardkit.loading.view import BatchRequest, View
from shardkit.opening import Dataset
from shardkit.runtime import machine
from shardkit.runtime.arrays import Array, scattered
from shardkit.runtime.display import human_size
from shardkit.runtime.machine import Competitor
from shardkit.runtime.workers import in_background
from shardkit.sources.finding import find_manifests
from shardkit.sources.options import ParsingKeywords, per_manifest
from shardkit.sources.reading import ManifestReader
from shardkit.sources.sniffing import LabelOptions
from shardkit.sources.splits import SplitChoice
from shardkit.storage import PRIVATE, Location, StorageOptions, Store, connect, connect_parent

_SERIES_BYTES, _MOST_SERIES, _REQUEST_BYTES = 1_000_000, 32, 4_000_000
_MOST_FROM_DISK, _MOST_FROM_BUCKET = 1_000_000, 100_000  # whose sidecars are read
_SHOWN = 8


def rate(work: Iterator[int], seconds: float) -> float:
    """Return the samples a second of some work, which yields their counts. A first piece only warms up."""
    marks = [(time.perf_counter(), 0)]

    def run() -> None:
        for samples in work:
            marks.append((time.perf_counter(), marks[-1][1] + samples))
            if marks[-1][0] - marks[0][0] > seconds:
                break

    with suppress(TimeoutError):
        in_background(run).result(seconds + 1)
    (started, before), (ended, after) = marks[1 if len(marks) > 2 else 0], marks[-1]
    return (after - before) / (ended - started) if after else 0.0


class LoaderProbe:
    def __init__(self, loader: Loader) -> None:
        self._loader, self._view = loader, loader.view
        self._entries, self._shards = loader.view.entries, loader.view.splits[0].shards
        self._count = max(1, min(len(self._entries), 1024, _REQUEST_BYTES // self._view.sample_bytes))
        self._request: BatchRequest | None = None

    def _random(self, count: int) -> Array:
        """Other samples each time, so that a second look does not find them in the page cache."""
        return scattered(0, len(self._entries), count, time.time())

    def reads(self) -> Iterator[int]:
        """Read as a loader would: scattered records from a disk, and several series at once from a bucket."""
        length = max(1, _SERIES_BYTES // self._view.sample_bytes)
        for round in count():
            if self._shards.store.is_local:
                samples = self._random(min(self._count, 8 << min(round, 9)))
                records = self._shards.read(self._entries[samples])
            else:
                starts = self._random(min(_MOST_SERIES, 4 ** min(round, 3)))
                samples = np.unique((starts[:, None] + np.arange(length)) % len(self._entries))
                records = self._shards.fetch(self._entries[samples])
            self._request = self._view.request(0, samples[: self._count], records=records[: self._count])
            yield len(samples)

    def decodes(self) -> Iterator[int]:
        decoder = copy.copy(self._loader.decoder)
        decoder.transform = None
        while request := self._request:
            with self._view.naming(request):
                decoder(request)
            yield len(request.entries)

    def transform_rate(self, seconds: float) -> float:
        """Go sample by sample, since one request of a slow transform could take minutes."""
        decoder, stopwatch, made = self._loader.decoder, Stopwatch(), 0
        samples = zip(self._request.indices.tolist(), self._request.records or (), strict=True) if self._request else ()

        def work() -> Iterator[int]:
            nonlocal made
            for sample, record in cycle(samples):
                request = self._view.request(0, np.array([sample]), records=[record])
                with self._view.naming(request):
                    decoder(request, stopwatch=stopwatch)
                made += 1
                yield 1

        rate(work(), seconds)
        return made / (stopwatch.totals()[TRANSFORM] or 1)

    def batch_rate(self, seconds: float) -> float:
        with closing(self._loader) as loader:
            loader.watchdog.has_spoken = True
            return rate((len(batch["index"]) for _ in count() for batch in loader), seconds)


@dataclass
class Diagnosis:
    """Rates are samples a second, with every core at work."""

    cores: int
    competitors: list[Competitor]
    setting: str = ""
    rates: dict[str, float] = field(default_factory=dict)  # of "storage", "decode" and perhaps "transform"
    batch_rate: float | None = None  # of the loader itself
    limit: str = ""  # one of the rates, "other processes" or "model"
    waiting: float | None = None  # the share of the time that the model would wait
    advice: str = ""

    def __str__(self) -> str:
        rates = self.rates | ({} if self.batch_rate is None else {"batches": self.batch_rate})
        lines = [f"{self.setting}, on {self.cores} cores:"]
        lines += [f"  {name:<10}{value:>12,.0f} samples/s" for name, value in rates.items()]
        if self.competitors:
            lines += ["Competing processes:", *(f"  {one}" for one in self.competitors[:_SHOWN])]
        else:
            lines.append("No other process competes for CPU, memory or disk.")
        if self.waiting:
            lines.append(f"That model would wait {self.waiting:.0%} of the time.")
        elif self.waiting == 0:
            lines.append("That model would not wait.")
        return "\n".join([*lines, f"The limit: {self.limit}. {self.advice}"])

    def conclude(self, **advice: str) -> Diagnosis:
        self.limit = "model" if self.waiting == 0 else min(self.rates, key=self.rates.__getitem__)
        # A transform that sleeps, or a store that is far slower than the decoder, is slow on an idle machine too.
        is_busy = self.rates["decode"] < 3 * min(self.rates.values())
        if self.limit != "model" and is_busy and machine.is_crowded(self.competitors):
            self.limit = "other processes"
        self.advice = {
            "model": "A faster loader would gain nothing.",
            "other processes": f"{machine.crowding(self.competitors)}End it if it is a leftover.",
            "transform": "Make it cheaper, move it to the GPU or, if it waits for something, give more workers=.",
            **advice,
        }[self.limit]
        return self


def _examine() -> Diagnosis:
    return Diagnosis(machine.usable_cores(), machine.measure(1)[1])


def _sampled(store: Store, split: str | None) -> tuple[Dataset, int]:
    """Return some shards from all over a split, and the samples in all of it."""
    index = load_index(store)
    whole = index.splits[name := choose_split(store, index, split)]
    step = math.ceil(whole.count / (_MOST_FROM_DISK if store.is_local else _MOST_FROM_BUCKET))
    index.splits[name] = replace(whole, shards=whole.shards[::step])
    return Dataset(store, index, name), whole.count


def _advice(store: Store, view: View, samples: int) -> dict[str, str]:
    (height, width), channels = view.geometry.size or (0, 0), view.geometry.channels
    size = f"{height}x{width}" if width else height
    command = f"shardkit write {shlex.quote(str(store))} NEW --resize {size} --channels {channels}"
    raw_size = human_size(samples * height * (width or 4 * height) * channels)
    nearer = 'Pass shuffle="blocks" if this is a spinning disk or a network mount'
    if not store.is_local:
        nearer = 'Pass cache="/local/folder"'
    decode = f"Store the pixels as the model takes them, in about {raw_size}: {command} --store raw"
    if view.entries["format"].min() == RAW:
        decode = "The pixels are stored raw already, so only more cores would help."
    return {"storage": f"{nearer}, or copy the dataset to a local SSD.", "decode": decode}


def _of_manifest(location: Location, parsing: ParsingKeywords, options: StorageOptions) -> Diagnosis:
    manifest = find_manifests(per_manifest(location, parsing), [SplitChoice()], options)[0]
    reader = ManifestReader(manifest, LabelOptions(refuses_possible_ids=False))
    paths, description = next(iter(reader)).good().paths, reader.description
    found, files = _examine(), list[bytes]()

    def reads() -> Iterator[int]:
        held = 0
        for _, data in description.root.read(file_names(paths, description.drop_prefix)):
            if isinstance(data, bytes) and held < _REQUEST_BYTES:
                files.append(data)
                held += len(data)
            yield 1

    found.setting, storage = f"Writing from {description.root}", rate(reads(), 5)
    if storage and not files:
        raise ManifestError(f"{manifest.name}: none of its first images is there. {description.advice(paths)}".strip())
    checks = (len(list(Recipe().apply(some))) for some in iter(files.copy, []))
    found.rates = {"storage": storage * found.cores, "decode": rate(checks, 2) * found.cores}
    return found.conclude(
        storage="Give more --workers, as each has its own requests in flight, or run nearer the store.",
        decode="Every image is decoded as a check, so use more cores, or --cluster.",
    )


def _refuse_unused(options: Mapping[str, object], meant_for: str) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise UsageError(f"--{given[0].replace('_', '-')} is for {meant_for}, and would do nothing here. Leave it out.")


def doctor(
    location: Location,
    split: str | None = None,
    *,
    batch_size: int = 256,
    size: int | str | tuple[int, int | None] | None = None,
    channels: int | None = None,
    step_ms: float | None = None,
    transform: Transform | None = None,
    storage_options: StorageOptions = None,
    **parsing: Unpack[ParsingKeywords],
) -> Diagnosis:
    """Measure for about ten seconds how fast a dataset can be fed or, given a manifest, how fast it can be written."""
    if step_ms is not None and not 0 < step_ms < float("inf"):
        raise UsageError(f"--step-ms must be the milliseconds of one training step; got {step_ms!r}")
    keywords = {"size": size, "channels": channels, "transform": transform, "shuffle": True, "rank": 0, "world_size": 1}
    options = LoaderOptions.parse(batch_size, keywords)  # type: ignore[arg-type]
    store, (parent, name) = connect(location, storage_options), connect_parent(location, storage_options)
    if not store.exists(INDEX_FILE) and (parent.exists(name) or not store.list(PRIVATE)):
        for_datasets = {"split": split, "size": size, "channels": channels, "step_ms": step_ms, "transform": transform}
        _refuse_unused(for_datasets | {"batch_size": None if batch_size == 256 else batch_size}, "a dataset")
        return _of_manifest(location, parsing, storage_options)
    _refuse_unused(parsing, "a manifest")
    data, samples = _sampled(store, split)
    if options.size is None:
        [sidecar] = data.shards.sidecars([0])
        options = replace(options, size=(int(np.median(sidecar["height"])), int(np.median(sidecar["width"]))))
    found, loader = _examine(), Loader(data.mixture, options)
    assert options.size
    shape = f"{options.size[0]}x{options.size[1] or 'any'}x{loader.view.geometry.channels}"
    found.setting, probe = f"Batches of {batch_size:,} at {shape} from {store}", LoaderProbe(loader)
    found.rates["storage"] = rate(probe.reads(), 2) * (found.cores if store.is_local else 1)
    found.rates["decode"] = rate(probe.decodes(), 1) * found.cores
    if transform:
        found.rates["transform"] = probe.transform_rate(1) * found.cores
    found.batch_rate = probe.batch_rate(3)
    if step_ms:
        found.waiting = max(0.0, 1 - found.batch_rate * step_ms / 1000 / batch_size)
    return found.conclude(**_advice(store, loader.view, samples))
