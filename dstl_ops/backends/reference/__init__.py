"""The ops in plain PyTorch: the specification that the kernels are held to.

It runs on any device, and has derivatives of every order.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..interface import Backend, Features, Operands, Plan, Problem, widest_dtype
from ..torch_compat import autograd_in_operator
from . import convlstm, losses


class ReferenceBackend(Backend):
    """Eager calls go to the reference directly. This serves compiled and exported graphs."""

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
            return [losses.discrepancy(problem, features, operands)]

        features, one = [x.to(results[0].dtype) for x in features], torch.ones_like(results[0])
        found = _differentiate(loss, features, [one]) if len(results) > 1 else loss(*features)
        for result, value in zip(results, found, strict=True):
            result.copy_(value)

    def sum_columns(
        self, problem: Problem, plan: Plan, features: Features, operands: Operands, members: Tensor
    ) -> Tensor:
        features = [x.to(widest_dtype(x.device)) for x in features]
        kernel, members = losses.joint_kernel(problem, features, operands), members.to(features[0])
        shift, sums = kernel(slice(0, 1), slice(1, 2)), members.new_zeros(2, members.shape[1])
        for rows in losses.row_blocks(features)[plan.rank :: plan.ranks]:
            block = kernel((rows, None), slice(None)) - shift
            block.diagonal(rows.start).zero_()
            sums[0] += (members[rows] * (block @ members)).sum(0)
            sums[1] += block.sum(1) @ members[rows]
        return sums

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
