"""What the checks of a diagnosis conclude. None of them needs a label."""

from typing import NamedTuple

import torch
from torch import Tensor


class Judgement(NamedTuple):
    reasons: list[str]
    """Why not to rely on the diagnosis. It is sure if there is none."""
    belief: Tensor
    """[classes]: how likely the checks find each class, whatever the network says."""
    distance: float | None = None


def evenly_over(classes: Tensor) -> Tensor:
    """A belief that favours none of the classes that this mask marks, or none at all."""
    weights = classes.float() if classes.any() else torch.ones(len(classes))
    return weights / weights.sum()
