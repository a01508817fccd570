"""The SA-ConvLSTM as the DSTLN paper writes it, gate by gate and tap by tap, and its tolerance."""

from functools import partial

import torch
from cases import allowed_error


def correlate(signal, weight, stride=1):
    """[B, C, L] with [O, C, K], zero-padded to keep the length."""
    taps, length = weight.shape[2], signal.shape[2]
    padded = torch.nn.functional.pad(signal, ((taps - 1) // 2, taps // 2))
    return sum(weight[:, :, k] @ padded[:, :, k : k + length : stride] for k in range(taps))


def oracle_step(gates, cell, weight):
    def attend(x, own):
        is_max = x == x.amax(1, keepdim=True)
        first = is_max & (is_max.cumsum(1) == 1)
        pooled = torch.stack([x.mean(1), (x * first).sum(1)], 1)
        return x * correlate(pooled, own[None]).sigmoid()

    i, f, g, o = map(attend, gates.chunk(4, 1), weight)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def oracle_layer(stride, frames, weight_ih, weight_hh, bias, attention, *state):
    hidden, cell = (x[0] for x in state) if state else (None, 0)
    outputs = []
    for frame in frames.unbind(1):
        gates = correlate(frame, weight_ih, stride) + bias[:, None]
        hidden = torch.zeros_like(gates.chunk(4, 1)[0]) if hidden is None else hidden
        hidden, cell = oracle_step(gates + correlate(hidden, weight_hh), cell, attention)
        outputs.append(hidden)
    return torch.stack(outputs, 1), hidden[None], cell[None]


def outputs_and_gradients(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*leaves)
    generator = torch.Generator().manual_seed(1)
    # Every dtype holds these exactly.
    upstream = [torch.randn(x.shape, generator=generator).mul(8).round().div(8) for x in outputs]
    upstream = [seed.to(x) for seed, x in zip(upstream, outputs, strict=True)]
    gradients = torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True)
    return [x.detach().cpu() for x in (*outputs, *gradients)]


def assert_close_to_oracle(function, oracle, inputs, device, roundings=1):
    """Holds outputs and gradients, by norm, to docs/convlstm.md's bounds, and returns them."""
    found = outputs_and_gradients(function, [x.to(device) for x in inputs])
    true = outputs_and_gradients(oracle, [x.double() for x in inputs])
    arithmetic = 1e-12 if found[0].dtype == torch.float64 else 1e-5

    def plain_error(index):
        plain = outputs_and_gradients(oracle, [x.float() for x in inputs])
        return float((plain[index] - true[index]).norm())

    for index, (ours, exact) in enumerate(zip(found, true, strict=True)):
        assert ours.shape == exact.shape
        rounding = max(torch.finfo(x.dtype).eps for x in (ours, found[0])) * roundings
        error, bound = float((ours - exact).norm()), (arithmetic + rounding) * float(exact.norm())
        if ours.dtype == torch.float32:  # a result of very few numbers can cancel, in any code
            bound = allowed_error(error, bound, partial(plain_error, index))
        assert error <= bound, f"result {index} is off by {error / exact.norm()}"
    return found
