"""Guarantees 9 and 10, on the pure plan."""

from collections import Counter
from itertools import takewhile

import numpy as np
import pytest
from hypothesis import assume, given, settings, strategies as st

from shardkit.errors import UsageError
from shardkit.loading.order import Order, RankOrder, apportion, has_whole_shares, permute

KINDS = st.sampled_from([None, "global", "blocks", "short-blocks"])
BYTES = st.sampled_from([1500, 400_000])


def steps(order, epoch=0, first=0, widths=None):
    return [step for pool in order.pools(epoch, first, widths) for step in pool]


def samples(order, *arguments):
    return [step.samples.tolist() for step in steps(order, *arguments)]


def first_epoch(own):
    pools = takewhile(lambda pool: pool.epoch == 3, own.pools(3, 0))
    return [step.samples.tolist() for pool in pools for step in pool.steps]


@settings(max_examples=250)
@given(
    st.integers(1, 3000), st.integers(1, 40), st.integers(1, 9), st.booleans(), KINDS, BYTES, st.booleans(), st.data()
)
def test_an_epoch_is_exact(count, batch, ranks, drop, kind, size, by_width, more):
    order, whole = Order((count,), (count,), batch * ranks, drop, kind, 7, size), batch * ranks
    widths = (lambda numbers: numbers % 13) if by_width else None
    own = [RankOrder(order, rank, ranks, widths) for rank in range(ranks)]
    try:
        own[0].check()
    except UsageError as error:
        assert "drop_remainder" in str(error)
        assert count < whole if drop else kind and (count < ranks or (batch == 1 and count % ranks))
        return
    epoch = steps(order, 3, 0, widths)
    shares = [first_epoch(one) if len(one) else [] for one in own]
    assert [(len(share), sum(map(len, share))) for share in shares] == [(len(one), one.samples) for one in own]
    assert all(0 < len(one) <= batch for share in shares for one in share)
    assert not kind or all(len(share) == len(order) for share in shares)
    seen = sorted(sample for share in shares for one in share for sample in one)
    if drop:
        assert len(seen) == len(set(seen)) == count - count % whole
    else:
        assert seen == list(range(count))
        assert all(2 * len(step.samples) >= min(whole, count) for step in epoch)
    first = more.draw(st.integers(0, len(order)))
    assert samples(order, 3, first, widths) == [step.samples.tolist() for step in epoch[first:]]


@given(
    st.lists(st.tuples(st.integers(1, 400), st.integers(0, 5)), min_size=1, max_size=4),
    st.integers(1, 900),
    KINDS.filter(bool),
)
def test_a_mix_gives_each_member_its_share_evenly(members, length, kind):
    counts, weights = zip(*members, strict=True)
    assume(any(weights))
    fractions = None if has_whole_shares(length, weights) else weights
    order, seen = Order(counts, tuple(apportion(length, weights)), 16, False, kind, 0, 1500, fractions), Counter()
    for epoch in range(5):
        seen.update(sample for step in samples(order, epoch) for sample in step)
        assert seen.total() == length * (epoch + 1)
        for first, count, weight in zip(np.cumsum([0, *counts]), counts, weights, strict=False):
            times = [seen[sample] for sample in range(first, first + count)]
            assert abs(sum(times) - seen.total() * weight / sum(weights)) <= (1.5 if weight else 0)
            assert max(times) - min(times) <= 1


def test_orders_are_pinned():
    assert samples(Order((1000,), (1000,), 4, False, "global", 0, 1500), 1)[2] == [118, 63, 230, 873]
    assert samples(Order((1000,), (1000,), 4, False, "blocks", 0, 1500), 1)[2] == [333, 718, 809, 893]


@pytest.mark.parametrize("count", [257, 5000])
def test_the_permutation_is_uniform(count):
    firsts = np.array([permute(np.arange(2), count, seed) for seed in range(2000)]) * 8 // count
    cells = np.bincount(firsts[:, 0] * 8 + firsts[:, 1], minlength=64)
    assert ((cells - 2000 / 64) ** 2 / (2000 / 64)).sum() < 110  # chi-squared, 63 degrees of freedom


@pytest.mark.parametrize("kind", ["global", "blocks"])
def test_batches_reach_all_over_and_change_company(kind):
    order = Order((100_000,), (100_000,), 256, False, kind, 0, 1500)
    first, second = samples(order, 0), samples(order, 1)
    assert len({sample // 10_000 for sample in first[0]}) >= 8
    assert max(len(set(first[0]) & set(batch)) for batch in second) < 12


@pytest.mark.parametrize(("kind", "most"), [("global", 0.03), ("blocks", 0.1)])
def test_similar_widths_go_together_in_no_fixed_order(kind, most):
    widths = np.random.default_rng(0).normal(120, 40, 100_000).clip(20).astype(int)
    batches = [
        widths[step] for step in samples(Order((100_000,), (100_000,), 256, True, kind, 0, 1500), 0, 0, widths.take)
    ]
    assert 1 - sum(one.sum() for one in batches) / sum(one.max() * 256 for one in batches) < most
    assert abs(np.corrcoef(range(64), [one.max() for one in batches[:64]])[0, 1]) < 0.4
