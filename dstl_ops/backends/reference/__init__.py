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

    def sum_blocks(
        self, problem: Problem, plan: Plan, features: Features, operands: Operands, starts: Tensor
    ) -> Tensor:
        (spec,), stack = problem.kernels, torch.cat(list(features)).to(widest_dtype(starts.device))
        z, bandwidth, factor, typical = losses.scale_rows(stack, spec, operands.bandwidths, 0)
        rows, scales = (
            torch.arange(len(z), device=z.device),
            z.new_tensor(spec.scales)[:, None, None],
        )
        is_in_bin = ((starts[:-1] <= rows[:, None]) & (rows[:, None] < starts[1:])).to(z.dtype)
        sums = z.new_zeros(len(scales), len(starts) - 1, len(starts) - 1)
        for own in losses.row_blocks(len(z), len(scales) + z.shape[1])[plan.rank :: plan.ranks]:
            distances = losses.distances(spec, z[own, None], z[own.start :])
            terms, shift = (
                losses.FAMILIES[spec.family](x / (bandwidth * scales), spec)
                for x in (distances, typical)
            )
            sums += is_in_bin[own].T @ (terms - shift).triu(1) @ is_in_bin[own.start :]
        return sums * factor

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
