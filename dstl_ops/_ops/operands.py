"""From the users' row weights and tensor bandwidths to the back ends' `Operands`.

This is plain PyTorch above the operator, so it is traced, and never makes the host wait for a GPU.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.constants import DISTINCT_PAIRS, POLYNOMIAL, TENSOR_BANDWIDTH
from ..backends.interface import (
    Features,
    Kernel,
    Operands,
    Problem,
    accumulation_dtype,
    can_raise_on,
)
from ..backends.torch_compat import under_forward_ad, under_function_transform, under_recording


def weight_matrix(pairs: int, source_weights: Tensor, target_weights: Tensor) -> Tensor:
    """W for weighted rows: as in csrc/common/weights.h, with each row's weight in place of 1/n."""
    blocks, is_valid = [], []
    for domain, given in enumerate((source_weights, target_weights)):
        given = given.double()
        weights = given / given.sum()
        squares = weights.square().sum()
        columns = [-weights if domain else weights]
        is_valid.append((given >= 0).all() & (squares < (1 if pairs == DISTINCT_PAIRS else 2)))
        if pairs == DISTINCT_PAIRS:
            # Without the diagonal, a domain's pairs weigh 1 − squares in all. This lifts that to 1.
            lift = weights * (squares / (1 - squares)).sqrt()
            columns += [lift * (1 - domain), lift * domain]
        if can_raise_on(given) and given.isfinite().all() and not is_valid[-1]:
            least = "two" if pairs == DISTINCT_PAIRS else "one"
            raise ValueError(
                f"{('source', 'target')[domain]}_weights must be 0 or more, with at least {least} "
                f"above 0, but {int((given > 0).sum())} are, and the least is {given.min():.4g}"
            )
        blocks.append(torch.stack(columns, 1))
    return torch.cat(blocks) * torch.where(is_valid[0] & is_valid[1], 1.0, math.nan)


def weights_as_a_layer(
    problem: Problem, operands: Operands, features: Features
) -> tuple[Problem, Operands, Features]:
    """The same loss, in a form that gives W its gradient 2KW, a sum over each row of K.

    (WWᵀ)ᵢⱼ is a linear kernel on the rows of W. So those become the features of a second layer,
    whose kernel multiplies K, and every pair weighs 1. Those weights do not sum to 0, so no back
    end may take a constant from a product that has such a layer.
    """
    weights, bandwidths, n = operands.weights, operands.bandwidths, features[0].shape[0]
    assert weights is not None
    linear = Kernel(POLYNOMIAL, (1.0,), (1.0,), 1.0)
    joint = Problem(problem.weighting, problem.pairs, (*problem.kernels, linear), *problem[3:])
    bandwidths = None if bandwidths is None else bandwidths.repeat(2)
    rows = weights.to(accumulation_dtype(features[0].dtype))
    ones = Operands(weights=weights.new_ones(weights.shape[0], 1), bandwidths=bandwidths)
    return joint, ones, [*features, rows[:n], rows[n:]]


def needs_derivative(x: Tensor) -> bool:
    """Whether `x` needs one now, or might when a recorded program runs."""
    return (
        (x.requires_grad and torch.is_grad_enabled())
        or under_function_transform()
        or under_forward_ad()
        or under_recording()
    )


def stack_bandwidths(bandwidths: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """The layers' bandwidths in float64, with NaN for a bad one and 0 for a layer without."""
    values = []
    for given in bandwidths:
        if given is None:
            values.append(torch.zeros((), dtype=torch.float64, device=device))
            continue
        wide = given.to(device, torch.float64, non_blocking=given.is_cpu)
        value = wide * torch.where(wide > 0, 1.0, math.nan)
        if torch.compiler.is_compiling() and given.device == device and needs_derivative(given):
            # torch.compile refuses a second derivative only if backward reads the tensor itself,
            # and otherwise drops it. So the same value is made as a quotient.
            value = value.detach() / (value.detach() / given)
        values.append(value.reshape(()))
    return torch.stack(values)


def bandwidth_gradient(
    problem: Problem, features: Features, operands: Operands, gradients: Sequence[Tensor]
) -> Tensor:
    """From the features' gradients. It is [layers], or [sets, 1, 1] for a batch of sets.

    A kernel sees only distance / bandwidth, so widening the bandwidth is the same as shrinking the
    features towards any point.
    """
    bandwidths, has_sets = operands.bandwidths, features[0].ndim == 3
    assert bandwidths is not None
    mask, found = operands.weights if has_sets else None, []
    for layer, kernel in enumerate(problem.kernels):
        if kernel.bandwidth != TENSOR_BANDWIDTH:  # a batch of sets has one layer
            found.append(bandwidths.new_zeros(()))
            continue
        own = slice(2 * layer, 2 * layer + 2)
        sides = [x.to(gradients[0].dtype) for x in features[own]]
        if mask is not None:  # a masked row may hold anything
            counts = mask[..., None].split([x.shape[1] for x in sides], 1)
            sides = [torch.where(y, x, 0) for x, y in zip(sides, counts, strict=True)]
        centre = _centre_of_gradient(sides, gradients[own])
        pairs = zip(sides, gradients[own], strict=True)
        source, target = [((x - centre) * gradient).sum((-2, -1)) for x, gradient in pairs]
        found.append((source.double() + target) / (-2 * bandwidths[layer]))
    return found[0][:, None, None] if has_sets else torch.stack(found)


def _centre_of_gradient(sides: Features, gradients: Sequence[Tensor]) -> Tensor:
    """Any point serves as the centre. The sum cancels least about the rows that move most."""
    (x, y), (a, b) = [z.detach() for z in sides], [z.detach().abs() for z in gradients]
    moment = (a * x).sum(-2, keepdim=True) + (b * y).sum(-2, keepdim=True)
    mass = a.sum(-2, keepdim=True) + b.sum(-2, keepdim=True)
    return torch.where(mass > 0, moment / mass, 0)
