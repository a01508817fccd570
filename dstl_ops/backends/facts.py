"""What the two-sample test wants to know of its samples, in plain PyTorch.

A sample's facts come in bands of its columns. Each band has these, one after another:

- its *extent*, the largest offset from the source's first row. It is not finite if a value is not;
- SAMPLED_STEPS *steps*, the largest offsets between evenly spaced rows;
- for each two neighbours among the first NEIGHBOUR_ROWS rows, the product of those centred rows;
- for each column the sum of its parts of those products, and then that of their squares.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .constants import NEIGHBOUR_ROWS, SAMPLED_STEPS

SHARED_FACTS = SAMPLED_STEPS + NEIGHBOUR_ROWS  # before those of the columns


def empty_facts(source: Tensor, band: int) -> Tensor:
    dtype = torch.promote_types(source.dtype, torch.float32)
    return source.new_empty(2, -(-source.shape[1] // band), SHARED_FACTS + 2 * band, dtype=dtype)


def find_facts(samples: Sequence[Tensor]) -> Tensor:
    facts = empty_facts(samples[0], samples[0].shape[1]).zero_()
    origin = samples[0][0].to(facts.dtype)
    for (own,), given in zip(facts, samples, strict=True):
        x = given.to(facts.dtype)
        own[0] = torch.maximum(x.amax(0) - origin, origin - x.amin(0)).max()
        sampled = torch.arange(SAMPLED_STEPS + 1, device=x.device) * (len(x) - 1) // SAMPLED_STEPS
        own[1 : 1 + SAMPLED_STEPS] = x[sampled].diff(dim=0).abs().amax(1)
        z = x[:NEIGHBOUR_ROWS] - x[0]  # so that a constant column gives exactly 0
        z -= z.mean(0)
        products = z[:-1] * z[1:]
        own[1 + SAMPLED_STEPS : SAMPLED_STEPS + len(z)] = products.sum(1)
        own[SHARED_FACTS:] = torch.cat([products.sum(0), products.square().sum(0)])
    return facts
