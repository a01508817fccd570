"""The two-sample test: is the MMD between two samples larger than chance would make it?

A permutation marks one sample's worth of the pooled rows with a 0/1 vector a. Its MMD² follows from
aᵀKa, aᵀK1 and 1ᵀK1, so one pass over the pairs of rows serves all permutations.
"""

import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._ops import checks, inputs
from ._ops.autograd.losses import tell_other_ranks
from ._ops.operands import attach_bandwidths
from ._ops.plan import find_medians
from ._ops.problem import KEYWORD_DEFAULTS, KernelChoice, layer_kernel, setting
from .backends import constants
from .backends.interface import Operands, Plan
from .backends.selection import select
from .backends.subsets import select_subsets
from .kernels import Gaussian

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

DEFAULT_KERNEL = Gaussian("median", (0.25, 0.5, 1.0, 2.0, 4.0))
MAX_PERMUTATIONS = 10_000_000
# A pass takes this many permutations, or more while their vectors fit into MEMBER_BYTES.
MIN_PERMUTATIONS_PER_PASS, MEMBER_BYTES = 1022, 1 << 25
# A long pass is cut into steps of about this many multiplications, between which Python runs.
STEP_PRODUCTS = 4e11
# Results that are equal but for rounding lie well within this fraction of the null's spread.
TIE_TOLERANCE = 1e-3


class MMDTest(NamedTuple):
    statistic: float
    """The unbiased MMD²."""
    p_value: float
    null: Tensor
    """The statistic of each permutation, in float64 on the CPU."""


@torch.no_grad()
def mmd_test(
    source: Any,
    target: Any,
    *,
    kernel: KernelChoice | None = None,
    permutations: int = 999,
    seed: int | None = None,
    progress: bool = False,
    group: "ProcessGroup | None" = None,
) -> MMDTest:
    """A permutation test of whether two samples come from one distribution.

    Args:
        source: [n, ...] or [n] values, as a tensor or a NumPy array, with n ≥ 2.
        target: [m, ...] or [m] values, with m ≥ 2.
        kernel: one of `dstl_ops.kernels`. The default is five Gaussians around the median.
        permutations: the least p-value is 1 / (1 + permutations).
        seed: fixes the permutations. Without one they follow `torch.manual_seed`.
        progress: whether to show how far a long test has come, on standard error.
        group: a process group, whose ranks' rows together form the samples.
    """
    try:
        features: Any = inputs.layer(_as_rows("source", source), _as_rows("target", target))
        permutations = checks.count("permutations", permutations, MAX_PERMUTATIONS)
        drawn = checks.seed(seed)
        chosen = DEFAULT_KERNEL if kernel is None else kernel
        layers = [layer_kernel(features[0].shape[1], chosen, *KEYWORD_DEFAULTS)]
        problem, bandwidths = setting(constants.BY_DOMAIN, constants.DISTINCT_PAIRS, layers)
    except (TypeError, ValueError):
        tell_other_ranks(group, source, target)
        raise
    backend, operands = select(features[0].device), Operands()
    if group is not None:
        from ._ops.distributed import agree_on_test, gather

        features, _, team = gather((problem, bandwidths), features, (), group)
        backend, drawn = team or backend, agree_on_test(permutations, drawn, group, features)
    inputs.check_rows(problem, features)
    if bandwidths:
        operands = Operands(bandwidths=attach_bandwidths(features, bandwidths)[1])
    # The smaller sample is the one that is marked, since the other's sums come by subtraction.
    features = sorted([x.contiguous() for x in features], key=len)
    problem, operands = find_medians(backend, problem, features, operands)

    (n, width), m = features[0].shape, len(features[1])
    precision = constants.FLOAT64 if features[0].dtype is torch.float64 else constants.FLOAT32
    per_pass, statistics = max(MIN_PERMUTATIONS_PER_PASS, MEMBER_BYTES // (n + m)), []
    for first in range(0, permutations, per_pass):
        count = min(per_pass, permutations - first)
        members = _members(n, m, drawn, first, count).to(features[0].device)
        steps = 1 + int((n + m) ** 2 * (width + count) / STEP_PRODUCTS)
        sums = torch.zeros(2, members.shape[1], dtype=torch.float64, device="cpu")
        for step in range(steps):
            plan = Plan(constants.TILES, precision, rank=step, ranks=steps)
            sums += backend.sum_columns(problem, plan, features, operands, members).cpu()
            if progress:
                done = (first + count * (step + 1) / steps) / permutations
                print(
                    f"\rmmd_test: {done:.0%}", end="\n" * (done == 1), file=sys.stderr, flush=True
                )
        statistics.append(_statistics(sums.numpy(), n, m))
    return _conclude(statistics[0][0], np.concatenate([x[1:] for x in statistics]))


def _as_rows(name: str, values: Any) -> Tensor:
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        # Torch takes no negative strides or foreign byte order, and warns of a read-only array.
        values = torch.from_numpy(np.require(values, values.dtype.newbyteorder("="), ["C", "W"]))
    if not isinstance(values, Tensor):
        found = (
            f"an array of {values.dtype}"
            if isinstance(values, np.ndarray)
            else type(values).__name__
        )
        raise TypeError(f"{name} must be a tensor or a NumPy array of numbers, but got {found}")
    rows = values.detach() if values.is_floating_point() or values.is_complex() else values.double()
    return rows[:, None] if rows.ndim == 1 else rows


def _members(n: int, m: int, seed: int, first: int, count: int) -> Tensor:
    """[n + m, count + 2]: a column of ones, the samples as they came, and `count` permutations."""
    members = torch.empty(n + m, count + 2, dtype=torch.bool, device="cpu")
    select_subsets(members, n, seed, first - 2)
    members[:, 0], members[:n, 1], members[n:, 1] = True, True, False
    return members


def _statistics(sums: Any, n: int, m: int) -> Any:
    total, (within_source, from_source) = sums[0, 0], sums[:, 1:]
    between, within_target = from_source - within_source, total - 2 * from_source + within_source
    return within_source / (n * (n - 1)) + within_target / (m * (m - 1)) - 2 * between / (n * m)


def _conclude(statistic: float, null: Any) -> MMDTest:
    if not (np.isfinite(statistic) and np.isfinite(null).all()):
        raise ValueError(
            "the test has no result: the samples hold a NaN or an infinity, the bandwidth is not "
            "above 0, or the kernel overflows"
        )
    tolerance = TIE_TOLERANCE * null.std() + 1e-6 * abs(statistic)
    at_least = int((null >= statistic - tolerance).sum())
    return MMDTest(float(statistic), (1 + at_least) / (1 + len(null)), torch.from_numpy(null))
