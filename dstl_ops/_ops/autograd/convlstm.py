"""The SA-ConvLSTM layer. Forward saves each step's gates and cell, the tape, for backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends.convlstm import ConvLstmArgs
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
    operator_needs_gradient,
    reference_backward,
    saveable,
)

# Autograd and the operators take the arguments one by one: the tensors, and then the stride.
_FIELDS = len(ConvLstmArgs._fields)
_TENSORS = _FIELDS - 1


def layer(args: ConvLstmArgs) -> tuple[Tensor, Tensor]:
    """The hidden state of every step, and the last cell."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    backend = choose_backend(tensors) if args.input.shape[0] != 0 else REFERENCE
    if backend is REFERENCE:
        return reference.layer(args)
    if backend is None:
        with_tape = operator_needs_gradient(tensors)
        results = torch.ops.dstl_ops.sequence_forward.default(*args, with_tape)
    elif needs_gradient(tensors):
        results = _apply(backend, *args, True)
    else:
        results = backend.layer_forward(args, False)
    return results[0], results[1]


def _regroup(*arguments: Any) -> tuple[Any, ...]:
    """The same arguments, with the fields at their head as one ConvLstmArgs."""
    return ConvLstmArgs(*arguments[:_FIELDS]), *arguments[_FIELDS:]


def _recorded(*arguments: Any) -> tuple[Any, ...]:
    """An operator's arguments, regrouped and in the dtype of the weights.

    A recorded program holds only the casts that its example needed, and under autocast its input
    can come in another dtype.
    """
    layer = _regroup(*arguments)[0]
    dtype, attention = layer.weight_ih.dtype, layer.attention
    layer, *others = _regroup(*[x.to(dtype) if isinstance(x, Tensor) else x for x in arguments])
    return layer._replace(attention=attention.to(accumulation_dtype(dtype))), *others


def _setup(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    *tensors, ctx.stride, ctx.with_tape = inputs
    hiddens, _, *tape = output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*tape)
    ctx.save_for_backward(*saveable(tensors), hiddens, *tape)


def _backward(
    ctx: Any, output: Tensor | None, cell: Tensor | None, *_: Any, backend: Backend | None = None
) -> Gradients:
    """Takes the gradients of both outputs. Without a back end it calls the operator."""
    saved, given = ctx.saved_tensors, [x for x in (output, cell) if x is not None]
    tensors, kept = saved[:_TENSORS], saved[_TENSORS:]
    others = None, None  # for the stride and with_tape
    if not given:
        return (None,) * _TENSORS + others
    if needs_reference_backward(given):

        def plain(*views: Any) -> tuple[Tensor, Tensor]:
            return reference.layer(*_recorded(*views, ctx.stride))

        return reference_backward(plain, tensors, (output, cell)) + others
    if not ctx.with_tape:  # the graph was traced on tensors that needed no gradient
        hiddens, _, *tape = torch.ops.dstl_ops.sequence_forward.default(*tensors, ctx.stride, True)
        kept = hiddens, *tape
    wanted = ctx.needs_input_grad[: -len(others)][-_TENSORS:]
    output = torch.zeros_like(kept[0]) if output is None else output
    arguments = *tensors, ctx.stride, *kept, output, cell, wanted[0]
    if backend is None or needs_operator(given):
        gradients = torch.ops.dstl_ops.sequence_backward.default(*arguments)
    else:
        gradients = backend.layer_backward(*_regroup(*arguments))
    return *[x if want else None for x, want in zip(gradients, wanted, strict=True)], *others


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.backend = backend
        output = tuple(backend.layer_forward(*_regroup(*inputs)))
        _setup(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Gradients:
        return None, *_backward(ctx, *upstream, backend=ctx.backend)


_apply = bare_apply(_Layer)

_LAYER = (
    "Tensor input, Tensor weight_ih, Tensor weight_hh, Tensor bias, Tensor attention,"
    " Tensor? hidden, Tensor? cell, int stride"
)
define_operator(
    f"sequence_forward({_LAYER}, bool with_tape) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda *given: tuple(select(given[0].device).layer_forward(*_recorded(*given))),
    lambda *given: tuple(_recorded(*given)[0].empty_results(given[-1])),
)
define_operator(
    f"sequence_backward({_LAYER}, Tensor output, Tensor gates, Tensor cells,"
    " Tensor output_gradient, Tensor? cell_gradient, bool input_wanted)"
    f" -> ({', '.join(['Tensor'] * _TENSORS)})",
    lambda *given: tuple(select(given[0].device).layer_backward(*_recorded(*given))),
    lambda *given: tuple(_recorded(*given)[0].empty_gradients(given[-1])),
)
torch.library.register_autograd("dstl_ops::sequence_forward", _backward, setup_context=_setup)
