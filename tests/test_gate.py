"""The gate step on every back end, against equation 9 of the DSTLN paper written out in float64."""

import pytest
import torch
from convlstm_oracle import assert_close_to_oracle, oracle_step

from dstl_ops import sa_convlstm_step

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def make(batch, channels, length, taps=7, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(batch, 4 * channels, length), (batch, channels, length), (4, 2, taps)]
    gates, cell, weight = (torch.randn(shape, generator=generator) for shape in shapes)
    return [(2 * gates).to(dtype), cell.to(dtype), (weight / taps**0.5).to(dtype)]


def check(inputs, device, **options):
    return assert_close_to_oracle(sa_convlstm_step, oracle_step, inputs, device, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(device, dtype):
    hidden, cell, *gradients = check(make(2, 5, 37, dtype=dtype), device)
    assert {x.dtype for x in (hidden, cell, *gradients)} == {dtype}


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 1), (2, 3, 2, 7), (1, 2, 5, 41), (3, 20, 64, 7), (1, 67, 19, 3), (1, 3, 1100, 9)],
    ids=str,
)
def test_shapes(device, shape):
    check(make(*shape), device)


@pytest.mark.parametrize("backend_name", ["cpu-avx512", "cpu-avx2", "cpu-baseline"])
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("shape", [(1, 16, 2501), (13, 9, 130), (15, 9, 2001)], ids=str)
def test_threads_share_out_samples_or_positions(device, threads, count, shape):
    threads(count)
    first, again = check(make(*shape), device), check(make(*shape), device)
    torch.testing.assert_close(first, again, rtol=0, atol=0)


def test_half_gates_beside_float32_weights(device):
    gates, cell, weight = make(2, 3, 21)
    hidden, *_, weight_gradient = check([gates.bfloat16(), cell.bfloat16(), weight], device)
    assert (hidden.dtype, weight_gradient.dtype) == (torch.bfloat16, torch.float32)
    assert check([gates.half(), cell, weight], device)[0].dtype == torch.float32


def test_small_gates_keep_their_digits(device):
    gates, cell, weight = make(2, 3, 21)
    check([gates * 1e-6, cell * 1e-6, weight], device)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float32, 100), (torch.float32, 1e30), (torch.float16, 6e4), (torch.float64, 1e200)],
    ids=str,
)
def test_saturated_gates_stay_finite(device, dtype, size):
    gates, cell, weight = make(2, 6, 21, dtype=dtype)
    leaves = [x.to(device).requires_grad_() for x in (gates.sign() * size, cell, weight.abs())]
    outputs = sa_convlstm_step(*leaves)
    gradients = torch.autograd.grad(outputs[0].sum() + outputs[1].sum(), leaves[:2])
    assert all(x.isfinite().all() for x in (*outputs, *gradients))
    expected = oracle_step(*(x.detach().cpu().double() for x in leaves))
    torch.testing.assert_close([x.cpu() for x in outputs], [x.to(dtype) for x in expected])


def test_first_of_equal_maxima_gets_the_gradient(device):
    gates, cell, weight = make(2, 19, 21)
    check([gates.round().clamp(max=1), cell, weight], device)
    check([torch.zeros_like(gates) - 0.5, cell, weight], device)


@pytest.mark.parametrize("which", [0, 1], ids=["gates", "cell"])
def test_nan_reaches_what_depends_on_it(device, which):
    inputs = make(2, 3, 40)
    inputs[which][1, 2, 17] = torch.nan
    outputs = sa_convlstm_step(*(x.to(device) for x in inputs))
    for found, expected in zip(outputs, oracle_step(*inputs), strict=True):
        assert torch.equal(found.isnan().cpu(), expected.isnan())


def test_empty_batch(device):
    gates, cell, weight = (x.to(device).requires_grad_() for x in make(0, 3, 5))
    hidden, _ = sa_convlstm_step(gates, cell, weight)
    hidden.sum().backward()
    assert hidden.shape == (0, 3, 5)
    assert not weight.grad.any()


@pytest.mark.parametrize(
    ("which", "value", "error", "message"),
    [
        (0, torch.zeros(2, 11, 5), ValueError, r"\[2, 12, 5\].*\[2, 11, 5\]"),
        (0, torch.zeros(12, 5), ValueError, r"gates must be \[B, 4H, L\]"),
        (1, torch.zeros(3, 5), ValueError, r"cell must be \[B, H, L\].*\[3, 5\]"),
        (1, torch.zeros(2, 0, 5), ValueError, "H and L above 0"),
        (2, torch.zeros(4, 2, 6), ValueError, r"K odd, but got \[4, 2, 6\]"),
        (2, torch.zeros(1, 2, 7), ValueError, r"\[4, 2, K\]"),
        (2, torch.zeros(4, 2, 7, device="meta"), ValueError, "attention_weight on meta"),
        (0, torch.zeros(2, 12, 5, dtype=torch.int64), TypeError, "gates must be float32"),
        (1, None, TypeError, "cell must be a tensor"),
    ],
)
def test_errors_name_the_cause(which, value, error, message):
    inputs = make(2, 3, 5)
    inputs[which] = value
    with pytest.raises(error, match=message):
        sa_convlstm_step(*inputs)
