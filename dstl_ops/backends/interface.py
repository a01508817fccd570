"""What a back end is given, and what it must do. csrc/common/problem.h has the C++ side."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from . import convlstm
from .constants import BFLOAT16, DISTINCT_PAIRS, FLOAT16, FLOAT32, FLOAT64, RING_PAIRS
from .convlstm import ConvLstmArgs, ConvLstmResults
from .facts import find_facts
from .median import median_blocks, median_distance
from .torch_compat import concatenate, multiply_each, under_dispatch_mode, under_function_transform

DTYPE_CODES = {
    torch.float32: FLOAT32,
    torch.float64: FLOAT64,
    torch.float16: FLOAT16,
    torch.bfloat16: BFLOAT16,
}

# Source and target of the first layer, then of the second, and so on. Each is [rows, width].
# A batch of sets has one layer, of [sets, rows, width], and a loss for each set.
Features = Sequence[Tensor]


class Operands(NamedTuple):
    """The tensors beside the features. A back end gives none of them a gradient."""

    labels: Tensor | None = None  # [n] int64, where rows are weighted by class
    probabilities: Tensor | None = None  # [m, classes], beside the labels
    # W itself for BY_ROW and BY_GROUP: [n + m, columns] in float64. For sets it is the mask of the
    # rows that count: [sets, n + m] in bool.
    weights: Tensor | None = None
    # [layers] float64, read where a kernel has TENSOR_BANDWIDTH. An entry of 0 stands for the mean
    # bandwidth, and one that is negative or not finite makes every result NaN.
    bandwidths: Tensor | None = None


NO_OPERANDS = Operands()


class Kernel(NamedTuple):
    """One layer's kernel: Σ weight · f(distance / (scale · bandwidth)), f being the family's."""

    family: int
    scales: tuple[float, ...]
    weights: tuple[float, ...]
    bandwidth: float  # or a code. The planner turns MEDIAN_BANDWIDTH into TENSOR_BANDWIDTH
    live: bool = False  # whether gradient flows through a mean bandwidth
    power: float = 1.0  # the rational quadratic's alpha, or the polynomial's degree
    offset: float = 0.0  # the polynomial's constant term
    # Whether the layer's rows must be probabilities, and are checked as LMMD's are.
    expects_probabilities: bool = False


class Problem(NamedTuple):
    """What to compute: mmd_weight · MMD + coral_weight · CORAL. constants.py has the codes.

    The MMD is Σ (WWᵀ)ᵢⱼ Kᵢⱼ over `pairs`. `weighting` says how W is built, and K is the product of
    the layers' `kernels`. Without kernels there is no MMD term.
    """

    weighting: int
    pairs: int
    kernels: tuple[Kernel, ...]
    mmd_weight: float
    coral_weight: float


class Plan(NamedTuple):
    """How to compute it, in one pass."""

    algorithm: int
    precision: int
    # An int32 flag. A first pass sets it to whether its result cancelled, and a retry in a higher
    # precision does nothing unless it is set. So the host never has to wait for a GPU to know.
    cancelled: Tensor | None = None
    is_retry: bool = False
    # With several ranks, a pass over TILES covers every `ranks`-th panel from `rank` on, and adds
    # to gradients that come zeroed. The ranks' results sum to the whole.
    rank: int = 0
    ranks: int = 1


class Groups(NamedTuple):
    """Which sums `sum_blocks` must find between bins that are the user's groups."""

    leading_rows: int  # all rows, or else those of the first group, which the others are against
    longest: int  # of those others


class UnavailableError(Exception):
    """Raised by a back end that cannot run here. The message says why, and how to fix it."""


class Backend(ABC):
    # The most rows whose pairs it should all sum by DIFFERENCES. Any back end can sum the ring so.
    max_difference_rows = 0
    max_plane_products = 0  # the most N²d that it should sum by PLANES
    # The least N²d from which HALF_PRODUCTS save time.
    min_half_products = math.inf
    # The settings of torch's matmul precision under which float32 features may use them.
    reduced_formats: tuple[str, ...] = ("tf32", "bf16")
    # So many multiplications in float64 take less time than launching a retry that does nothing.
    cheap_float64_products = 0.0
    # Whether its calls only queue work, so that waiting for a result costs more than a small pass.
    queues_work = False
    # It takes a batch of sets by SETS up to so many rows and bandwidths, and up to this N²d.
    max_set_rows = max_set_components = max_set_products = math.inf

    @abstractmethod
    def describe(self) -> str:
        """A few words for `python -m dstl_ops`."""

    def tiling_signature(self) -> object:
        """Equal for two processes only if they cut a batch's pairs into the same panels."""
        return self.describe()

    @abstractmethod
    def discrepancy(
        self,
        problem: Problem,
        plan: Plan,
        features: Features,
        operands: Operands,
        results: list[Tensor],
    ) -> None:
        """Fills `results`: the loss and then, if wanted, the gradient of each of `features`.

        All tensors are contiguous. Results have the `accumulation_dtype` of the features.
        """

    def scale_gradients(self, gradients: list[Tensor], factor: Tensor) -> None:
        """Multiplies what `discrepancy` wrote, in place, by the gradient of the loss."""
        if not (factor.is_cpu and factor.item() == 1):
            multiply_each(gradients, factor)

    def write_median(self, source: Tensor, target: Tensor, result: Tensor) -> None:
        """The median of median.py, into one float64."""
        result.copy_(median_distance(median_blocks(source, target)))

    def inspect_samples(self, samples: Features) -> Tensor:
        """The facts of facts.py, as [2, bands, facts]. The samples are contiguous."""
        return find_facts(samples)

    @abstractmethod
    def sum_blocks(
        self,
        problem: Problem,
        plan: Plan,
        features: Features,
        operands: Operands,
        starts: Tensor,
        groups: Groups | None = None,
    ) -> Tensor:
        """The sums of K between bins, which are runs of the stacked rows, as [scales, bins, bins].

        Entry [u, p, q] sums f(distance / (scale u · bandwidth)) over the rows i of bin p and j > i
        of bin q, less any one constant for each scale. There is one layer, whose scales must fall.
        Its weights say only which scales need full accuracy. `starts` has each bin's first row and
        then the end, in int64, and no bin is empty.

        With `groups` there is one plane, for the whole kernel. The constant is then K(0) if the
        kernel is radial and `problem.pairs` are all. Against the first group the plane is
        [2, bins]: the sums with that group, and those within each.
        """

    @abstractmethod
    def step_forward(self, gates: Tensor, cell: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The next hidden state and cell, contiguous.

        `gates` and `cell` have one dtype, which is that of the results. `weight` has their
        `accumulation_dtype`. No size is 0.
        """

    @abstractmethod
    def step_backward(
        self,
        gates: Tensor,
        cell: Tensor,
        weight: Tensor,
        hidden_gradient: Tensor,
        cell_gradient: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the first three, contiguous and each in its own tensor's dtype."""

    def layer_forward(self, layer: ConvLstmArgs, with_tape: bool) -> ConvLstmResults:
        # The layer has chosen its dtype, and autocast must not give the convolutions another.
        with torch.autocast(layer.input.device.type, enabled=False):
            return convlstm.forward(self.step_forward, layer, with_tape)

    def layer_backward(self, layer: ConvLstmArgs, *tape_and_upstream: Any) -> list[Tensor]:
        """Takes the arguments of `convlstm.backward`."""
        with torch.autocast(layer.input.device.type, enabled=False):
            return convlstm.backward(self.step_backward, layer, *tape_and_upstream)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def can_raise_on(x: Tensor) -> bool:
    """Whether Python may look at these values. Elsewhere a bad one gives NaN, and no error."""
    if torch.compiler.is_compiling() or under_function_transform():
        return False
    return x.is_cpu and type(x) is Tensor and not under_dispatch_mode()


def rows_of_set(features: Features, mask: Tensor | None, b: int) -> Features:
    """Those that count, in the source and the target of one set."""
    source, target, n = features[0][b], features[1][b], features[0].shape[1]
    return (source, target) if mask is None else (source[mask[b, :n]], target[mask[b, n:]])


def are_rows_enough(problem: Problem, mask: Tensor, n: int) -> Tensor:
    """For each set. The observation of an energy score is one row by shape."""
    source, target = mask[:, :n].sum(1), mask[:, n:].sum(1)
    least = 2 if problem.pairs == DISTINCT_PAIRS else 1
    is_enough = (source >= least) & (target >= min(least, mask.shape[1] - n))
    return is_enough & (source == target) if problem.pairs == RING_PAIRS else is_enough


def reject_values(problem: Problem, features: Features, operands: Operands) -> NoReturn:
    """Names the bad label, probability or mask that a back end on the CPU has found."""
    labels, probabilities, mask = operands[:3]
    if features[0].ndim == 3 and mask is not None:
        n = features[0].shape[1]
        b = int(are_rows_enough(problem, mask, n).int().argmin())
        needed = {DISTINCT_PAIRS: "at least 2 rows", RING_PAIRS: "equally many rows, at least 1,"}
        raise ValueError(
            f"the masks must leave {needed.get(problem.pairs, 'at least 1 row')} in each source "
            f"and target, but set {b} has {int(mask[b, :n].sum())} and {int(mask[b, n:].sum())}"
        )
    if labels is None or probabilities is None:
        i = [kernel.expects_probabilities for kernel in problem.kernels].index(True)
        raise ValueError(
            "with two layers, jmmd's default bandwidth takes the second for probabilities, but "
            f"{_worst_row(concatenate(features[2 * i : 2 * i + 2]))}. If these are "
            "logits, pass logits.softmax(dim=1). For a hidden layer, pass kernel_num=5 and "
            "fix_sigma=None"
        )
    classes = probabilities.shape[1]
    outside = (labels < 0) | (labels >= classes)
    if outside.any():
        raise ValueError(
            f"source_labels must lie in [0, {classes - 1}], since target_probs has {classes} "
            f"columns, but got {int(labels[outside][0])}"
        )
    raise ValueError(
        "target_probs must hold probabilities, each row all 0 or else non-negative and summing to "
        f"1, but {_worst_row(probabilities)}. If these are logits, pass logits.softmax(dim=1)"
    )


def _worst_row(probabilities: Tensor) -> str:
    rows = probabilities.detach().double()
    sums, least = rows.sum(1), rows.amin(1)
    row = int(((sums - 1).abs() * rows.any(1) + (least < 0)).argmax())
    return (
        f"row {row} sums to {float(sums[row]):.4g} and its least entry is {float(least[row]):.4g}"
    )
