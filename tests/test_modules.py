"""Each loss module is its function with the keywords kept."""

import copy
import inspect
import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from cases import make
from torch.testing import assert_close

import dstl_ops
from dstl_ops import nn

KERNEL = {"kernel_mul": 3, "kernel_num": 2, "kernel_weights": [1, 4]}
MODULES = {
    "lmmd": (nn.LMMDLoss, {"classes": "all", "fix_sigma": 9, **KERNEL}),
    "mk_mmd": (nn.MKMMDLoss, {"estimator": "unbiased", "detach_bandwidth": False, **KERNEL}),
    "jmmd": (nn.JMMDLoss, {"fix_sigma": (7, None), "detach_bandwidth": False, **KERNEL}),
    "coral": (nn.CORALLoss, {}),
    "cor_mmd": (nn.CorMMDLoss, {"alpha": 9, "beta": 2, "fix_sigma": 5, **KERNEL}),
}


def run_module(op, module):
    return replace(make(op), keywords={}).run(SimpleNamespace(**{op: module}))


@pytest.mark.parametrize("op", MODULES)
def test_the_signature_is_the_functions(op):
    module = MODULES[op][0]
    forward = list(inspect.signature(module().forward).parameters.values())
    keywords = list(inspect.signature(module).parameters.values())
    expected = inspect.signature(getattr(dstl_ops, op)).parameters
    assert {parameter.name: parameter for parameter in forward + keywords} == expected


@pytest.mark.parametrize("op", MODULES)
def test_keywords_reach_the_function_and_survive_copies(op):
    module_type, keywords = MODULES[op]
    module, expected = module_type(**keywords), replace(make(op), keywords=keywords).run()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)), compiled):
        assert_close(run_module(op, each), expected)
    assert not module.state_dict()


def test_a_keyword_may_change_between_steps():
    module = nn.CorMMDLoss(alpha=5.0)
    run_module("cor_mmd", module)
    module.alpha = 0.0
    assert_close(run_module("cor_mmd", module), make("mk_mmd").run())
    assert repr(module).startswith("CorMMDLoss(alpha=0.0, beta=1.0, kernel_mul=2.0")


def test_a_class_count_is_not_taken_for_another_argument():
    with pytest.raises(TypeError, match="positional"):
        nn.LMMDLoss(10)


def test_a_bandwidth_may_have_the_one_dimension_that_fsdp_demands():
    features = make("mk_mmd").features
    found = []
    for shape in (), (1,):
        module = dstl_ops.nn.MKMMDLoss(fix_sigma=torch.nn.Parameter(torch.full(shape, 9.0)))
        (loss := module(*features)).backward()
        found.append((loss, module.fix_sigma.grad.sum()))
    torch.testing.assert_close(*found, rtol=0, atol=0)
