"""Arguments that an op refuses, with what it says, and unusual ones that it takes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from cases import OPS, make
from torch.testing import assert_close

import dstl_ops
from dstl_ops.kernels import Energy

KERNEL_OPS = [op for op in OPS if op != "coral"]


@pytest.mark.parametrize(
    "change, error, message",
    [
        (lambda x: x[:, :5], ValueError, "same number of features.*got (5 and 7|7 and 5)"),
        (lambda x: x[:, :0], ValueError, "at least 1, but got (0 and 7|7 and 0)"),
        (lambda x: x[:, 0], ValueError, r"\[rows, features, ...\].*\[\d+\]"),
        (lambda x: x.sum(), ValueError, r"\[rows, features, ...\].*\[\]"),
        (lambda x: x.to("meta"), ValueError, "one device, but got .* on meta"),
        (lambda x: x.numpy(), TypeError, "must be a tensor, but got ndarray"),
        (lambda x: None, TypeError, "must be a tensor, but got NoneType"),
        (lambda x: x.long(), TypeError, "must be float32.*but got torch.int64"),
        (lambda x: x.cfloat(), TypeError, "must be float32.*but got torch.complex64"),
        (lambda x: x.to_sparse(), TypeError, "dense tensor, but got a sparse"),
    ],
)
@pytest.mark.parametrize("which, name", [(0, "source"), (1, "target")])
@pytest.mark.parametrize("op", OPS)
def test_bad_features(op, which, name, change, error, message):
    case = make(op)
    case.features[which] = change(case.features[which])
    with pytest.raises(error, match=message) as raised:
        case(*case.features)
    assert name in str(raised.value)


@pytest.mark.parametrize("n, m", [(0, 5), (5, 0), (0, 0)])
@pytest.mark.parametrize("op", OPS)
def test_an_empty_batch(op, n, m):
    case = make(op, n, m)
    with pytest.raises(ValueError, match=f"at least [12] row.*got {n} and {m}"):
        case(*case.features)


@pytest.mark.parametrize("n, m", [(1, 5), (5, 1)])
@pytest.mark.parametrize("variant", ["coral", "cor_mmd", "mk_mmd-unbiased"])
def test_one_row_where_two_are_needed(variant, n, m):
    case = make(variant, n, m)
    with pytest.raises(ValueError, match=f"at least 2 rows.*got {n} and {m}"):
        case(*case.features)


def test_the_linear_estimator_on_unequal_batches():
    with pytest.raises(ValueError, match="equal batch sizes, but got 13 and 9"):
        dstl_ops.mk_mmd(*make("mk_mmd").features, estimator="linear")


@pytest.mark.parametrize(
    "keywords, error, message",
    [
        ({"kernel_mul": 0}, ValueError, "kernel_mul must be above 0, but got 0"),
        ({"kernel_mul": -2.0}, ValueError, "kernel_mul must be above 0, but got -2.0"),
        ({"kernel_mul": np.nan}, ValueError, "kernel_mul must be finite, but got nan"),
        ({"kernel_mul": "2"}, TypeError, "kernel_mul must be a number, but got str"),
        ({"kernel_num": 0}, ValueError, "kernel_num must be from 1 to 256, but got 0"),
        ({"kernel_num": 257}, ValueError, "kernel_num must be from 1 to 256, but got 257"),
        ({"kernel_num": 5.0}, TypeError, "kernel_num must be an integer, but got float"),
        ({"kernel_num": True}, TypeError, "kernel_num must be an integer, but got bool"),
        ({"kernel_num": 101}, ValueError, r"factor of 1e\+30.*kernel_num=101"),
        ({"kernel_num": 5, "kernel_mul": 1e-8}, ValueError, r"factor of 1e\+30.*kernel_mul=1e-08"),
        ({"fix_sigma": 0}, ValueError, "fix_sigma must be above 0, but got 0"),
        ({"fix_sigma": np.inf}, ValueError, "fix_sigma must be finite, but got inf"),
        ({"fix_sigma": torch.ones(2)}, ValueError, r"fix_sigma .* tensor of one.*shape \[2\]"),
        ({"kernel": "rbf"}, TypeError, "one of dstl_ops.kernels.*'rbf'"),
        ({"kernel": Energy}, TypeError, r"as in Energy\(\), but got <class"),
        ({"kernel": Energy(), "kernel_num": 3}, ValueError, "kernel= takes the place of"),
        ({"detach_bandwidth": "no"}, TypeError, "True or False, but got 'no'"),
        ({"kernel_weights": [1, 2]}, ValueError, r"kernel_num=5 entries, but got \[1, 2\]"),
        ({"kernel_weights": 1.0}, TypeError, "list of numbers, but got float"),
        ({"kernel_weights": [1, 1, -1, 1, 1]}, ValueError, "0 or more.*-1"),
        ({"kernel_weights": [0] * 5}, ValueError, "not all 0"),
        ({"kernel_weights": [1, 1, np.nan, 1, 1]}, ValueError, "kernel_weights must be finite"),
        ({"kernel_weights": torch.ones(5, requires_grad=True)}, TypeError, "get no gradient"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
@pytest.mark.parametrize("op", KERNEL_OPS)
def test_bad_kernel_keywords(op, keywords, error, message):
    make(op, kernel_num=5).run()  # so that a valid setting, which equals some of these, is cached
    with pytest.raises(error, match=message):
        make(op, **keywords).run()


@pytest.mark.parametrize(
    "op, keywords, error, message",
    [
        ("lmmd", {"classes": 10}, ValueError, r"one of \['shared', 'all'\], but got 10"),
        ("mk_mmd", {"estimator": "rbf"}, ValueError, "one of .*'linear'], but got 'rbf'"),
        ("cor_mmd", {"alpha": np.inf}, ValueError, "alpha must be finite, but got inf"),
        ("cor_mmd", {"beta": None}, TypeError, "beta must be a number, but got NoneType"),
        ("jmmd", {"kernel_num": [5, 1, 1]}, ValueError, r"2, one per layer, but got \[5, 1, 1\]"),
        ("jmmd", {"kernel_num": 129, "kernel_mul": 1.1}, ValueError, "total 256 over all layers"),
        ("coral", {"group": "world"}, TypeError, "group must be a process group.*'world'"),
    ],
)
def test_bad_keywords_of_one_loss(op, keywords, error, message):
    with pytest.raises(error, match=message):
        replace(make(op), keywords=keywords).run()


@pytest.mark.parametrize(
    "which, change, error, message",
    [
        (0, lambda x: x[1:], ValueError, r"source_labels .* shape \[13\].*got \[12\]"),
        (0, torch.nn.functional.one_hot, ValueError, r"one class index per .*got \[13, 4\]"),
        (0, lambda x: x.float(), TypeError, "integer class indices, but got torch.float32"),
        (0, lambda x: x.tolist(), TypeError, "source_labels must be a tensor, but got list"),
        (0, lambda x: x.to("meta"), ValueError, "one device.*source_labels on meta"),
        (0, lambda x: x + 1, ValueError, r"\[0, 3\], since target_probs has 4 columns, but got 4"),
        (1, lambda x: x[1:], ValueError, r"target_probs .* \[9, classes\].*got \[8, 4\]"),
        (1, lambda x: x[:, 0], ValueError, r"target_probs .* \[9, classes\].*got \[9\]"),
        (1, lambda x: x.argmax(1), ValueError, r"target_probs .* \[9, classes\].*got \[9\]"),
        (1, lambda x: x.to("meta"), ValueError, "one device.*target_probs on meta"),
        (1, lambda x: x.log(), ValueError, r"If these are logits, pass logits.softmax\(dim=1\)"),
        (1, lambda x: x.softmax(0), ValueError, "summing to 1, but row"),
    ],
)
def test_bad_labels_and_probabilities(which, change, error, message):
    case = make("lmmd")
    classes = list(case.classes)
    classes[which] = change(classes[which])
    with pytest.raises(error, match=message):
        dstl_ops.lmmd(*case.features, *classes)


@pytest.mark.parametrize(
    "layers, error, message",
    [
        (lambda s, t: (s, t), TypeError, "lists of tensors, but got Tensor and Tensor"),
        (lambda s, t: ([], []), ValueError, "from 1 to 8, but got 0 and 0"),
        (lambda s, t: ([s, s], [t]), ValueError, "same length.*got 2 and 1"),
        (lambda s, t: ([s] * 9, [t] * 9), ValueError, "from 1 to 8, but got 9 and 9"),
        (lambda s, t: ([s, s[1:]], [t, t]), ValueError, "13 source and 9 target.*1 has 12 and 9"),
        (lambda s, t: ([s, s], [t, t[:, 1:]]), ValueError, r"target_layers\[1\].*7 and 6"),
        (lambda s, t: ([s, s.to("meta")], [t, t.to("meta")]), ValueError, "layer 1 on meta"),
    ],
)
def test_bad_layers(layers, error, message):
    with pytest.raises(error, match=message):
        dstl_ops.jmmd(*layers(*make("mk_mmd").features))


@pytest.mark.parametrize("array", [tuple, np.array, torch.tensor])
@pytest.mark.parametrize("op", KERNEL_OPS)
def test_numpy_numbers_and_arrays_of_weights(op, array):
    plain = make(op, kernel_mul=3.0, kernel_num=2, fix_sigma=9.0, kernel_weights=[1.0, 0.5])
    numbers = {"kernel_mul": np.float32(3), "kernel_num": np.int64(2), "fix_sigma": np.int32(9)}
    assert_close(make(op, **numbers, kernel_weights=array([1.0, 0.5])).run(), plain.run())


def test_numpy_integers_as_a_layers_sizes():
    layer = dstl_ops.nn.SAConvLSTM1d(*np.array([2, 3, 4]), stride=np.int32(2))
    assert layer(torch.ones(1, 5, 2, 8))[0].shape == (1, 5, 3, 4)


def test_weights_that_change_in_place_are_read_again():
    case = make("mk_mmd", kernel_weights=torch.ones(5))
    before = case(*case.features)
    case.keywords["kernel_weights"] *= 2
    assert_close(case(*case.features), 2 * before)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32], ids=str)
def test_labels_of_any_integer_type(dtype):
    case = make("lmmd")
    labels, probs = case.classes
    assert dstl_ops.lmmd(*case.features, labels.to(dtype), probs) == case(*case.features)


def test_no_gradient_flows_to_the_probabilities():
    case = make("lmmd")
    labels, probs = case.classes
    assert not dstl_ops.lmmd(*case.features, labels, probs.requires_grad_()).requires_grad
