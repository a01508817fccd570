"""Draws calls on batches of sets, and on rows in groups.

The inputs are plain rows, which each call shapes for itself. So the routes may treat them as they
do those of any other loss.
"""

import math

import cases
import oracle
import torch

import dstl_ops

from . import data
from .trial import FAMILIES, Trial, layer_keywords


def _set_shape(draw, least_rows):
    """Sets, source rows, target rows and features."""
    most = draw.by_share(
        {
            (40, 6, 40): 5,
            (20, 24, 70): 3,
            (3, 90, 300): 2,
            (5, 5, 3000): 1,
            (2, 330, 5): 0.3,
            (20, 9, 700): 1,
            (40, 70, 1): 1,
        }
    )
    n = draw.size(max(least_rows, most[1] // 4), most[1])
    return draw.size(1, most[0]), n, draw.size(least_rows, most[1]), draw.size(1, most[2])


def _rows(draw, n, m, width, allows_extremes):
    dtype, layout = draw.by_share(data.DTYPES), draw.layout()
    z = data.rows(draw, draw.indices(draw.size(1, 40), n + m), n, width, dtype, allows_extremes)
    return z, [layout(x.to(dtype)) for x in (z[:n], z[n:])]


def _with_kernel(draw, n, m, width):
    """The inputs, their groups for the judge, and a function from them to the kernel's keywords."""
    family = draw.by_share(FAMILIES) if draw.chance(0.5) else None
    z, inputs = _rows(draw, n, m, width, family != "Polynomial")
    build, bandwidth = layer_keywords(draw, z, family)
    if bandwidth is None:
        return inputs, {"features": [0, 1]}, lambda tensors: build(None)
    learnt = {"features": [0, 1], "bandwidth 0": [2]}
    return [*inputs, bandwidth], learnt, lambda tensors: build(tensors[2])


def sets(draw):
    estimator = draw.by_share({"biased": 3, "unbiased": 2, "linear": 1})
    least = 1 + (estimator == "unbiased")
    count, n, m, width = _set_shape(draw, least)
    m = n if estimator == "linear" else m
    inputs, learnt, keywords = _with_kernel(draw, count * n, count * m, width)

    is_masked, is_padded = draw.chance(0.5, "masked"), draw.chance(0.4)
    kept = [[draw.randint(least, x) if is_masked else x for _ in range(count)] for x in (n, m)]
    masks = []
    for rows, sizes in zip((n, m), (kept[0], kept[estimator != "linear"]), strict=True):
        places = torch.arange(rows) if is_padded else draw.normal(count, rows).argsort(1)
        masks.append(places < torch.tensor(sizes)[:, None])

    def ours(*tensors):
        source, target = tensors[0].reshape(count, n, width), tensors[1].reshape(count, m, width)
        given = {}
        if is_masked:
            own = [x.to(source.device) for x in masks]
            given = {"source_mask": own[0], "target_mask": own[1]}
            source = source + torch.where(own[0], 0, math.nan)[..., None].to(source.dtype)
            target = target + torch.where(own[1], 0, math.inf)[..., None].to(target.dtype)
        options = {"batched": True, "estimator": estimator}
        return (dstl_ops.mk_mmd(source, target, **options, **given, **keywords(tensors)),)

    def each(tensors):
        sides = zip(tensors[0].split(n), tensors[1].split(m), *masks, strict=True)
        options = keywords(tensors) | {"estimator": estimator}
        return [cases.Case("mk_mmd", [x[a], y[b]], (), options) for x, y, a, b in sides]

    def exact(*tensors):
        return (torch.stack([x.call(oracle, x.features) for x in each(tensors)]),)

    def size():
        return math.hypot(*[x.kernel_size() for x in each(inputs)])

    notes = [*draw.notes, f"{count} sets", estimator, f"{keywords(inputs)!r:.400}"]
    return Trial(
        "loss",
        ours,
        exact,
        inputs,
        learnt,
        notes,
        size,
        (n + m) ** 2 * width,
    )


def energy_score(draw):
    fair = draw.chance(0.6, "fair")
    count, members, _, width = _set_shape(draw, 1 + fair)
    shape = () if draw.chance(0.3) else (width,)
    width = math.prod(shape)
    _, inputs = _rows(draw, count * members, count, width, True)

    def ours(x, y):
        return (
            dstl_ops.energy_score(
                x.reshape(count, members, *shape), y.reshape(count, *shape), fair
            ),
        )

    def exact(x, y):
        pairs = zip(x.split(members), y, strict=True)
        return (torch.stack([oracle.energy_score(*pair, fair) for pair in pairs]),)

    def size():
        x, y = (x.double() for x in inputs)
        return float((x.reshape(count, members, width) - y[:, None]).norm(dim=2).mean(1).norm())

    notes, products = [*draw.notes, f"{count} ensembles"], (members + 1) ** 2 * width
    return Trial("loss", ours, exact, inputs, {"features": [0, 1]}, notes, size, products)


def _grouped(draw, least_rows):
    n, m, width = data.batch_shape(draw, least_rows)
    inputs, learnt, keywords = _with_kernel(draw, n, m, width)
    count = draw.size(2, (n + m) // least_rows)
    skew = draw.choice([1, 1, 3])  # so that a few groups have most rows
    further = [int(count * draw.random() ** skew) for _ in range(n + m - least_rows * count)]
    numbers = [*range(count)] * least_rows + further
    numbers = sorted(numbers) if draw.chance(0.3, "sorted") else draw.sample(numbers, n + m)
    names = torch.tensor(draw.sample(range(-(2**40), 2**40), count))
    labels = (names.double() if draw.chance(0.2) else names)[numbers]
    draw.notes += f"{count} groups", f"{keywords(inputs)!r:.400}"
    return inputs, learnt, keywords, labels


def _stack(tensors):
    with torch.autocast(tensors[0].device.type, enabled=False):
        return torch.cat(tensors[:2])


def multi_mmd(draw):
    inputs, learnt, keywords, labels = _grouped(draw, 1)

    def call(library):
        return lambda *x: (library.multi_mmd(_stack(x), labels.to(x[0].device), **keywords(x)),)

    size = cases.Case("mk_mmd", inputs[:2], (), keywords(inputs)).kernel_size
    products = len(labels) ** 2 * inputs[0].shape[1]
    return Trial(
        "loss",
        call(dstl_ops),
        call(oracle),
        inputs,
        learnt,
        draw.notes,
        size,
        products,
    )


def pairwise_mmd(draw):
    estimator = draw.choice(["biased", "unbiased"])
    inputs, _, keywords, labels = _grouped(draw, 1 + (estimator == "unbiased"))
    names = labels.unique()
    place = draw.randrange(len(names)) if draw.chance(0.5, "against one") else None

    def options(tensors):
        named = keywords(tensors) | {"estimator": estimator}
        return {name: x for name, x in named.items() if name != "detach_bandwidth"}

    def ours(*x):
        against = None if place is None else names[place].item()
        return (dstl_ops.pairwise_mmd(_stack(x), labels, against, **options(x)),)

    def exact(*x):
        matrix = oracle.pairwise_mmd(_stack(x), labels, **options(x))
        return (matrix if place is None else matrix[place],)

    def size():
        entries = len(names) ** (2 if place is None else 1)
        return cases.Case("mk_mmd", inputs[:2], (), options(inputs)).kernel_size() * entries**0.5

    return Trial("loss", ours, exact, inputs, {}, [*draw.notes, estimator], size)
