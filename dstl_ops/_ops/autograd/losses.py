"""The losses. Forward computes the gradient too, while its tiles are hot; backward scales it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...backends import constants
from ...backends.interface import Backend, Classes, Features, Kernel, Problem
from ...backends.reference import losses as reference
from ...backends.selection import select
from ...backends.torch_compat import (
    bare_apply,
    graph_is_kept,
    is_batched,
    multiply_each,
    under_jit_trace,
)
from ..inputs import check_rows
from ..plan import empty_results, evaluate
from ..problem import geometric_scales
from .routing import Gradients, Routes, call, define_operator, reference_backward, saveable

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# The operator's `estimator` is an index into this list. Exported programs store it, so only append.
_ESTIMATORS = [
    (constants.BY_DOMAIN, constants.ALL_PAIRS),
    (constants.BY_DOMAIN, constants.DISTINCT_PAIRS),
    (constants.BY_DOMAIN, constants.RING_PAIRS),
    (constants.BY_PREDICTED_CLASS, constants.ALL_PAIRS),
    (constants.BY_ANY_CLASS, constants.ALL_PAIRS),
]


def discrepancy(
    problem: Problem, features: Features, classes: Classes, group: "ProcessGroup | None"
) -> Tensor:
    if group is not None:
        from ..distributed import gather  # only here, because it loads torch._dynamo

        features, classes = gather(problem, features, classes, group)
    check_rows(problem, features)  # after gathering, since one rank's shard may be empty
    loss: Tensor = call(_ROUTES, (*features, *classes), problem, classes, *features)
    return loss


def tell_other_ranks(group: "ProcessGroup | None") -> None:
    """A loss calls this before it raises over its arguments, so that the other ranks raise too."""
    if group is not None:
        from ..distributed import reject

        reject(group)


def _split(problem: Problem, inputs: Sequence[Tensor]) -> tuple[Features, Classes]:
    count = 2 * max(1, len(problem.kernels))
    return inputs[:count], tuple(inputs[count:])


def _differentiable_backward(
    problem: Problem, inputs: Sequence[Tensor], upstream: Tensor
) -> Gradients:
    features, classes = _split(problem, inputs)
    return reference_backward(
        lambda *views: [reference.discrepancy(problem, views, classes)], features, [upstream]
    )


class _Discrepancy(torch.autograd.Function):
    """Autograd casts the gradients to the features' dtype, after a loss scaler's factor is in."""

    @staticmethod
    def forward(
        ctx: Any, backend: Backend, problem: Problem, classes: Classes, *features: Tensor
    ) -> Tensor:
        value, *ctx.gradients = evaluate(backend, problem, features, classes, True)
        ctx.problem = problem
        # Only a second derivative reads these, so the caller may go on to change them in place.
        ctx.save_for_backward(*saveable(features + classes))
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        gradients = ctx.gradients
        if gradients is None or torch.is_grad_enabled():
            # After the graph is freed, reading the saved tensors raises autograd's usual error.
            return (
                None,
                None,
                None,
                *_differentiable_backward(ctx.problem, ctx.saved_tensors, upstream),
            )
        if graph_is_kept() or type(upstream) is not Tensor or is_batched(upstream):
            return None, None, None, *[gradient * upstream for gradient in gradients]
        ctx.gradients = None  # so they can be scaled in place, and become .grad without a copy
        if not (upstream.is_cpu and upstream.item() == 1):
            multiply_each(gradients, upstream)
        return None, None, None, *gradients


def _call_operator(
    with_gradient: bool, problem: Problem, classes: Classes, *features: Tensor
) -> list[Tensor]:
    kernels = problem.kernels
    results: list[Tensor] = torch.ops.dstl_ops.discrepancy.default(
        list(features),
        *(classes or (None, None)),
        _ESTIMATORS.index((problem.weighting, problem.pairs)),
        [],
        [len(kernel.weights) for kernel in kernels],
        [weight for kernel in kernels for weight in kernel.weights],
        [kernel.bandwidth for kernel in kernels],
        [int(kernel.live) for kernel in kernels],  # torch.jit.trace takes no list of bools
        problem.mmd_weight,
        problem.coral_weight,
        # torch.jit.trace checks its graph against one traced under no_grad.
        with_gradient and (torch.compiler.is_compiling() or not under_jit_trace()),
        [kernel.family for kernel in kernels],
        [scale for kernel in kernels for scale in kernel.scales],
    )
    return results


_ROUTES = Routes(
    lambda problem, classes, *features: reference.discrepancy(problem, features, classes),
    lambda *arguments: _call_operator(*arguments)[0],
    bare_apply(_Discrepancy),
    lambda backend, problem, classes, *x: evaluate(backend, problem, x, classes, False)[0],
)


def _parse(arguments: Sequence[Any]) -> tuple[Problem, Features, Classes, bool]:
    """What `_call_operator` was given, from what it passed on."""
    features, labels, probabilities, estimator, multipliers, counts, weights = arguments[:7]
    bandwidths, live, mmd_weight, coral_weight, with_gradient = arguments[7:12]
    if multipliers:  # a program of format version 1, whose kernels are all geometric Gaussians
        families = [constants.GAUSSIAN] * len(counts)
        scales = [
            x for pair in zip(multipliers, counts, strict=True) for x in geometric_scales(*pair)
        ]
    elif counts:
        families, scales = arguments[12:14]
    kernels, end = [], 0
    for i, count in enumerate(counts):
        own, end = slice(end, end + count), end + count
        components = tuple(scales[own]), tuple(weights[own])
        kernels.append(Kernel(families[i], *components, bandwidths[i], bool(live[i])))
    weighting, pairs = _ESTIMATORS[estimator]
    problem = Problem(weighting, pairs, tuple(kernels), mmd_weight, coral_weight)
    return problem, features, () if labels is None else (labels, probabilities), with_gradient


def _setup(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    problem, features, classes, _ = _parse(inputs)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.problem, ctx.input_count = problem, len(features) + len(classes)
    ctx.save_for_backward(*saveable((*features, *classes)), *output[1:])


def _backward(ctx: Any, upstreams: list[Tensor | None]) -> tuple[Any, ...]:
    # Torch matches these to the structure of the inputs, where an empty list needs an empty list.
    others: list[Any] = [[] if wanted == [] else None for wanted in ctx.needs_input_grad[1:]]
    upstream, saved = upstreams[0], ctx.saved_tensors
    inputs, gradients = saved[: ctx.input_count], saved[ctx.input_count :]
    features, classes = _split(ctx.problem, inputs)
    if upstream is None:
        return [None] * len(features), *others
    if torch.is_grad_enabled():
        return list(_differentiable_backward(ctx.problem, inputs, upstream)), *others
    if not gradients:  # the graph was traced on tensors that needed none
        gradients = _call_operator(True, ctx.problem, classes, *features)[1:]
    if not is_batched(upstream):
        upstream = torch.ops.dstl_ops.depend_on.default(upstream, features)
    return [gradient * upstream for gradient in gradients], *others


define_operator(
    "discrepancy(Tensor[] features, Tensor? labels, Tensor? probabilities, int estimator,"
    " float[] multipliers, int[] counts, float[] weights, float[] fixed_bandwidths, int[] live,"
    " float mmd_weight, float coral_weight, bool with_gradient, int[]? families=None,"
    " float[]? scales=None) -> Tensor[]",
    lambda *arguments: evaluate(select(arguments[0][0].device), *_parse(arguments)),
    lambda *arguments: empty_results([x.contiguous() for x in arguments[0]], arguments[11]),
)
torch.library.register_autograd("dstl_ops::discrepancy", _backward, setup_context=_setup)

# torch.compile has no second derivative, but says so only if its backward graph reads a tensor that
# requires a gradient. Otherwise it drops the term. This copy makes that graph read the features.
define_operator(
    "depend_on(Tensor value, Tensor[] features) -> Tensor",
    lambda value, features: value.clone(),
    lambda value, features: torch.empty_like(value),
)
