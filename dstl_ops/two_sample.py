"""The two-sample test: is the MMD between two samples larger than chance would make it?

One pass over the pairs of rows sums K between bins of rows, for each scale of the kernel. Every
permutation of the bins then has its MMD² from those sums alone.
"""

import sys
import zlib
from collections.abc import Sequence
from functools import partial
from math import isfinite
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._ops import checks, inputs
from ._ops.autograd.losses import tell_other_ranks
from ._ops.problem import KEYWORD_DEFAULTS, KernelChoice, Setting, layer_kernel, setting
from ._ops.resampling import samples, series
from ._ops.resampling.kernel_sums import KernelSums, count_steps
from ._ops.resampling.permutations import (
    Floats,
    RowMoves,
    combined_p_value,
    cut_into_bins,
    draw_labellings,
)
from .backends import constants
from .backends.interface import Backend, Features
from .backends.selection import select
from .kernels import Gaussian

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# The default's statistic is that of the five scales with a weight. Its p-value gives half of its
# weight to that, and half to the narrow scales one by one, which see local changes.
NARROW_SCALES = tuple(4.0**-power for power in range(1, 8))
DEFAULT_KERNEL = Gaussian("median", (4.0, 2.0, 1.0, 0.5, *NARROW_SCALES), (1.0,) * 5 + (0.0,) * 6)
MAX_PERMUTATIONS, MAX_KERNELS = 10_000_000, 32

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


class KernelSet(NamedTuple):
    settings: list[Setting]  # each takes a pass of its own
    mixture: Floats  # [kernels, the scales of all settings]
    shares: Floats  # each kernel's weight in the p-value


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
        drawn, kernels = checks.seed(seed), kernel_set(kernel, features[0].shape[1])
    except (TypeError, ValueError):
        tell_other_ranks(group, source, target)
        raise
    own_backend = backend = select(features[0].device)
    settings = kernels.settings
    if group is not None:
        from ._ops.distributed import agree_on_test, gather

        features, _, team = gather(
            (settings[0][0], sum([x for _, x in settings], ())), features, (), group
        )
        others = zlib.crc32(repr((block, [problem for problem, _ in settings])).encode())
        backend = team or backend
        drawn = agree_on_test(permutations, others, drawn, group, features)
    inputs.check_rows(settings[0][0], features)
    n, m = features[0].shape[0], features[1].shape[0]
    if block is not None and min(n, m) < 2 * block:
        raise ValueError(
            f"each sample must hold two blocks of {block} rows, but they have {n} and {m}"
        )

    features = [x.contiguous() for x in features]
    facts = own_backend.inspect_samples(features)
    run = partial(_run, backend, kernels, permutations, drawn, progress)
    # Most samples need neither float64 nor a block. So a short test on a GPU goes ahead as if these
    # did not, and the facts arrive with its result.
    goes_ahead = own_backend.queues_work and count_steps(features) == 1 and not progress
    facts = facts.to("cpu", non_blocking=goes_ahead)
    outcome = run(features, block or 1) if goes_ahead else None

    findings = samples.Findings.of(facts)
    if not isfinite(findings.extent):
        for name, rows in zip(("source", "target"), features, strict=True):
            samples.require_finite(name, rows)
    widened = findings.widened_for_outliers(features)
    chosen = block or _choose_block(widened, findings.neighbour_scores)
    if outcome is None or widened is not features or chosen != (block or 1):
        outcome = run(widened, chosen)
    outcome[1].require_finite()
    return outcome[0]


@np.errstate(invalid="ignore")  # sums that are not finite are refused afterwards
def _run(
    backend: Backend,
    kernels: KernelSet,
    permutations: int,
    seed: int,
    progress: bool,
    features: Features,
    block: int,
) -> tuple[MMDTest, KernelSums]:
    (n, m), generator = (x.shape[0] for x in features), np.random.default_rng(seed)
    bins, units = cut_into_bins(n, m, block, generator), (n // block, m // block)
    steps = count_steps(features) * len(kernels.settings)
    show = _Progress(progress, steps + (1 + permutations) / 100_000)
    sums = KernelSums(backend, *kernels[:2], features, bins, partial(show, 1))
    found, null, moves = [], [], RowMoves(sums.of_tested()[0], sums.tested)
    for labellings in draw_labellings(sums.tested, permutations, generator):
        statistics, linear_forms = sums.statistics(labellings, moves.linear)
        found.append(statistics)
        null.append(statistics[0])
        if bins.moving < sum(units):
            kept = generator.hypergeometric(*units, units[0], len(labellings.keys)) / units[0]
            null[-1] = moves.apply(null[-1], linear_forms, kept)
        show(len(labellings.keys) / 100_000)
    p_value = combined_p_value(np.concatenate(found, 1), sums.rounding_bounds(), kernels.shares)
    statistic, of_chance = float(found[0][0, 0]), np.concatenate(null)[1:]
    if bins.gaps:
        # Chance makes an MMD² in proportion to 1/n + 1/m, and the statistic has the gaps' rows too.
        statistic = sums.statistic_of_all_rows()
        of_chance *= (1 / n + 1 / m) / sum(1 / x for x in sums.tested.rows())
    result = MMDTest(statistic, p_value, torch.from_numpy(of_chance))
    result.block = block
    return result, sums


def _choose_block(features: Features, scores: list[float]) -> int:
    if not series.are_alike(*scores):
        return 1
    least_rows = min(map(len, features))
    first, second = map(series.order_of, features, scores)
    block = series.choose_block(first, second, least_rows)
    series.announce(block, least_rows, stacklevel=3)
    return block


def kernel_set(kernel: Any, width: int) -> KernelSet:
    if kernel is None:
        return _DEFAULT_KERNELS
    kernels = kernel if isinstance(kernel, (list, tuple)) else [kernel]
    checks.count("the number of kernels", len(kernels), MAX_KERNELS)
    settings, columns = [], []
    for i, x in enumerate(kernels):
        spec, bandwidth = layer_kernel(width, x, *KEYWORD_DEFAULTS)
        scales, weights = zip(
            *sorted(zip(spec.scales, spec.weights, strict=True), reverse=True), strict=True
        )
        falling = spec._replace(scales=scales, weights=weights), bandwidth
        settings.append(setting(constants.BY_DOMAIN, constants.DISTINCT_PAIRS, [falling]))
        columns.append(np.outer(np.arange(len(kernels)) == i, weights))
    return KernelSet(settings, np.hstack(columns), np.full(len(kernels), 1 / len(kernels)))


def _default_kernels() -> KernelSet:
    (settings, weighted, _), count = kernel_set(DEFAULT_KERNEL, 1), len(NARROW_SCALES)
    mixture = np.vstack([weighted, np.eye(weighted.size)[-count:]])
    return KernelSet(settings, mixture, np.array([0.5] + [0.5 / count] * count))


_DEFAULT_KERNELS: KernelSet = _default_kernels()


class _Progress:
    def __init__(self, is_shown: bool, total: float) -> None:
        self.is_shown, self.total, self.done = is_shown, total, 0.0

    def __call__(self, work: float) -> None:
        self.done += work
        if self.is_shown:
            share = min(round(self.done / self.total, 9), 1)
            print(f"\rmmd_test: {share:.0%}", end="\n" * (share == 1), file=sys.stderr, flush=True)
