"""The MMD² between many groups of rows, in one pass over their pairs.

A group is the rows that share a label. All groups share one bandwidth, that of all rows. The
kernel's keywords are those of `mk_mmd`.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ._ops import checks, inputs
from ._ops.autograd.loss_operator import numbers_of
from ._ops.autograd.losses import discrepancy
from ._ops.groups import labels, weight_matrix
from ._ops.operands import stack_bandwidths
from ._ops.problem import KernelChoice, Setting, cached, layer_kernel, setting
from ._ops.resampling.samples import as_rows
from .backends import constants
from .backends.torch_compat import halves


def multi_mmd(
    x: Tensor,
    groups: Any,
    *,
    kernel: KernelChoice | None = None,
    kernel_mul: float = 2.0,
    kernel_num: int = 5,
    fix_sigma: float | Tensor | None = None,
    detach_bandwidth: bool = True,
    kernel_weights: Sequence[float] | None = None,
) -> Tensor:
    """The mean of the biased MMD² over all pairs of groups, as a loss.

    Args:
        x: [N, ...] features, flattened after the first dimension.
        groups: [N] labels, as a tensor, an array or a list.
    """
    keywords = kernel, kernel_mul, kernel_num, fix_sigma, detach_bandwidth, kernel_weights
    x = inputs.rows(x)
    chosen = cached(_setting, constants.BY_GROUP, constants.ALL_PAIRS, x.shape[1], *keywords)
    weights = weight_matrix(labels(x, groups))
    return discrepancy(chosen, halves(x), (weights,), None)


def pairwise_mmd(
    x: Any,
    groups: Any,
    against: Any = None,
    *,
    estimator: Literal["biased", "unbiased"] = "biased",
    kernel: KernelChoice | None = None,
    kernel_mul: float = 2.0,
    kernel_num: int = 5,
    fix_sigma: float | Tensor | None = None,
    kernel_weights: Sequence[float] | None = None,
) -> Any:
    """The MMD² between every two groups, as [G, G] in the labels' sorted order. It has no gradient.

    Args:
        x: [N, ...] features. The result is a tensor if this is one, and otherwise a NumPy array.
        groups: [N] labels, as a tensor, an array or a list.
        against: a label. The result is then [G], each group's MMD² from that one.
        estimator: as in `mk_mmd`. A group with itself gives 0 under either.
    """
    choices = {"biased": constants.ALL_PAIRS, "unbiased": constants.DISTINCT_PAIRS}
    pairs, rows = checks.choice("estimator", estimator, choices), inputs.rows(as_rows("x", x))
    keywords = kernel, kernel_mul, kernel_num, fix_sigma, True, kernel_weights
    problem, given = cached(_setting, constants.BY_DOMAIN, pairs, rows.shape[1], *keywords)
    numbers, marked = labels(rows, groups), None
    if against is not None:
        if isinstance(against, (list, tuple, set)) or getattr(against, "ndim", 0) > 0:
            raise TypeError(f"against must be one label, but got {type(against).__name__}")
        values = groups if isinstance(groups, Tensor) else np.asarray(groups)
        marked = torch.as_tensor(values == against, device=rows.device).expand(rows.shape[0])
    fixed = [b if b is None else b.detach() for b in given]
    bandwidths = stack_bandwidths(fixed, rows.device) if fixed else None
    found = torch.ops.dstl_ops.pairwise(rows, numbers, marked, bandwidths, numbers_of(problem))
    return found.to(x.device) if isinstance(x, Tensor) else found.numpy()


def _setting(weighting: int, pairs: int, *kernel: Any) -> Setting:
    return setting(weighting, pairs, [layer_kernel(*kernel)])
