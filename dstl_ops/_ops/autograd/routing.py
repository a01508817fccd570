"""The three ways from a public call to the arithmetic.

- Eager calls on plain tensors reach a back end through an autograd.Function, which costs least.
- Whatever traces or intercepts calls (torch.compile, export, fake tensors, subclasses) sees a
  registered operator, which chooses its back end when it runs.
- Whatever must see into the arithmetic (torch.func, forward mode, second derivatives, ONNX) gets
  the reference. A loss under vmap or grad is the exception, and takes its operator.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import torch_compat
from ...backends.interface import Backend
from ...backends.reference import REFERENCE
from ...backends.selection import select

Gradients = tuple[Tensor | None, ...]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def choose_backend(tensors: Sequence[Tensor], team: Backend | None = None) -> Backend | None:
    """The back end for a call on these tensors, or None if it must go through the operator."""
    if torch_compat.under_function_transform() or torch_compat.under_forward_ad():
        return REFERENCE
    if needs_operator(tensors):
        return REFERENCE if torch.onnx.is_in_onnx_export() else None
    return team or select(tensors[0].device)


def operator_needs_gradient(tensors: Sequence[Tensor]) -> bool:
    """torch.jit.trace checks its graph against one traced under no_grad, so it must not ask."""
    is_traced = not torch.compiler.is_compiling() and torch_compat.under_jit_trace()
    return needs_gradient(tensors) and not is_traced


def describe_route(tensors: Sequence[Tensor]) -> list[bool]:
    """Everything about these tensors that decides a call's route."""
    is_transformed = torch_compat.under_function_transform() or torch_compat.under_forward_ad()
    return [is_transformed, needs_operator(tensors), *[needs_gradient([x]) for x in tensors]]


def needs_operator(tensors: Sequence[Tensor]) -> bool:
    """Whether taking raw addresses would be unsafe, or would hide the call from a tracer."""
    if torch.compiler.is_compiling():
        return True
    for x in tensors:
        # The memory of a lazily negated view, such as z.conj().imag, has the other sign.
        if type(x) not in PLAIN_TYPES or x.is_neg():
            return True
    return bool(x.is_meta or torch_compat.under_dispatch_mode() or torch_compat.under_jit_trace())


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x.requires_grad:
                return True
    return False


def needs_reference_backward(upstream: Sequence[Tensor]) -> bool:
    """Whether this backward pass will itself be differentiated, or runs under vmap."""
    return torch.is_grad_enabled() or any(map(torch_compat.is_batched, upstream))


def reference_backward(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    upstream: Sequence[Tensor | None],
) -> Gradients:
    """The gradients of `inputs`, by running the reference `function` under autograd."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the arguments apart, should one of them be, or depend on, another.
        views = {i: x.view_as(x) for i, x in enumerate(inputs) if x is not None and x.requires_grad}
        outputs = function(*[views.get(i, x) for i, x in enumerate(inputs)])
    found = torch.autograd.grad(
        [output for output, seed in zip(outputs, upstream, strict=True) if seed is not None],
        list(views.values()),
        [seed for seed in upstream if seed is not None],
        create_graph=differentiable,
        allow_unused=True,
    )
    return tuple(map(dict(zip(views, found, strict=True)).get, range(len(inputs))))


def saveable(tensors: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """Autograd refuses to save what was made in inference mode, such as a teacher's output."""
    for x in tensors:
        if x is not None and x.is_inference():
            return [x if x is None or x.requires_grad else x.clone() for x in tensors]
    return tensors


def define_operator(signature: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Registers torch.ops.dstl_ops.NAME for all devices, from "NAME(arguments) -> results"."""
    name = signature[: signature.index("(")]
    torch.library.define(f"dstl_ops::{name}", signature.removeprefix(name))
    torch.library.impl(f"dstl_ops::{name}", "default", kernel)
    torch.library.register_fake(f"dstl_ops::{name}", fake)
