"""The part of a permutation test that runs on the samples' device."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backends import constants
from ...backends.interface import Backend, Features, Operands, Plan, accumulation_dtype
from ...backends.reference.labellings import Labellings
from ...backends.selection import select_host
from ...backends.torch_compat import concatenate
from ..operands import stack_bandwidths
from ..plan import find_medians
from ..problem import Setting
from .permutations import Bins, Floats, QuadraticForm, rounding_bounds

# A long pass is cut into steps of about this many multiplications, between which Python runs.
STEP_PRODUCTS = 4e11


def count_steps(features: Features) -> int:
    rows = features[0].shape[0] + features[1].shape[0]
    return 1 + int(rows**2 * (features[0].shape[1] + 100) / STEP_PRODUCTS)


class KernelSums:
    """The sums of K between bins, for several kernels. Only reading them waits for the device.

    Each setting takes a pass, which sums each of its scales. `mixture` is [kernels, all those
    scales], and says what each kernel takes of each.
    """

    def __init__(
        self,
        backend: Backend,
        settings: Sequence[Setting],
        mixture: Floats,
        features: Features,
        bins: Bins,
        after_step: Callable[[], None] | None = None,
    ) -> None:
        self.bins, self.tested, self.device = bins, bins.without_gaps(), features[0].device
        self.epsilon = torch.finfo(accumulation_dtype(features[0].dtype)).eps
        layout = self._on_device(np.concatenate([[0], bins.sizes.cumsum(), bins.order]))
        starts, order = layout.split([len(bins.sizes) + 1, len(bins.order)])
        rows = concatenate(features).index_select(0, order).tensor_split(2)
        precision = constants.FLOAT64 if rows[0].dtype is torch.float64 else constants.FLOAT32
        parts: list[Tensor] = []
        steps = count_steps(features)
        for problem, given in settings:
            fixed = [x if x is None else x.detach() for x in given]
            operands = Operands(bandwidths=stack_bandwidths(fixed, self.device) if fixed else None)
            # The median's draw must not depend on which sample comes first.
            problem, operands = find_medians(backend, problem, sorted(features, key=len), operands)
            for step in range(steps):
                plan = Plan(constants.TILES, precision, rank=step, ranks=steps)
                part = backend.sum_blocks(problem, plan, rows, operands, starts)
                parts += [part if step == 0 else parts.pop().add_(part)]
                if steps > 1:
                    part[0, 0, 0].item()  # or Ctrl-C and the progress would run ahead of a GPU
                if after_step:
                    after_step()
        by_scale = parts[0] if len(parts) == 1 else torch.cat(parts)
        self.on_device = torch.mm(self._on_device(mixture), by_scale.flatten(1))

    def _on_device(self, array: Any) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    @cached_property
    def sums(self) -> Floats:
        """[kernels, bins, bins]."""
        return self.on_device.cpu().numpy().reshape(-1, *self.bins.sizes.shape * 2)

    @cached_property
    def totals(self) -> Floats:
        return np.asarray(np.einsum("kab->k", self.sums))

    def of_tested(self) -> Floats:
        count = len(self.tested.sizes)
        return self.sums[:, :count, :count]

    def statistics(self, labellings: Labellings, linear: Floats) -> tuple[Floats, Floats]:
        """Each kernel's MMD² without the gaps, and the products of `linear` with the marks.

        Both have a column for each labelling.
        """
        sums, form = self.of_tested(), QuadraticForm.of(*self.tested.rows())
        totals = np.einsum("kab->k", sums) if self.bins.gaps else self.totals
        found = select_host(self.device).sum_labellings(labellings, sums, form.centre, linear)
        quadratic, linear_forms = found[: len(sums)], found[len(sums) :]
        return form.factor * quadratic + form.of_total * totals[:, None], linear_forms

    def statistic_of_all_rows(self) -> float:
        """Of the first kernel and the real labelling, with the gaps."""
        form = QuadraticForm.of(*self.bins.rows())
        marks = self.bins.is_source - form.centre
        product = np.einsum("ab,b->a", self.sums[0], marks) @ marks
        return float(form.factor * product + form.of_total * self.totals[0])

    def rounding_bounds(self) -> Floats:
        return rounding_bounds(self.of_tested(), self.tested, self.epsilon)

    def require_finite(self) -> None:
        if not np.isfinite(self.totals).all():
            raise ValueError(
                "the test has no result: the bandwidth is not above 0, or the kernel overflows"
            )
