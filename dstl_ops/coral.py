"""Correlation alignment, alone and with MK-MMD.

    CORAL = ‖C_source − C_target‖²_F / (4d²)

for rows of d features, each covariance being taken over its row count less one.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ._ops import checks, inputs
from ._ops.autograd.losses import discrepancy, tell_other_ranks
from ._ops.problem import KernelChoice, Setting, cached, layer_kernel, setting
from .backends.constants import ALL_PAIRS, BY_DOMAIN

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_CORAL = setting(BY_DOMAIN, ALL_PAIRS, [], 0.0, 1.0)


def coral(source: Tensor, target: Tensor, *, group: "ProcessGroup | None" = None) -> Tensor:
    """The CORAL loss.

    Args:
        source: [n, ...] features, flattened after the first dimension, with n ≥ 2.
        target: [m, ...] features, with m ≥ 2.
        group: a process group, whose ranks' rows together form the batch.
    """
    try:
        features = inputs.layer(source, target)
    except (TypeError, ValueError):
        tell_other_ranks(group, source, target)
        raise
    return discrepancy(_CORAL, features, (), group)


def cor_mmd(
    source: Tensor,
    target: Tensor,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    kernel: KernelChoice | None = None,
    kernel_mul: float = 2.0,
    kernel_num: int = 5,
    fix_sigma: float | Tensor | None = None,
    detach_bandwidth: bool = True,
    kernel_weights: Sequence[float] | None = None,
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """alpha · coral(source, target) + beta · mk_mmd(source, target, ...)."""
    try:
        keywords = kernel, kernel_mul, kernel_num, fix_sigma, detach_bandwidth, kernel_weights
        features = inputs.layer(source, target)
        chosen = cached(_cor_mmd_setting, alpha, beta, features[0].shape[1], *keywords)
    except (TypeError, ValueError):
        tell_other_ranks(group, source, target)
        raise
    return discrepancy(chosen, features, (), group)


def _cor_mmd_setting(alpha: float, beta: float, *kernel: Any) -> Setting:
    factors = checks.finite("beta", beta), checks.finite("alpha", alpha)
    return setting(BY_DOMAIN, ALL_PAIRS, [layer_kernel(*kernel)], *factors)
