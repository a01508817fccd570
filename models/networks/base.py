"""What every network offers, and running one on many windows."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from ..data.windows import Inputs, Windows, batches
from ..features.prototypes import Prototypes
from ..features.spectra import Spectra
from ..settings import Settings

WIDTH = 256


class Network(nn.Module):
    two_stage: ClassVar[bool] = False
    """Whether adaptation starts from the source-only network, and not from scratch."""
    takes_spectra: ClassVar[bool] = False
    """Whether its windows are sized by `Spectra`, and come with the shaft's speed."""

    def __init__(self, width: int = WIDTH, *, classes: int, **options: Any) -> None:
        super().__init__()
        self.options = {"classes": classes, **options}
        """The arguments that build this network again."""
        self.output = nn.Linear(width, classes)

    @staticmethod
    def inputs(windows: Windows, spectra: Spectra) -> Inputs:
        """All the windows, ready to take batches of."""
        return windows

    @staticmethod
    def prepare(samples: Tensor, speeds: Tensor | None, spectra: Spectra) -> Tensor:
        """The same for one batch, in operators that ONNX has."""
        return samples

    @classmethod
    def untrained(cls, source: Inputs, prototypes: Prototypes, settings: Settings) -> "Network":
        classes, channels, _ = prototypes.envelopes.shape
        return cls(channels=channels, classes=classes)

    def second_stage(self) -> "Network":
        raise NotImplementedError

    def classify(self, embedding: Tensor, *, drop: bool = False) -> Tensor:
        """Logits. Dropout is asked for, so that pseudo-labels can go without it in training."""
        logits: Tensor = self.output(dropout(embedding, 0.5, drop))
        return logits


@torch.no_grad()
def infer(network: Network, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The embeddings and the class probabilities of all the inputs, on the CPU."""
    was_training, device = network.training, next(network.parameters()).device
    network.eval()
    embeddings, probabilities = [], []
    for batch in batches(inputs):
        embedding = network(inputs[batch].to(device))
        embeddings.append(embedding.cpu())
        probabilities.append(network.classify(embedding).softmax(1).cpu())
    network.train(was_training)
    return torch.cat(embeddings), torch.cat(probabilities)
