"""`shardkit doctor`: how fast this machine can feed a model, and what holds it back."""

import math
import shlex
from dataclasses import dataclass, field, replace
from typing import Unpack

import numpy as np

from shardkit.dataset.index import INDEX_FILE, choose_split, load_index
from shardkit.dataset.paths import file_names
from shardkit.errors import ManifestError, UsageError
from shardkit.images.common import RAW
from shardkit.loading.loader import Loader
from shardkit.loading.options import LoaderOptions, Transform
from shardkit.loading.view import View
from shardkit.reading import Dataset
from shardkit.runtime import machine
from shardkit.runtime.display import human_size
from shardkit.runtime.machine import Competitor
from shardkit.runtime.validation import Location
from shardkit.sources.manifest import Manifest
from shardkit.sources.options import ParsingKeywords, per_manifest
from shardkit.sources.reading import ManifestReader
from shardkit.sources.sniffing import LabelOptions
from shardkit.storage import PRIVATE, StorageOptions, Store, connect, connect_parent
from shardkit.tools.probes import LoaderProbe, SourceProbe, rate

_MOST_FROM_DISK, _MOST_FROM_BUCKET = 1_000_000, 100_000  # whose sidecars are read
_SHOWN = 8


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
        lines = [
            f"{self.setting}, on {self.cores} cores:",
            *(f"  {name:<10}{value:>12,.0f} samples/s" for name, value in rates.items()),
        ]
        lines += (
            ["Competing processes:"] if self.competitors else ["No other process competes for CPU, memory or disk."]
        )
        lines += [f"  {one}" for one in self.competitors[:_SHOWN]]
        if self.waiting is not None:
            lines.append(
                f"That model would wait {self.waiting:.0%} of the time."
                if self.waiting
                else "That model would not wait."
            )
        return "\n".join([*lines, f"The limit: {self.limit}. {self.advice}"])

    def conclude(self, advice: dict[str, str]) -> "Diagnosis":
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
    copy = f"shardkit write {shlex.quote(str(store))} NEW --resize {size} --channels {channels}"
    raw_size = human_size(samples * height * (width or 4 * height) * channels)
    is_raw = view.entries["format"].min() == RAW
    nearer = (
        'Pass shuffle="blocks" if this is a spinning disk or a network mount'
        if store.is_local
        else 'Pass cache="/local/folder"'
    )
    return {
        "storage": f"{nearer}, or copy the dataset to a local SSD.",
        "decode": "The pixels are stored raw already, so only more cores would help."
        if is_raw
        else f"Store the pixels as the model takes them, in about {raw_size}: {copy} --store raw",
    }


def _of_manifest(location: Location, parsing: ParsingKeywords, options: StorageOptions) -> Diagnosis:
    manifest = Manifest(*per_manifest(location, parsing)[0], options)
    reader = ManifestReader(manifest, LabelOptions(minds_numbers=False))
    paths, description = next(iter(reader)).good().paths, reader.description
    found, probe = _examine(), SourceProbe(description.root, file_names(paths, description.drop_prefix))
    found.setting, storage = f"Writing from {description.root}", rate(probe.reads(), 5)
    if storage and not probe.files:
        raise ManifestError(f"{manifest.name}: none of its first images is there. {description.advice(paths)}".strip())
    found.rates = {"storage": storage * found.cores, "decode": rate(probe.decodes(), 2) * found.cores}
    return found.conclude(
        {
            "storage": "Give more --workers, as each has its own requests in flight, or run nearer the store.",
            "decode": "Every image is decoded as a check, so use more cores, or --cluster.",
        }
    )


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
        return _of_manifest(location, parsing, storage_options)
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
    return found.conclude(_advice(store, loader.view, samples))
