"""Small inputs that compile to the same kernels as a real call, for its check at first use."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .. import constants
from ..cases import SMALL_SAMPLES, SMALL_STEP
from ..first_use import sample
from ..interface import NO_OPERANDS, Features, Operands, Problem, accumulation_dtype
from ..reference.losses import pair_weights


def loss_key(problem: Problem, features: Features, operands: Operands) -> Hashable:
    """All that decides which kernels a loss runs. No size does."""
    kernels = [
        (x.family, x.bandwidth == constants.TENSOR_BANDWIDTH, x.live, x.expects_probabilities)
        for x in problem.kernels
    ]
    dtypes = [x if x is None else x.dtype for x in (*features, *operands)]
    return problem.weighting, problem.pairs, *kernels, *dtypes


def like_loss(
    problem: Problem, features: Features, operands: Operands
) -> tuple[Problem, Features, Operands]:
    device, layers, kernels = features[0].device, [], []
    rows, (labels, probabilities, _, _) = sample(SMALL_SAMPLES, device)
    for spec, like in zip(problem.kernels, features[::2], strict=True):
        layers += [(x.softmax(1) if spec.expects_probabilities else x).to(like.dtype) for x in rows]
        # The caller's bandwidth may not suit these rows.
        bandwidth = {constants.POLYNOMIAL: rows[0].shape[1]}.get(
            spec.family, constants.MEAN_BANDWIDTH
        )
        bandwidth = spec.bandwidth if spec.bandwidth == constants.TENSOR_BANDWIDTH else bandwidth
        kernels.append(
            spec._replace(scales=(1.0, 0.5), weights=(1.0, 1.0), bandwidth=bandwidth, power=2.0)
        )
    weights = pair_weights(problem, rows[0].double(), len(rows[1]), NO_OPERANDS)
    bandwidths = torch.zeros(len(kernels), device=device)
    made = zip((labels, probabilities, weights, bandwidths), operands, strict=True)
    own = Operands(*[None if x is None or like is None else x.to(like.dtype) for x, like in made])
    return problem._replace(kernels=tuple(kernels), mmd_weight=1.0), layers, own


def like_step(*tensors: Any) -> list[Any]:
    """The third tensor is the attention's weight."""
    batch, channels, length = SMALL_STEP.shape
    generator = torch.Generator().manual_seed(0)

    def draw(i: int, like: Tensor) -> Tensor:
        per_channel = like.shape[1] // tensors[1].shape[1]
        small = batch, min(like.shape[1], channels * per_channel), min(like.shape[2], length)
        shape = like.shape if i == 2 else small
        values = torch.randn(
            shape, generator=generator, dtype=accumulation_dtype(like.dtype), device="cpu"
        )
        return (values / shape[2] if i == 2 else values).to(like)

    return [x if x is None else draw(i, x) for i, x in enumerate(tensors)]
