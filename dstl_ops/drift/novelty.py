"""How far rows lie from a reference: minus the log of their sum of a narrow Gaussian over it.

MMD sees a minority of new rows badly, and this sees them as well as nearest neighbours do.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._ops.resampling.permutations import Floats, Integers
from .tables import Encoder

BANDWIDTH = 1 / 64  # of the median squared distance
SAMPLED_ROWS, CENTRED_ON = 128, 16  # rows, for the bandwidth and for a centre
FARTHEST = 1e12  # in bandwidths, which keeps squares inside float32's range
# A CPU's tile stays in its cache. A GPU's is as large as saves it launches.
CPU_TILE, GPU_TILE = (256, 1024), (2048, 16384)
# A batch's scores take about so many products at most, unless that leaves too few of the
# reference's rows. Beside its width, a pair costs as much as so many products.
MOST_PRODUCTS, LEAST_SCORED_AGAINST, PAIR_OVERHEAD = 3e10, 4096, 100


class Neighbourhood(NamedTuple):
    centre: Tensor
    unit: float

    @classmethod
    def of(cls, encode: Encoder, fitted_on: Integers) -> "Neighbourhood":
        """The rows must be in random order."""
        drawn = encode(np.sort(fitted_on[:SAMPLED_ROWS]))
        distances = torch.pdist(drawn.cpu().double()).numpy()
        distances = distances[distances > 0]
        middle = (len(distances) - 1) // 2
        unit = np.partition(distances, middle)[middle] * BANDWIDTH**0.5 if len(distances) else 1
        return cls(drawn[:: len(drawn) // CENTRED_ON + 1].median(0).values, float(unit))

    def _scaled(self, rows: Tensor) -> Tensor:
        return (rows - self.centre).div_(self.unit).clamp_(-FARTHEST, FARTHEST)

    def scores(self, rows: Tensor, encode: Encoder, against: Integers) -> tuple[Floats, Floats]:
        """And the rows' squared norms, in proportion to which the scores are rounded."""
        height, width = CPU_TILE if rows.is_cpu else GPU_TILE
        width *= max(1, height // len(rows))
        x = self._scaled(rows)
        with torch.autocast(x.device.type, enabled=False):
            parts = [torch.linalg.vecdot(x, x)]
            for first in range(0, len(against), width):
                points = self._scaled(encode(against[first : first + width]))
                norms = torch.linalg.vector_norm(points, dim=1).square_()
                for some in x.split(height):
                    parts.append(_log_sum_exp(torch.addmm(norms, some, points.T, beta=-1, alpha=2)))
        found = torch.cat(parts).cpu().double().numpy().reshape(-1, len(rows))
        return found[0] - np.logaddexp.reduce(found[1:]), found[0]

    def scores_against_reference(self, rows: Tensor, encode: Encoder, shuffled: Integers) -> Floats:
        """For a large batch, a random part of the reference stands for all of it."""
        affordable = int(MOST_PRODUCTS / len(rows) / (rows.shape[1] + PAIR_OVERHEAD))
        count = max(affordable, LEAST_SCORED_AGAINST)
        against = np.arange(len(shuffled)) if count >= len(shuffled) else np.sort(shuffled[:count])
        return self.scores(rows, encode, against)[0] - math.log(len(shuffled) / len(against))

    def tail_ranks(self, rows: Tensor, encode: Encoder, against: Integers) -> Floats:
        """Savage's scores, which weigh the highest ranks most, and have a mean of about 1.

        Scores within rounding are tied, or a batch's rows could all rank above their equals.
        """
        scores, norms = self.scores(rows, encode, against)
        below = np.searchsorted(np.sort(scores), scores - 1e-4 * (1 + norms))
        return np.asarray(-np.log1p(-below / len(scores)))


def _log_sum_exp(exponents: Tensor) -> Tensor:
    if not exponents.is_cpu:
        return exponents.logsumexp(1)
    # Terms that would underflow add nothing, and take a CPU many times as long.
    peak = exponents.amax(1, keepdim=True)
    return exponents.sub_(peak).clamp_(min=-80).exp_().sum(1).log_().add_(peak[:, 0])
