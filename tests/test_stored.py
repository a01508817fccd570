"""What each released version saved still loads, and gives the numbers that it gave then.

For each format version, `stored/` holds a torch.export program that calls every operator, its
inputs, outputs and gradients, and the state dict of its layer. They come from d9e4d82, 875bd09 and
a629d25. Never regenerate them: add files for a new version with stored/make.py.
"""

from pathlib import Path

import pytest
import torch
from calls import total
from torch.testing import assert_close

import dstl_ops

load_file = pytest.importorskip("safetensors.torch").load_file
STORED = Path(__file__).with_name("stored")
VERSIONS = ["v1", "v2", "v3"]


def recorded(version, kind):
    tensors = load_file(STORED / f"{version}.safetensors")
    return [tensors[name] for i in range(len(tensors)) if (name := f"{kind}.{i}") in tensors]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch 2.14 saved the programs")
@pytest.mark.parametrize("backend_name", ["reference", "cpu-baseline"])
@pytest.mark.parametrize("version", VERSIONS)
def test_an_exported_program(device, version):
    inputs = recorded(version, "input")
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    outputs = torch.export.load(STORED / f"{version}.pt2").module()(*inputs)
    assert_close(list(outputs), recorded(version, "output"))
    assert_close(list(torch.autograd.grad(total(outputs), leaves)), recorded(version, "gradient"))


@pytest.mark.parametrize("version", VERSIONS)
def test_the_layers_state_dict(version):
    saved = load_file(STORED / f"{'v1-layer' if version == 'v1' else version}.safetensors")
    layer = dstl_ops.nn.SAConvLSTM1d(2, 3, 4, stride=2)
    layer.load_state_dict({name: saved[name] for name in layer.state_dict()})
    assert_close(layer(recorded(version, "input")[5])[0], recorded(version, "output")[-1])
