"""Methods that train the features to fool a domain classifier."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

from ..networks import Network
from ..settings import Settings
from . import Method, Step
from .discrepancy import Lmmd


def reverse_gradient(features: Tensor, weight: float) -> Tensor:
    """The features themselves, but their gradient is multiplied by −weight."""
    fixed = features.detach()
    return fixed - weight * (features - fixed)


def _adversarial_batch(step: Step) -> tuple[Tensor, Tensor]:
    """Both domains' features behind a gradient reversal, and which rows are the target's."""
    features = reverse_gradient(torch.cat([step.source, step.target]), step.weight)
    return features, torch.arange(len(features), device=features.device) >= len(step.source)


class Dann(Method):
    """Ganin and Lempitsky 2015, with the domain classifier of DSTLN's Table 1."""

    def __init__(self, network: Network, settings: Settings) -> None:
        super().__init__(network, settings)
        self.discriminator = nn.Sequential(
            *(nn.Linear(network.output.in_features, 1024), nn.ReLU(), nn.Dropout(0.5)),
            *(nn.Linear(1024, 512), nn.ReLU(), nn.Dropout(0.5)),
            nn.Linear(512, 2),
        )

    def judge(self, features: Tensor, is_target: Tensor) -> tuple[Tensor, Tensor]:
        """The domain classifier's loss, and the rows that it takes for the target's."""
        logits = self.discriminator(features)
        loss = binary_cross_entropy_with_logits(logits, one_hot(is_target.long(), 2).to(logits))
        return loss, logits[:, 1] > logits[:, 0]

    def forward(self, step: Step) -> Tensor:
        return self.judge(*_adversarial_batch(step))[0]


class Daan(Dann):
    """Yu et al. 2019: a domain classifier for each class beside the global one.

    Their balance is ω = d_global / (d_global + d_local), where each d = 2 (1 − 2 error) is a
    running estimate of the A-distance.
    """

    HIDDEN = 64
    distances: Tensor

    def __init__(self, network: Network, settings: Settings) -> None:
        super().__init__(network, settings)
        classes, width = network.output.weight.shape
        self.hidden = nn.Linear(width, classes * self.HIDDEN, bias=False)
        self.hidden_bias = nn.Parameter(torch.zeros(classes, self.HIDDEN))
        self.outputs = nn.Conv1d(classes, classes, self.HIDDEN, groups=classes)
        self.register_buffer("distances", torch.ones(2))

    def forward(self, step: Step) -> Tensor:
        features, is_target = _adversarial_batch(step)
        global_loss, global_guess = self.judge(features, is_target)
        # Class c's classifier takes p_c · features, and its first layer is linear in that.
        probs = torch.cat([step.source_probs, step.target_probs]).detach()
        hidden = self.hidden(features).unflatten(1, (-1, self.HIDDEN)) * probs[..., None]
        logits = self.outputs(torch.relu(hidden + self.hidden_bias))[..., 0]
        truth = is_target[:, None].expand_as(logits)
        local_loss = binary_cross_entropy_with_logits(logits, truth.to(logits))

        global_error = (global_guess != is_target).float().mean()
        local_error = (((logits > 0) != truth) * probs).sum() / len(probs)
        errors = torch.stack([global_error, local_error])
        self.distances.lerp_((2 * (1 - 2 * errors)).clamp_min(1e-3), 0.05)
        omega = self.distances[0] / self.distances.sum()
        loss: Tensor = (1 - omega) * global_loss + omega * local_loss
        return loss


class Dstln(Method):
    """DSTLN's equation 18: the domain classifier and LMMD together."""

    def __init__(self, network: Network, settings: Settings) -> None:
        super().__init__(network, settings)
        self.dann, self.lmmd = Dann(network, settings), Lmmd(network, settings)

    def forward(self, step: Step) -> Tensor:
        return self.dann.forward(step) + self.lmmd.forward(step)
