"""Which samples make each step of an epoch. The `Order` is a pure function of the seed, the epoch and its sizes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardkit.errors import UsageError
from shardkit.loading.options import LoaderOptions
from shardkit.loading.view import View
from shardkit.runtime.arrays import Array, bounds, scramble

# These numbers are part of the order: a change to one changes every run's batches.
_ROUNDS = 6
_POOL_STEPS = 64
_POOL_BYTES = 64_000_000
_LANE_BYTES = 128_000, 1_000_000


def permute(positions: Array, count: int, *seeds: object) -> Array:
    """Look up positions in a seeded permutation of `range(count)`, which is never built (a Feistel network)."""
    bits = max(count - 1, 255).bit_length()
    if count <= 256:
        return np.argsort(scramble(np.arange(count), *seeds))[positions]
    values: Array = positions.astype(np.uint64)
    todo = np.arange(len(positions))
    while len(todo):
        walked, low_bits = values[todo], bits // 2
        for round in range(_ROUNDS):
            high_bits = bits - low_bits
            high, low = walked >> low_bits, walked & ((1 << low_bits) - 1)
            walked = low << high_bits | high ^ scramble(low, round, *seeds) >> (64 - high_bits)
            low_bits = high_bits
        values[todo] = walked
        todo = todo[walked >= count]
    return values.astype(np.int64)


def permute_blocks(positions: Array, count: int, block: int, *seeds: object) -> Array:
    """As `permute`, keeping blocks of `block` neighbours together. The blocks start elsewhere for each seed."""
    if block == 1:
        return permute(positions, count, *seeds)
    blocks, within = np.divmod(positions, block)
    whole = blocks < count // block
    blocks[whole] = permute(blocks[whole], count // block, *seeds)
    shifted: Array = (blocks * block + within + int(scramble(np.zeros(1), *seeds)[0]) % count) % count
    return shifted


class Step(NamedTuple):
    samples: Array  # numbers among the samples in use, split after split
    draws: Array  # unique within an epoch, even where a mix repeats a sample


@dataclass(frozen=True)
class Order:
    counts: tuple[int, ...]  # of the samples in each split
    quotas: tuple[int, ...]  # the samples that each gives to an epoch; for a plain dataset, all
    batch: int  # over all ranks
    drop_remainder: bool
    shuffle: str | None  # "global" or "blocks"
    seed: int
    sample_bytes: int

    @cached_property
    def _total(self) -> int:
        return sum(self.quotas)

    @cached_property
    def _tail(self) -> list[int]:
        """The sizes of the batches after the regular ones."""
        rest = 0 if self.drop_remainder else self._total % self.batch
        if 0 < 2 * rest < self.batch < self._total:
            return [(self.batch + rest + 1) // 2, (self.batch + rest) // 2]
        return [rest] if rest else []

    @cached_property
    def _regular(self) -> int:
        return (self._total - sum(self._tail)) // self.batch

    def __len__(self) -> int:
        return self._regular + len(self._tail)

    @property
    def is_even(self) -> bool:
        return not self._tail

    def check(self, ranks: int) -> None:
        if not len(self):
            raise UsageError(
                f"drop_remainder leaves no batch: {self._total:,} samples, and {self.batch:,} to a global batch"
            )
        if min(self._tail, default=ranks) < ranks:
            raise UsageError(
                f"the last batch of {self._total:,} samples has {min(self._tail)}, too few for {ranks} ranks. "
                "Give drop_remainder=True, a larger batch_size or fewer ranks."
            )

    @cached_property
    def _lane(self) -> int:
        """Shuffled by blocks, each lane of this many slots of the batch reads blocks of its own.

        So a rank needs only its own lanes' blocks, however many ranks there are.
        """
        return min(max(self.batch // 32, 1), 8) if self.shuffle == "blocks" else self.batch

    @cached_property
    def _pool_steps(self) -> int:
        """The steps whose samples are planned, sorted by width and fetched together."""
        if self.shuffle == "global":
            return _POOL_STEPS
        if self.shuffle is None:
            return max(1, _POOL_BYTES // 4 // (self.batch * self.sample_bytes))
        lane_bytes = min(max(_POOL_BYTES * self._lane // self.batch, _LANE_BYTES[0]), _LANE_BYTES[1])
        # Short enough that a small dataset has many blocks.
        return max(1, min(lane_bytes // (self._lane * self.sample_bytes), self._regular // 4))

    def _resolve(self, positions: Array, epoch: int) -> Step:
        block = self._lane * self._pool_steps if self.shuffle == "blocks" else 1
        is_plain = self.counts == self.quotas and len(self.counts) == 1
        if self.shuffle is None and is_plain:
            return Step(positions, positions)
        epoch = epoch if self.shuffle else 0
        draws = permute_blocks(positions.ravel(), self._total, block, "epoch", self.seed, epoch)
        samples = draws if is_plain else self._draw(draws, epoch, block)
        return Step(samples.reshape(positions.shape), draws.reshape(positions.shape))

    def _draw(self, draws: Array, epoch: int, block: int) -> Array:
        """By each epoch's end, a split of a mix has given its samples equally often, give or take one."""
        samples = np.empty_like(draws)
        first_draws, first_samples = bounds(np.array(self.quotas)), bounds(np.array(self.counts))
        for split, (count, quota) in enumerate(zip(self.counts, self.quotas, strict=True)):
            own = np.flatnonzero((first_draws[split] <= draws) & (draws < first_draws[split + 1]))
            cycles, positions = np.divmod(epoch * quota + draws[own] - first_draws[split], count)
            # Cycles that lie wholly in this epoch use every sample, so they can share an order.
            cycles[(cycles * count >= epoch * quota) & ((cycles + 1) * count <= (epoch + 1) * quota)] = -1
            for cycle in np.unique(cycles).tolist():
                at = cycles == cycle
                found = permute_blocks(positions[at], count, block, "cycle", self.seed, split, cycle)
                samples[own[at]] = first_samples[split] + found
        return samples

    def _pool(self, epoch: int, steps: Array, widths: Callable[[Array], Array] | None) -> list[Step]:
        slots = np.arange(self.batch)
        first_slots = slots - slots % self._lane
        lane_sizes = np.minimum(self._lane, self.batch - first_slots)
        pool = self._resolve(first_slots * self._regular + steps[:, None] * lane_sizes + slots % self._lane, epoch)
        if self.shuffle == "blocks" or (self.shuffle and widths):
            keys = scramble(pool.draws, "pool", self.seed, epoch)
            if widths:
                keys = widths(pool.samples).astype(np.uint64) << 32 | keys >> 32
            turns = np.argsort(scramble(steps, "turn", self.seed, epoch))
            cells = np.arange(keys.size).reshape(keys.shape)
            for first in range(0, self.batch, self._lane):
                lane = np.s_[:, first : first + self._lane]
                ranked = cells[lane].ravel()[np.argsort(keys[lane].ravel(), kind="stable")]
                cells[lane] = ranked.reshape(len(steps), -1)[turns]
            pool = Step(pool.samples.take(cells), pool.draws.take(cells))
        return list(map(Step, *pool))

    def pools(self, epoch: int, first_step: int, widths: Callable[[Array], Array] | None) -> Iterator[list[Step]]:
        """Yield the global batches from `first_step` on, a pool at a time. With `widths`, similar ones go together."""
        size = self._pool_steps
        if first_step < self._regular:
            for start in range(first_step - first_step % size, self._regular, size):
                steps = np.arange(start, min(start + size, self._regular))
                yield self._pool(epoch, steps, widths)[max(first_step - start, 0) :]
        if self._tail:
            last = self._resolve(np.arange(self._regular * self.batch, self._total), epoch)
            pieces = (np.split(column, np.cumsum(self._tail)[:-1]) for column in last)
            yield list(map(Step, *pieces))[max(first_step - self._regular, 0) :]


def rank_slice(step: Step, rank: int, ranks: int) -> Step:
    own = slice(len(step.samples) * rank // ranks, len(step.samples) * (rank + 1) // ranks)
    return Step(step.samples[own], step.draws[own])


def apportion(total: int, weights: list[float]) -> list[int]:
    """Divide a total by weight, in whole numbers that add up to it."""
    edges = np.rint(np.cumsum([0, *weights]) / sum(weights) * total).astype(np.int64)
    quotas: list[int] = np.diff(edges).tolist()
    return quotas


def _kind_of_shuffle(view: View, asked: bool | str | None) -> str | None:
    if asked is None:
        asked = view.mixture.is_mix or view.splits[0].name == "train"
    if isinstance(asked, str):
        return asked
    if not asked:
        return None
    return "global" if view.is_local else "blocks"


class Sampler:
    """Chooses the order for a view and options, and gives one rank its part of it."""

    def __init__(self, view: View, options: LoaderOptions) -> None:
        self._view, self._options, quotas = view, options, view.counts
        if weights := view.mixture.weights:
            quotas = apportion(view.mixture.samples_per_epoch or sum(view.counts), weights)
        self.order = Order(
            counts=tuple(view.counts),
            quotas=tuple(quotas),
            batch=options.batch_size * options.world_size,
            drop_remainder=options.drop_remainder,
            shuffle=_kind_of_shuffle(view, options.shuffle),
            seed=options.seed,
            sample_bytes=view.sample_bytes,
        )
        self.order.check(options.world_size)
        # Where images keep their aspect ratio, similar widths are batched together. These decide the widths.
        self._width_buckets = []
        if self.order.shuffle and options.size and options.size[1] is None:
            self._width_buckets = [options.size[0], options.max_width or 0]

    def identity(self) -> dict[str, Any]:
        """Return all that the order depends on. A saved position holds only where this is the same."""
        return {
            "dataset": [split.shards.fingerprint for split in self._view.splits],
            "samples": list(self.order.counts),
            "samples_per_epoch": list(self.order.quotas),
            "global_batch_size": self.order.batch,
            "drop_remainder": bool(self.order.drop_remainder),
            "shuffle": self.order.shuffle or "none",
            "seed": self.order.seed,
            "width_buckets": list(self._width_buckets),
        }

    def pools(self, epoch: int, step: int) -> Iterator[tuple[int, list[Step]]]:
        """Yield this rank's batches from a position on, for ever: a pool at a time, each with its epoch."""
        while True:
            for pool in self.order.pools(epoch, step, self._view.widths if self._width_buckets else None):
                yield epoch, [rank_slice(one, self._options.rank, self._options.world_size) for one in pool]
            epoch, step = epoch + 1, 0
