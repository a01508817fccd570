"""Choosing one sample rate for several recordings, and resampling to it."""

from collections.abc import Sequence
from fractions import Fraction
from statistics import median_high

import numpy as np
from numpy.typing import NDArray


def common_rate(source: Sequence[float | None], target: Sequence[float | None]) -> float | None:
    """The source's lowest rate, or the rate of most of the target if that is lower still.

    A few slow recordings in the target do not count. They would cut the band of all the others, and
    so change their diagnoses.
    """
    known = [rate for rate in target if rate]
    return min(filter(None, [*source, median_high(known) if known else None]), default=None)


def resample(signal: NDArray[np.float32], ratio: float) -> NDArray[np.float32]:
    """[channels, samples] at `ratio` times its sample rate."""
    from scipy.signal import resample_poly  # Slow to import, and seldom needed.

    up, down = Fraction(ratio).limit_denominator(2000).as_integer_ratio()
    result = np.asarray(resample_poly(signal, up, down, axis=1, padtype="mean"), np.float32)
    # The filter leaves ripple on a constant, which would hide a stuck sensor.
    stuck = np.ptp(signal, axis=1) == 0
    result[stuck] = signal[stuck, :1]
    return result
