"""The ops as a PyTorch user could write them, at their default settings and without checks.

None centres its features or guards against cancellation, so each is as fast as its form allows.
Each computes in the dtype of its inputs throughout. In float64 they are the truth for the errors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad

Distances = Callable[[Tensor], Tensor]


def broadcast_distances(z: Tensor) -> Tensor:
    """As published code has it, through an N × N × d array."""
    return (z[:, None] - z[None]).square().sum(2)


def gram_distances(z: Tensor) -> Tensor:
    norms = z.square().sum(1)
    return torch.addmm(norms[:, None] + norms, z, z.T, alpha=-2)


def bandwidth(z: Tensor) -> Tensor:
    z = z.detach()
    return (z - z.mean(0)).square().sum() * (2 / (len(z) - 1))


def gaussians(z: Tensor, distances: Distances) -> Tensor:
    """The five kernels from one exponential, each being the square of the one before."""
    term = total = torch.exp(distances(z) * (-0.25 / bandwidth(z)))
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
) -> Tensor:
    weights = class_weights(labels, probs)
    return (gaussians(torch.cat([source, target]), distances) * (weights @ weights.T)).sum()


def mk_mmd(source: Tensor, target: Tensor, distances: Distances = gram_distances) -> Tensor:
    return domain_form(gaussians(torch.cat([source, target]), distances), source, target)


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
