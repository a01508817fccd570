"""The losses in float64, a block of rows at a time so that memory stays linear."""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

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
)
from ..median import median_blocks, median_distance
from ..torch_compat import concatenate, has_values, under_function_transform


def _root(u: Tensor) -> Tensor:
    """√u, with the derivative 0 at 0."""
    return torch.where(u > 0, u, 1).sqrt() * (u > 0)


# Each family's f, from the distance over the bandwidth and the inverse of a scale.
FAMILIES: dict[int, Callable[[Tensor, float, Kernel], Tensor]] = {
    constants.GAUSSIAN: lambda u, rate, _: torch.exp(u * -rate),
    constants.LAPLACE: lambda u, rate, _: torch.exp(_root(u) * -math.sqrt(rate)),
    constants.RATIONAL_QUADRATIC: lambda u, rate, k: torch.exp(
        -k.power * torch.log1p(u * (rate / k.power))
    ),
    constants.ENERGY: lambda u, rate, _: -_root(u),
    constants.POLYNOMIAL: lambda u, rate, k: (k.offset - u / 2) ** int(k.power),
}

BLOCK_ELEMENTS = 1 << 22
# Up to this many blocks keep their terms for backward. More than that are computed again.
KEPT_BLOCKS = 16
# Rows this narrow often coincide, and a product would save nothing over their exact differences.
MOST_DIFFERENCE_WIDTH = 2
# A distance down to this fraction of the norms keeps nine digits, enough for a float32 result.
CLOSE_IN_FLOAT32 = 1e-7


def discrepancy(problem: Problem, features: Features, operands: Operands) -> Tensor:
    with torch.autocast(features[0].device.type, enabled=False):
        dtype, wide = accumulation_dtype(features[0].dtype), [x.double() for x in features]
        value = problem.mmd_weight * mmd(problem, wide, operands, dtype) if problem.kernels else 0
        if problem.coral_weight or not problem.kernels:
            value = value + problem.coral_weight * coral(*wide)
        # Multiplying by NaN spoils the loss and every gradient.
        value = torch.where(_is_usable(problem, features, operands), 1.0, math.nan) * value
        return value.to(dtype)


def mmd(problem: Problem, features: Features, operands: Operands, dtype: torch.dtype) -> Tensor:
    """Σ_ij (WWᵀ)_ij K_ij over the stack [source; target], K being the product over the layers."""
    n, m, is_ring = len(features[0]), len(features[1]), problem.pairs == RING_PAIRS
    given = operands.bandwidths
    layers = [
        Layer(features[2 * i : 2 * i + 2], spec, None if given is None else given[i], dtype)
        for i, spec in enumerate(problem.kernels)
    ]
    if is_ring:
        i = torch.arange(n, device=features[0].device)
        ends = torch.stack([i, n + i, i, n + i]), torch.stack([i, n + i, n + i, i]).roll(-1, 1)
        terms = reduce(torch.mul, [x.kernel(x.between(*ends)) for x in layers])
        return (terms[0] + terms[1] - terms[2] - terms[3]).mean()

    weights = pair_weights(problem, layers[0].z[:n], m, operands)
    blocks = row_blocks(n + m, sum([layer.choose_form() for layer in layers]))

    # Pair weights sum to 0, so a constant may be taken from K. Equal rows then give exactly 0.
    # They do not with learnt weights, which come as a layer that is not radial. Nor do they in the
    # fair energy score, whose one observation has no pair of its own.
    with torch.no_grad():
        shift = reduce(torch.mul, [x.kernel(x.between(0, 1)) * x.is_radial for x in layers])
        shift = shift if problem.pairs == ALL_PAIRS or m > 1 else torch.zeros_like(shift)

    def block(rows: slice) -> Tensor:
        # Pairs above the diagonal count twice. Each block is then smaller than the last and fits
        # into its freed memory, where blocks of one size would each leave a hole in the heap.
        kernel = reduce(torch.mul, [x.kernel(x.from_diagonal(rows)) for x in layers])
        own, others = weights[rows], weights[rows.start :]
        if problem.weighting == constants.BY_GROUP:  # see csrc/common/weights.h
            factor = torch.where(own[:, 1, None] == others[:, 1], 1, own[:, 2, None])
            terms = own[:, 0, None] * others[:, 0] * factor * (kernel - shift)
        else:
            terms = own @ others.T * (kernel - shift)
        above = 2 * terms.triu(1).sum()
        return above + terms.diagonal().sum() if problem.pairs == ALL_PAIRS else above

    total = reduce(torch.add, each_block(block, blocks))
    return not_below_zero(total) if is_a_norm(problem) else total


def each_block(block: Callable[[slice], Tensor], blocks: list[slice]) -> list[Tensor]:
    # Function transforms do not allow checkpoints.
    if len(blocks) > KEPT_BLOCKS and not under_function_transform():
        from torch.utils.checkpoint import checkpoint  # here, because in torch 2.5 it loads SymPy

        block = partial(checkpoint, block, use_reentrant=False)
    return [block(x) for x in blocks]


def is_a_norm(problem: Problem) -> bool:
    """A product with the energy kernel is not positive definite, nor need a polynomial be."""
    return problem.pairs == ALL_PAIRS and all(
        len(problem.kernels) == 1 if spec.family == constants.ENERGY else spec.offset >= 0
        for spec in problem.kernels
    )


def blocks_of(count: int, values_each: int) -> list[slice]:
    step = max(1, BLOCK_ELEMENTS // values_each)
    return [slice(first, first + step) for first in range(0, count, step)]


def row_blocks(rows: int, values_per_pair: int) -> list[slice]:
    return blocks_of(rows, rows * values_per_pair)


def terms_at(spec: Kernel, u: Tensor) -> Iterator[tuple[float, Tensor]]:
    """The weight and f of each scale, the widest first. `u` is the distance over the bandwidth."""
    term, last, squarings = u, math.nan, 0
    for scale, weight in sorted(zip(spec.scales, spec.weights, strict=True), reverse=True):
        # Half the bandwidth gives a Gaussian's square, with twice the relative error.
        is_square = spec.family == constants.GAUSSIAN and 2 * scale == last and squarings < 4
        term = term * term if is_square else FAMILIES[spec.family](u, 1 / scale, spec)
        last, squarings = scale, (squarings + 1) * is_square
        yield weight, term


def kernel_at(spec: Kernel, u: Tensor) -> Tensor:
    return reduce(torch.add, (x if w == 1 else w * x for w, x in terms_at(spec, u)))


class Layer:
    """A layer's rows z, their squared distances and their kernel.

    The polynomial is not radial, and its "distance" is −2 x · y.
    """

    def __init__(
        self, domains: Features, spec: Kernel, given: Tensor | None, dtype: torch.dtype
    ) -> None:
        """`given` is the bandwidth if that is a tensor, and `dtype` that of the result."""
        self.spec, self.is_radial = spec, spec.family != constants.POLYNOMIAL
        self.close_fraction = (
            constants.CLOSE_FRACTION if dtype is torch.float64 else CLOSE_IN_FLOAT32
        )
        self.stack = self.z = stack = concatenate(domains).double()
        self.factor: Tensor | float = 1.0
        self.takes_products, self.close_pairs = stack.shape[1] > MOST_DIFFERENCE_WIDTH, 0
        if not self.is_radial:
            self.bandwidth = self.z.new_full((), spec.bandwidth)
            return
        unit: Tensor | float = 1.0
        if dtype is torch.float64:  # whose powers could leave its range
            spread = (stack - stack[0]).detach().abs().max()
            unit = torch.exp2(torch.where(spread > 0, spread, 1).log2().round())
            self.stack = stack / unit  # a power of two rounds nothing
        # No distance depends on the centre. A gradient through it would be pure rounding error,
        # and would spread from the rows with large gradients to all the others.
        offsets = self.stack - self.stack[0].detach()
        self.z = offsets - offsets.detach().mean(0)
        self.norms = self.z.square().sum(1)
        scatter = centred(self.stack).square() if spec.live else self.norms.detach()
        mean = scatter.sum() * (2 / (len(stack) - 1))
        self.bandwidth = torch.where(mean > 0, mean, 1)
        if spec.bandwidth != constants.MEAN_BANDWIDTH:
            if spec.bandwidth == constants.MEDIAN_BANDWIDTH:
                fixed = median_distance(median_blocks(self.stack[:1], self.stack[1:]))
            elif spec.bandwidth == constants.TENSOR_BANDWIDTH and given is not None:
                fixed = given / unit / unit
            else:
                fixed = mean.new_full((), spec.bandwidth) / unit / unit
            least = 1e-290 * self.bandwidth.clamp(min=1)  # the clamp below keeps a NaN
            self.bandwidth = torch.where(fixed <= 0, self.bandwidth, fixed.clamp(min=least))
        if spec.family == constants.ENERGY:
            self.factor = self.bandwidth.sqrt() * unit

    def choose_form(self) -> int:
        """Takes ‖x‖² + ‖y‖² − 2x·y where that is safe. Returns about how many values a pair needs.

        That form is many times as fast as differences, but is off by a rounding of the norms. A
        smooth kernel as wide as the mean distance hides this. Under any other, the close pairs are
        redone from their differences. All pairs are, if many are close or none can be looked at.
        """
        spec, (rows, width) = self.spec, self.z.shape
        is_smooth = spec.family in (constants.GAUSSIAN, constants.RATIONAL_QUADRATIC)
        is_wide = spec.bandwidth == constants.MEAN_BANDWIDTH and min(spec.scales) > 1e-2
        if self.takes_products and self.is_radial and not (is_smooth and is_wide):
            self.takes_products = has_values(self.z)
            if self.takes_products:
                with torch.no_grad():
                    counts = [
                        self._are_close(x, self._products(x)).sum() for x in row_blocks(rows, 16)
                    ]
                self.close_pairs = int(sum(counts))
                self.takes_products = 8 * self.close_pairs < rows**2
        differences = 4 * width * self.close_pairs // rows**2 if self.takes_products else width
        return 4 * len(spec.scales) + differences

    def _products(self, rows: slice) -> Tensor:
        norms = self.norms[rows, None] + self.norms[rows.start :]
        return torch.addmm(norms, self.z[rows], self.z[rows.start :].T, alpha=-2).triu(1)

    def _are_close(self, rows: slice, distances: Tensor) -> Tensor:
        norms = self.norms.detach()
        return (distances < self.close_fraction * (norms[rows, None] + norms[rows.start :])).triu(1)

    def between(self, i: Any, j: Any) -> Tensor:
        x, y = self.stack[i], self.stack[j]
        return (x - y).square().sum(-1) if self.is_radial else -2 * (x * y).sum(-1)

    def from_diagonal(self, rows: slice) -> Tensor:
        """Between these rows, and all from their first on. Below the diagonal any value serves."""
        rest = slice(rows.start, None)
        if not self.is_radial:
            return -2 * self.z[rows] @ self.z[rest].T
        if not self.takes_products:
            return self.between((rows, None), rest)
        distances = self._products(rows)
        if not self.close_pairs:
            return distances
        i, j = self._are_close(rows, distances).nonzero().unbind(1)
        return distances.index_put((i, j), self.between(i + rows.start, j + rows.start))

    def terms(self, distances: Tensor) -> Iterator[tuple[float, Tensor]]:
        return terms_at(self.spec, distances / self.bandwidth)

    def kernel(self, distances: Tensor) -> Tensor:
        total = kernel_at(self.spec, distances / self.bandwidth)
        return total * self.factor if self.spec.family == constants.ENERGY else total


def pair_weights(problem: Problem, source: Tensor, m: int, operands: Operands) -> Tensor:
    """W, of n + m rows, in the dtype and on the device of `source`."""
    if operands.weights is not None:
        return operands.weights.to(source.dtype)
    n = len(source)
    if operands.labels is None or operands.probabilities is None:
        in_source = (torch.arange(n + m, device=source.device) < n).to(source.dtype)[:, None]
        columns = [in_source / n - (1 - in_source) / m]
        if problem.pairs == DISTINCT_PAIRS:  # lifts 1/n² to 1/(n(n − 1)) within each domain
            columns += [
                x / (k * max(k - 1, 1) ** 0.5) for x, k in ((in_source, n), (1 - in_source, m))
            ]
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
    return not_below_zero(aa + bb - 2 * ab)


def centred(x: Tensor) -> Tensor:
    offsets = x - x[0].detach()  # so that equal rows give exactly 0
    return offsets - offsets.mean(0)


def not_below_zero(value: Tensor) -> Tensor:
    """Undoes rounding below 0, and leaves the derivatives alone."""
    return value - value.detach().clamp(max=0)


def _is_usable(problem: Problem, features: Features, operands: Operands) -> Tensor:
    """Whether the values allow a loss. Bad classes raise instead, where looking costs no sync."""
    tensors = [x for x in (*features, *operands[1:]) if x is not None]
    finite = torch.stack([(x.detach() * 0).sum().double() for x in tensors]).sum() == 0
    checks = [
        _are_probabilities(concatenate(features[2 * i : 2 * i + 2]))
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
    sums = rows.sum(1, dtype=torch.float64)
    is_whole = (sums - 1).abs() <= constants.PROBABILITY_TOLERANCE
    return (rows >= 0).all() & (is_whole | (sums == 0)).all()
