"""Matching the recordings of one target condition to the source's classes, without labels.

A new condition is taken to move every class by a common shift, and each a little on its own. No
share of the classes is assumed, so a target that is all healthy stays all healthy. Distances are in
units of the classes' spacing.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

_ROUNDS = 5
_OUTLYING = 2.5
_MOSTLY = 2 / 3
_UNLIKENESS = 2.0
"""The extra cost of giving one class to recordings that differ from each other."""
_LEAST_SUPPORT = 0.1


def match(means: Tensor, recordings: Tensor) -> Tensor:
    """The class of each of [recordings, features], by the source's [classes, features]."""
    classes, typical = torch.cdist(recordings, means).argmin(1), is_typical(means, recordings)
    classes[typical] = _improved(means, recordings[typical], classes[typical])
    return classes


def is_typical(means: Tensor, recordings: Tensor) -> Tensor:
    """False for what lies far from every class, like a dead sensor, and must not sway the rest."""
    nearest = torch.cdist(recordings, means).amin(1)
    return nearest <= max(_OUTLYING * float(nearest.median()), 1)


def _improved(means: Tensor, recordings: Tensor, nearest: Tensor) -> Tensor:
    # The second guess suits a target that has all classes. The cost tells whether this one has.
    centred = torch.cdist(recordings - recordings.mean(0), means - means.mean(0)).argmin(1)
    guesses = [nearest, centred, *(_settled(means, recordings, c) for c in (nearest, centred))]
    cost = partial(_cost, means, recordings, _UNLIKENESS)
    # Healthy machines differ from each other too. Telling a fleet's apart would invent faults, so
    # there unlikeness may rule a guess out but not in.
    if nearest.bincount().max() > _MOSTLY * len(recordings):
        allowed = (guess for guess in guesses if cost(guess) <= cost(nearest))
        return min(allowed, key=partial(_cost, means, recordings, 0))
    best = min(guesses, key=cost)
    rivals = _one_to_one(means, recordings)
    return min([best, *(c for c in rivals if _is_borne_out(means, recordings, best, c))], key=cost)


def common_shift(residuals: Tensor) -> Tensor:
    """The mean residual, drawn towards 0 as if one more recording had not moved."""
    return residuals.sum(0) / (len(residuals) + 1)


def class_means(rows: Tensor, classes: Tensor, count: int) -> Tensor:
    """[count, features], with zeros for a class that has no row."""
    sums = rows.new_zeros(count, rows.shape[1]).index_add_(0, classes, rows)
    return sums / classes.bincount(minlength=count).clamp_min(1)[:, None]


def _settled(means: Tensor, recordings: Tensor, classes: Tensor) -> Tensor:
    for _ in range(_ROUNDS):
        shift = common_shift(recordings - means[classes])
        classes = torch.cdist(recordings - shift, means).argmin(1)
    return classes


def _cost(means: Tensor, recordings: Tensor, unlikeness: float, classes: Tensor) -> float:
    residuals = recordings - means[classes]
    shift = common_shift(residuals)
    scatter = recordings - class_means(recordings, classes, len(means))[classes]
    misfit = (residuals - shift).square().sum() + shift.square().sum()
    return float(misfit + unlikeness * scatter.square().sum())


def _one_to_one(means: Tensor, recordings: Tensor) -> Iterator[Tensor]:
    """For each number of clusters, the best way to give each cluster a class of its own."""
    from scipy.cluster.hierarchy import fcluster, ward  # Slow to import, and `predict` needs none.
    from scipy.optimize import linear_sum_assignment

    tree, distances = ward(torch.pdist(recordings).numpy()), torch.cdist(recordings, means).square()
    for count in range(2, min(len(means), len(recordings)) + 1):
        clusters = torch.from_numpy(fcluster(tree, count, "maxclust")).long() - 1
        costs = distances.new_zeros(count, len(means)).index_add_(0, clusters, distances)
        yield torch.from_numpy(linear_sum_assignment(costs.numpy())[1])[clusters]


def _is_borne_out(means: Tensor, recordings: Tensor, before: Tensor, after: Tensor) -> bool:
    """Whether the recordings of each class that is split differ as their new classes do."""
    for split in before.unique():
        members, moved = recordings[before == split], means[after[before == split]]
        if len(after[before == split].unique()) > 1:
            seen, claimed = (members - members.mean(0)).flatten(), (moved - moved.mean(0)).flatten()
            if torch.cosine_similarity(seen, claimed, 0) < _LEAST_SUPPORT:
                return False
    return True
