"""How far rows lie from a reference: minus the log of their sum of a narrow Gaussian over it.

MMD sees a minority of new rows badly, and this sees them as well as nearest neighbours do.
"""

from typing import NamedTuple

import torch
from torch import Tensor

BANDWIDTH = 1 / 64  # of the median squared distance
SAMPLED_ROWS = 256
FARTHEST = 1e12  # in bandwidths, which keeps squares inside float32's range
# A CPU's tile stays in its cache. A GPU's is as large as saves it launches.
CPU_TILE_PAIRS, GPU_TILE_PAIRS = 1 << 18, 1 << 25


class Neighbourhood(NamedTuple):
    centre: Tensor
    unit: Tensor
    points: Tensor  # centred, and in that unit
    norms: Tensor

    @classmethod
    def around(cls, rows: Tensor) -> "Neighbourhood":
        """The rows must be in random order, and are overwritten."""
        drawn = rows[:SAMPLED_ROWS]
        distances = torch.pdist(drawn.cpu().double())
        unit = (distances[distances > 0].median() * BANDWIDTH**0.5).nan_to_num(1.0).to(rows)
        centre = drawn.median(0).values
        points = rows.sub_(centre).div_(unit).clamp_(-FARTHEST, FARTHEST)
        return cls(centre, unit, points, torch.linalg.vector_norm(points, dim=1).square())

    def moved_to(self, rows: Tensor) -> "Neighbourhood":
        """The same kernel, around other rows."""
        points = self._scaled(rows)
        return self._replace(points=points, norms=points.square().sum(1))

    def _scaled(self, rows: Tensor) -> Tensor:
        return ((rows - self.centre) / self.unit).clamp(-FARTHEST, FARTHEST)

    def scores(self, rows: Tensor) -> Tensor:
        """In float64 on the CPU."""
        pairs = CPU_TILE_PAIRS if rows.is_cpu else GPU_TILE_PAIRS
        x, step = self._scaled(rows), max(256, pairs // len(rows))
        total = x.new_full((len(x),), -torch.inf)
        with torch.autocast(x.device.type, enabled=False):
            for points, norms in zip(self.points.split(step), self.norms.split(step), strict=True):
                exponents = torch.addmm(norms, x, points.T, beta=-1, alpha=2)
                peak = exponents.amax(1, keepdim=True)
                # Terms that would underflow add nothing, and take many times as long.
                sums = exponents.sub_(peak).clamp_(min=-80).exp_().sum(1)
                total = torch.logaddexp(total, peak[:, 0] + sums.log())
        return (x.square().sum(1) - total).cpu().double()

    def tail_ranks(self, rows: Tensor, scores: Tensor) -> Tensor:
        """Savage's scores, which weigh the highest ranks most.

        Scores within rounding are tied, or a batch's rows could all rank above their equals.
        """
        rounding = 1e-4 * (1 + self._scaled(rows).square().sum(1).cpu().double())
        below = torch.searchsorted(scores.sort().values, scores - rounding)
        return -torch.log1p(-below.double() / len(scores))
