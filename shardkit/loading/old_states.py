"""The order of release 0.1.0, for a state that it saved in the middle of an epoch.

It differs from today's only where it was at fault: in the splits that it shuffled, in how it mixed shards that were
not shuffled when they were written, in a mix's shares, and in keeping labels that were stripped to nothing.
"""

from dataclasses import replace

import numpy as np

from shardkit.loading.options import LoaderOptions
from shardkit.loading.order import Order
from shardkit.loading.view import View


def first_release_order(view: View, options: LoaderOptions, today: Order) -> Order:
    mixture, shuffle = view.mixture, today.shuffle
    if options.shuffle is None and not mixture.is_mix and view.splits[0].name != "train":
        shuffle = None
    elif shuffle == "short-blocks" and options.shuffle != shuffle:
        shuffle = "blocks"
    counts = np.add(view.counts, view.emptied)
    weights = mixture.weights or [len(split.shards) for split in view.splits]
    edges = np.rint(np.cumsum([0, *weights]) / sum(weights) * (mixture.samples_per_epoch or counts.sum()))
    quotas = np.diff(edges.astype(np.int64))
    return replace(today, counts=tuple(counts.tolist()), quotas=tuple(quotas.tolist()), shuffle=shuffle, weights=None)
