"""What was saved with format version 1 still loads, and gives the numbers that it gave then.

`stored/` holds a torch.export program that calls every operator, its inputs, outputs and gradients,
and the state dict of its layer. Never regenerate them: add files for a new version.
"""

from pathlib import Path

import pytest
import torch
from calls import total
from torch.testing import assert_close

import dstl_ops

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


def test_the_layers_state_dict():
    layer = dstl_ops.nn.SAConvLSTM1d(2, 3, 4, stride=2)
    layer.load_state_dict(load_file(STORED / "layer.safetensors"))
    assert_close(layer(recorded("input")[5])[0], recorded("output")[-1])
