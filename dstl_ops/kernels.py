"""The kernels that the MMDs and `mmd_test` take as `kernel=`.

With D = ‖x − y‖², b the bandwidth, s the `scales` and β the `weights`, which are otherwise all 1:

    Gaussian            Σ β exp(−D / bs)
    Laplace             Σ β exp(−√(D / bs))
    RationalQuadratic   Σ β (1 + D / αbs)^−α
    Energy              −√D
    Polynomial          (γ x·y + c)^degree

A bandwidth is a squared distance: "mean" or "median" for that of D over all pairs of different rows
of both batches, or a number, or a 0-d tensor. Only a tensor gets a gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from ._ops import checks
from ._ops.problem import KernelChoice, bank
from .backends import constants
from .backends.interface import Kernel

__all__ = ["Energy", "Gaussian", "Laplace", "Polynomial", "RationalQuadratic"]

MAX_DEGREE = 64


@dataclass(frozen=True)
class _Bank(KernelChoice):
    """One function at several bandwidths."""

    bandwidth: Literal["mean", "median"] | float | Tensor = "mean"
    scales: Sequence[float] = (1.0,)
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("scales", "weights"):  # a copy, so that later changes cannot reach a cache
            if isinstance(value := getattr(self, name), Tensor):
                object.__setattr__(self, name, tuple(value.tolist()))


@dataclass(frozen=True)
class Gaussian(_Bank):
    """Σ β exp(−D / bs). For a Gaussian of width σ, or exp(−γD), the bandwidth is 2σ² = 1/γ."""

    def describe(self, width: int) -> Kernel:
        return bank(constants.GAUSSIAN, self.bandwidth, self.scales, self.weights)


@dataclass(frozen=True)
class Laplace(_Bank):
    """Σ β exp(−√(D / bs)), on the Euclidean distance."""

    def describe(self, width: int) -> Kernel:
        return bank(constants.LAPLACE, self.bandwidth, self.scales, self.weights)


@dataclass(frozen=True)
class RationalQuadratic(_Bank):
    """Σ β (1 + D / αbs)^−α. With α = 1 this is WAE's inverse multiquadric."""

    alpha: float = 1.0

    def describe(self, width: int) -> Kernel:
        power = checks.positive("alpha", self.alpha)
        return bank(constants.RATIONAL_QUADRATIC, self.bandwidth, self.scales, self.weights, power)


@dataclass(frozen=True)
class Energy(KernelChoice):
    """−√D, whose MMD² is the energy distance."""

    def describe(self, width: int) -> Kernel:
        return Kernel(constants.ENERGY, (1.0,), (1.0,), constants.MEAN_BANDWIDTH)


@dataclass(frozen=True)
class Polynomial(KernelChoice):
    """(gamma · x·y + coef0)^degree. Without `gamma` it is 1 / features, as in KID."""

    degree: int = 3
    gamma: float | None = None
    coef0: float = 1.0

    def describe(self, width: int) -> Kernel:
        bandwidth = float(width) if self.gamma is None else 1 / checks.positive("gamma", self.gamma)
        degree = float(checks.count("degree", self.degree, MAX_DEGREE))
        offset = checks.finite("coef0", self.coef0)
        return Kernel(constants.POLYNOMIAL, (1.0,), (1.0,), bandwidth, False, degree, offset)
