"""The adaptation methods. Each is the loss that it adds to the source's cross-entropy.
A new one is a subclass of `Method` and a row of `settings.METHODS`.

Every kernel loss keeps its bandwidth in the graph. Detached, as published, it rewards shrinking
all features, which can collapse a network.
"""

from pkgutil import resolve_name
from typing import NamedTuple

from torch import Tensor, nn

from ..networks import Network
from ..settings import METHODS, Settings


class Step(NamedTuple):
    """What a method sees of one training step. The logits are taken without dropout."""

    source: Tensor
    target: Tensor
    source_labels: Tensor
    source_logits: Tensor
    target_logits: Tensor
    guesses: Tensor
    """The pseudo-label of each target row's whole recording, with −1 for none."""
    weight: float
    """DSTLN's λ and μ, which rise from 0 as training goes on."""

    @property
    def source_probs(self) -> Tensor:
        return self.source_logits.softmax(1)

    @property
    def target_probs(self) -> Tensor:
        return self.target_logits.softmax(1)


class Method(nn.Module):
    def __init__(self, network: Network, settings: Settings) -> None:
        super().__init__()
        self.settings = settings


def create_method(network: Network, settings: Settings) -> Method | None:
    """The method that the settings name, or None for source-only."""
    name = METHODS[settings.method].class_name
    return resolve_name(f"{__name__}.{name}")(network, settings) if name else None
