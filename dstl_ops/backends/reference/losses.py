"""The losses, from differences of rows.

They are taken in float64 where the device has it, a block of rows at a time so that memory stays
linear.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..constants import (
    ALL_PAIRS,
    BY_PREDICTED_CLASS,
    DISTINCT_PAIRS,
    GAUSSIAN,
    PROBABILITY_TOLERANCE,
    RING_PAIRS,
)
from ..interface import Classes, Features, Kernel, Problem, accumulation_dtype, reject_classes
from ..torch_compat import under_function_transform

# Each family's f, as a function of squared distance over bandwidth.
FAMILIES: dict[int, Callable[[Tensor], Tensor]] = {GAUSSIAN: lambda u: torch.exp(-u)}

BLOCK_ELEMENTS = 1 << 22

Rows = slice | Tensor | tuple[slice, None]


def discrepancy(problem: Problem, features: Features, classes: Classes) -> Tensor:
    result_dtype = accumulation_dtype(features[0].dtype)
    dtype = _working_dtype(features[0].device)
    with torch.autocast(features[0].device.type, enabled=False):
        # Multiplying by NaN spoils the loss and every gradient.
        one_or_nan = torch.where(_is_usable(features, classes), 1.0, math.nan)
        features = [x.to(dtype) * one_or_nan for x in features]
        value = problem.mmd_weight * mmd(problem, features, classes) if problem.kernels else 0
        if problem.coral_weight or not problem.kernels:
            value = value + problem.coral_weight * coral(*features)
        assert isinstance(value, Tensor)
        return value.to(result_dtype)


def _working_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def mmd(problem: Problem, features: Features, classes: Classes) -> Tensor:
    """Σ_ij (WWᵀ)_ij K_ij over the stack [source; target], K being the product over the layers."""
    n, m = len(features[0]), len(features[1])
    layers = [
        _kernel(torch.cat([features[2 * layer], features[2 * layer + 1]]), spec)
        for layer, spec in enumerate(problem.kernels)
    ]
    origin = math.prod([sum(spec.weights) for spec in problem.kernels])

    def kernel(i: Rows, j: Rows) -> Tensor:
        # Pair weights sum to 0, so taking K(0) away changes nothing but to drop the diagonal.
        return torch.stack([layer(i, j) for layer in layers]).prod(0) - origin

    if problem.pairs == RING_PAIRS:
        i = torch.arange(n, device=features[0].device)
        j = (i + 1) % n
        return (kernel(i, j) + kernel(n + i, n + j) - kernel(i, n + j) - kernel(j, n + i)).mean()

    weights = pair_weights(problem, features[0], m, classes)

    def block(rows: slice) -> Tensor:
        # Pairs above the diagonal count twice. Each block is then smaller than the last and fits
        # into its freed memory, where blocks of one size would each leave a hole in the heap.
        rest = slice(rows.start, None)
        return 2 * (weights[rows] @ weights[rest].T * kernel((rows, None), rest)).triu(1).sum()

    step = max(1, BLOCK_ELEMENTS // ((n + m) * sum(x.shape[1] for x in features[::2])))
    blocks = [slice(first, first + step) for first in range(0, n + m, step)]
    evaluate: Callable[[slice], Tensor] = block
    # Function transforms do not allow checkpoints.
    if len(blocks) > 1 and not under_function_transform():
        from torch.utils.checkpoint import checkpoint  # here, because in torch 2.5 it loads SymPy

        evaluate = partial(checkpoint, block, use_reentrant=False)
    total = weights.new_zeros(())
    for rows in blocks:
        total = total + evaluate(rows)
    return _not_below_zero(total) if problem.pairs == ALL_PAIRS else total


def _kernel(stack: Tensor, spec: Kernel) -> Callable[[Rows, Rows], Tensor]:
    """One layer's kernel, as a function of the indices i and j."""
    # A power of two rounds nothing, and keeps the squares of tiny or huge features in range.
    spread = (stack - stack[0]).detach().abs().amax()
    unit = torch.exp2(torch.where(spread > 0, spread, 1).log2().round())
    z = stack / unit
    if spec.bandwidth:
        bandwidth = (spec.bandwidth / unit / unit).clamp(min=1e-36)
    else:
        bandwidth = 2 * _centred(z).square().sum() / (len(z) - 1)  # the mean off-diagonal distance
        bandwidth = torch.where(spread > 0, bandwidth if spec.live else bandwidth.detach(), 1)

    def kernel(i: Rows, j: Rows) -> Tensor:
        distance = (z[i] - z[j]).square().sum(-1) / bandwidth
        terms = [
            weight * FAMILIES[spec.family](distance / scale)
            for scale, weight in zip(spec.scales, spec.weights, strict=True)
        ]
        return sum(terms[1:], terms[0])

    return kernel


def pair_weights(problem: Problem, source: Tensor, m: int, classes: Classes) -> Tensor:
    """W, of n + m rows, in the dtype and on the device of `source`."""
    n = len(source)
    if not classes:
        in_source = (torch.arange(n + m, device=source.device) < n).to(source.dtype)[:, None]
        columns = [in_source / n - (1 - in_source) / m]
        if problem.pairs == DISTINCT_PAIRS:  # lifts 1/n² to 1/(n(n − 1)) within each domain
            columns += [in_source / (n * (n - 1) ** 0.5), (1 - in_source) / (m * (m - 1) ** 0.5)]
        return torch.cat(columns, 1)

    labels, probabilities = classes[0], classes[1].detach().to(source.dtype)
    every_class = torch.arange(probabilities.shape[1], device=source.device)
    one_hot = (labels[:, None] == every_class).to(source.dtype)
    if problem.weighting == BY_PREDICTED_CLASS:
        predicted = (probabilities.argmax(1, keepdim=True) == every_class).any(0)
        counts = one_hot.any(0) & predicted
        divisor = counts.sum().to(source.dtype)
    else:
        counts = one_hot.any(0) & (probabilities.sum(0) > 0)
        divisor = torch.ones_like(one_hot[0]).sum()
    weights = torch.cat([one_hot / one_hot.sum(0), -probabilities / probabilities.sum(0)])
    return torch.where(counts, weights / divisor.sqrt(), 0)


def coral(source: Tensor, target: Tensor) -> Tensor:
    """‖C_source − C_target‖² / (4d²), through whichever matrices are smaller."""
    a, b = (_centred(x) / math.sqrt(len(x) - 1) for x in (source, target))
    width = a.shape[1]
    if width <= len(a) + len(b):
        return ((a.T @ a - b.T @ b) / (2 * width)).square().sum()
    aa, bb, ab = ((x @ y.T / (2 * width)).square().sum() for x, y in ((a, a), (b, b), (a, b)))
    return _not_below_zero(aa + bb - 2 * ab)


def _centred(x: Tensor) -> Tensor:
    offsets = x - x[0].detach()  # so that equal rows give exactly 0
    return offsets - offsets.mean(0)


def _not_below_zero(value: Tensor) -> Tensor:
    """Undoes rounding below 0, and leaves the derivatives alone."""
    return value - value.detach().clamp(max=0)


def _is_usable(features: Features, classes: Classes) -> Tensor:
    """Whether the values allow a loss. Bad classes raise instead, where looking costs no sync."""
    finite = torch.stack([x.isfinite().all() for x in (*features, *classes)]).all()
    if not classes:
        return finite
    valid = _classes_are_valid(*classes)
    can_look = valid.is_cpu and not under_function_transform()
    if can_look and finite and not valid:
        reject_classes(*classes)
    return finite & valid


def _classes_are_valid(labels: Tensor, probabilities: Tensor) -> Tensor:
    sums = probabilities.sum(1, dtype=_working_dtype(labels.device))
    return (
        ((labels >= 0) & (labels < probabilities.shape[1])).all()
        & (probabilities >= 0).all()
        & ((sums - 1).abs() <= PROBABILITY_TOLERANCE).all()
    )
