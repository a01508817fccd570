"""The gate step of the spatial-attention ConvLSTM, for each gate x of i, f, g and o:

x ← x · σ(w_x ⋆ [mean of x over its channels; max of x over its channels])
c′ = σ(f) · c + σ(i) · tanh(g)        h′ = σ(o) · tanh(c′)
"""

from torch import Tensor

from ._ops.autograd.gate import step
from ._ops.checks import is_floats, not_floats, not_on_one_device


def sa_convlstm_step(
    gates: Tensor, cell: Tensor, attention_weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Masks the gates by spatial attention, and updates the state.

    Args:
        gates: [B, 4H, L], the summed convolutions, in torch.nn.LSTM's order i, f, g, o.
        cell: [B, H, L].
        attention_weight: [4, 2, K] with K odd: each gate's zero-padded convolution over the mean
            and the max of its channels. The first of several equal maxima gets the gradient.

    Returns:
        The new hidden state and cell, each [B, H, L], in the wider dtype of `gates` and `cell`.
    """
    weight = attention_weight
    if not (is_floats(gates) and is_floats(cell) and is_floats(weight)):
        raise not_floats(gates=gates, cell=cell, attention_weight=weight)
    shape = cell.shape
    if len(shape) != 3 or shape[1] == 0 or shape[2] == 0:
        raise ValueError(f"cell must be [B, H, L] with H and L above 0, but got {list(shape)}")
    if gates.shape != (shape[0], 4 * shape[1], shape[2]):
        raise ValueError(
            f"gates must be [B, 4H, L], which is {[shape[0], 4 * shape[1], shape[2]]} for a cell "
            f"of {list(shape)}, but got {list(gates.shape)}"
        )
    taps = weight.shape
    if len(taps) != 3 or taps[0] != 4 or taps[1] != 2 or taps[2] % 2 == 0:
        raise ValueError(f"attention_weight must be [4, 2, K] with K odd, but got {list(taps)}")
    if not gates.device == cell.device == weight.device:
        raise not_on_one_device(gates=gates, cell=cell, attention_weight=weight)
    return step(gates, cell, weight)
