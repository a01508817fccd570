"""A minute of the fuzzer, on fixed seeds: every op on every back end, and on every route."""

import zlib
from itertools import count

import fuzz
import pytest
from conftest import find_backend

import dstl_ops

TRIALS = {"reference": 8, "interpreted": 3, "gpu-triton": 4}  # and otherwise 16
# test_pytorch.py compiles every op with Inductor, all at once.
ROUTES = [x for x in fuzz.ROUTES if x not in ("eager", "inductor")]


def run(trials, *fixed):
    """Each combination has seeds of its own. A seed whose call cannot take the route is skipped."""
    for seed in count(zlib.crc32(repr(fixed).encode())):
        trials -= fuzz.check(fuzz.choose(seed, *fixed)) is not None
        if trials == 0:
            return


@pytest.mark.parametrize("op", fuzz.OPS)
def test_back_ends(backend_name, op):
    find_backend(backend_name)
    run(TRIALS.get(backend_name, 16), op, backend_name, "eager")


@pytest.mark.parametrize(
    "route, op", [(route, op) for route in ROUTES for op in fuzz.OPS if fuzz.suits(op, route)]
)
def test_routes(route, op):
    run(2 if fuzz.ROUTES[route].share >= 2 else 1, op, None, route)


@pytest.mark.parametrize(
    "case",
    [
        # An outlier's product with itself must stay out of the polynomial's typical term.
        (169981725330, "block-sums", "cpu-baseline", "eager"),
        (169981725330, "block-sums", "emulated", "eager"),
        # The second derivative of a float32 bandwidth, beside float64 rows.
        (169981721979, "jmmd", "cpu-baseline", "func-second-derivative"),
        # The second derivative of float32 weights, beside bfloat16 rows.
        (569114410759, "mk_mmd", "cpu-baseline", "func-second-derivative"),
        # Near rows whose distance cancels to 0 do not coincide, and keep their slope.
        (169981725254, "jmmd", "emulated", "eager"),
        # Bfloat16 samples under float16 autocast.
        (169981726660, "mmd_test", "reference", "autocast"),
        # And the backward pass of bfloat16 groups under it.
        (275112802590, "multi_mmd", "emulated", "autocast"),
        # A spike of 39 among ones, whose rounding error Winograd's transform spreads.
        (338069626588, "layer", "cpu-baseline", "eager"),
        # The second derivative of a learnt bandwidth that is as narrow as the clusters.
        (334474046492, "mk_mmd", "cpu-baseline", "func-second-derivative"),
        (334474046492, "mk_mmd", "cpu-baseline", "second-derivative"),
        # The slope of a tanh near −1.
        (334474050133, "step", "cpu-avx2", "eager"),
        # A row that is far from all others gets none of their gradients' rounding errors.
        (334474049767, "lmmd", "reference", "eager"),
        # The only rows that count coincide, so the gradient is exactly 0.
        (230716024496, "lmmd", "reference", "vmap"),
        # A large ensemble's fair score, whose pair weights do not sum to 0.
        (501059197924, "energy_score", "reference", "eager"),
        # A learnt bandwidth whose gradient comes from one of several tight clusters.
        (501059190560, "jmmd", "cpu-avx2", "eager"),
        # Bfloat16 frames that are shorter than the stride, step by step.
        (501059199758, "layer", "interpreted", "eager"),
        # Learnt weights of two rows, on which the unbiased estimate's own term does not depend.
        (200353920111, "mk_mmd", "emulated", "eager"),
    ],
    ids=str,
)
def test_rare_cases(case):
    find_backend(case[2])
    assert fuzz.check(fuzz.choose(*case)) is not None


@pytest.mark.parametrize(
    "route, spoil, message",
    [
        ("eager", lambda x: x + 1e-3 * x.detach(), "result 0"),
        ("eager", lambda x: x + 1e-3 * (x - x.detach()), "the gradient"),
        ("jvp", lambda x: x + 1e-3 * (x - x.detach()), "the slope"),
        ("second-derivative", lambda x: x + 1e-2 * (x - x.detach()) ** 2, "the curvature"),
    ],
)
def test_the_fuzzer_sees_a_small_error(monkeypatch, route, spoil, message):
    right = dstl_ops.mk_mmd
    monkeypatch.setattr(dstl_ops, "mk_mmd", lambda *x, **keywords: spoil(right(*x, **keywords)))
    with pytest.raises(AssertionError, match=message):
        run(5, "mk_mmd", "cpu-baseline", route)
