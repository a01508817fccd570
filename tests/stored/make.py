"""Writes NAME.pt2 and NAME.safetensors with whichever dstl_ops is installed: `make.py NAME`.

The program calls every operator. The other file has its inputs, outputs and gradients, and the
state dict of its layer.
"""

import sys

import torch
from safetensors.torch import save_file

import dstl_ops
from dstl_ops.kernels import Energy, Laplace, Polynomial, RationalQuadratic


class EveryOp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = dstl_ops.nn.SAConvLSTM1d(2, 3, 4, stride=2)

    def forward(self, s, t, labels, logits, weights, frames, bandwidth, gates):
        probs, learnt = logits.softmax(2), RationalQuadratic(bandwidth, (0.5, 3), alpha=2)
        return (
            dstl_ops.lmmd(s, t, labels, probs[1], detach_bandwidth=False),
            dstl_ops.lmmd(s, t, labels, probs[1], classes="all", kernel=Laplace("median")),
            dstl_ops.mk_mmd(s, t, estimator="unbiased", source_weights=weights, kernel=learnt),
            dstl_ops.mk_mmd(s, t, estimator="linear", kernel=Energy()),
            dstl_ops.mk_mmd(s, t, kernel=Polynomial()),
            dstl_ops.jmmd([s, probs[0]], [t, probs[1]]),
            dstl_ops.cor_mmd(s, t, alpha=3.0, kernel_num=3),
            *dstl_ops.sa_convlstm_step(gates, gates[:, :2], self.layer.attention_weight),
            self.layer(frames)[0],
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    module, labels = EveryOp(), torch.arange(6) % 3
    inputs = [*torch.randn(2, 6, 5), labels, torch.randn(2, 6, 3), torch.rand(6)]
    inputs += torch.randn(2, 3, 2, 11), torch.tensor(4.0), torch.randn(2, 8, 9)
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    program = torch.export.export(module, tuple(inputs))
    for node in program.graph.nodes:  # which would store the paths of this machine
        node.meta.pop("stack_trace", None)
    torch.export.save(program, f"{sys.argv[1]}.pt2")

    outputs = module(*inputs)
    flat = torch.cat([x.flatten() for x in outputs])
    total = (flat * torch.arange(1, len(flat) + 1).cos()).sum()
    gradients = torch.autograd.grad(total, [x for x in inputs if x.requires_grad])
    tensors = dict(module.layer.state_dict())
    for kind, found in ("input", inputs), ("output", outputs), ("gradient", gradients):
        tensors |= {f"{kind}.{i}": x.detach().contiguous() for i, x in enumerate(found)}
    save_file(tensors, f"{sys.argv[1]}.safetensors")
