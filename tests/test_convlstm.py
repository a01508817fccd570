"""The layer on every back end, against the paper's recurrence in float64."""

from functools import partial

import pytest
import torch
from convlstm_oracle import assert_close_to_oracle, oracle_layer, outputs_and_gradients
from torch.utils._python_dispatch import TorchDispatchMode

from dstl_ops import use_backend
from dstl_ops.backends.convlstm import ConvLstmArgs
from dstl_ops.backends.reference import REFERENCE
from dstl_ops.nn import SAConvLSTM1d

NAMES = ["weight_ih", "weight_hh", "bias", "attention_weight"]
CPU = ["cpu-avx512", "cpu-avx2", "cpu-baseline"]


def make(shape, hidden, taps, stride=1, state=False, dtype=torch.float32):
    """The layer as a function of its input, its parameters and any state, and those tensors."""
    torch.manual_seed(0)
    layer = SAConvLSTM1d(shape[2], hidden, taps, stride=stride, attention_kernel_size=5)
    torch.nn.init.normal_(layer.bias)
    states = [torch.randn(1, shape[0], hidden, -(-shape[3] // stride)) for _ in range(2 * state)]

    def call(frames, *tensors):
        parameters = dict(zip(NAMES, tensors, strict=False))
        output, last = torch.func.functional_call(layer, parameters, (frames, tensors[4:] or None))
        return output, *last

    tensors = [torch.randn(shape), *(getattr(layer, name) for name in NAMES), *states]
    return call, [x.detach().to(dtype) for x in tensors]


def check(device, shape, hidden, taps, stride=1, roundings=1, **options):
    call, inputs = make(shape, hidden, taps, stride, **options)
    return assert_close_to_oracle(call, partial(oracle_layer, stride), inputs, device, roundings)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves(device, dtype):
    # One channel, since rounded gates can change which channel holds the max.
    found = check(device, (2, 2, 2, 19), 1, 3, state=True, dtype=dtype, roundings=4)
    assert {x.dtype for x in found} == {dtype}


@pytest.mark.parametrize("backend_name", CPU)
@pytest.mark.parametrize(
    ("count", "arguments"),
    [
        (2, ((7, 4, 1, 512), 20, 32, 8)),
        (3, ((2, 2, 20, 901), 9, 3)),
        (2, ((3, 2, 40, 30), 37, 9)),
        (3, ((1, 2, 1, 4100), 4, 3)),
    ],
    ids=str,
)
def test_threads_and_panels(device, threads, count, arguments):
    threads(count)
    torch.testing.assert_close(check(device, *arguments), check(device, *arguments), rtol=0, atol=0)


@pytest.mark.parametrize("spike", [100, 1000, 32767])
@pytest.mark.parametrize(("index", "taps", "stride"), [(0, 32, 8), (0, 3, 1), (5, 3, 1)])
def test_a_spike_in_the_input_or_the_state_spares_its_neighbours(
    device, index, taps, stride, spike
):
    call, inputs = make((2, 2, 2, 100), 4, taps, stride, state=True)
    inputs[index][0, 1, 0, 10] = spike
    assert_close_to_oracle(call, partial(oracle_layer, stride), inputs, device)


def test_input_without_gradient(device):
    call, inputs = make((2, 2, 21, 19), 3, 3)
    frames, *parameters = (x.to(device) for x in inputs)
    found = outputs_and_gradients(partial(call, frames), parameters)
    expected = outputs_and_gradients(call, [frames, *parameters])
    torch.testing.assert_close(found, expected[:3] + expected[4:])


def test_without_gradient_and_in_two_parts(device):
    layer = SAConvLSTM1d(2, 3, 3, device=device)
    frames = torch.randn(2, 3, 2, 11, device=device)
    whole, last = layer(frames)
    with torch.no_grad():
        first, state = layer(frames[:, :1])
        rest, state = layer(frames[:, 1:], state)
    torch.testing.assert_close((torch.cat([first, rest], 1), state), (whole, last))
    assert all(x.is_contiguous() for x in (whole, *last))


def test_keeps_at_most_half_of_what_autograd_would():
    call, inputs = make((4, 4, 1, 512), 20, 32, 8)

    def saved_bytes():
        sizes = {}

        def count(x):
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        leaves = [x.requires_grad_() for x in inputs]
        with torch.autograd.graph.saved_tensors_hooks(count, lambda x: x):
            outputs = call(*leaves)
        count(outputs[0])
        return sum(sizes.values()) - sum(x.nbytes for x in leaves)

    ours = saved_bytes()
    with use_backend("reference"):
        assert ours <= saved_bytes() / 2


STATE = torch.zeros(1, 2, 3, 5)


@pytest.mark.parametrize(
    ("frames", "state", "error", "message"),
    [
        (torch.zeros(2, 1, 9), None, ValueError, r"\[B, T, 1, L\].*\[2, 1, 9\]"),
        (torch.zeros(2, 4, 3, 9), None, ValueError, r"\[B, T, 1, L\].*\[2, 4, 3, 9\]"),
        (torch.zeros(2, 0, 1, 9), None, ValueError, "T and L above 0"),
        (torch.zeros(2, 4, 1, 9).double(), None, TypeError, "float32, but got torch.float64"),
        (torch.zeros(2, 4, 1, 9, device="meta"), None, ValueError, "input on meta"),
        (torch.zeros(2, 4, 1, 9), STATE, TypeError, r"a pair \(h_0, c_0\)"),
        (torch.zeros(2, 4, 1, 9), (STATE, STATE[0]), ValueError, r"c_0.*\[1, 2, 3, 5\]"),
    ],
)
def test_errors_name_the_cause(frames, state, error, message):
    with pytest.raises(error, match=message):
        SAConvLSTM1d(1, 3, 3, stride=2)(frames, state)


def test_sizes_are_checked():
    with pytest.raises(ValueError, match="stride must be at least 1, but got 0"):
        SAConvLSTM1d(1, 3, 3, stride=0)
    with pytest.raises(ValueError, match="must be odd, but got 4"):
        SAConvLSTM1d(1, 3, 3, attention_kernel_size=4)
    with pytest.raises(TypeError, match="kernel_size must be an integer"):
        SAConvLSTM1d(1, 3, (3,))
    layer = SAConvLSTM1d(1, 3, 3)
    layer.bias = torch.nn.Parameter(torch.zeros(3))
    with pytest.raises(ValueError, match=r"must be \[12\], but is \[3\]"):
        layer(torch.zeros(2, 4, 1, 9))


def test_the_stepwise_path_never_convolves_more_states_at_once_than_autograd_would():
    """cuDNN's workspace for a long kernel grows with the batch, and can take gigabytes."""
    batches = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.convolution_backward.default and args[2].shape[1] == 3:
                batches.append(len(args[0]))
            return operator(*args, **(kwargs or {}))

    inputs = make((5, 4, 2, 19), 3, 4)[1]
    layer = ConvLstmArgs(*inputs, None, None, 1)
    output, _, *tape = REFERENCE.layer_forward(layer, True)
    with Watch():
        REFERENCE.layer_backward(layer, output, *tape, output, None, True)
    assert batches == [5, 5, 5]
