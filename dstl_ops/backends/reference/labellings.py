"""The permutation test's labellings of bins, and the forms in them that are its statistics."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..constants import MOST_MOVING_BINS

Floats = NDArray[np.float64]


class Labellings(NamedTuple):
    """The first bins move. In each labelling the source gets those of them with the least keys."""

    keys: NDArray[np.uint32]  # [labellings, moving bins]
    is_source: NDArray[np.bool_]  # the real labelling, which says how many, and holds for the rest

    def marks(self) -> NDArray[np.bool_]:
        """[labellings, bins], true for the source's."""
        (count, moving), marks = self.keys.shape, self.is_source[None]
        # Each key ends in its bin's number, so that no two are equal.
        keys = self.keys & np.uint32(2**32 - MOST_MOVING_BINS) | np.arange(moving, dtype=np.uint32)
        marks = marks.repeat(count, 0)
        marks[:, :moving] = keys < np.sort(keys)[:, np.count_nonzero(marks[0, :moving]), None]
        return marks


def sum_labellings(labellings: Labellings, sums: Floats, centre: float, linear: Floats) -> Floats:
    """For each labelling's marks m: (m − centre)ᵀ S (m − centre), and then l · m.

    `sums` holds the upper triangles S as [kernels, bins, bins], and `linear` the rows l. The result
    is [kernels + rows, labellings]. Torch multiplies, since NumPy would start threads of its own.
    """
    marks = torch.from_numpy(labellings.marks()).double().T
    quadratic = (torch.from_numpy(sums) @ (marks - centre)).mul_(marks - centre).sum(1)
    return torch.cat([quadratic, torch.from_numpy(linear) @ marks]).numpy()
