"""The SA-ConvLSTM: its gate step, and the layer."""

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad

from ..convlstm import ConvLstmArgs


def step(gates: Tensor, cell: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Computed in the weight's dtype, which is at least float32."""
    dtype = gates.dtype
    with torch.autocast(gates.device.type, enabled=False):
        gates = gates.to(weight.dtype).unflatten(1, (4, cell.shape[1]))
        # Dividing first avoids overflow. `max` gives a tie's gradient to the first.
        pooled = torch.stack([(gates / cell.shape[1]).sum(2), gates.max(2).values], 2)
        logits = conv1d(pooled.flatten(1, 2), weight, padding=weight.shape[2] // 2, groups=4)
        i, f, g, o = (gates * logits.sigmoid()[:, :, None]).unbind(1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        return (o.sigmoid() * cell.tanh()).to(dtype), cell.to(dtype)


def layer(args: ConvLstmArgs) -> tuple[Tensor, Tensor]:
    """The hidden state of every step, and the last cell."""
    frames = pad(args.input.flatten(0, 1), args.padding())
    from_input = conv1d(frames, args.weight_ih, args.bias, args.stride)
    hidden = args.hidden
    cell = from_input.new_zeros(args.state_shape()) if args.cell is None else args.cell
    outputs = []
    for gates in from_input.unflatten(0, args.input.shape[:2]).unbind(1):
        if hidden is not None:
            gates = gates + conv1d(pad(hidden, args.padding()), args.weight_hh)
        hidden, cell = step(gates, cell, args.attention)
        outputs.append(hidden)
    return torch.stack(outputs, 1), cell
