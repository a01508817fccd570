"""The SA-ConvLSTM layer's arguments, and the layer as a fused step between torch's convolutions.

Only the recurrent convolution and the step run once per time step. The input's convolution and its
gradients take all steps in one call, and a zero first state is never convolved.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad

Step = Callable[..., tuple[Tensor, ...]]


class ConvLstmArgs(NamedTuple):
    """All tensors have one dtype, except that `attention` is at least float32."""

    input: Tensor  # [B, T, C, input length]
    weight_ih: Tensor  # [4H, C, K]
    weight_hh: Tensor  # [4H, H, K]
    bias: Tensor  # [4H]
    attention: Tensor  # [4, 2, odd]
    hidden: Tensor | None  # [B, H, L]. The state is given whole, or else is zero
    cell: Tensor | None
    stride: int

    def state_shape(self) -> tuple[int, int, int]:
        length = (self.input.shape[3] + self.stride - 1) // self.stride
        return self.input.shape[0], self.weight_hh.shape[1], length

    def padding(self) -> tuple[int, int]:
        """As `padding="same"` has it: an even kernel reaches further to the right."""
        taps = self.weight_ih.shape[2]
        return (taps - 1) // 2, taps // 2

    def empty_results(self, with_tape: bool) -> "ConvLstmResults":
        (batch, channels, length), steps = self.state_shape(), self.input.shape[1]
        taped, empty = steps if with_tape else 0, self.input.new_empty
        return ConvLstmResults(
            empty((batch, steps, channels, length)),
            empty((batch, channels, length)),
            empty((taped, batch, 4 * channels, length)),
            empty((taped, batch, channels, length)),
        )

    def empty_gradients(self, input_wanted: bool) -> list[Tensor]:
        """One for each tensor. Where there is no gradient to give, it has no elements."""
        tensors = self.input if input_wanted else None, *self[1:5], self.hidden, self.cell
        return [self.input.new_empty(0) if x is None else x.new_empty(x.shape) for x in tensors]


class ConvLstmResults(NamedTuple):
    """The last two are the tape, which is all that backward needs beside inputs and output."""

    output: Tensor  # [B, T, H, L]
    last_cell: Tensor  # [B, H, L]
    gates: Tensor  # [T, B, 4H, L]
    cells: Tensor  # [T, B, H, L], as each step receives them


def forward(step: Step, layer: ConvLstmArgs, with_tape: bool) -> ConvLstmResults:
    batch, steps = layer.input.shape[:2]
    gates = _convolve(
        layer.input.transpose(0, 1).flatten(0, 1), layer.weight_ih, layer.bias, layer.stride
    )
    gates = gates.contiguous().unflatten(0, (steps, batch))
    hidden = layer.hidden
    cell = gates.new_zeros(layer.state_shape()) if layer.cell is None else layer.cell
    outputs, cells = [], []
    for now in gates:
        if hidden is not None:
            now += _convolve(hidden, layer.weight_hh, None, 1)
        if with_tape:
            cells.append(cell)
        hidden, cell = step(now, cell, layer.attention)
        outputs.append(hidden)
    if with_tape:
        return ConvLstmResults(torch.stack(outputs, 1), cell, gates, torch.stack(cells))
    no_gates, no_cells = gates.new_empty(0, *gates.shape[1:]), cell.new_empty(0, *cell.shape)
    return ConvLstmResults(torch.stack(outputs, 1), cell, no_gates, no_cells)


def backward(
    step: Step,
    layer: ConvLstmArgs,
    output: Tensor,
    gates: Tensor,
    cells: Tensor,
    output_gradient: Tensor,
    cell_gradient: Tensor | None,
    input_wanted: bool,
) -> list[Tensor]:
    """Gradients as `empty_gradients` lays them out, from the output and the tape."""
    batch, steps = layer.input.shape[:2]
    unwanted = [layer.input.new_empty(0) for _ in range(3)]
    # The batch comes first, as in the input, so that neither needs a copy.
    gates_gradient = gates.new_empty(batch, steps, *gates.shape[2:])
    of_weight_hh = torch.zeros_like(layer.weight_hh, dtype=layer.attention.dtype)
    of_attention, carried = [], None
    for t in reversed(range(steps)):
        upstream = output_gradient[:, t] if carried is None else output_gradient[:, t] + carried
        now, cell_gradient, attention_gradient = step(
            gates[t], cells[t], layer.attention, upstream, cell_gradient
        )
        gates_gradient[:, t] = now
        of_attention.append(attention_gradient)
        if (hidden := output[:, t - 1] if t > 0 else layer.hidden) is not None:
            # For a long kernel cuDNN takes an FFT, whose workspace grows with the batch. One call
            # for all steps would multiply it by their number.
            carried, of_weight, _ = _convolve_backward(now, hidden, layer.weight_hh, 1, True, False)
            of_weight_hh += of_weight
    del now, upstream

    frames, all_steps = layer.input.flatten(0, 1), gates_gradient.flatten(0, 1)
    of_frames, of_weight_ih, of_bias = _convolve_backward(
        all_steps, frames, layer.weight_ih, layer.stride, input_wanted, True
    )
    gradients = [
        of_frames.unflatten(0, (batch, steps)) if input_wanted else unwanted[0],
        of_weight_ih,
        of_weight_hh.to(gates.dtype),
        of_bias,
        torch.stack(of_attention).sum(0),
    ]
    if layer.hidden is None:
        gradients += unwanted[1:]
    else:
        assert carried is not None and cell_gradient is not None
        gradients += carried, cell_gradient
    return [gradient.contiguous() for gradient in gradients]


def _pad_by_hand(signal: Tensor, weight: Tensor, stride: int) -> tuple[Tensor, int]:
    """Returns the padding that is left to torch, which pads both ends alike.

    So an even kernel's extra zero is added here. So are all zeros if the signal lasts only one
    stride, where torch's bfloat16 convolution on a CPU gives the weight a wrong gradient.
    """
    taps = weight.shape[2]
    if signal.shape[2] <= stride:
        return pad(signal, ((taps - 1) // 2, taps // 2)), 0
    return signal if taps % 2 else pad(signal, (0, 1)), (taps - 1) // 2


def _convolve(signal: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    signal, padding = _pad_by_hand(signal, weight, stride)
    return conv1d(signal, weight, bias, stride, padding)


def _convolve_backward(
    upstream: Tensor, signal: Tensor, weight: Tensor, stride: int, of_signal: bool, of_bias: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the signal, the weight and the bias. One that is not asked for is None."""
    padded, padding = _pad_by_hand(signal, weight, stride)
    settings = [len(weight)], [stride], [padding], [1], False, [0], 1, [of_signal, True, of_bias]
    first, *rest = torch.ops.aten.convolution_backward.default(upstream, padded, weight, *settings)
    start = (weight.shape[2] - 1) // 2 - padding
    return first.narrow(2, start, signal.shape[2]) if of_signal else first, rest[0], rest[1]
