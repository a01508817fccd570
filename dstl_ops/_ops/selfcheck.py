"""`python -m dstl_ops --check`: a back end against the reference in float64, on every path.

The public package comes in as the argument `api`, because it imports this one.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, float64

from ..backends.cases import LAYER, MULTI, PAIRWISE, SCORE, SETS, STEP, TEST, Case, cases

SECONDS_PER_TIMING, LAYER_STEPS = 0.05, 3


PANEL_ROWS = {"cuda": 4096, "cpu": 1536}  # The most that any device of the type takes.


class Results(NamedTuple):
    values: Sequence[Tensor]
    gradients: Sequence[Tensor]


def prepare(
    api: ModuleType, case: Case, device: torch.device, dtype: torch.dtype | None = None
) -> Callable[[], Results]:
    """The case's forward and backward pass. With a `dtype`, the same inputs are widened to it."""
    generator = torch.Generator().manual_seed(0)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device="cpu")

    def place(x: Tensor) -> Tensor:
        return x.to(case.dtype).to(dtype or case.dtype).to(device)

    build = {STEP: _step, LAYER: _layer, SETS: _sets, SCORE: _sets}.get(case.op, _loss)
    function, inputs, upstream = build(api, case, normal, place)
    leaves = [place(x).requires_grad_() for x in inputs]
    seeds = [place(x) for x in upstream] or None

    def run() -> Results:
        values = function(*leaves)
        gradients = (
            () if case.op in (TEST, PAIRWISE) else torch.autograd.grad(values, leaves, seeds)
        )
        return Results([x.detach() for x in values], gradients)

    return run


_Normal = Callable[..., Tensor]
_Place = Callable[[Tensor], Tensor]
# A function, its inputs, and the gradients of its results unless that is one scalar.
_Problem = tuple[Callable[..., Sequence[Tensor]], list[Tensor], list[Tensor]]


def _loss(api: ModuleType, case: Case, normal: _Normal, place: _Place) -> _Problem:
    n, m, width = case.shape
    logits = 4 * normal(n + m, case.classes)
    labels, probs, features = logits.argmax(1), logits.softmax(1), normal(n + m, width)
    if case.collapsed:
        features = normal(case.classes, width)[labels] + 0.02 * features
    # The domains differ enough that the loss does not cancel, so its error can be relative.
    inputs = [features[:n], 1.2 * features[n:] + 0.5]
    loss, keywords = getattr(api, case.op), _keywords(api, case)
    if case.op in (MULTI, PAIRWISE):
        rows, labels = (
            features + normal(case.classes, width)[labels],
            labels.to(place(probs).device),
        )
        return lambda x: [loss(x, labels, **keywords)], [rows], []
    if case.weighted:
        weights = place(normal(n + m).relu()).split([n, m])
        keywords["source_weights"], keywords["target_weights"] = weights
    if case.op == TEST:
        return lambda *x: _as_tensors(loss(*x, seed=0, block=1, **keywords)), inputs, []
    if case.op == "jmmd":
        inputs += probs.split([n, m])
        return lambda *x: [loss(x[::2], x[1::2], **keywords)], inputs, []
    target_probs = place(probs[n:])
    classes = [labels[:n].to(target_probs.device), target_probs] if case.op == "lmmd" else []
    return lambda *x: [loss(*x, *classes, **keywords)], inputs, []


def _sets(api: ModuleType, case: Case, normal: _Normal, place: _Place) -> _Problem:
    (sets, n, m, width), keywords = case.shape, _keywords(api, case)
    inputs, upstream = [normal(sets, n, width), 1.2 * normal(sets, m, width) + 0.5], [normal(sets)]
    if case.op == SCORE:
        return lambda x, y: [api.energy_score(x, y[:, 0])], inputs, upstream
    if case.weighted:
        masks = (place(normal(sets, n + m)) > -1).split([n, m], 1)
        keywords["source_mask"], keywords["target_mask"] = masks
    return lambda *x: [api.mk_mmd(*x, batched=True, **keywords)], inputs, upstream


def _keywords(api: ModuleType, case: Case) -> dict[str, Any]:
    if not case.kernel:
        return dict(case.keywords)
    return case.keywords | {"kernel": getattr(api.kernels, case.kernel[0])(*case.kernel[1:])}


def _as_tensors(test: Any) -> list[Tensor]:
    return [test.null.new_tensor(test.statistic), test.null]


def _step(api: ModuleType, case: Case, normal: _Normal, place: _Place) -> _Problem:
    batch, channels, length = case.shape
    inputs = [normal(batch, 4 * channels, length), normal(*case.shape), normal(4, 2, 7) / 3]
    return api.sa_convlstm_step, inputs, [normal(*case.shape), normal(*case.shape)]


def _layer(api: ModuleType, case: Case, normal: _Normal, place: _Place) -> _Problem:
    (batch, channels, length, taps, stride), steps = case.shape, LAYER_STEPS
    layer = api.nn.SAConvLSTM1d(2, channels, taps, stride=stride)
    weights = {
        name: normal(*x.shape) / math.sqrt(x[0].numel()) for name, x in layer.named_parameters()
    }
    if case.dtype.itemsize == 2:  # so that it does not matter which channel rounds to the max
        weights["attention_weight"][:, 1] = 0

    def function(frames: Tensor, *values: Tensor) -> list[Tensor]:
        parameters = dict(zip(weights, values, strict=True))
        return [torch.func.functional_call(layer, parameters, frames)[0]]

    inputs = [normal(batch, steps, 2, length), *weights.values()]
    return function, inputs, [normal(batch, steps, channels, math.ceil(length / stride))]


def errors(found: Results, truth: Results) -> list[float]:
    """Of the values and of any gradients, each the largest of any tensor by relative norm."""

    def error(x: Tensor, true: Tensor) -> Tensor:
        return torch.dist(x.cpu().double(), true.cpu()) / float(true.norm())

    # Tensor.max passes a NaN on, where Python's max may drop it.
    return [
        float(torch.stack([error(x, true) for x, true in zip(*pair, strict=True)]).max())
        for pair in zip(found, truth, strict=True)
        if pair[1]
    ]


def bounds(case: Case) -> tuple[float, ...]:
    """Of the values and of any gradients, from docs/behaviour.md and docs/convlstm.md."""
    rounding = torch.finfo(case.dtype).eps
    if case.op in (STEP, LAYER):
        rounding *= LAYER_STEPS if case.op == LAYER and case.dtype.itemsize == 2 else 1
        return 1e-5 + rounding, 1e-5 + rounding
    if case.dtype.itemsize == 2:
        return 1e-3, 3e-3 + rounding
    bound = 1e-10 if case.dtype is float64 else 1e-4
    return (bound,) if case.op in (TEST, PAIRWISE) else (bound, bound)


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    """The least time of as many calls as fit into a moment, and at least one."""
    times: list[float] = []
    while sum(times) < SECONDS_PER_TIMING:
        start = time.perf_counter()
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


def _compare(api: ModuleType, name: str, device: torch.device, case: Case) -> tuple[str, str]:
    """The figures of a line, and what is wrong, if anything."""
    reference, ours = prepare(api, case, device, float64), prepare(api, case, device)
    with api.use_backend("reference"):
        truth = reference()
        reference_seconds = _seconds(reference, device)
    with api.use_backend(name):
        found, again = ours(), ours()
        seconds = _seconds(ours, device)

    found_errors = errors(found, truth)
    faults = [
        f"the {part}'s error is above {bound:.0e}"
        for part, error, bound in zip(
            ("value", "gradient"), found_errors, bounds(case), strict=False
        )
        if not error <= bound
    ]
    # On a GPU the order of the blocks varies, so a race would show here.
    if not all(map(torch.equal, _flat(found), _flat(again))):
        faults.append("two calls differ")
    figures = " ".join(f"{error:9.0e}" for error in found_errors).ljust(19)
    return f"{figures}{1e3 * seconds:10.3f}{reference_seconds / seconds:9,.0f}x", ", ".join(faults)


def _flat(results: Results) -> Iterator[Tensor]:
    return (x for part in results for x in part)


def check(api: ModuleType, name: str, device: torch.device) -> bool:
    """Prints a line for each case as it ends, and returns whether all were right."""
    chosen, failures = cases(PANEL_ROWS[device.type]), 0
    width = max(len(str(case)) for case in chosen)
    print(f"\n{name:<{width}}    value  gradient        ms  speed-up", flush=True)
    # By default cuDNN may round the layer's convolutions to TF32, and vary their order.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        for case in chosen:
            try:
                figures, fault = _compare(api, name, device, case)
            except Exception as error:  # One case must not hide the others.
                figures, fault = "", f"{error!r:.200}"
            failures += bool(fault)
            print(f"{case!s:<{width}}{figures}" + f"  FAILED: {fault}" * bool(fault), flush=True)
    print(f"{name}: {len(chosen) - failures} of {len(chosen)} cases are right")
    return not failures
