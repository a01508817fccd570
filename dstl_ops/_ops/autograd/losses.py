"""The losses. Forward computes the gradient too, while its tiles are hot; backward scales it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...backends import constants
from ...backends.interface import NO_OPERANDS, Backend, Features, Kernel, Operands, Problem
from ...backends.reference import REFERENCE
from ...backends.reference import losses as reference
from ...backends.selection import select
from ...backends.torch_compat import (
    bare_apply,
    graph_is_kept,
    is_batched,
    under_recording,
)
from ..inputs import PerRow, check_rows, layers
from ..operands import attach_bandwidths, needs_derivative, weight_matrix
from ..plan import empty_results, evaluate, is_radial
from ..problem import Setting, geometric_scales, terms_of
from .routing import (
    Gradients,
    choose_backend,
    define_operator,
    describe_route,
    needs_gradient,
    operator_needs_gradient,
    reference_backward,
    saveable,
)

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# The operator's `estimator` is an index into this list. Exported programs store it, so only append.
_ESTIMATORS = [
    (constants.BY_DOMAIN, constants.ALL_PAIRS),
    (constants.BY_DOMAIN, constants.DISTINCT_PAIRS),
    (constants.BY_DOMAIN, constants.RING_PAIRS),
    (constants.BY_PREDICTED_CLASS, constants.ALL_PAIRS),
    (constants.BY_ANY_CLASS, constants.ALL_PAIRS),
    (constants.BY_ROW, constants.ALL_PAIRS),
    (constants.BY_ROW, constants.DISTINCT_PAIRS),
]
_ROW_WEIGHTS = 14  # their place among the operator's arguments


def discrepancy(
    setting: Setting, features: Features, per_row: PerRow, group: "ProcessGroup | None"
) -> Tensor:
    (problem, bandwidths), team = setting, None
    if group is not None:
        from ..distributed import gather  # only here, because it loads torch._dynamo

        route = describe_route([*features, *per_row, *[x for x in bandwidths if x is not None]])
        features, per_row, team = gather(setting, features, per_row, group, route)
    check_rows(problem, features)  # after gathering, since one rank's shard may be empty
    if bandwidths or problem.weighting == constants.BY_ROW or problem.pairs == constants.RING_PAIRS:
        return _with_operands(setting, features, per_row, team)
    return _call(problem, Operands(*per_row) if per_row else NO_OPERANDS, features, team)


def _with_operands(
    setting: Setting, features: Features, per_row: PerRow, team: Backend | None
) -> Tensor:
    problem, bandwidths = setting
    if problem.coral_weight and any([needs_derivative(x) for x in bandwidths if x is not None]):  # noqa: C419
        # A bandwidth gets its gradient through the features, and must get none from CORAL.
        coral, mmd = terms_of(problem)
        loss = _call(coral, NO_OPERANDS, features, None)
        return loss + _with_operands((mmd, bandwidths), features, per_row, team)
    by_row = problem.weighting == constants.BY_ROW
    operands = (
        Operands(weights=weight_matrix(problem.pairs, *per_row)) if by_row else Operands(*per_row)
    )
    if bandwidths:
        features, values = attach_bandwidths(features, bandwidths)
        operands = Operands(operands.labels, operands.probabilities, operands.weights, values)
    # The kernels give weights no gradient, and take a ring's pairs only from their differences.
    is_learned = operands.weights is not None and operands.weights.requires_grad
    is_learned = is_learned and not under_recording()  # the operator's backward then sees to it
    if is_learned or (problem.pairs == constants.RING_PAIRS and not is_radial(problem)):
        return reference.discrepancy(problem, features, operands)
    return _call(problem, operands, features, team)


def _call(problem: Problem, operands: Operands, features: Features, team: Backend | None) -> Tensor:
    tensors = [*features, *[x for x in operands if x is not None]]
    backend = choose_backend(tensors, team)
    if backend is None:
        return _call_operator(operator_needs_gradient(tensors), problem, operands, *features)[0]
    if backend is REFERENCE:
        return reference.discrepancy(problem, features, operands)
    if not needs_gradient(tensors):
        return evaluate(backend, problem, features, operands, False)[0]
    loss: Tensor = _apply(backend, problem, operands, *features)
    return loss


def tell_other_ranks(group: "ProcessGroup | None", *features: object) -> None:
    """A loss calls this before it raises over its arguments, so that the other ranks raise too."""
    if group is not None:
        from ..distributed import reject

        reject(group, features)


def _save(
    ctx: Any, problem: Problem, features: Features, operands: Operands, *more: Tensor
) -> None:
    ctx.problem, ctx.layers = problem, len(features)
    ctx.save_for_backward(*saveable((*features, *operands)), *more)


def _saved(ctx: Any) -> tuple[Features, Operands, Sequence[Tensor]]:
    saved, end = ctx.saved_tensors, ctx.layers + len(NO_OPERANDS)
    return saved[: ctx.layers], Operands(*saved[ctx.layers : end]), saved[end:]


def _differentiable_backward(
    problem: Problem, features: Features, operands: Operands, upstream: Tensor
) -> Gradients:
    return reference_backward(
        lambda *views: [reference.discrepancy(problem, _promoted(views), operands)],
        features,
        [upstream],
    )


class _Discrepancy(torch.autograd.Function):
    """Autograd casts the gradients to the features' dtype, after a loss scaler's factor is in."""

    @staticmethod
    def forward(
        ctx: Any, backend: Backend, problem: Problem, operands: Operands, *features: Tensor
    ) -> Tensor:
        ctx.backend = backend
        value, *ctx.gradients = evaluate(backend, problem, features, operands, True)
        # Only a second derivative reads these, so the caller may go on to change them in place.
        _save(ctx, problem, features, operands)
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
                *_differentiable_backward(ctx.problem, *_saved(ctx)[:2], upstream),
            )
        if graph_is_kept() or type(upstream) is not Tensor or is_batched(upstream):
            return None, None, None, *[gradient * upstream for gradient in gradients]
        ctx.gradients = None  # so they can be scaled in place, and become .grad without a copy
        ctx.backend.scale_gradients(gradients, upstream)
        return None, None, None, *gradients


_apply = bare_apply(_Discrepancy)


def _call_operator(
    with_gradient: bool, problem: Problem, operands: Operands, *features: Tensor
) -> list[Tensor]:
    kernels = problem.kernels
    results: list[Tensor] = torch.ops.dstl_ops.discrepancy.default(
        list(features),
        operands.labels,
        operands.probabilities,
        _ESTIMATORS.index((problem.weighting, problem.pairs)),
        [],
        [len(kernel.weights) for kernel in kernels],
        [weight for kernel in kernels for weight in kernel.weights],
        [kernel.bandwidth for kernel in kernels],
        [int(kernel.live) for kernel in kernels],  # torch.jit.trace takes no list of bools
        problem.mmd_weight,
        problem.coral_weight,
        with_gradient,
        [scale for kernel in kernels for scale in kernel.scales],
        [float(x) for k in kernels for x in (k.family, k.power, k.offset, k.expects_probabilities)],
        operands.weights,
        operands.bandwidths,
    )
    return results


def _parse(arguments: Sequence[Any]) -> tuple[Problem, Features, Operands, bool]:
    """What `_call_operator` was given, from what it passed on."""
    features, labels, probabilities, estimator, multipliers, counts, weights = arguments[:7]
    bandwidths, live, mmd_weight, coral_weight, with_gradient = arguments[7:12]
    # Torch leaves out the last arguments if they have their defaults.
    added: list[Any] = [*arguments[12:], None, None, None, None]
    scales, shapes, row_weights, tensor_bandwidths = added[:4]
    kernels, end = [], 0
    for i, count in enumerate(counts):
        own, end = slice(end, end + count), end + count
        common = tuple(weights[own]), bandwidths[i], bool(live[i])
        if multipliers:  # a program of format version 1, which knew only geometric Gaussians
            kernel = Kernel(constants.GAUSSIAN, geometric_scales(multipliers[i], count), *common)
        else:
            family, power, offset, expects = shapes[4 * i : 4 * i + 4]
            kernel = Kernel(int(family), tuple(scales[own]), *common, power, offset, bool(expects))
        kernels.append(kernel)
    weighting, pairs = _ESTIMATORS[estimator]
    problem = Problem(weighting, pairs, tuple(kernels), mmd_weight, coral_weight)
    operands = Operands(labels, probabilities, row_weights, tensor_bandwidths)
    return problem, features, operands, with_gradient


def _promoted(features: Features) -> Features:
    """A recorded program holds only the casts that its example needed, whatever autocast does."""
    return (
        layers(features[::2], features[1::2]) if len({x.dtype for x in features}) > 1 else features
    )


def _run_operator(*arguments: Any) -> list[Tensor]:
    problem, features, operands, with_gradient = _parse(arguments)
    return evaluate(
        select(features[0].device), problem, _promoted(features), operands, with_gradient
    )


def _setup(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    _save(ctx, *_parse(inputs)[:3], *output[1:])


def _backward(ctx: Any, upstreams: list[Tensor | None]) -> tuple[Any, ...]:
    # Torch matches these to the structure of the inputs, where an empty list needs an empty list.
    others: list[Any] = [[] if wanted == [] else None for wanted in ctx.needs_input_grad[1:]]
    upstream, (features, operands, gradients) = upstreams[0], _saved(ctx)
    if upstream is None:
        return [None] * len(features), *others
    if operands.weights is not None and operands.weights.requires_grad:
        *found, others[_ROW_WEIGHTS - 1] = reference_backward(
            lambda *x: [
                reference.discrepancy(
                    ctx.problem, _promoted(x[:-1]), operands._replace(weights=x[-1])
                )
            ],
            [*features, operands.weights],
            [upstream],
        )
        return found, *others
    if torch.is_grad_enabled():
        return list(_differentiable_backward(ctx.problem, features, operands, upstream)), *others
    if not gradients:  # the graph was traced on tensors that needed none
        gradients = _call_operator(True, ctx.problem, operands, *features)[1:]
    if not is_batched(upstream):
        upstream = torch.ops.dstl_ops.depend_on.default(upstream, features)
    return [gradient * upstream for gradient in gradients], *others


define_operator(
    "discrepancy(Tensor[] features, Tensor? labels, Tensor? probabilities, int estimator,"
    " float[] multipliers, int[] counts, float[] weights, float[] fixed_bandwidths, int[] live,"
    " float mmd_weight, float coral_weight, bool with_gradient, float[]? scales=None,"
    " float[]? shapes=None, Tensor? row_weights=None, Tensor? bandwidths=None) -> Tensor[]",
    _run_operator,
    lambda *arguments: empty_results(
        [x.contiguous() for x in _promoted(arguments[0])], arguments[11]
    ),
)
torch.library.register_autograd("dstl_ops::discrepancy", _backward, setup_context=_setup)

# torch.compile has no second derivative, but says so only if its backward graph reads a tensor that
# requires a gradient. Otherwise it drops the term. This copy makes that graph read the features.
define_operator(
    "depend_on(Tensor value, Tensor[] features) -> Tensor",
    lambda value, features: value.clone(),
    lambda value, features: torch.empty_like(value),
)
