"""The features that a loss is timed on."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from .cases import Case

# A collapsed class's spread, where the classes' centres have a spread of 1.
COLLAPSED_SPREAD = 0.02


class Batches(NamedTuple):
    source: Tensor
    target: Tensor
    source_labels: Tensor
    source_probs: Tensor
    target_probs: Tensor


def random(case: Case) -> Batches:
    n, m, width = case.shape
    probs = [(2 * torch.randn(rows, case.classes)).softmax(1) for rows in (n, m)]
    source, target = torch.randn(n, width), 1.2 * torch.randn(m, width) + 0.3
    return Batches(source, target, probs[0].argmax(1), *probs)


def _around_centres(case: Case, spread: float) -> Batches:
    """Rows around their class's centre, with confident predictions. Only `spread` varies."""
    n, m, width = case.shape
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(case.classes, (n + m,), generator=generator)
    centres, noise, logits = (
        torch.randn(size, generator=generator)
        for size in [(case.classes, width), (n + m, width), (n + m, case.classes)]
    )
    features = centres[labels] + spread * noise
    probs = (logits + 8 * one_hot(labels, case.classes)).softmax(1)
    return Batches(*features.split([n, m]), labels[:n], *probs.split([n, m]))


def collapsed(case: Case) -> Batches:
    return _around_centres(case, COLLAPSED_SPREAD)


def spread_out(case: Case) -> Batches:
    return _around_centres(case, 1.0)


def outlier(case: Case) -> Batches:
    batches = spread_out(case)
    batches.source[3, 147] = 1e6
    return batches


def trained(case: Case) -> Batches:
    from .training import trained_features  # Only these rows need the extra [models].

    n, m, width = case.shape
    saved = trained_features()
    (source, target), (source_probs, target_probs) = saved["features"], saved["probs"]
    batches = Batches(
        source[:n], target[:m], saved["labels"][:n], source_probs[:n], target_probs[:m]
    )
    if (batches.source.shape, batches.target.shape) != ((n, width), (m, width)):
        raise ValueError(f"the trained features are {list(source.shape)}, too few for {case.shape}")
    return batches


def for_case(case: Case) -> Batches:
    makers: dict[str, Callable[[Case], Batches]] = {
        "trained": trained,
        "collapsed": collapsed,
        "outlier": outlier,
        "spread out": spread_out,
    }
    return makers.get(case.inputs, random)(case)
