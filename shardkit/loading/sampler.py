"""Which samples come next. The sampler chooses the order, settles the rank, and keeps the position across passes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from shardkit.errors import UsageError
from shardkit.loading import ranks
from shardkit.loading.old_states import first_release_order
from shardkit.loading.options import LoaderOptions
from shardkit.loading.order import Order, RankOrder, apportion, has_whole_shares
from shardkit.loading.ranks import Placement
from shardkit.loading.view import View
from shardkit.runtime.display import counted, logger
from shardkit.runtime.validation import whole_number

SHORT_PASS = 8  # a pass that ends within this many batches may be just a look at the data
_ALONE = "rank=0, world_size=1"


Cursor = tuple[int, int]  # epoch, step


@dataclass
class Position:
    """Where a loader stands. `set_epoch` and `load_state_dict` make a new one, which earlier passes cannot move."""

    start: Cursor  # of the next pass
    consumed: Cursor  # after the last batch that was handed out
    was_short: bool = False  # the last pass
    # From a saved state:
    global_batch: int | None = None  # by which its steps were counted; the ranks must come to make this
    old_orders: dict[int, Order] = field(default_factory=dict)  # for the epoch that it was in the middle of


@dataclass
class Pass:
    order: RankOrder
    start: Cursor
    position: Position
    follows_short_pass: bool
    has_placement: bool  # if not, a process group may yet start
    taken: int = 0

    @cached_property
    def steps(self) -> int:
        return max(0, len(self.order) - self.start[1])

    def count_batch(self) -> None:
        self.taken += 1
        if self.taken == self.steps:
            self.finish()
            return
        position, (epoch, first) = self.position, self.start
        position.consumed, position.was_short = (epoch, first + self.taken), self.taken <= SHORT_PASS
        if self.follows_short_pass or not position.was_short:
            position.start = (epoch + 1, 0)

    def finish(self) -> None:
        self.position.start = self.position.consumed = (self.start[0] + 1, 0)
        self.position.was_short = False


def _kind_of_shuffle(view: View, asked: bool | str | None) -> str | None:
    if asked is None:
        asked = view.mixture.is_mix or view.splits[0].is_for_training
    if asked is None:
        raise UsageError(
            f"the name of the split {view.splits[0].name!r} does not say whether it is for training. "
            "Give shuffle=True to train on it, or shuffle=False to evaluate."
        )
    if isinstance(asked, str):
        return asked
    if not asked:
        return None
    if view.is_local:
        return "global"
    return "short-blocks" if view.is_in_manifest_order else "blocks"


def _order_for_one_rank(view: View, options: LoaderOptions) -> Order:
    total, weights = view.mixture.samples_per_epoch or sum(view.counts), view.mixture.weights or view.counts
    return Order(
        counts=tuple(view.counts),
        quotas=tuple(apportion(total, weights)),
        batch=options.batch_size,
        drop_remainder=bool(options.drop_remainder),
        shuffle=_kind_of_shuffle(view, options.shuffle),
        seed=options.seed,
        sample_bytes=view.sample_bytes,
        weights=None if has_whole_shares(total, weights) else tuple(weight / sum(weights) for weight in weights),
    )


def _misfit(name: str, saved: object, own: object) -> str:
    return (
        f"the state does not fit: its {name} is {saved!r}, and here it is {own!r}. "
        "Use the settings that it was saved with or, to start an epoch afresh with these, call set_epoch instead."
    )


class Sampler:
    """A loader's `sampler`, on which trainers such as Lightning call `set_epoch`."""

    def __init__(self, view: View, options: LoaderOptions) -> None:
        self._view, self._options, self._order = view, options, _order_for_one_rank(view, options)
        self._placement: Placement | None = None
        self._announced: Placement | None = None
        self.position = Position((0, 0), (0, 0))
        if options.world_size:
            self._placement = Placement(options.rank or 0, options.world_size)
        self.rank_order().check()
        self.seek(options.epoch, options.start_step)

    def _settle(self) -> Placement | None:
        """Return the rank, if anything tells it by now. A process group's word holds even after the group has ended."""
        if not self._options.world_size:
            found = ranks.live_group() or self._placement or ranks.from_variables()
            if found != self._placement:
                self._placement, self.position.was_short = found, False  # not every rank may have looked
        return self._placement

    def _rank_order(self, order: Order, global_batch: int | None) -> RankOrder:
        options = self._options
        # Until the rank is known, a saved state is the best guess at their number.
        rank, world_size, _ = self._settle() or Placement(0, (global_batch or options.batch_size) // options.batch_size)
        # Where the batch is as wide as its widest image, similar widths go together.
        is_by_width = order.shuffle and options.size and options.size[1] is None and not options.padded_width
        order = replace(order, batch=options.batch_size * world_size)
        return RankOrder(order, rank, world_size, self._view.widths if is_by_width else None)

    def rank_order(self, epoch: int | None = None) -> RankOrder:
        """Return this rank's part of the order, as far as the rank is known now."""
        order = self._order if epoch is None else self.position.old_orders.get(epoch, self._order)
        return self._rank_order(order, self.position.global_batch)

    def _cursor(self, epoch: int, step: int, order: Order) -> Cursor:
        epoch, step = whole_number("epoch", epoch, 0), whole_number("start_step", step, 0)
        if step > len(order):
            raise UsageError(f"start_step counts within an epoch, which has {len(order):,} steps; got {step:,}")
        return (epoch + 1, 0) if step and step == len(order) else (epoch, step)

    def seek(self, epoch: int, step: int = 0) -> None:
        """Set where the next pass starts."""
        cursor = self._cursor(epoch, step, self._rank_order(self._order, None).order)
        self.position = Position(cursor, cursor)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A position that was restored within that epoch stays."""
        next_epoch, next_step = self.position.start
        if epoch == next_epoch and next_step:
            self.position = replace(self.position, consumed=self.position.start, was_short=False)
        else:
            self.seek(epoch)

    def _identity(self, own: RankOrder) -> dict[str, Any]:
        """Return all that the order depends on. A saved position holds only where this is the same."""
        order, options = own.order, self._options
        return {
            "dataset": [split.shards.fingerprint for split in self._view.splits],
            "samples": list(order.counts),
            "samples_per_epoch": list(order.quotas),
            "global_batch_size": self.position.global_batch or order.batch,
            "drop_remainder": order.drop_remainder,
            "shuffle": order.shuffle or "none",
            "seed": order.seed,
            "width_buckets": [options.size[0], options.max_width or 0] if own.widths and options.size else [],
            "weights": order.weights and list(order.weights),
            "skip_missing": sorted(self._view.skipped_for) or None,
        }

    def state(self, epoch: int, step: int) -> dict[str, Any]:
        order = self.rank_order(epoch)
        if step and step == len(order.order):
            return self.state(epoch + 1, 0)
        identity = {name: value for name, value in self._identity(order).items() if value is not None}
        return {"epoch": epoch, "step": step, **identity}

    def _difference(self, state: Mapping[str, Any], order: Order) -> str | None:
        identity = self._identity(self._rank_order(order, None))
        del identity["global_batch_size"]
        return next((_misfit(key, state.get(key), own) for key, own in identity.items() if state.get(key) != own), None)

    def _check_global_batch(self, saved: Any) -> None:
        """While the rank is unknown, any number of ranks may yet come."""
        placement, batch_size = self._settle(), self._options.batch_size
        own = batch_size * (placement.world_size if placement else 1)
        could_fit = placement is None and isinstance(saved, int) and saved > 0 and saved % batch_size == 0
        if saved != own and not could_fit:
            raise UsageError(_misfit("global_batch_size", saved, own))

    def load_state(self, state: Mapping[str, Any]) -> None:
        order, old_orders = self._order, {}
        if difference := self._difference(state, order):
            order = first_release_order(self._view, self._options, order)
            if self._difference(state, order):
                raise UsageError(difference)
            if order.counts == self._order.counts:
                old_orders = {state["epoch"]: order} if state["step"] else {}
            elif state["step"]:
                logger.warning(
                    "shardkit: this state counts samples whose labels are stripped to nothing, which are now left out. "
                    "The rest of its epoch has another order, so some samples come twice in it and some do not come."
                )
        self._check_global_batch(global_batch := state.get("global_batch_size"))
        epoch, step = self._cursor(state["epoch"], state["step"], self._rank_order(order, global_batch).order)
        cursor = (epoch, min(step, len(self._rank_order(self._order, global_batch).order)))
        self.position = Position(cursor, cursor, global_batch=global_batch, old_orders=old_orders)

    def next_pass(self) -> Pass:
        """Return the pass that would start now. Nothing moves until it counts a batch."""
        if self.position.global_batch:
            self._check_global_batch(self.position.global_batch)
        start = self._cursor(*self.position.start, self.rank_order().order)
        order = self.rank_order(start[0])
        order.check()
        return Pass(order, start, self.position, self.position.was_short, has_placement=self._placement is not None)

    def announce(self, order: RankOrder) -> None:
        placement = self._placement
        if placement and placement.origin not in ("", ranks.VARIABLES) and not ranks.live_group():
            placement = placement._replace(origin=f"a group of {placement.origin} that has ended")
        if placement and placement.origin and placement.world_size > 1 and placement != self._announced:
            self._announced = placement
            # A warning, as that shows without any set-up of logging, and a partial evaluation is easy to miss.
            logger.warning(
                f"shardkit: rank {order.rank} of {order.ranks} reads {order.samples:,} of {order.order.total:,} "
                f"samples, in {counted(len(order), 'step')}; the rank is from {placement.origin}. "
                f"To evaluate a whole split on one rank, pass {_ALONE}."
            )

    def confirm(self, current: Pass) -> None:
        """Refuse to go on with a pass that began with no rank, if this process is not alone after all."""
        if (group := ranks.live_group()) and group.world_size != 1:
            raise UsageError(
                f"a group of {group.world_size} processes has started in the middle of a pass that each of them reads "
                f"whole. Start the pass after the group or, if each is to read everything, pass {_ALONE}."
            )
        if current.taken != 1:
            return
        if sign := ranks.sign_of_other_processes():
            raise UsageError(
                f"{sign}, but nothing tells this one its rank, so all would read the same batches. Start the process "
                "group (torch.distributed or jax.distributed) before the loop, or pass rank= and world_size=. "
                f"If each process is to read everything, pass {_ALONE}."
            )
        if current.order.ranks > 1:  # as a saved state said
            raise UsageError(_misfit("global_batch_size", current.order.order.batch, self._options.batch_size))
