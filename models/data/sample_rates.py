"""Choosing one sample rate for several recordings, and resampling to it."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray


def common_rate(source: Sequence[float | None], target: Sequence[float | None]) -> float | None:
    """The lowest of the known rates, since every recording covers its band."""
    return min(filter(None, [*source, *target]), default=None)


def resample(signal: NDArray[np.float32], ratio: float) -> NDArray[np.float32]:
    """[channels, samples] at `ratio` times its sample rate."""
    from scipy.signal import resample_poly  # Slow to import, and seldom needed.

    up, down = Fraction(ratio).limit_denominator(2000).as_integer_ratio()
    result = np.asarray(resample_poly(signal, up, down, axis=1, padtype="mean"), np.float32)
    # The filter leaves ripple on a constant, which would hide a stuck sensor.
    stuck = np.ptp(signal, axis=1) == 0
    result[stuck] = signal[stuck, :1]
    return result
