"""What was saved with format version 1 still loads, and gives the numbers that it gave then.

`stored/` holds a torch.export program that calls every operator, its inputs, outputs and gradients,
and the state dict of its layer. Never regenerate them: add files for a new version.
"""

from pathlib import Path

import oracle
import pytest
import torch
from calls import total
from torch.testing import assert_close

import dstl_ops
from dstl_ops._ops.operands import weight_matrix
from dstl_ops.backends.constants import DISTINCT_PAIRS

load_file = pytest.importorskip("safetensors.torch").load_file
STORED = Path(__file__).with_name("stored")


def recorded(kind):
    tensors = load_file(STORED / "ops.safetensors")
    return [tensors[name] for i in range(len(tensors)) if (name := f"{kind}.{i}") in tensors]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch 2.14 saved the program")
@pytest.mark.parametrize("backend_name", ["reference", "cpu-baseline"])
def test_an_exported_program(device):
    inputs = recorded("input")
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    outputs = torch.export.load(STORED / "ops.pt2").module()(*inputs)
    assert_close(list(outputs), recorded("output"))
    assert_close(list(torch.autograd.grad(total(outputs), leaves)), recorded("gradient"))


@pytest.mark.parametrize("with_gradient", [False, True])
def test_the_operator_of_format_version_2(with_gradient):
    """As version 2 recorded an unbiased, weighted mk_mmd under a Laplace kernel of two scales."""
    generator = torch.Generator().manual_seed(0)
    shapes = (6, 3), (5, 3), (6,), (5,)
    leaves = [torch.rand(x, generator=generator).double().requires_grad_() for x in shapes]
    weights = weight_matrix(DISTINCT_PAIRS, *leaves[2:])
    found, *unread = torch.ops.dstl_ops.discrepancy(
        leaves[:2], None, None, 6, [], [2], [1.0, 3.0], [0.7], [0], 1.0, 0.0, with_gradient,
        [1.0, 4.0], [1.0, 1.0, 0.0, 0.0], weights,
    )  # fmt: skip
    kernel = dstl_ops.kernels.Laplace(0.7, (1, 4), (1, 3))
    keywords = {"source_weights": leaves[2], "target_weights": leaves[3], "kernel": kernel}
    true = oracle.mk_mmd(*leaves[:2], estimator="unbiased", **keywords)
    assert len(unread) == 2 * with_gradient
    assert_close(*[(x, *torch.autograd.grad(x, leaves)) for x in (found, true)])


def test_the_layers_state_dict():
    layer = dstl_ops.nn.SAConvLSTM1d(2, 3, 4, stride=2)
    layer.load_state_dict(load_file(STORED / "layer.safetensors"))
    assert_close(layer(recorded("input")[5])[0], recorded("output")[-1])
