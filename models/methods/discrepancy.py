"""Methods that minimise a distance between the source's and the target's features."""

from torch import Tensor

import dstl_ops

from . import Method, Step


class MkMmd(Method):
    """Long et al. 2015: the distance between the domains' mean embeddings."""

    def forward(self, step: Step) -> Tensor:
        return step.weight * dstl_ops.mk_mmd(step.source, step.target, detach_bandwidth=False)


class Jmmd(Method):
    """Long et al. 2017: the same for the joint distribution of features and predictions."""

    def forward(self, step: Step) -> Tensor:
        source, target = [step.source, step.source_probs], [step.target, step.target_probs]
        return step.weight * dstl_ops.jmmd(source, target, detach_bandwidth=False)


class Coral(Method):
    """Sun and Saenko 2016: the distance between the domains' covariances."""

    def forward(self, step: Step) -> Tensor:
        return step.weight * dstl_ops.coral(step.source, step.target)


class Lmmd(Method):
    """Zhu et al. 2021: MK-MMD class by class, with the target's pseudo-labels."""

    def forward(self, step: Step) -> Tensor:
        return step.weight * dstl_ops.lmmd(
            step.source,
            step.target,
            step.source_labels,
            step.target_probs.detach(),
            classes="all" if self.settings.lmmd_classes == "all" else "shared",
            detach_bandwidth=False,
        )


class Commda(Method):
    """CoMMDA's Cor-MMD: α · CORAL + β · MK-MMD."""

    def forward(self, step: Step) -> Tensor:
        alpha, beta = self.settings.alpha, self.settings.beta
        return step.weight * dstl_ops.cor_mmd(
            step.source, step.target, alpha=alpha, beta=beta, detach_bandwidth=False
        )
