"""Every op as a module with inputs, so that one suite puts them all through PyTorch's features."""

from dataclasses import dataclass
from functools import partial

import cases
import torch
from torch.utils._pytree import tree_leaves

import dstl_ops


class Apply(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@dataclass
class Call:
    module: torch.nn.Module
    inputs: list  # those that get a gradient require one
    batch_dims: list  # for each input, the name of its first dimension, or None if that is fixed

    def leaves(self):
        return [x for x in (*self.inputs, *self.module.parameters()) if x.requires_grad]

    def as_function(self, *leaves):
        """The outputs, from other values for `leaves()`."""
        given = iter(leaves)
        inputs = tuple(next(given) if x.requires_grad else x for x in self.inputs)
        parameters = {name: next(given) for name, _ in self.module.named_parameters()}
        return tuple(tree_leaves(torch.func.functional_call(self.module, parameters, inputs)))

    def run(self, function=None, **options):
        """The outputs and the gradients, through the module or through a stand-in for it."""
        outputs = tree_leaves((self.module if function is None else function)(*self.inputs))
        return outputs, torch.autograd.grad(total(outputs), self.leaves(), **options)


def total(outputs):
    """A scalar whose gradient differs for every element of the outputs, and is nowhere 1."""
    flat = torch.cat([x.flatten() for x in tree_leaves(outputs)])
    return (flat * torch.arange(1, len(flat) + 1, device=flat.device).cos()).sum()


def _loss(variant, rows, dtype, device, width=5, **keywords):
    case = cases.make(variant, rows, rows + 3, width, 3, dtype, seed=rows, **keywords).to(device)
    count = len(case.features)
    module = Apply(lambda *x: case.call(dstl_ops, x[:count], x[count:]))
    inputs = [*case.leaves(), *case.classes]
    return Call(module, inputs, ["n" if len(x) == rows else "m" for x in inputs])


def _with_every_operand(rows, dtype, device, width=5, **unused):
    """Row weights, and a kernel whose bandwidth is learned."""
    case = cases.make("mk_mmd", rows, rows + 3, width, 3, dtype, seed=rows).to(device)

    def loss(source, target, weights, bandwidth):
        kernel = dstl_ops.kernels.RationalQuadratic(bandwidth, (0.5, 3), alpha=2)
        return dstl_ops.mk_mmd(
            source, target, estimator="unbiased", kernel=kernel, source_weights=weights
        )

    bandwidth = torch.tensor(4.0, dtype=dtype, device=device, requires_grad=True)
    inputs = [*case.leaves(), torch.arange(rows, device=device) % 3, bandwidth]
    return Call(Apply(loss), inputs, ["n", "m", "n", None])


def _normal(dtype, device, *shapes):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator) for shape in shapes]
    return [x.to(device, dtype).requires_grad_() for x in values]


def _step(rows, dtype, device):
    inputs = _normal(dtype, device, (rows, 12, 19), (rows, 3, 19), (4, 2, 7))
    return Call(Apply(dstl_ops.sa_convlstm_step), inputs, ["n", "n", None])


def _layer(rows, dtype, device):
    torch.manual_seed(0)
    layer = dstl_ops.nn.SAConvLSTM1d(2, 3, 4, stride=2).to(device, dtype)
    return Call(layer, _normal(dtype, device, (rows, 3, 2, 19)), ["n"])


class _FromState(torch.nn.Module):
    """Takes the state as two more inputs, each with the batch first."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, frames, hidden, cell):
        return self.layer(frames, (hidden[None], cell[None]))


def _layer_from_state(rows, dtype, device):
    call = _layer(rows, dtype, device)
    state = _normal(dtype, device, (rows, 3, 10), (rows, 3, 10))
    return Call(_FromState(call.module), call.inputs + state, ["n"] * 3)


LOSSES = {
    "lmmd": partial(_loss, "lmmd"),
    "mk_mmd": partial(_loss, "mk_mmd-unbiased", kernel_num=3, kernel_weights=[1, 0.5, 2]),
    "mk_mmd-linear": partial(_loss, "mk_mmd-linear"),
    "jmmd": partial(_loss, "jmmd"),
    "mk_mmd-kernel": _with_every_operand,
    "coral": partial(_loss, "coral"),
    "cor_mmd": partial(_loss, "cor_mmd"),
}
OPS = {**LOSSES, "step": _step, "layer": _layer, "layer-state": _layer_from_state}


def make(op, device="cpu", rows=6, dtype=torch.float32, **keywords):
    return OPS[op](rows, dtype, device, **keywords)


def make_smooth(op, device):
    """For finite differences, which see through a detached bandwidth."""
    has_bandwidth = op in LOSSES and op != "coral"
    keywords = {"detach_bandwidth": False} if has_bandwidth else {}
    return make(op, device, 4, torch.float64, **keywords)
