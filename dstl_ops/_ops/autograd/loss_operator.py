"""The losses as the operator `torch.ops.dstl_ops.loss`, for tracers and for torch.func."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor

from ...backends import reference
from ...backends.constants import BY_DOMAIN
from ...backends.interface import NO_OPERANDS, Features, Kernel, Operands, Problem
from ...backends.selection import select
from ..inputs import layers, sets
from ..operands import bandwidth_gradient
from ..plan import empty_results, evaluate
from .routing import Gradients, define_operator, reference_backward, saveable


def numbers_of(problem: Problem) -> list[float]:
    """Every argument costs dispatch time, so the problem is one list. Programs store its form."""
    numbers = [problem.weighting, problem.pairs, problem.mmd_weight, problem.coral_weight]
    for x in problem.kernels:
        numbers += [x.family, x.bandwidth, x.live, x.power, x.offset, x.expects_probabilities]
        numbers += [len(x.scales), *x.scales, *x.weights]
    return [float(x) for x in numbers]


def call_operator(
    with_gradient: bool, problem: Problem, operands: Operands, features: Features
) -> list[Tensor]:
    results: list[Tensor] = torch.ops.dstl_ops.loss.default(
        list(features), *operands, numbers_of(problem), with_gradient
    )
    return results


@lru_cache(maxsize=256)
def problem_of(*numbers: float) -> Problem:
    kernels, rest = [], numbers[4:]
    while rest:
        family, bandwidth, live, power, offset, expects, count = rest[:7]
        middle, end = 7 + int(count), 7 + 2 * int(count)
        others = bandwidth, bool(live), power, offset, bool(expects)
        kernels.append(Kernel(int(family), rest[7:middle], rest[middle:end], *others))
        rest = rest[end:]
    return Problem(int(numbers[0]), int(numbers[1]), tuple(kernels), *numbers[2:4])


def promoted(features: Features) -> Features:
    """A recorded program holds only the casts that its example needed, whatever autocast does."""
    if len({x.dtype for x in features}) == 1:
        return features
    return (
        sets(features[0], features[1])
        if features[0].ndim == 3
        else layers(features[::2], features[1::2])
    )


def _run(features: Features, *others: Any) -> list[Tensor]:
    backend, problem = select(features[0].device), problem_of(*others[4])
    return evaluate(backend, problem, promoted(features), Operands(*others[:4]), others[5])


def _run_each(info: Any, dims: Any, features: Features, *others: Any) -> tuple[Any, Any]:
    """The rule for vmap. An MMD by domain becomes a batch of sets, and any other loss a loop."""
    problem, size = problem_of(*others[4]), info.batch_size
    is_plain = problem.weighting == BY_DOMAIN and len(features) == 2 and not problem.coral_weight
    if is_plain and problem.kernels and dims[4] is None:

        def stacked(x: Any, dim: int | None, own_dims: int) -> Any:
            x = x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
            return x.flatten(0, -1 - own_dims)

        had_sets = features[0].ndim - (dims[0][0] is not None) == 3
        mask = None if others[2] is None else stacked(others[2], dims[3], 1)
        joined = [stacked(x, dim, 2) for x, dim in zip(features, dims[0], strict=True)]
        found = torch.ops.dstl_ops.loss.default(joined, None, None, mask, *others[3:])
        return [x.unflatten(0, (size, -1)) if had_sets else x for x in found], [0] * len(found)

    def samples(x: Any, dim: int | None) -> Sequence[Any]:
        return [x] * size if dim is None else x.unbind(dim)

    of_features = zip(*map(samples, features, dims[0]), strict=True)
    each = zip(of_features, *map(samples, others[:4], dims[1:5]), strict=True)
    results = [torch.ops.dstl_ops.loss.default(*x, *others[4:]) for x in each]
    return [torch.stack(x) for x in zip(*results, strict=True)], [0] * len(results[0])


def save(ctx: Any, problem: Problem, features: Features, operands: Operands, *more: Tensor) -> None:
    ctx.problem, ctx.layers = problem, len(features)
    ctx.save_for_backward(*saveable((*features, *operands)), *more)


def saved(ctx: Any) -> tuple[Features, Operands, Sequence[Tensor]]:
    tensors, end = ctx.saved_tensors, ctx.layers + len(NO_OPERANDS)
    return tensors[: ctx.layers], Operands(*tensors[ctx.layers : end]), tensors[end:]


def differentiable_backward(
    problem: Problem, features: Features, operands: Operands, upstream: Tensor
) -> Gradients:
    """The gradient of the bandwidths, and then those of the features."""

    def loss(bandwidths: Tensor | None, *features: Tensor) -> list[Tensor]:
        own = operands._replace(bandwidths=bandwidths)
        return [reference.discrepancy(problem, promoted(features), own)]

    return reference_backward(loss, [operands.bandwidths, *features], [upstream])


def _setup(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    save(ctx, problem_of(*inputs[5]), inputs[0], Operands(*inputs[1:5]), *output[1:])


def _backward(ctx: Any, upstreams: list[Tensor | None]) -> tuple[Any, ...]:
    upstream, (features, operands, gradients) = upstreams[0], saved(ctx)
    found: Sequence[Tensor | None] = [None] * len(features)
    of_bandwidths = None
    if upstream is not None and torch.is_grad_enabled():
        of_bandwidths, *found = differentiable_backward(ctx.problem, features, operands, upstream)
    elif upstream is not None:
        # The graph may have been traced on tensors that needed no gradient.
        gradients = gradients or call_operator(True, ctx.problem, operands, features)[1:]
        found = _scaled(gradients, features, upstream)
        if operands.bandwidths is not None and operands.bandwidths.requires_grad:
            of_each = bandwidth_gradient(ctx.problem, features, operands, gradients)
            of_bandwidths = summed_over_sets(of_each, upstream)
    return list(found), None, None, None, of_bandwidths, None, None


def by_set(upstream: Tensor) -> Tensor:
    """The gradient of the loss, in a shape that multiplies the features'."""
    return upstream[:, None, None] if upstream.ndim else upstream


def summed_over_sets(of_bandwidths: Tensor | None, upstream: Tensor) -> Tensor | None:
    """All sets share the bandwidth, and each has a gradient of its own for it."""
    if of_bandwidths is None:
        return None
    scaled = of_bandwidths * by_set(upstream)
    return scaled.sum((0, 1)) if upstream.ndim else scaled


def _scaled(gradients: Sequence[Tensor], features: Features, upstream: Tensor) -> list[Tensor]:
    # torch.compile has no second derivative, but says so only if its backward graph reads a tensor
    # that requires a gradient. Otherwise it drops the term. So this reads the features.
    pairs, upstream = zip(features, gradients, strict=True), by_set(upstream)
    return [torch.where(upstream.isnan(), x, gradient) * upstream for x, gradient in pairs]


for _name in "loss", "bare_loss":
    define_operator(
        f"{_name}(Tensor[] features, Tensor? labels, Tensor? probabilities, Tensor? weights,"
        " Tensor? bandwidths, float[] problem, bool with_gradient) -> Tensor[]",
        _run,
        lambda x, *others: empty_results([y.contiguous() for y in promoted(x)], others[5]),
    )
torch.library.register_autograd("dstl_ops::loss", _backward, setup_context=_setup)
torch.library.register_vmap("dstl_ops::loss", _run_each)
torch.library.impl("dstl_ops::bare_loss", "Autograd", torch.library.fallthrough_kernel)


class _CompiledLoss(torch.autograd.Function):
    """torch.compile traces through this, so its graph calls an operator that has no autograd.

    The graph would otherwise pass through the Python wrapper of `loss` in each call, to no effect.
    """

    @staticmethod
    def forward(ctx: Any, problem: Problem, *tensors: Any) -> Tensor:
        operands, features = Operands(*tensors[:4]), tensors[4:]
        loss, *gradients = torch.ops.dstl_ops.bare_loss.default(
            list(features), *operands, numbers_of(problem), True
        )
        ctx.of_bandwidths = None
        if operands.bandwidths is not None:  # the compiler drops this if nothing needs it
            ctx.of_bandwidths = bandwidth_gradient(problem, features, operands, gradients)
        ctx.save_for_backward(*gradients, *features)
        return cast(Tensor, loss)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        tensors, of_bandwidths = ctx.saved_tensors, summed_over_sets(ctx.of_bandwidths, upstream)
        half = len(tensors) // 2
        return *[None] * 4, of_bandwidths, *_scaled(tensors[:half], tensors[half:], upstream)


def call_in_compile(
    with_gradient: bool, problem: Problem, operands: Operands, features: Features
) -> Tensor:
    if with_gradient:
        # torch.compile refuses a function that is given one tensor twice.
        distinct: list[Tensor] = []
        for x in features:
            distinct.append(x.clone() if any([x is y for y in distinct]) else x)  # noqa: C419
        loss: Tensor = _CompiledLoss.apply(problem, *operands, *distinct)
    else:
        numbers = numbers_of(problem)
        loss = torch.ops.dstl_ops.bare_loss.default(list(features), *operands, numbers, False)[0]
    return loss


class _LossAndGradients(torch.autograd.Function):
    """torch.func always asks for a differentiable backward, and seldom differentiates it.

    So the gradients are outputs like the loss, and only their own derivative takes the reference.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(problem: Callable[[], Problem], *tensors: Any) -> tuple[Tensor, ...]:
        operands, features = Operands(*tensors[:4]), tensors[4:]
        loss, *gradients = call_operator(True, problem(), operands, features)
        return loss, *_with_bandwidths(problem(), features, operands, gradients)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.set_materialize_grads(False)
        save(ctx, inputs[0](), inputs[5:], Operands(*inputs[1:5]), *output[1:])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *seeds: Tensor | None) -> Gradients:
        features, operands, gradients = saved(ctx)
        found = [x * (0 if upstream is None else by_set(upstream)) for x in gradients]
        bandwidths = [] if operands.bandwidths is None else [operands.bandwidths]
        if bandwidths:
            found[-1] = found[-1].sum_to_size(bandwidths[0].shape)
        if any(x is not None for x in seeds):

            def along_seeds(rows: Features, learnt: list[Tensor]) -> Any:
                own = Operands(*operands[:3], *learnt)
                first = torch.func.grad(lambda x: reference.discrepancy(ctx.problem, x, own).sum())
                outputs = _with_bandwidths(ctx.problem, rows, own, first(rows))
                pairs = zip(outputs, seeds, strict=True)
                return sum((y * seed).sum() for y, seed in pairs if seed is not None)

            # A narrower dtype would round the seeds, and the bandwidth's terms before they cancel.
            wide = [x.double() for x in features]
            of_rows, of_bandwidths = torch.func.grad(along_seeds, (0, 1))(wide, bandwidths)
            found = list(map(torch.add, found, [*of_rows, *of_bandwidths]))
        return *[None] * 4, found.pop() if bandwidths else None, *found


def _with_bandwidths(
    problem: Problem, features: Features, operands: Operands, gradients: list[Tensor]
) -> list[Tensor]:
    if operands.bandwidths is None:
        return gradients
    return [*gradients, bandwidth_gradient(problem, features, operands, gradients)]


def call_under_transform(problem: Problem, operands: Operands, features: Features) -> Tensor:
    if not torch.is_grad_enabled():
        return call_operator(False, problem, operands, features)[0]
    # torch.func would take a tuple apart, so the problem goes inside a function.
    loss: Tensor = _LossAndGradients.apply(lambda: problem, *operands, *features)[0]
    return loss
