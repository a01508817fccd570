"""The two-sample test: is the MMD between two samples larger than chance would make it?

One pass over the pairs of rows sums K between bins of rows, for each scale of the kernel. Every
permutation of the bins then has its MMD² from those sums alone.
"""

import sys
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ._ops import checks, inputs
from ._ops.autograd.losses import tell_other_ranks
from ._ops.operands import attach_bandwidths
from ._ops.plan import find_medians
from ._ops.problem import KEYWORD_DEFAULTS, KernelChoice, Setting, layer_kernel, setting
from ._ops.resampling import samples, series
from ._ops.resampling.permutations import (
    Bins,
    as_if_rows_moved,
    combined_p_value,
    cut_into_bins,
    draw_labellings,
    rounding_bounds,
    statistics,
)
from .backends import constants
from .backends.interface import Backend, Features, Operands, Plan, accumulation_dtype
from .backends.selection import select
from .backends.torch_compat import concatenate
from .kernels import Gaussian

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# The default's statistic is that of the five scales with a weight. Its p-value gives half of its
# weight to that, and half to the narrow scales one by one, which see local changes.
NARROW_SCALES = tuple(4.0**-power for power in range(1, 8))
DEFAULT_KERNEL = Gaussian("median", (4.0, 2.0, 1.0, 0.5, *NARROW_SCALES), (1.0,) * 5 + (0.0,) * 6)
MAX_PERMUTATIONS, MAX_KERNELS = 10_000_000, 32
# A long pass is cut into steps of about this many multiplications, between which Python runs.
STEP_PRODUCTS = 4e11

Kernels = KernelChoice | Sequence[KernelChoice] | None


class _Fields(NamedTuple):
    statistic: float
    """The unbiased MMD², under the first kernel."""
    p_value: float
    """For all kernels together."""
    null: Tensor
    """The statistic of the rows dealt out at random, once for each permutation."""


class MMDTest(_Fields):
    block: int = 1
    """The number of rows that moved together. It is no part of the tuple."""


@torch.no_grad()
def mmd_test(
    source: Any,
    target: Any,
    *,
    kernel: Kernels = None,
    permutations: int = 999,
    block: int | None = None,
    seed: int | None = None,
    progress: bool = False,
    group: "ProcessGroup | None" = None,
) -> MMDTest:
    """A permutation test of whether two samples come from one distribution.

    Args:
        source: [n, ...] or [n] values, as a tensor, an array, a list, a series or a frame, n ≥ 2.
        target: [m, ...] or [m] values, with m ≥ 2.
        kernel: one of `dstl_ops.kernels`, or a list of them that get one p-value together. The
            default combines Gaussians from 4⁻⁷ to 4 times the median.
        permutations: the least p-value is 1 / (1 + permutations).
        block: for a series, the number of consecutive rows that move together. 1 says that the rows
            are independent. Without it, the test looks at how long neighbouring rows stay alike.
        seed: fixes the permutations. Without one they follow `torch.manual_seed`.
        progress: whether to show how far a long test has come, on standard error.
        group: a process group, whose ranks' rows together form the samples.
    """
    try:
        source, target = samples.matched_by_name(source, target)
        features: Features = inputs.layer(
            samples.as_rows("source", source), samples.as_rows("target", target)
        )
        permutations = checks.count("permutations", permutations, MAX_PERMUTATIONS)
        block = None if block is None else checks.count("block", block)
        drawn, settings = checks.seed(seed), kernel_settings(kernel, features[0].shape[1])
    except (TypeError, ValueError):
        tell_other_ranks(group, source, target)
        raise
    backend = select(features[0].device)
    if group is not None:
        from ._ops.distributed import agree_on_test, gather

        features, _, team = gather(
            (settings[0][0], sum([x for _, x in settings], ())), features, (), group
        )
        others = zlib.crc32(repr((block, [problem for problem, _ in settings])).encode())
        backend, drawn = (
            team or backend,
            agree_on_test(permutations, others, drawn, group, features),
        )
    inputs.check_rows(settings[0][0], features)
    n, m = map(len, features)
    features = samples.widened_for_outliers(features)
    if block is None:
        block = _choose_block(features)
    elif min(n, m) < 2 * block:
        raise ValueError(
            f"each sample must hold two blocks of {block} rows, but they have {n} and {m}"
        )

    generator = np.random.default_rng(drawn)
    bins = cut_into_bins(n, m, block, generator)
    show = _Progress(progress, _steps(features) * len(settings) + permutations / 100_000)
    sums, shares = kernel_sums(backend, settings, features, bins, show)
    tested = bins.without_gaps()
    sizes, count = tested.rows(), len(tested.is_source)
    of_tested, units = sums[:, :count, :count], (n // block, m // block)
    found, null, dealer = [], [], np.random.default_rng([drawn, 1])
    for is_source in draw_labellings(tested, permutations, generator):
        found.append(statistics(of_tested, is_source, *sizes))
        null.append(found[-1][0])
        if bins.moving < sum(units):
            kept = dealer.hypergeometric(*units, units[0], len(is_source)) / units[0]
            null[-1] = as_if_rows_moved(null[-1], of_tested[0], tested, is_source, kept)
        show(len(is_source) / 100_000)
    of_labellings = torch.cat(found, 1)
    bounds = rounding_bounds(of_tested, tested, *sizes, accumulation_dtype(features[0].dtype))
    real = statistics(sums[:1], bins.is_source[None], n, m) if bins.gaps else of_labellings
    # Chance makes an MMD² in proportion to 1/n + 1/m, and the statistic has the gaps' rows too.
    to_all_rows = (1 / n + 1 / m) / (1 / sizes[0] + 1 / sizes[1])
    result = MMDTest(
        float(real[0, 0]),
        combined_p_value(of_labellings, bounds, shares),
        torch.cat(null)[1:] * to_all_rows,
    )
    result.block = block
    return result


def _choose_block(features: Features) -> int:
    scores = [series.neighbour_score(x) for x in features]
    if not series.are_alike(*scores):
        return 1
    least_rows = min(map(len, features))
    first, second = map(series.order_of, features, scores)
    block = series.choose_block(first, second, least_rows)
    series.announce(block, least_rows, stacklevel=4)
    return block


def kernel_sums(
    backend: Backend,
    settings: list[Setting],
    features: Features,
    bins: Bins,
    show: Callable[[float], None] = lambda work: None,
) -> tuple[Tensor, Tensor]:
    """The block sums as [kernels, bins, bins], and each kernel's weight in the p-value."""
    parts, shares = [], [1 / len(settings)] * len(settings)
    for each in settings:
        by_scale = _block_sums(backend, each, features, bins, show)
        parts.append(np.einsum("u,upq->pq", each[0].kernels[0].weights, by_scale))
    if settings is _DEFAULT_SETTINGS:
        # With many features the narrowest scales are 0 for all pairs, and rank no labelling.
        parts += [x for x in by_scale[-len(NARROW_SCALES) :] if x.any()]
        shares = [0.5] + [0.5 / len(NARROW_SCALES)] * (len(parts) - 1)
    if not np.isfinite(sums := np.stack(parts)).all():
        raise ValueError(
            "the test has no result: the bandwidth is not above 0, or the kernel overflows"
        )
    return torch.from_numpy(sums), torch.from_numpy(np.array(shares))


def _steps(features: Features) -> int:
    rows: int = sum(map(len, features))
    return 1 + int(rows**2 * (features[0].shape[1] + 100) / STEP_PRODUCTS)


def kernel_settings(kernel: Any, width: int) -> list[Setting]:
    """Each kernel takes a pass of its own."""
    if kernel is None:
        return _DEFAULT_SETTINGS
    kernels = kernel if isinstance(kernel, (list, tuple)) else [kernel]
    checks.count("the number of kernels", len(kernels), MAX_KERNELS)
    layers = [layer_kernel(width, x, *KEYWORD_DEFAULTS) for x in kernels]
    settings = []
    for spec, bandwidth in layers:
        scales, weights = zip(
            *sorted(zip(spec.scales, spec.weights, strict=True), reverse=True), strict=True
        )
        falling = spec._replace(scales=scales, weights=weights)
        settings.append(
            setting(constants.BY_DOMAIN, constants.DISTINCT_PAIRS, [(falling, bandwidth)])
        )
    return settings


_DEFAULT_SETTINGS: list[Setting] = kernel_settings(DEFAULT_KERNEL, 1)


def _block_sums(
    backend: Backend, chosen: Setting, features: Features, bins: Bins, show: Callable[[float], None]
) -> NDArray[np.float64]:
    """[scales, bins, bins]."""
    (problem, bandwidths), device, steps = chosen, features[0].device, _steps(features)
    operands = Operands(
        bandwidths=attach_bandwidths(features, bandwidths)[1] if bandwidths else None
    )
    # The median's draw must not depend on which sample comes first.
    problem, operands = find_medians(backend, problem, sorted(features, key=len), operands)
    rows = concatenate(features).index_select(0, bins.order.to(device)).tensor_split(2)
    precision = constants.FLOAT64 if rows[0].dtype is torch.float64 else constants.FLOAT32
    sums: Any = 0
    for step in range(steps):
        plan = Plan(constants.TILES, precision, rank=step, ranks=steps)
        part = backend.sum_blocks(problem, plan, rows, operands, bins.starts.to(device))
        sums = sums + part.cpu().numpy()
        show(1)
    return np.asarray(sums)


class _Progress:
    def __init__(self, is_shown: bool, total: float) -> None:
        self.is_shown, self.total, self.done = is_shown, total, 0.0

    def __call__(self, work: float) -> None:
        self.done += work
        if self.is_shown:
            share = min(self.done / self.total, 1)
            print(f"\rmmd_test: {share:.0%}", end="\n" * (share == 1), file=sys.stderr, flush=True)
