"""The losses. Forward computes the gradient too, while its tiles are hot; backward scales it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...backends import constants, reference
from ...backends.interface import NO_OPERANDS, Backend, Features, Operands, Problem
from ...backends.reference import REFERENCE
from ...backends.selection import select
from ...backends.torch_compat import (
    bare_apply,
    graph_is_kept,
    is_batched,
    only_under_vmap_or_grad,
    under_recording,
)
from ..inputs import PerRow, check_rows
from ..operands import (
    bandwidth_gradient,
    needs_derivative,
    stack_bandwidths,
    weight_matrix,
    weights_as_a_layer,
)
from ..plan import evaluate, is_radial
from ..problem import Setting, terms_of
from .loss_operator import (
    by_set,
    call_in_compile,
    call_operator,
    call_under_transform,
    differentiable_backward,
    save,
    saved,
    summed_over_sets,
)
from .routing import (
    Gradients,
    choose_backend,
    describe_route,
    needs_gradient,
    operator_needs_gradient,
)

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def discrepancy(
    setting: Setting, features: Features, per_row: PerRow, group: "ProcessGroup | None"
) -> Tensor:
    (problem, bandwidths), team = setting, None
    if features[0].is_mps:  # which shares its memory with the CPU, and has no float64
        on_cpu = (problem, _on_cpu(bandwidths)), _on_cpu(features), _on_cpu(per_row)
        return discrepancy(*on_cpu, group).to(features[0].device)
    if group is not None:
        from ..distributed import gather  # only here, because it loads torch._dynamo

        route = describe_route([*features, *per_row, *[x for x in bandwidths if x is not None]])
        features, per_row, team = gather(setting, features, per_row, group, route)
    if features[0].ndim == 2:  # after gathering, since one rank's shard may be empty
        check_rows(problem, features)
    has_weights = problem.weighting == constants.BY_ROW or len(per_row) == 1
    if bandwidths or has_weights or problem.pairs == constants.RING_PAIRS:
        return _with_operands(setting, features, per_row, team)
    return call(problem, Operands(*per_row) if per_row else NO_OPERANDS, features, team)


def _on_cpu(tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple([x if x is None else x.cpu() for x in tensors])


def _with_operands(
    setting: Setting, features: Features, per_row: PerRow, team: Backend | None
) -> Tensor:
    problem, bandwidths = setting
    if problem.coral_weight and any([needs_derivative(x) for x in bandwidths if x is not None]):  # noqa: C419
        # A bandwidth gets its gradient from the features', and must get none from CORAL.
        coral, mmd = terms_of(problem)
        loss = call(coral, NO_OPERANDS, features, None)
        return loss + _with_operands((mmd, bandwidths), features, per_row, team)
    if problem.weighting == constants.BY_ROW:
        per_row = (weight_matrix(problem.pairs, *per_row),)
    operands = Operands(weights=per_row[0]) if len(per_row) == 1 else Operands(*per_row)
    if bandwidths:
        values = stack_bandwidths(bandwidths, features[0].device)
        operands = Operands(operands.labels, operands.probabilities, operands.weights, values)
    # The kernels take a ring's pairs only from their differences.
    if problem.pairs == constants.RING_PAIRS and not is_radial(problem):
        return reference.discrepancy(problem, features, operands)
    return call(problem, operands, features, team)


def call(
    problem: Problem, operands: Operands, features: Features, team: Backend | None = None
) -> Tensor:
    tensors = [*features, *[x for x in operands if x is not None]]
    backend = choose_backend(tensors, team)
    if backend is REFERENCE and (
        not only_under_vmap_or_grad() or select(features[0].device) is REFERENCE
    ):
        return reference.discrepancy(problem, features, operands)
    weights = operands.weights if problem.weighting == constants.BY_ROW else None
    if weights is not None and needs_derivative(weights):
        if len(problem.kernels[0].scales) == constants.MAX_COMPONENTS:  # no room for another
            return reference.discrepancy(problem, features, operands)
        if features[0].dtype is not torch.float64 and _has_a_lone_pair(problem, features):
            return call(problem, operands, [x.double() for x in features], team).float()
        problem, operands, features = weights_as_a_layer(problem, operands, features)
    if backend is None and torch.compiler.is_compiling() and not under_recording():
        return call_in_compile(needs_gradient(tensors), problem, operands, features)
    if backend is None:
        return call_operator(operator_needs_gradient(tensors), problem, operands, features)[0]
    if backend is REFERENCE:
        return call_under_transform(problem, operands, features)
    if not needs_gradient(tensors):
        return evaluate(backend, problem, features, operands, False)[0]
    loss: Tensor = _apply(backend, problem, operands, operands.bandwidths, *features)
    return loss


def _has_a_lone_pair(problem: Problem, features: Features) -> bool:
    """The unbiased estimate gives a batch's only pair the weight 1, whatever its rows weigh.

    That term's part of the weights' gradient cancels to 0, and float32 would leave its rounding
    error over the lesser weight. A recorded program must serve all sizes alike.
    """
    if problem.pairs != constants.DISTINCT_PAIRS or under_recording():
        return False
    return features[0].shape[0] == 2 or features[1].shape[0] == 2


def tell_other_ranks(group: "ProcessGroup | None", *features: object) -> None:
    """A loss calls this before it raises over its arguments, so that the other ranks raise too."""
    if group is not None:
        from ..distributed import reject

        reject(group, features)


class _Discrepancy(torch.autograd.Function):
    """Autograd casts the gradients to the features' dtype, after a loss scaler's factor is in."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        problem: Problem,
        operands: Operands,
        bandwidths: Tensor | None,
        *features: Tensor,
    ) -> Tensor:
        """`bandwidths` is that of `operands` again, since autograd does not look into a tuple."""
        value, *ctx.gradients = evaluate(backend, problem, features, operands, True)
        ctx.backend, ctx.of_bandwidths = backend, None
        if bandwidths is not None and bandwidths.requires_grad:
            ctx.of_bandwidths = bandwidth_gradient(problem, features, operands, ctx.gradients)
        # Only a second derivative reads these, so the caller may go on to change them in place.
        save(ctx, problem, features, operands)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        gradients = ctx.gradients
        if gradients is None or torch.is_grad_enabled():
            # After the graph is freed, reading the saved tensors raises autograd's usual error.
            found = differentiable_backward(ctx.problem, *saved(ctx)[:2], upstream)
            return None, None, None, *found
        if graph_is_kept() or type(upstream) is not Tensor or is_batched(upstream):
            gradients = [gradient * by_set(upstream) for gradient in gradients]
        else:
            ctx.gradients = None  # so they can be scaled in place, and become .grad without a copy
            if upstream.ndim:
                gradients = [x.mul_(by_set(upstream)) for x in gradients]
            else:
                ctx.backend.scale_gradients(gradients, upstream)
        return None, None, None, summed_over_sets(ctx.of_bandwidths, upstream), *gradients


_apply = bare_apply(_Discrepancy)
