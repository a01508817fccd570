"""The ops as a PyTorch user could write them, at their default settings and without checks.

None centres its features or guards against cancellation, so each is as fast as its form allows.
Each computes in the dtype of its inputs throughout. In float64 they are the truth for the errors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad

Distances = Callable[[Tensor], Tensor]

# Past this many rows the median is that of a draw, as ours is.
EXACT_MEDIAN_ROWS = 2048
# The side of a tile of the two-sample test, which on a CPU stays in cache.
TILE_ROWS = {"cpu": 512, "cuda": 4096}


def broadcast_distances(z: Tensor) -> Tensor:
    """As published code has it, through an N × N × d array."""
    return (z[:, None] - z[None]).square().sum(2)


def gram_distances(z: Tensor) -> Tensor:
    norms = z.square().sum(1)
    return torch.addmm(norms[:, None] + norms, z, z.T, alpha=-2)


def bandwidth(z: Tensor, detach: bool = True) -> Tensor:
    z = z.detach() if detach else z
    return (z - z.mean(0)).square().sum() * (2 / (len(z) - 1))


def gaussians(z: Tensor, distances: Distances, detach_bandwidth: bool = True) -> Tensor:
    """The five kernels from one exponential, each being the square of the one before."""
    term = total = torch.exp(distances(z) * (-0.25 / bandwidth(z, detach_bandwidth)))
    for _ in range(4):
        term = term * term
        total = total + term
    return total


def class_weights(labels: Tensor, probs: Tensor) -> Tensor:
    every_class = torch.arange(probs.shape[1], device=probs.device)
    one_hot = (labels[:, None] == every_class).to(probs.dtype)
    counts = one_hot.sum(0)
    shared = (counts > 0) & (probs.argmax(1, keepdim=True) == every_class).any(0)
    weights = torch.cat([one_hot / counts.clamp(min=1), -probs / probs.sum(0)])
    return weights * (shared * shared.sum(dtype=probs.dtype).clamp(min=1).rsqrt())


def domain_weights(source: Tensor, target: Tensor) -> Tensor:
    n, m = len(source), len(target)
    return torch.cat([source.new_full((n, 1), 1 / n), source.new_full((m, 1), -1 / m)])


def domain_form(kernel: Tensor, source: Tensor, target: Tensor) -> Tensor:
    weights = domain_weights(source, target)
    return (kernel * (weights * weights.T)).sum()


def lmmd(
    source: Tensor,
    target: Tensor,
    labels: Tensor,
    probs: Tensor,
    distances: Distances = gram_distances,
    detach_bandwidth: bool = True,
) -> Tensor:
    weights = class_weights(labels, probs)
    kernel = gaussians(torch.cat([source, target]), distances, detach_bandwidth)
    return (kernel * (weights @ weights.T)).sum()


def mk_mmd(source: Tensor, target: Tensor, distances: Distances = gram_distances) -> Tensor:
    return domain_form(gaussians(torch.cat([source, target]), distances), source, target)


def weighted_mk_mmd(source: Tensor, target: Tensor, source_weights: Tensor) -> Tensor:
    of_target = target.new_full((len(target),), -1 / len(target))
    weights = torch.cat([source_weights / source_weights.sum(), of_target])
    return weights @ gaussians(torch.cat([source, target]), gram_distances) @ weights


def jmmd(
    sources: list[Tensor], targets: list[Tensor], distances: Distances = gram_distances
) -> Tensor:
    features, probs = (torch.cat(pair) for pair in zip(sources, targets, strict=True))
    kernel = gaussians(features, distances) * torch.exp(distances(probs) * (-1 / 1.68))
    return domain_form(kernel, sources[0], targets[0])


def coral(source: Tensor, target: Tensor) -> Tensor:
    a, b = source - source.mean(0), target - target.mean(0)
    difference = torch.addmm(a.T @ a, b.T, b, beta=1 / (len(a) - 1), alpha=-1 / (len(b) - 1))
    return difference.square().sum() / (4 * a.shape[1] ** 2)


def dual_coral(source: Tensor, target: Tensor) -> Tensor:
    n, m = len(source), len(target)
    z = torch.cat([source - source.mean(0), target - target.mean(0)])
    weights = torch.cat([z.new_full((n,), 1 / (n - 1)), z.new_full((m,), -1 / (m - 1))])
    return weights @ (z @ z.T).square() @ weights / (4 * z.shape[1] ** 2)


def cor_mmd(source: Tensor, target: Tensor, distances: Distances = gram_distances) -> Tensor:
    return coral(source, target) + mk_mmd(source, target, distances)


def dual_cor_mmd(source: Tensor, target: Tensor) -> Tensor:
    return dual_coral(source, target) + mk_mmd(source, target)


def _roots(z: Tensor) -> Tensor:
    """The clamp keeps the slope of the square root finite on the diagonal."""
    return gram_distances(z).clamp(min=1e-8).sqrt()


@torch.library.custom_op("rivals::kth_smallest", mutates_args=())
def kth_smallest(values: Tensor, k: int) -> Tensor:
    """Counted from 0. On a CPU, NumPy's vectorised selection is far quicker than torch's."""
    if values.is_cpu:
        return torch.tensor(np.partition(values.numpy(), k)[k])
    return values.sort().values[k].clone()


kth_smallest.register_fake(lambda values, k: values.new_empty(()))


def median_of_pairs(distances: Tensor) -> Tensor:
    """For an even number of rows. Two triangles fold into one block, so no pair comes twice."""
    distances, half = distances.detach(), len(distances) // 2
    index = torch.arange(half, device=distances.device)
    folded = torch.where(index[:, None] < index, distances[:half, :half], distances[half:, half:])
    values = torch.cat([folded, distances[:half, half:]]).flatten()
    # The smallest `half` of them are the diagonal.
    return kth_smallest(values, half + (len(values) - half - 1) // 2)


def laplace(z: Tensor) -> Tensor:
    return torch.exp(_roots(z) * -bandwidth(z).rsqrt())


def rational_quadratic(z: Tensor) -> Tensor:
    mean = bandwidth(z)
    return mean / (mean + gram_distances(z))


def energy(z: Tensor) -> Tensor:
    return -_roots(z)


def polynomial(z: Tensor) -> Tensor:
    return torch.addmm(z.new_ones(()), z, z.T, alpha=1 / z.shape[1]) ** 3


def median_gaussian(z: Tensor) -> Tensor:
    distances = gram_distances(z)
    return torch.exp(distances * (-1 / median_of_pairs(distances)))


def mmd_with(kernel: Callable[[Tensor], Tensor], source: Tensor, target: Tensor) -> Tensor:
    return domain_form(kernel(torch.cat([source, target])), source, target)


def gaussian_tile(products: Tensor, row_terms: Tensor, column_terms: Tensor) -> Tensor:
    """Five Gaussians in place, where the three terms add up to the widest one's exponent."""
    term = products.add_(row_terms[:, None]).add_(column_terms).exp_()
    total = term.clone()
    for _ in range(4):
        total += term.square_()
    return total


def _memberships(n: int, rows: int, permutations: int, device: torch.device) -> Tensor:
    """[1 + permutations, rows], true for the n rows that count as the source. Row 0 is as given."""
    if device.type == "cpu":  # where a shuffle is quicker than a sort
        orders = torch.empty(1 + permutations, rows, dtype=torch.int32)
        for order in orders[1:]:
            torch.randperm(rows, out=order)
    else:
        orders = torch.rand(1 + permutations, rows, device=device).argsort(1)
    orders[0] = torch.arange(rows, device=device)
    return orders < n


def mmd_test(
    source: Tensor, target: Tensor, permutations: int, tile: Callable[..., Tensor] = gaussian_tile
) -> tuple[Tensor, Tensor, Tensor]:
    """Multiplies each tile of K's upper triangle into all permutations at once."""
    z, n, m = torch.cat([source, target]), len(source), len(target)
    drawn = z if n + m <= EXACT_MEDIAN_ROWS else z[torch.randperm(n + m)[:EXACT_MEDIAN_ROWS]]
    z = z * (0.5 / median_of_pairs(gram_distances(drawn))).sqrt()
    members = _memberships(n, n + m, permutations, z.device).to(z.dtype)
    degrees, count = z.new_zeros(n + m), -(-(n + m) // TILE_ROWS[z.device.type])
    split = z, -0.5 * z.square().sum(1), members.T, degrees
    blocks = list(zip(*(x.tensor_split(count) for x in split), strict=True))

    within_source = z.new_zeros(1 + permutations, dtype=torch.float64)
    for i, (x, x_terms, x_members, x_degrees) in enumerate(blocks):
        sums = z.new_zeros(1 + permutations, len(x))
        for y, y_terms, y_members, y_degrees in blocks[i:]:
            kernel = tile(x @ y.T, x_terms, y_terms)
            if y is x:
                kernel.triu_(1)
            sums.addmm_(y_members.T, kernel.T)
            x_degrees += kernel.sum(1)
            y_degrees += kernel.sum(0)
        within_source += 2 * sums.mul_(x_members.T).sum(1)

    # Without their mean, the degrees can be summed in float32.
    mean = degrees.mean()
    from_source = (members @ (degrees - mean)).double() + n * mean.double()
    within_target = degrees.double().sum() - 2 * from_source + within_source
    between = (from_source - within_source) / (n * m)
    found = (within_source / (n * (n - 1)) + within_target / (m * (m - 1)) - 2 * between).cpu()
    return found[0], (found >= found[0]).double().mean(), found[1:]


class _HandGradient(torch.autograd.Function):
    """The quadratic form with its gradient written out: two large products, not three."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, weights: Tensor) -> Tensor:
        rate = -0.25 / bandwidth(z)
        term = gram_distances(z).mul_(rate).exp_()
        kernel, slope = term.clone(), term.clone()
        for u in range(1, 5):
            kernel += term.square_()
            slope.add_(term, alpha=2**u)
        pair_weights = weights @ weights.T
        slope *= pair_weights
        ctx.save_for_backward(torch.addmm(z * slope.sum(1, True), slope, z, alpha=-1), 4 * rate)
        return kernel.flatten() @ pair_weights.flatten()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        gradient, factor = ctx.saved_tensors
        return gradient * (factor * upstream), None


def hand_gradient(source: Tensor, target: Tensor, *classes: Tensor) -> Tensor:
    weights = class_weights(*classes) if classes else domain_weights(source, target)
    return _HandGradient.apply(torch.cat([source, target]), weights)


def published_form(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return partial(loss, distances=broadcast_distances)


def step(gates: Tensor, cell: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """All four attentions in one grouped convolution."""
    gates = gates.unflatten(1, (4, -1))
    pooled = torch.stack([gates.mean(2), gates.max(2).values], 2).flatten(1, 2)
    mask = conv1d(pooled, weight, padding=weight.shape[2] // 2, groups=4).sigmoid()
    i, f, g, o = (gates * mask[:, :, None]).unbind(1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def layer(module: Any, input: Tensor) -> Tensor:
    """All frames convolved in one call, and the zero first state not at all."""
    taps = module.kernel_size

    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1) -> Tensor:
        return conv1d(x if taps % 2 else pad(x, (0, 1)), weight, bias, stride, (taps - 1) // 2)

    driven = convolve(input.flatten(0, 1), module.weight_ih, module.bias, module.stride)
    cell = driven.new_zeros(len(input), module.hidden_channels, driven.shape[2])
    outputs: list[Tensor] = []
    for gates in driven.unflatten(0, input.shape[:2]).unbind(1):
        if outputs:
            gates = gates + convolve(outputs[-1], module.weight_hh)
        hidden, cell = step(gates, cell, module.attention_weight)
        outputs.append(hidden)
    return torch.stack(outputs, 1)
