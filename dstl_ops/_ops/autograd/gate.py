"""The gate step. It saves its inputs, from which the backward kernel recomputes the rest."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends.interface import Backend, accumulation_dtype
from ...backends.reference import REFERENCE
from ...backends.reference import convlstm as reference
from ...backends.selection import select
from ...backends.torch_compat import bare_apply
from .routing import (
    Gradients,
    choose_backend,
    define_operator,
    needs_gradient,
    needs_operator,
    needs_reference_backward,
    reference_backward,
    saveable,
)


def _promoted(gates: Tensor, cell: Tensor, weight: Tensor, *upstream: Any) -> tuple[Any, ...]:
    """In the dtypes that a back end takes.

    The operators need this too. A recorded program holds only the casts that its example needed,
    and under autocast its gates can come in another dtype than its cell.
    """
    dtype = gates.dtype
    if cell.dtype is not dtype:
        dtype = torch.promote_types(dtype, cell.dtype)
        gates, cell = gates.to(dtype), cell.to(dtype)
    if weight.dtype is not accumulation_dtype(dtype):
        weight = weight.to(accumulation_dtype(dtype))
    return gates, cell, weight, *[x if x is None else x.to(dtype) for x in upstream]


def step(*inputs: Tensor) -> tuple[Tensor, Tensor]:
    """From the gates, the cell and the attention's weight to the hidden state and the next cell."""
    inputs = _promoted(*inputs)
    backend = choose_backend(inputs) if inputs[0].shape[0] != 0 else REFERENCE
    if backend is None:
        hidden, cell = torch.ops.dstl_ops.step_forward.default(*inputs)
    elif backend is REFERENCE:
        hidden, cell = reference.step(*inputs)
    elif needs_gradient(inputs):
        hidden, cell = _apply(backend, *inputs)
    else:
        hidden, cell = backend.step_forward(*inputs)
    return hidden, cell


def _setup(ctx: Any, inputs: Sequence[Tensor], output: Any) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*saveable(inputs))


def _backward(
    ctx: Any, hidden: Tensor | None, cell: Tensor | None, backend: Backend | None = None
) -> Gradients:
    """Takes the gradients of both outputs. Without a back end it calls the operator."""
    inputs, given = ctx.saved_tensors, [x for x in (hidden, cell) if x is not None]
    if not given:
        return (None,) * len(inputs)
    if needs_reference_backward(given):
        return reference_backward(lambda *x: reference.step(*_promoted(*x)), inputs, (hidden, cell))
    gates, previous_cell, weight = inputs
    hidden = torch.zeros_like(given[0]) if hidden is None else hidden
    if backend is None or needs_operator(given):
        return tuple(torch.ops.dstl_ops.step_backward.default(*inputs, hidden, cell))
    return backend.step_backward(gates, previous_cell, weight, hidden, cell)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.backend = backend
        _setup(ctx, inputs, None)
        return backend.step_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, hidden: Tensor | None, cell: Tensor | None) -> Gradients:
        return None, *_backward(ctx, hidden, cell, ctx.backend)


_apply = bare_apply(_Step)

_INPUTS = "Tensor gates, Tensor cell, Tensor weight"
define_operator(
    f"step_forward({_INPUTS}) -> (Tensor, Tensor)",
    lambda *arguments: select(arguments[0].device).step_forward(*_promoted(*arguments)),
    lambda *arguments: tuple(
        _promoted(*arguments)[1].new_empty(arguments[1].shape) for _ in range(2)
    ),
)
define_operator(
    f"step_backward({_INPUTS}, Tensor hidden_gradient, Tensor? cell_gradient)"
    " -> (Tensor, Tensor, Tensor)",
    lambda *arguments: select(arguments[0].device).step_backward(*_promoted(*arguments)),
    lambda *arguments: tuple(x.new_empty(x.shape) for x in _promoted(*arguments[:3])),
)
torch.library.register_autograd("dstl_ops::step_forward", _backward, setup_context=_setup)
