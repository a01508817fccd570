"""The operator `discrepancy`, which programs of format versions 1 and 2 hold in place of `loss`."""

from typing import Any

import torch
from torch import Tensor

from ...backends import constants
from ...backends.interface import Features, Kernel, Operands, Problem
from ..problem import geometric_scales
from .loss_operator import promoted
from .losses import call

_ESTIMATORS = [
    (constants.BY_DOMAIN, constants.ALL_PAIRS),
    (constants.BY_DOMAIN, constants.DISTINCT_PAIRS),
    (constants.BY_DOMAIN, constants.RING_PAIRS),
    (constants.BY_PREDICTED_CLASS, constants.ALL_PAIRS),
    (constants.BY_ANY_CLASS, constants.ALL_PAIRS),
    (constants.BY_ROW, constants.ALL_PAIRS),
    (constants.BY_ROW, constants.DISTINCT_PAIRS),
]


def _run(features: Features, *arguments: Any) -> list[Tensor]:
    labels, probabilities, estimator, multipliers, counts, weights, bandwidths, live = arguments[:8]
    # Torch leaves out the last arguments if they have their defaults.
    added: list[Any] = [*arguments[11:], None, None, None, None]
    scales, shapes, row_weights, tensor_bandwidths = added[:4]
    kernels, end = [], 0
    for i, count in enumerate(counts):
        own, end = slice(end, end + count), end + count
        common = tuple(weights[own]), bandwidths[i], bool(live[i])
        if multipliers:  # version 1 knew only geometric Gaussians
            kernel = Kernel(constants.GAUSSIAN, geometric_scales(multipliers[i], count), *common)
        else:
            family, power, offset, expects = shapes[4 * i : 4 * i + 4]
            kernel = Kernel(int(family), tuple(scales[own]), *common, power, offset, bool(expects))
        kernels.append(kernel)
    weighting, pairs = _ESTIMATORS[estimator]
    problem = Problem(weighting, pairs, tuple(kernels), *arguments[8:10])
    operands = Operands(labels, probabilities, row_weights, tensor_bandwidths)
    # The results after the loss were for the operator's own backward, and no program reads them.
    unread = [x.detach() for x in features if arguments[10]]
    return [call(problem, operands, promoted(features)), *unread]


torch.library.define(
    "dstl_ops::discrepancy",
    "(Tensor[] features, Tensor? labels, Tensor? probabilities, int estimator,"
    " float[] multipliers, int[] counts, float[] weights, float[] fixed_bandwidths, int[] live,"
    " float mmd_weight, float coral_weight, bool with_gradient, float[]? scales=None,"
    " float[]? shapes=None, Tensor? row_weights=None, Tensor? bandwidths=None) -> Tensor[]",
)
torch.library.impl("dstl_ops::discrepancy", "CompositeImplicitAutograd", _run)
