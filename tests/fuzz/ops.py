"""For each op, a function that draws a call of it."""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import NamedTuple

import cases
import oracle
import torch
from convlstm_oracle import oracle_layer, oracle_step

import dstl_ops
from dstl_ops.backends import constants, selection
from dstl_ops.backends.interface import Operands, Plan, Problem

from . import data, many
from .trial import FAMILIES, Trial, draw_kernel, layer_keywords


def loss(op, draw):
    own = {}
    if op in ("mk_mmd", "jmmd"):
        own["estimator"] = draw.by_share({"biased": 3, "unbiased": 2, "linear": 1})
    if op == "lmmd":
        own["classes"] = draw.choice(["shared", "all"])
    if op == "cor_mmd":
        own = {"alpha": draw.between(0.1, 100), "beta": draw.between(0.1, 10)}
    is_weighted = op == "mk_mmd" and own["estimator"] != "linear" and draw.chance(0.5)
    needs_two = "cor" in op or is_weighted or own.get("estimator", "biased") != "biased"
    n, m, width = data.batch_shape(draw, 1 + needs_two)
    m = n if own.get("estimator") == "linear" else m
    dtype, classes = draw.by_share(data.DTYPES), draw.size(1, draw.choice([5, 40, 400]))
    labels = draw.indices(classes, n + m)

    count = draw.by_share({1: 1, 2: 4, 3: 1, 8: 0.1}) if op == "jmmd" else 1
    has_kernel = op != "coral" and draw.chance(0.5)
    families = [draw.by_share(FAMILIES) if has_kernel else None for _ in range(count)]
    allows_extremes = "cor" not in op and count == 1 and families != ["Polynomial"]
    stacks = [data.rows(draw, labels, n, width, dtype, allows_extremes)]
    for _ in range(1, count):
        stacks.append(data.rows(draw, labels, n, draw.size(1, 40), dtype, False))
    has_defaults = op == "coral" or (count == 2 and not has_kernel and draw.chance(0.5))
    if has_defaults and count == 2:
        stacks[1] = data.probabilities(draw, labels, classes)
    layers = [] if has_defaults else list(map(partial(layer_keywords, draw), stacks, families))

    layout, inputs, groups, named = draw.layout(), [], {}, {}

    def add(x, group=None):
        inputs.append(layout(x) if x.numel() > 1 else x)
        if group:
            groups.setdefault(group, []).append(len(inputs) - 1)
        return len(inputs) - 1

    is_frozen = draw.chance(0.1, "only the source learns")
    for z in stacks:
        add(z[:n].to(dtype), "features")
        add(z[n:].to(dtype), None if is_frozen else "features")
    per_row = []
    if op == "lmmd":
        predicted = data.probabilities(draw, labels[n:], classes)
        if draw.chance(0.2, "masked pseudo-labels"):
            predicted = predicted.round() * draw.mask(m, 0.7)[:, None]
        per_row = [add(labels[:n]), add(predicted.to(draw.choice([dtype, torch.float32])))]
    learns_weights = is_weighted and draw.chance(0.5, "learnt weights")
    for name, rows in ("source_weights", n), ("target_weights", m):
        if is_weighted and draw.chance(0.75):
            weights = data.row_weights(draw, rows).to(torch.promote_types(dtype, torch.float32))
            named[name] = add(weights, "weights" if learns_weights else None)
    bandwidths = [
        x if x is None else add(x, draw.choice([None, f"bandwidth {i}"]))
        for i, (_, x) in enumerate(layers)
    ]

    def case_of(tensors):
        each = [
            build(None if i is None else tensors[i])
            for (build, _), i in zip(layers, bandwidths, strict=True)
        ]
        keywords = {name: tensors[i] for name, i in named.items()} | own
        for name in each[0] if each else ():
            keywords[name] = tuple([x[name] for x in each]) if op == "jmmd" else each[0][name]
        features, classes = list(tensors[: 2 * count]), tuple([tensors[i] for i in per_row])
        return cases.Case(op, features, classes, keywords)

    def call(library, *tensors):
        case = case_of(tensors)
        return (case.call(library, case.features),)

    keywords = case_of(inputs).keywords
    shown = {name: x for name, x in keywords.items() if name not in named and x is not None}
    return Trial(
        "loss",
        partial(call, dstl_ops),
        partial(call, oracle),
        inputs,
        groups,
        [*draw.notes, f"{shown!r:.400}"],
        case_of(inputs).kernel_size,
        (n + m) ** 2 * width * (op != "coral"),
    )


def _samples(draw):
    n, m, width = data.batch_shape(draw, 2)
    dtype, family = draw.by_share(data.DTYPES), draw.by_share(FAMILIES)
    labels = draw.indices(draw.size(1, 40), n + m)
    z = data.rows(draw, labels, n, width, dtype, family != "Polynomial")
    kernel, layout = draw_kernel(draw, z, family)[0](None), draw.layout()
    return [layout(x.to(dtype)) for x in (z[:n], z[n:])], kernel


def two_sample_test(draw):
    inputs, kernel = _samples(draw)
    block = draw.size(1, min(map(len, inputs)) // 2) if draw.chance(0.3) else 1
    case = cases.Case("mk_mmd", inputs, (), {"estimator": "unbiased", "kernel": kernel})

    def ours(*samples):
        found = dstl_ops.mmd_test(*samples, kernel=kernel, permutations=9, block=block, seed=0)
        return (found.null.new_tensor(found.statistic),)

    def exact(*samples):
        return (case.call(oracle, samples),)

    notes = [*draw.notes, f"block={block}", f"{kernel!r:.400}"]
    bin_sums = min(sum(map(len, inputs)) // block, 128) * len(getattr(kernel, "scales", [1]))
    return Trial("loss", ours, exact, inputs, {}, notes, case.kernel_size, bin_sums=bin_sums)


def block_sums(draw):
    inputs, kernel = _samples(draw)
    width, count = inputs[0].shape[1], sum(map(len, inputs))
    fields = vars(kernel)
    if "scales" in fields:  # as the test hands them over: falling, and with the median found
        bandwidth = "mean" if kernel.bandwidth == "median" else kernel.bandwidth
        fields = fields | {"bandwidth": bandwidth, "weights": None}
        fields["scales"] = sorted(kernel.scales, reverse=True)
    kernel = type(kernel)(**fields)
    singles = [type(kernel)(**fields | {"scales": [x]}) for x in fields.get("scales", ())]
    cuts = draw.sample(range(1, count), draw.size(1, min(count - 1, 131)))
    starts = torch.tensor([0, *sorted(cuts), count])
    members = torch.eye(len(cuts) + 1).double().repeat_interleave(starts.diff(), 0)
    pairs = members.T @ torch.ones(count, count).double().triu(1) @ members
    parts = draw.choice([1, 1, 3])

    def centred(sums):
        """A back end may take any one constant from each scale."""
        return (sums - pairs * sums.sum((1, 2), keepdim=True) / pairs.sum(),)

    def ours(*samples):
        spec, device = kernel.describe(width), samples[0].device
        problem = Problem(constants.BY_DOMAIN, constants.DISTINCT_PAIRS, (spec,), 1.0, 0.0)
        is_wide = samples[0].dtype is torch.float64
        plan = Plan(constants.TILES, constants.FLOAT64 if is_wide else constants.FLOAT32)
        rest = [x.contiguous() for x in samples], Operands(), starts.to(device)
        run = partial(selection.select(device).sum_blocks, problem)
        sums = sum(run(plan._replace(rank=i, ranks=parts), *rest) for i in range(parts))
        return centred(sums.cpu())

    def exact(*samples):
        grams = (oracle.gram(torch.cat(samples), x).double() for x in singles or [kernel])
        return centred(torch.stack([members.T @ x.triu(1) @ members for x in grams]))

    def size():
        case = cases.Case("mk_mmd", inputs, (), {"estimator": "unbiased", "kernel": kernel})
        return case.kernel_size() * float(pairs.norm())

    notes = [*draw.notes, f"{len(pairs)} bins in {parts} parts", f"{kernel!r:.400}"]
    bin_sums = len(pairs) * max(len(singles), 1) * parts
    return Trial("sums", ours, exact, inputs, {}, notes, size, bin_sums=bin_sums)


def _attention(draw):
    taps = 2 * draw.by_share({3: 4, 0: 1, 1: 1, 2: 1, draw.randint(4, 20): 1}) + 1
    return draw.normal(4, 2, taps) / taps**0.5


def step(draw):
    dtype, layout = draw.by_share(data.DTYPES), draw.layout()
    batch, channels, length = draw.size(1, 5), draw.size(1, 40), draw.size(1, 300)
    gates = draw.normal(batch, 4 * channels, length) * draw.between(0.01, 10)
    if draw.chance(0.15, "tied maxima"):
        gates = gates.round().clamp(max=1)
    weight = _attention(draw).to(draw.choice([dtype, torch.promote_types(dtype, torch.float32)]))
    inputs = [gates.to(dtype), draw.normal(batch, channels, length).to(dtype), weight]
    used = draw.by_share({(0, 1): 4, (0,): 1, (1,): 1})

    def outputs(function, *tensors):
        found = function(*tensors)
        return tuple([found[i] for i in used])

    functions = (partial(outputs, x) for x in (dstl_ops.sa_convlstm_step, oracle_step))
    groups = {"gates": [0], "cell": [1], "attention": [2]}
    return Trial("cell", *functions, list(map(layout, inputs)), groups, draw.notes)


def layer(draw):
    dtype, layout = draw.by_share(data.DTYPES), draw.layout()
    batch, steps, channels, hidden = (draw.size(1, x) for x in (5, 5, 24, 24))
    if draw.chance(0.1):  # more samples than a small GPU has blocks
        batch, hidden = draw.size(5, 20), draw.size(1, 4)
    taps, stride = draw.size(1, 33), draw.size(1, 9)
    length = draw.size(1, 100 * stride)
    shapes = {"weight_ih": (channels, taps), "weight_hh": (hidden, taps), "bias": ()}
    weights = {name: draw.normal(4 * hidden, *x) for name, x in shapes.items()}
    weights = {name: x / x[0].numel() ** 0.5 for name, x in weights.items()}
    weights["attention_weight"] = attention = _attention(draw)
    movable = {}
    if dtype.itemsize == 2 and hidden > 1:
        # Rounded gates can change which channel holds the max, and so gets its gradient. The max
        # thus has no weight, and a second derivative must not give it one.
        attention[:, 1] = 0
        movable[4] = attention != 0
    frames = draw.normal(batch, steps, channels, length) * draw.between(0.01, 2)
    if dtype.itemsize > 2 and draw.chance(0.1, "a spike"):
        frames.view(-1)[draw.randrange(frames.numel())] = draw.between(10, 3000)
    state = [draw.normal(1, batch, hidden, -(-length // stride)) for _ in range(2)]
    tensors = frames, *weights.values(), *(state if draw.chance(0.5) else ())
    sizes = {"stride": stride, "attention_kernel_size": attention.shape[2]}
    module = dstl_ops.nn.SAConvLSTM1d(channels, hidden, taps, **sizes)
    used = draw.by_share({(0, 1, 2): 3, (0,): 2, (2,): 1})

    def ours(frames, *rest):
        parameters = dict(zip(weights, rest[:4], strict=True))
        arguments = frames, rest[4:] or None
        if torch.jit.is_tracing():  # which refuses functional_call
            (own := copy(module))._parameters = parameters
            output, last = own.forward(*arguments)
        else:
            output, last = torch.func.functional_call(module, parameters, arguments)
        return tuple([(output, *last)[i] for i in used])

    def exact(*tensors):
        found = oracle_layer(stride, *tensors)
        return tuple([found[i] for i in used])

    names = ["input", *weights, "h_0", "c_0"][: len(tensors)]
    first = draw.chance(0.3, "the input does not learn")
    groups = {name: [i] for i, name in enumerate(names) if i >= first}
    inputs, notes = [layout(x.to(dtype)) for x in tensors], [*draw.notes, f"stride={stride}"]
    return Trial(
        "cell",
        ours,
        exact,
        inputs,
        groups,
        notes,
        roundings=4,
        follows_autocast=True,
        movable=movable,
    )


class Op(NamedTuple):
    draw: Callable
    share: float
    is_differentiable: bool = True


OPS = {
    "lmmd": Op(partial(loss, "lmmd"), 4),
    "mk_mmd": Op(partial(loss, "mk_mmd"), 5),
    "jmmd": Op(partial(loss, "jmmd"), 3),
    "coral": Op(partial(loss, "coral"), 1),
    "cor_mmd": Op(partial(loss, "cor_mmd"), 1.5),
    "sets": Op(many.sets, 4),
    "energy_score": Op(many.energy_score, 1),
    "multi_mmd": Op(many.multi_mmd, 2),
    "pairwise_mmd": Op(many.pairwise_mmd, 1.5, is_differentiable=False),
    "step": Op(step, 1.5),
    "layer": Op(layer, 2),
    "mmd_test": Op(two_sample_test, 1, is_differentiable=False),
    "block-sums": Op(block_sums, 1, is_differentiable=False),
}
