"""Greedy CTC decoding of a batch, and the probability of what it reads."""

import numpy as np

from shardkit.runtime.arrays import Array


def collapse(best: Array, lengths: Array, blank: int) -> list[list[int]]:
    """Merge repeats and drop blanks in the best ids of batch x steps."""
    is_kept = (best != blank) & (np.arange(best.shape[1]) < lengths[:, None])
    is_kept[:, 1:] &= best[:, 1:] != best[:, :-1]
    return [ids[kept].tolist() for ids, kept in zip(best, is_kept, strict=True)]


def _probabilities(scores: Array) -> Array:
    """Take one sample's logits, log-probabilities or probabilities. The last are told by adding up to 1."""
    scores = scores.astype(np.float32)
    if scores.min() < 0 or not np.allclose(scores.sum(axis=1), 1, atol=0.02):  # half precision is that coarse
        scores = np.exp(scores - scores.max(axis=1, keepdims=True))
    normalised: Array = scores / scores.sum(axis=1, keepdims=True)
    return normalised


def likelihoods(scores: Array, lengths: Array, labels: list[list[int]], blank: int) -> Array:
    """Return each label's probability, summed over all the ways in which the steps can spell it (the forward pass)."""
    count, steps, _ = scores.shape
    # A label's states are its characters, with a blank before, between and after them.
    last_states = 2 * np.array(list(map(len, labels)), np.int64)
    states = np.full((count, last_states.max(initial=0) + 1), blank)
    emissions = np.zeros((steps, *states.shape))
    for at, (label, length) in enumerate(zip(labels, lengths.tolist(), strict=True)):
        states[at, 1 : 2 * len(label) : 2] = label
        if length:
            emissions[:length, at] = _probabilities(scores[at, :length])[:, states[at]]
    can_skip_blank = states[:, 2:] != states[:, :-2]
    forward = np.zeros(states.shape)
    forward[:, 0] = 1
    for step in range(steps):
        reached = forward.copy()
        reached[:, 1:] += forward[:, :-1]
        reached[:, 2:] += forward[:, :-2] * can_skip_blank
        forward = np.where(step < lengths[:, None], reached * emissions[step], forward)
    rows = np.arange(count)
    ends: Array = forward[rows, last_states] + np.where(last_states > 0, forward[rows, last_states - 1], 0)
    return ends.clip(max=1)
