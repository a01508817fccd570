"""What a back end is given, and what it must do. csrc/common/problem.h has the C++ side."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from . import convlstm
from .constants import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from .convlstm import ConvLstmArgs, ConvLstmResults

DTYPE_CODES = {
    torch.float32: FLOAT32,
    torch.float64: FLOAT64,
    torch.float16: FLOAT16,
    torch.bfloat16: BFLOAT16,
}

# Source and target of the first layer, then of the second, and so on. Each is [rows, width].
Features = Sequence[Tensor]
# LMMD's source labels and target probabilities. The other losses have none.
Classes = tuple[Tensor, ...]


class Kernel(NamedTuple):
    """One layer's kernel: Σ weight · f(distance / (scale · bandwidth)), f being the family's."""

    family: int
    scales: tuple[float, ...]
    weights: tuple[float, ...]
    bandwidth: float  # 0 for the mean squared distance between two different rows
    live: bool  # whether gradient flows through that mean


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


class UnavailableError(Exception):
    """Raised by a back end that cannot run here. The message says why, and how to fix it."""


class Backend(ABC):
    # Whether it can sum all pairs of a small batch by DIFFERENCES. Any can sum the ring so.
    has_all_differences = False
    # So many multiplications in float64 take less time than launching a retry that does nothing.
    cheap_float64_products = 0.0

    @abstractmethod
    def describe(self) -> str:
        """A few words for `python -m dstl_ops`."""

    @abstractmethod
    def discrepancy(
        self,
        problem: Problem,
        plan: Plan,
        features: Features,
        classes: Classes,
        results: list[Tensor],
    ) -> None:
        """Fills `results`: the loss and then, if wanted, the gradient of each of `features`.

        All tensors are contiguous. Results have the `accumulation_dtype` of the features.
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
        return convlstm.forward(self.step_forward, layer, with_tape)

    def layer_backward(self, layer: ConvLstmArgs, *tape_and_upstream: Any) -> list[Tensor]:
        """Takes the arguments of `convlstm.backward`."""
        return convlstm.backward(self.step_backward, layer, *tape_and_upstream)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def reject_classes(labels: Tensor, probabilities: Tensor) -> NoReturn:
    """Names the bad label or probability that a back end on the CPU has found."""
    classes = probabilities.shape[1]
    outside = (labels < 0) | (labels >= classes)
    if outside.any():
        raise ValueError(
            f"source_labels must lie in [0, {classes - 1}], since target_probs has {classes} "
            f"columns, but got {int(labels[outside][0])}"
        )
    sums, least = probabilities.double().sum(1), probabilities.amin(1)
    row = int(((sums - 1).abs() + (least < 0)).argmax())
    raise ValueError(
        "target_probs must hold probabilities, each row non-negative and summing to 1, but row "
        f"{row} sums to {float(sums[row]):.4g} and its least entry is {float(least[row]):.4g}. "
        "If these are logits, pass logits.softmax(dim=1)"
    )
