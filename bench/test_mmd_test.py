"""The two-sample test, from the samples to the p-value, beside its rivals."""

from collections.abc import Callable
from functools import partial

import peers
import pytest
import rivals
import torch
from harness import machine
from harness.race import RIVAL_TOLERANCE, Contender, compiled, errors_above
from harness.results import ON_TRITON, OURS, Timing
from torch import Tensor
from workloads import features
from workloads.cases import HEADLINE, MAIN, REST, Case, Setting

import dstl_ops

# Source rows, target rows, features and permutations.
SHAPES = [(1000, 1000, 64, 999), (10_000, 10_000, 64, 999), (200, 200, 10, 199)]
SHAPES += [(200, 200, 2048, 999), (500, 1500, 256, 199), (2000, 2000, 2048, 199)]
SHAPES += [(3000, 3000, 10, 999), (5000, 5000, 256, 499)]
AT_SCALE, MOST_BYTES_AT_SCALE = (50_000, 50_000, 80, 999), 500e6
# Of the statistic. Where the median comes from a draw, each contender makes its own draw.
DRAWN_MEDIAN_TOLERANCE = 2e-2


def samples(shape: tuple[int, ...]) -> list[Tensor]:
    return [x.to(machine.DEVICE) for x in features.random(Case("mmd_test", shape[:3]))[:2]]


def describe(shape: tuple[int, ...]) -> str:
    return "{} + {} × {}, {} permutations".format(*shape)


def statistic_of(test: Callable[..., tuple], *arguments: object, **keywords: object) -> Callable:
    return lambda: [torch.as_tensor(test(*arguments, **keywords)[0], dtype=torch.float64)]


def inaccuracies(rows: int, timings: dict[str, Timing]) -> list[str]:
    def bound(timing: Timing) -> float:
        if rows > rivals.EXACT_MEDIAN_ROWS:
            return DRAWN_MEDIAN_TOLERANCE
        return Setting.tolerance if timing.role == "ours" else RIVAL_TOLERANCE

    return errors_above(bound, timings)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(
            shape,
            id="x".join(map(str, shape)),
            marks=pytest.mark.row("mmd_test", HEADLINE if shape in SHAPES[:2] else MAIN),
        )
        for shape in SHAPES
    ],
)
def test_mmd_test(measure: Callable[..., None], shape: tuple[int, ...]) -> None:
    (source, target), rows, permutations = samples(shape), sum(shape[:2]), shape[3]
    ours = statistic_of(dstl_ops.mmd_test, source, target, permutations=permutations)
    plain = partial(statistic_of, rivals.mmd_test, source, target, permutations)
    # The compiler drops the copy, and with it the stores of the work in place.
    tile = compiled(lambda products, *terms: rivals.gaussian_tile(products.clone(), *terms))
    contenders = {
        OURS: Contender(ours, "ours", shows_memory=True),
        "eager": Contender(plain(), "rival"),
        "compiled": Contender(plain(tile), "rival", compiles=True),
    }
    if machine.GPU_PLAN:
        on_triton = dstl_ops.use_backend("triton")(ours)
        contenders[ON_TRITON] = Contender(on_triton, "ours", compiles=True)
    if peers.has_alibi_detect(rows, permutations):
        peer = peers.alibi_detect(source, target, permutations)
        contenders["alibi-detect"] = Contender(peer, "rival", is_comparable=False)
    truth = statistic_of(rivals.mmd_test, source.double(), target.double(), 0)
    with machine.matmul_precision("highest"):
        judge = partial(inaccuracies, rows)
        measure("random, float32", describe(shape), contenders, truth, judge=judge)


@pytest.mark.row("mmd_test", REST)
def test_mmd_test_at_scale(measure: Callable[..., None]) -> None:
    def excess(timings: dict[str, Timing]) -> list[str]:
        peaks = [timing.peak_bytes or 0 for timing in timings.values()]
        return [f"it takes {peak / 1e6:,.0f} MB" for peak in peaks if peak > MOST_BYTES_AT_SCALE]

    test = partial(dstl_ops.mmd_test, *samples(AT_SCALE), permutations=AT_SCALE[3])
    ours = Contender(test, "ours", shows_memory=True, runs_once=not machine.ON_GPU)
    measure("at scale, float32", describe(AT_SCALE), {OURS: ours}, judge=excess)
