"""The ops in plain PyTorch: the specification that the kernels are held to.

It runs on any device, and has derivatives of every order.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..constants import ALL_PAIRS
from ..interface import Backend, Features, Groups, Operands, Plan, Problem
from ..torch_compat import autograd_in_operator
from . import convlstm, labellings, losses, sets


def discrepancy(problem: Problem, features: Features, operands: Operands) -> Tensor:
    function = sets.discrepancy if features[0].ndim == 3 else losses.discrepancy
    return function(problem, features, operands)


class ReferenceBackend(Backend):
    """Eager calls go to the reference directly. This serves compiled and exported graphs."""

    sum_labellings = staticmethod(labellings.sum_labellings)

    def describe(self) -> str:
        return "plain PyTorch, on any device"

    def discrepancy(
        self,
        problem: Problem,
        plan: Plan,
        features: Features,
        operands: Operands,
        results: list[Tensor],
    ) -> None:
        if plan.cancelled is not None:
            plan.cancelled.zero_()  # the reference works in float64 from the start
        if plan.is_retry:
            return

        def loss(*features: Tensor) -> list[Tensor]:
            return [discrepancy(problem, features, operands)]

        features, one = [x.to(results[0].dtype) for x in features], torch.ones_like(results[0])
        found = _differentiate(loss, features, [one]) if len(results) > 1 else loss(*features)
        for result, value in zip(results, found, strict=True):
            result.copy_(value)

    def sum_blocks(
        self,
        problem: Problem,
        plan: Plan,
        features: Features,
        operands: Operands,
        starts: Tensor,
        groups: Groups | None = None,
    ) -> Tensor:
        layer = losses.Layer(features, problem.kernels[0], operands.bandwidths, features[0].dtype)
        if groups:
            return _sum_groups(problem, layer, starts, groups)[None]
        rows = torch.arange(len(layer.z), device=starts.device)
        is_in_bin = ((starts[:-1] <= rows[:, None]) & (rows[:, None] < starts[1:])).double()
        shifts = [x for _, x in layer.terms(layer.between(rows[1:], rows[:-1]).mean())]
        sums = is_in_bin.new_zeros(len(shifts), len(starts) - 1, len(starts) - 1)
        for own in losses.row_blocks(len(rows), layer.choose_form())[plan.rank :: plan.ranks]:
            for u, (_, term) in enumerate(layer.terms(layer.from_diagonal(own))):
                sums[u] += is_in_bin[own].T @ (term - shifts[u]).triu_(1) @ is_in_bin[own.start :]
        return sums * layer.factor

    def step_forward(self, gates: Tensor, cell: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell = convlstm.step(gates, cell, weight)
        return hidden.contiguous(), cell.contiguous()

    def step_backward(
        self,
        gates: Tensor,
        cell: Tensor,
        weight: Tensor,
        hidden_gradient: Tensor,
        cell_gradient: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        upstream = (
            hidden_gradient,
            torch.zeros_like(cell) if cell_gradient is None else cell_gradient,
        )
        found = _differentiate(convlstm.step, (gates, cell, weight), upstream)
        return found[2], found[3], found[4]


def _sum_groups(problem: Problem, layer: losses.Layer, starts: Tensor, groups: Groups) -> Tensor:
    count, rows = len(starts) - 1, len(layer.z)
    group, is_matrix = torch.repeat_interleave(starts.diff()), groups.leading_rows == rows
    shift = layer.kernel(layer.between(0, 0)) * (layer.is_radial and problem.pairs == ALL_PAIRS)
    sums = layer.z.new_zeros(count if is_matrix else 2, count)
    for own in losses.row_blocks(rows, layer.choose_form()):
        terms = (layer.kernel(layer.from_diagonal(own)) - shift).triu_(1)
        by_group = terms.new_zeros(len(terms), count).index_add_(1, group[own.start :], terms)
        if is_matrix:
            sums.index_add_(0, group[own], by_group)
        else:
            sums[0] += by_group[group[own] == 0].sum(0)
            sums[1].index_add_(0, group[own], by_group.gather(1, group[own, None])[:, 0])
    return sums


def _differentiate(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], upstream: Sequence[Tensor]
) -> list[Tensor]:
    """Outputs and then gradients, even in an operator's body, which runs below autograd."""
    with autograd_in_operator(), torch.enable_grad():
        leaves = [
            x.detach().clone().requires_grad_() for x in inputs
        ]  # copies are never inference tensors
        outputs = function(*leaves)
        gradients = torch.autograd.grad(outputs, leaves, upstream)
    return [x.detach().contiguous() for x in (*outputs, *gradients)]


REFERENCE = ReferenceBackend()
