"""The SA-ConvLSTM layer's arguments, and the layer as a fused step between torch's convolutions.

Only the recurrent convolution and the step run once per time step. The input's convolution and
both weight gradients take all steps in one call, and a zero first state is never convolved.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad
from torch.nn.grad import conv1d_input, conv1d_weight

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
    gates = _convolve(_time_major(layer.input), layer.weight_ih, layer.bias, layer.stride)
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
    gates_gradient = torch.empty_like(gates)
    attention_gradients, carried = [], None
    for t in reversed(range(steps)):
        upstream = output_gradient[:, t] if carried is None else output_gradient[:, t] + carried
        gates_gradient[t], cell_gradient, attention_gradient = step(
            gates[t], cells[t], layer.attention, upstream, cell_gradient
        )
        attention_gradients.append(attention_gradient)
        if t > 0 or layer.hidden is not None:
            carried = _signal_gradient(gates_gradient[t], cells[t], layer.weight_hh, 1)

    previous = output[:, :-1]
    if layer.hidden is not None:
        previous = torch.cat([layer.hidden[:, None], previous], 1)
    recurrent = gates_gradient[steps - previous.shape[1] :].flatten(0, 1)
    frames, all_steps = _time_major(layer.input), gates_gradient.flatten(0, 1)
    input_gradient = unwanted[0]
    if input_wanted:
        input_gradient = _signal_gradient(all_steps, frames, layer.weight_ih, layer.stride)
        input_gradient = input_gradient.unflatten(0, (steps, batch)).transpose(0, 1)
    gradients = [
        input_gradient,
        _weight_gradient(all_steps, frames, layer.weight_ih, layer.stride),
        _weight_gradient(recurrent, _time_major(previous), layer.weight_hh, 1),
        all_steps.sum((0, 2)),
        torch.stack(attention_gradients).sum(0),
    ]
    if layer.hidden is None:
        gradients += unwanted[1:]
    else:
        assert carried is not None and cell_gradient is not None
        gradients += carried, cell_gradient
    return [gradient.contiguous() for gradient in gradients]


def _time_major(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(0, 1)


def _pad_for_even_kernel(signal: Tensor, weight: Tensor) -> tuple[Tensor, int]:
    """Torch pads both ends alike, so an even kernel's extra zero is added by hand."""
    taps = weight.shape[2]
    return signal if taps % 2 else pad(signal, (0, 1)), (taps - 1) // 2


def _convolve(signal: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    signal, padding = _pad_for_even_kernel(signal, weight)
    return conv1d(signal, weight, bias, stride, padding)


def _signal_gradient(upstream: Tensor, like: Tensor, weight: Tensor, stride: int) -> Tensor:
    (*leading, length), taps = like.shape, weight.shape[2]
    shape = (*leading, length + 1 - taps % 2)
    gradient: Tensor = conv1d_input(shape, weight, upstream, stride, (taps - 1) // 2)
    return gradient[..., :length]


def _weight_gradient(upstream: Tensor, signal: Tensor, weight: Tensor, stride: int) -> Tensor:
    signal, padding = _pad_for_even_kernel(signal, weight)
    gradient: Tensor = conv1d_weight(signal, weight.shape, upstream, stride, padding)
    return gradient
