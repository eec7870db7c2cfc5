"""Which samples make each step of an epoch. The `Order` is a pure function of the seed, the epoch and its sizes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardkit.errors import UsageError
from shardkit.runtime.arrays import Array, bounds, scramble

# These numbers are part of the order: a change to one changes every run's batches.
_ROUNDS = 6
_POOL_STEPS = 64
_POOL_BYTES = 64_000_000
_LANE_BYTES = 128_000, 1_000_000
_SHORT_BLOCKS, _LONGEST_SHORT_BLOCK = 4, 32  # for each slot of the batch, in a pool; samples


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


class Pool(NamedTuple):
    """Consecutive steps of an epoch."""

    epoch: int
    first_step: int
    steps: list[Step]


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Divide a total by weight, in whole numbers that add up to it. None of them is smaller for a larger total."""
    parts, weight_left = [], sum(map(Fraction, weights))
    for weight in map(Fraction, weights):
        parts.append(round(total * weight / weight_left) if weight else 0)
        total, weight_left = total - parts[-1], weight_left - weight
    return parts


def has_whole_shares(total: int, weights: Sequence[float]) -> bool:
    shares = np.array(weights) / sum(weights) * total
    return bool(np.abs(shares - apportion(total, weights)).max() < 1e-6)


@dataclass(frozen=True)
class Order:
    counts: tuple[int, ...]  # of the samples in each split
    quotas: tuple[int, ...]  # the samples that each gives to the first epoch; for a plain dataset, all
    batch: int  # over all ranks
    drop_remainder: bool
    shuffle: str | None  # "global", "blocks" or "short-blocks"
    seed: int
    sample_bytes: int
    weights: tuple[float, ...] | None = None  # where the shares are no whole numbers, so that the quotas vary by epoch

    @cached_property
    def total(self) -> int:
        return sum(self.quotas)

    @cached_property
    def tail(self) -> list[int]:
        """The sizes of the batches after the regular ones."""
        rest = 0 if self.drop_remainder else self.total % self.batch
        if 0 < 2 * rest < self.batch < self.total:
            return [(self.batch + rest + 1) // 2, (self.batch + rest) // 2]
        return [rest] if rest else []

    @cached_property
    def regular(self) -> int:
        return (self.total - sum(self.tail)) // self.batch

    def __len__(self) -> int:
        return self.regular + len(self.tail)

    @property
    def is_even(self) -> bool:
        return not self.tail

    @property
    def is_by_blocks(self) -> bool:
        return self.shuffle in ("blocks", "short-blocks")

    @cached_property
    def _lane(self) -> int:
        """Shuffled by blocks, each lane of this many slots of the batch reads blocks of its own.

        So a rank needs only its own lanes' blocks, however many ranks there are.
        """
        return min(max(self.batch // 32, 1), 8) if self.is_by_blocks else self.batch

    @cached_property
    def _pool_steps(self) -> int:
        """The steps whose samples are planned, sorted by width and fetched together."""
        if self.shuffle == "global":
            return _POOL_STEPS
        if self.shuffle is None:
            return max(1, _POOL_BYTES // 4 // (self.batch * self.sample_bytes))
        lane_bytes = min(max(_POOL_BYTES * self._lane // self.batch, _LANE_BYTES[0]), _LANE_BYTES[1])
        # Short enough that a small dataset has many blocks.
        return max(1, min(lane_bytes // (self._lane * self.sample_bytes), self.regular // 4))

    @cached_property
    def _block(self) -> int:
        """The stored neighbours that are read together. A lane's pool is one block, or many short ones."""
        if self.shuffle == "short-blocks":
            return min(max(self._pool_steps // _SHORT_BLOCKS, 1), _LONGEST_SHORT_BLOCK)
        return self._lane * self._pool_steps if self.shuffle == "blocks" else 1

    def _resolve(self, positions: Array, epoch: int) -> Step:
        is_plain = self.counts == self.quotas and len(self.counts) == 1
        if self.shuffle is None and is_plain:
            return Step(positions, positions)
        epoch = epoch if self.shuffle else 0
        draws = permute_blocks(positions.ravel(), self.total, self._block, "epoch", self.seed, epoch)
        samples = draws if is_plain else self._draw(draws, epoch)
        return Step(samples.reshape(positions.shape), draws.reshape(positions.shape))

    def _draw(self, draws: Array, epoch: int) -> Array:
        """By each epoch's end, a split of a mix has given its samples equally often, give or take one."""
        samples = np.empty_like(draws)
        # What each split has given before this epoch and after it. So fractions of a sample add up.
        before, after = (apportion(done * self.total, self.weights or self.quotas) for done in (epoch, epoch + 1))
        first_draws, first_samples = bounds(np.subtract(after, before)), bounds(np.array(self.counts))
        for split, count in enumerate(self.counts):
            own = np.flatnonzero((first_draws[split] <= draws) & (draws < first_draws[split + 1]))
            cycles, positions = np.divmod(before[split] + draws[own] - first_draws[split], count)
            # Cycles that lie wholly in this epoch use every sample, so they can share an order.
            cycles[(cycles * count >= before[split]) & ((cycles + 1) * count <= after[split])] = -1
            for cycle in np.unique(cycles).tolist():
                at = cycles == cycle
                found = permute_blocks(positions[at], count, self._block, "cycle", self.seed, split, cycle)
                samples[own[at]] = first_samples[split] + found
        return samples

    def _pool(self, epoch: int, steps: Array, widths: Callable[[Array], Array] | None) -> list[Step]:
        slots = np.arange(self.batch)
        first_slots = slots - slots % self._lane
        lane_sizes = np.minimum(self._lane, self.batch - first_slots)
        pool = self._resolve(first_slots * self.regular + steps[:, None] * lane_sizes + slots % self._lane, epoch)
        if self.is_by_blocks or (self.shuffle and widths):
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
        return list(map(Step, *pool, strict=True))

    def pools(self, epoch: int, first_step: int, widths: Callable[[Array], Array] | None) -> Iterator[list[Step]]:
        """Yield the global batches from `first_step` on, a pool at a time. With `widths`, similar ones go together."""
        size = self._pool_steps
        if first_step < self.regular:
            for start in range(first_step - first_step % size, self.regular, size):
                steps = np.arange(start, min(start + size, self.regular))
                yield self._pool(epoch, steps, widths)[max(first_step - start, 0) :]
        if self.tail:
            last = self._resolve(np.arange(self.regular * self.batch, self.total), epoch)
            pieces = (np.split(column, np.cumsum(self.tail)[:-1]) for column in last)
            yield list(map(Step, *pieces, strict=True))[max(first_step - self.regular, 0) :]


@dataclass(frozen=True)
class RankOrder:
    """One rank's part of each step."""

    order: Order
    rank: int
    ranks: int
    widths: Callable[[Array], Array] | None = None  # of samples, if similar ones are batched together

    def _part(self, size: int) -> slice:
        """A step with fewer samples than ranks leaves the last ranks out, so each rank's steps are the first ones."""
        if size < self.ranks:
            return slice(min(self.rank, size), min(self.rank + 1, size))
        return slice(size * self.rank // self.ranks, size * (self.rank + 1) // self.ranks)

    def __len__(self) -> int:
        return self.order.regular + sum(size > self.rank for size in self.order.tail)

    @property
    def samples(self) -> int:
        """How many this rank gets in an epoch."""
        parts = map(self._part, self.order.tail)
        return self.order.regular * self.order.batch // self.ranks + sum(part.stop - part.start for part in parts)

    def check(self) -> None:
        """In training, ranks wait for each other at every step. In evaluation, some may have a step less."""
        total, smallest = self.order.total, min(self.order.tail, default=self.ranks)
        if not len(self.order):
            raise UsageError(
                f"drop_remainder leaves no batch: {total:,} samples, and {self.order.batch:,} to a global batch"
            )
        if self.order.shuffle and smallest < self.ranks:
            raise UsageError(
                f"the last batch of {total:,} samples has {smallest}, too few for {self.ranks} ranks. "
                "Give drop_remainder=True, a larger batch_size or fewer ranks; or shuffle=False, to evaluate."
            )

    def pools(self, epoch: int, step: int) -> Iterator[Pool]:
        """Yield the batches from a position on, for ever. This rank must have some."""
        while True:
            for whole in self.order.pools(epoch, step, self.widths):
                parts = [(one, self._part(len(one.samples))) for one in whole]
                steps = [Step(one.samples[own], one.draws[own]) for one, own in parts if own.start < own.stop]
                if steps:
                    yield Pool(epoch, step, steps)
                step += len(steps)
            epoch, step = epoch + 1, 0
