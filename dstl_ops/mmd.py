"""The maximum mean discrepancies: LMMD, MK-MMD and JMMD.

Each is Σ_ij (WWᵀ)_ij K_ij over the stacked rows z = [source; target], for its own thin matrix W:

    K_ij = Σ_u β_u exp(−‖z_i − z_j‖² / b_u)        b_u = b · kernel_mul^(u − kernel_num // 2)

b is `fix_sigma`, or else the mean squared distance between two different rows. Gradient flows
through it only with `detach_bandwidth=False`. β is `kernel_weights`, or else all ones.
"""

from collections.abc import Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor

from ._ops import checks, inputs
from ._ops.autograd.losses import discrepancy, tell_other_ranks
from ._ops.problem import cached, gaussians
from .backends import constants
from .backends.constants import ALL_PAIRS, BY_DOMAIN, MAX_COMPONENTS
from .backends.interface import Problem

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def lmmd(
    source: Tensor,
    target: Tensor,
    source_labels: Tensor,
    target_probs: Tensor,
    *,
    classes: Literal["shared", "all"] = "shared",
    kernel_mul: float = 2.0,
    kernel_num: int = 5,
    fix_sigma: float | None = None,
    detach_bandwidth: bool = True,
    kernel_weights: Sequence[float] | None = None,
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """Local MMD: the squared MMD between the domains within each class, averaged over classes.

    Args:
        source: [n, ...] features, flattened after the first dimension.
        target: [m, ...] features.
        source_labels: [n] class indices.
        target_probs: [m, C] predicted probabilities. No gradient flows to them.
        classes: "shared" averages over the classes that are among both the labels and the
            target's likeliest classes. "all" sums over those with any weight in both batches,
            and divides by C.
        group: a process group, whose ranks' rows together form the batch.

    The kernel's keywords are described at the top of this module.
    """
    try:
        kernel = kernel_mul, kernel_num, fix_sigma, detach_bandwidth, kernel_weights
        problem = cached(_lmmd_problem, classes, *kernel)
        features = inputs.layer(source, target)
        labelled = inputs.classes(features, source_labels, target_probs)
    except (TypeError, ValueError):
        tell_other_ranks(group)
        raise
    return discrepancy(problem, features, labelled, group)


def _lmmd_problem(classes: str, *kernel: Any) -> Problem:
    choices = {"shared": constants.BY_PREDICTED_CLASS, "all": constants.BY_ANY_CLASS}
    weighting = checks.choice("classes", classes, choices)
    return Problem(weighting, ALL_PAIRS, (gaussians(*kernel),), 1.0, 0.0)


def mk_mmd(
    source: Tensor,
    target: Tensor,
    *,
    estimator: Literal["biased", "unbiased", "linear"] = "biased",
    kernel_mul: float = 2.0,
    kernel_num: int = 5,
    fix_sigma: float | None = None,
    detach_bandwidth: bool = True,
    kernel_weights: Sequence[float] | None = None,
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """Multi-kernel MMD, squared: mean K(s, s′) + mean K(t, t′) − 2 mean K(s, t).

    Args:
        source: [n, ...] features, flattened after the first dimension.
        target: [m, ...] features.
        estimator: "biased" takes all pairs. "unbiased" leaves out each row's pair with itself.
            "linear" pairs each row only with the next, and needs n = m. The last two can be
            negative.
        group: a process group, whose ranks' rows together form the batch.

    The kernel's keywords are described at the top of this module.
    """
    try:
        kernel = kernel_mul, kernel_num, fix_sigma, detach_bandwidth, kernel_weights
        problem = cached(_mk_mmd_problem, estimator, *kernel)
        features = inputs.layer(source, target)
    except (TypeError, ValueError):
        tell_other_ranks(group)
        raise
    return discrepancy(problem, features, (), group)


def _mk_mmd_problem(estimator: str, *kernel: Any) -> Problem:
    choices = {
        "biased": ALL_PAIRS,
        "unbiased": constants.DISTINCT_PAIRS,
        "linear": constants.RING_PAIRS,
    }
    pairs = checks.choice("estimator", estimator, choices)
    return Problem(BY_DOMAIN, pairs, (gaussians(*kernel),), 1.0, 0.0)


def jmmd(
    source_layers: Sequence[Tensor],
    target_layers: Sequence[Tensor],
    *,
    kernel_mul: float | Sequence[float] = 2.0,
    kernel_num: int | Sequence[int] | EllipsisType = ...,
    fix_sigma: float | Sequence[float | None] | EllipsisType | None = ...,
    detach_bandwidth: bool | Sequence[bool] = True,
    kernel_weights: Sequence[float] | Sequence[Sequence[float] | None] | None = None,
    group: "ProcessGroup | None" = None,
) -> Tensor:
    """Joint MMD: the biased MK-MMD whose kernel is the product of the layers' kernels.

    Each keyword of the kernel takes one value for all layers, or a list with one per layer. Two
    layers, features and probabilities, default to kernel_num=(5, 1) and fix_sigma=(None, 1.68).
    Any other number of layers defaults to 5 and None. Gradient flows to every layer.

    Args:
        source_layers: up to 8 tensors of [n, ...].
        target_layers: as many of [m, ...], each as wide as its source layer.
        group: a process group, whose ranks' rows together form the batch.
    """
    try:
        features = inputs.layers(source_layers, target_layers)
        kernel = kernel_mul, kernel_num, fix_sigma, detach_bandwidth, kernel_weights
        problem = cached(_jmmd_problem, len(source_layers), *kernel)
    except (TypeError, ValueError):
        tell_other_ranks(group)
        raise
    return discrepancy(problem, features, (), group)


def _jmmd_problem(
    layers: int, kernel_mul: Any, kernel_num: Any, fix_sigma: Any, detach: Any, weights: Any
) -> Problem:
    if kernel_num is ...:
        kernel_num = (5, 1) if layers == 2 else 5
    if fix_sigma is ...:
        fix_sigma = (None, 1.68) if layers == 2 else None
    is_list = isinstance(weights, (list, tuple))
    if not (is_list and any(w is None or hasattr(w, "__len__") for w in weights)):
        weights = [weights] * layers  # a list of numbers is one value, for all layers
    keywords = zip(
        _per_layer("kernel_mul", kernel_mul, layers),
        _per_layer("kernel_num", kernel_num, layers),
        _per_layer("fix_sigma", fix_sigma, layers),
        _per_layer("detach_bandwidth", detach, layers),
        _per_layer("kernel_weights", weights, layers),
        strict=True,
    )
    kernels = tuple([gaussians(*of_layer) for of_layer in keywords])
    if sum([len(kernel.weights) for kernel in kernels]) > MAX_COMPONENTS:
        raise ValueError(
            f"kernel_num may total {MAX_COMPONENTS} over all layers, but got {kernel_num}"
        )
    return Problem(BY_DOMAIN, ALL_PAIRS, kernels, 1.0, 0.0)


def _per_layer(name: str, value: Any, layers: int) -> Sequence[Any]:
    if not isinstance(value, (list, tuple)):
        return [value] * layers
    if len(value) != layers:
        raise ValueError(f"{name} must be one value or {layers}, one per layer, but got {value}")
    return value
