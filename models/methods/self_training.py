"""Methods that train the network's predictions on the target."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

import dstl_ops

from ..features.constants import Constants
from . import Method, Step


class Bnm(Method):
    """Cui et al. 2020: a large nuclear norm makes the target's predictions sure and varied."""

    def forward(self, step: Step) -> Tensor:
        singular_values: Tensor = torch.linalg.svdvals(step.target_probs)
        return -step.weight * singular_values.sum() / len(step.target)


class Orders(Method):
    """LMMD and cross-entropy on the classes that whole recordings were matched to.

    The network's own guesses would feed on themselves, and a loss between whole domains would
    press the source's class proportions on the target.
    """

    def forward(self, step: Step) -> Tensor:
        known = step.guesses >= 0
        if not known.any():
            return step.target.new_zeros(())
        target, logits, guesses = (
            x[known] for x in (step.target, step.target_logits, step.guesses)
        )
        probs = one_hot(guesses, logits.shape[1]).to(target)
        alignment = dstl_ops.lmmd(
            step.source, target, step.source_labels, probs, detach_bandwidth=False
        )
        return step.weight * (Constants.lmmd_weight * alignment + cross_entropy(logits, guesses))
