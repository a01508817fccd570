"""The losses, from differences of rows.

They are taken in float64 where the device has it, a block of rows at a time so that memory stays
linear.
"""

import math
from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor

from .. import constants
from ..constants import ALL_PAIRS, BY_PREDICTED_CLASS, DISTINCT_PAIRS, RING_PAIRS
from ..interface import (
    Features,
    Kernel,
    Operands,
    Problem,
    accumulation_dtype,
    reject_values,
    widest_dtype,
)
from ..median import median_blocks
from ..torch_compat import under_function_transform


def _root(u: Tensor) -> Tensor:
    """√u, with the derivative 0 at 0."""
    return torch.where(u > 0, u, 1).sqrt() * (u > 0)


# Each family's f, from the distance over the bandwidth.
FAMILIES: dict[int, Callable[[Tensor, Kernel], Tensor]] = {
    constants.GAUSSIAN: lambda u, _: torch.exp(-u),
    constants.LAPLACE: lambda u, _: torch.exp(-_root(u)),
    constants.RATIONAL_QUADRATIC: lambda u, k: torch.exp(-k.power * torch.log1p(u / k.power)),
    constants.ENERGY: lambda u, _: -_root(u),
    constants.POLYNOMIAL: lambda u, k: (k.offset - u / 2) ** int(k.power),
}

BLOCK_ELEMENTS = 1 << 22

Rows = slice | Tensor | tuple[slice, None]
KernelMatrix = Callable[[Rows, Rows], Tensor]  # gives K at these rows and columns


def discrepancy(problem: Problem, features: Features, operands: Operands) -> Tensor:
    result_dtype = accumulation_dtype(features[0].dtype)
    dtype = widest_dtype(features[0].device)
    with torch.autocast(features[0].device.type, enabled=False):
        # Multiplying by NaN spoils the loss and every gradient.
        one_or_nan = torch.where(_is_usable(problem, features, operands), 1.0, math.nan)
        features = [x.to(dtype) * one_or_nan for x in features]
        value = problem.mmd_weight * mmd(problem, features, operands) if problem.kernels else 0
        if problem.coral_weight or not problem.kernels:
            value = value + problem.coral_weight * coral(*features)
        assert isinstance(value, Tensor)
        return value.to(result_dtype)


def mmd(problem: Problem, features: Features, operands: Operands) -> Tensor:
    """Σ_ij (WWᵀ)_ij K_ij over the stack [source; target], K being the product over the layers."""
    n, m = len(features[0]), len(features[1])
    kernel, rows = (
        joint_kernel(problem, features, operands),
        torch.arange(n + m, device=features[0].device),
    )
    if problem.pairs == RING_PAIRS:
        i, j = rows[:n], rows[:n].roll(-1)
        return (kernel(i, j) + kernel(n + i, n + j) - kernel(i, n + j) - kernel(j, n + i)).mean()

    weights = pair_weights(problem, features[0], m, operands)
    # Pair weights sum to 0, so a constant may be taken from K. Equal rows then give exactly 0.
    shift = kernel(rows[:1], rows[1:2]).detach()

    def block(rows: slice) -> Tensor:
        # Pairs above the diagonal count twice. Each block is then smaller than the last and fits
        # into its freed memory, where blocks of one size would each leave a hole in the heap.
        rest = slice(rows.start, None)
        terms = weights[rows] @ weights[rest].T * (kernel((rows, None), rest) - shift)
        return 2 * terms.triu(1).sum() + (
            terms.diagonal().sum() if problem.pairs == ALL_PAIRS else 0
        )

    costs = [
        4 * len(spec.scales) if _takes_products(spec, x.dtype) else x.shape[1]
        for spec, x in zip(problem.kernels, features[::2], strict=True)
    ]
    blocks = row_blocks(n + m, sum(costs))
    evaluate: Callable[[slice], Tensor] = block
    # Function transforms do not allow checkpoints.
    if len(blocks) > 1 and not under_function_transform():
        from torch.utils.checkpoint import checkpoint  # here, because in torch 2.5 it loads SymPy

        evaluate = partial(checkpoint, block, use_reentrant=False)
    total = weights.new_zeros(())
    for each in blocks:
        total = total + evaluate(each)
    return _not_below_zero(total) if is_a_norm(problem) else total


def is_a_norm(problem: Problem) -> bool:
    """A product with the energy kernel is not positive definite, nor need a polynomial be."""
    return problem.pairs == ALL_PAIRS and all(
        len(problem.kernels) == 1 if spec.family == constants.ENERGY else spec.offset >= 0
        for spec in problem.kernels
    )


def row_blocks(rows: int, values_per_pair: int) -> list[slice]:
    step = max(1, BLOCK_ELEMENTS // (rows * values_per_pair))
    return [slice(first, first + step) for first in range(0, rows, step)]


def joint_kernel(problem: Problem, features: Features, operands: Operands) -> KernelMatrix:
    layers = [
        _kernel(*features[2 * i : 2 * i + 2], spec=spec, given=operands.bandwidths, layer=i)
        for i, spec in enumerate(problem.kernels)
    ]
    return lambda i, j: reduce(torch.mul, [layer(i, j) for layer in layers])


def _kernel(*domains: Tensor, spec: Kernel, given: Tensor | None, layer: int) -> KernelMatrix:
    z, bandwidth, factor, _ = scale_rows(torch.cat(domains), spec, given, layer)
    measure = _gram_distances if _takes_products(spec, z.dtype) else partial(distances, spec)
    z = centred(z) if measure is _gram_distances else z

    def kernel(i: Rows, j: Rows) -> Tensor:
        distance = measure(z[i], z[j]) / bandwidth
        terms = [
            weight * FAMILIES[spec.family](distance / scale, spec)
            for scale, weight in zip(spec.scales, spec.weights, strict=True)
        ]
        return factor * sum(terms[1:], terms[0])

    return kernel


def _takes_products(spec: Kernel, dtype: torch.dtype) -> bool:
    """Whether ‖x‖² + ‖y‖² − 2x·y is safe, which is many times as fast as differences.

    It is off by a rounding of the norms. A smooth kernel as wide as the mean distance hides that.
    """
    is_smooth = spec.family in (constants.GAUSSIAN, constants.RATIONAL_QUADRATIC)
    is_wide = spec.bandwidth == constants.MEAN_BANDWIDTH and min(spec.scales) > 1e-2
    return is_smooth and is_wide and dtype is torch.float64


def _gram_distances(x: Tensor, y: Tensor) -> Tensor:
    """Of rows in pairs, or of a column of rows and all the others."""
    products = x[:, 0] @ y.T if x.ndim == 3 else (x * y).sum(-1)
    return x.square().sum(-1) + y.square().sum(-1) - 2 * products


def distances(spec: Kernel, x: Tensor, y: Tensor) -> Tensor:
    """Squared. The polynomial is not radial, and its "distance" is −2 x · y."""
    return -2 * (x * y).sum(-1) if spec.family == constants.POLYNOMIAL else (x - y).square().sum(-1)


def scale_rows(
    stack: Tensor, spec: Kernel, given: Tensor | None, layer: int
) -> tuple[Tensor, Tensor | float, Tensor | float, Tensor]:
    """The rows z, the bandwidth between them, the factor of K, and their mean distance."""
    if spec.family == constants.POLYNOMIAL:
        return stack, spec.bandwidth, 1.0, distances(spec, stack.mean(0), stack.mean(0))

    # A power of two rounds nothing, and keeps the squares of tiny or huge features in range.
    spread = (stack - stack[0]).detach().abs().amax()
    unit = torch.exp2(torch.where(spread > 0, spread, 1).log2().round())
    z = stack / unit
    mean = 2 * centred(z).square().sum() / (len(z) - 1)  # the mean off-diagonal distance
    mean = torch.where(spread > 0, mean if spec.live else mean.detach(), 1)
    if spec.bandwidth == constants.MEDIAN_BANDWIDTH:
        blocks = median_blocks(z[:1], z[1:])
        later = [
            (blocks[:, i + 1 :] - blocks[:, i, None]).square().sum(2)
            for i in range(blocks.shape[1])
        ]
        fixed = torch.cat(later, 1).median()
    elif spec.bandwidth == constants.TENSOR_BANDWIDTH and given is not None:
        fixed = given[layer] / unit / unit
    else:
        fixed = spec.bandwidth / unit / unit
    least = 1e-290 if z.dtype is torch.float64 else 1e-36
    bandwidth = torch.where(fixed <= 0, mean, fixed.clamp(min=least))  # which keeps a NaN
    return z, bandwidth, bandwidth.sqrt() * unit if spec.family == constants.ENERGY else 1.0, mean


def pair_weights(problem: Problem, source: Tensor, m: int, operands: Operands) -> Tensor:
    """W, of n + m rows, in the dtype and on the device of `source`."""
    if operands.weights is not None:
        return operands.weights.to(source.dtype)
    n = len(source)
    if operands.labels is None or operands.probabilities is None:
        in_source = (torch.arange(n + m, device=source.device) < n).to(source.dtype)[:, None]
        columns = [in_source / n - (1 - in_source) / m]
        if problem.pairs == DISTINCT_PAIRS:  # lifts 1/n² to 1/(n(n − 1)) within each domain
            columns += [in_source / (n * (n - 1) ** 0.5), (1 - in_source) / (m * (m - 1) ** 0.5)]
        return torch.cat(columns, 1)

    labels, probabilities = operands.labels, operands.probabilities.detach().to(source.dtype)
    every_class = torch.arange(probabilities.shape[1], device=source.device)
    one_hot = (labels[:, None] == every_class).to(source.dtype)
    if problem.weighting == BY_PREDICTED_CLASS:
        is_likeliest = probabilities.argmax(1, keepdim=True) == every_class
        predicted = (is_likeliest & (probabilities > 0)).any(0)
        counts = one_hot.any(0) & predicted
        divisor = counts.sum().to(source.dtype)
    else:
        counts = one_hot.any(0) & (probabilities.sum(0) > 0)
        divisor = torch.ones_like(one_hot[0]).sum()
    weights = torch.cat([one_hot / one_hot.sum(0), -probabilities / probabilities.sum(0)])
    return torch.where(counts, weights / divisor.sqrt(), 0)


def coral(source: Tensor, target: Tensor) -> Tensor:
    """‖C_source − C_target‖² / (4d²), through whichever matrices are smaller."""
    a, b = (centred(x) / math.sqrt(len(x) - 1) for x in (source, target))
    width = a.shape[1]
    if width <= len(a) + len(b):
        return ((a.T @ a - b.T @ b) / (2 * width)).square().sum()
    aa, bb, ab = ((x @ y.T / (2 * width)).square().sum() for x, y in ((a, a), (b, b), (a, b)))
    return _not_below_zero(aa + bb - 2 * ab)


def centred(x: Tensor) -> Tensor:
    offsets = x - x[0].detach()  # so that equal rows give exactly 0
    return offsets - offsets.mean(0)


def _not_below_zero(value: Tensor) -> Tensor:
    """Undoes rounding below 0, and leaves the derivatives alone."""
    return value - value.detach().clamp(max=0)


def _is_usable(problem: Problem, features: Features, operands: Operands) -> Tensor:
    """Whether the values allow a loss. Bad classes raise instead, where looking costs no sync."""
    tensors = [x for x in (*features, *operands) if x is not None]
    finite = torch.stack([x.isfinite().all() for x in tensors]).all()
    checks = [
        _are_probabilities(torch.cat(list(features[2 * i : 2 * i + 2])))
        for i, spec in enumerate(problem.kernels)
        if spec.expects_probabilities
    ]
    if (labels := operands.labels) is not None and operands.probabilities is not None:
        are_classes = (labels >= 0) & (labels < operands.probabilities.shape[1])
        checks += are_classes.all(), _are_probabilities(operands.probabilities)
    if not checks:
        return finite
    valid = torch.stack(checks).all()
    can_look = valid.is_cpu and not (under_function_transform() or torch.compiler.is_compiling())
    if can_look and finite and not valid:
        reject_values(problem, features, operands)
    return finite & valid


def _are_probabilities(rows: Tensor) -> Tensor:
    sums = rows.sum(1, dtype=widest_dtype(rows.device))
    is_whole = (sums - 1).abs() <= constants.PROBABILITY_TOLERANCE
    return (rows >= 0).all() & (is_whole | (sums == 0)).all()
