"""The check that decides whether the CUDA back end may use its tensor cores."""

import pytest
import torch

from dstl_ops.backends import first_use
from dstl_ops.backends.reference import REFERENCE


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda results: results[0].fill_(torch.nan), "off by nan"),
        (lambda results: results[2][-1].zero_(), "off by"),
        (lambda results: 1 / 0, r"failed to run \(division by zero\)"),
    ],
    ids=["nan", "one-row", "error"],
)
def test_it_waits_for_the_end_of_a_capture_and_names_the_fault(monkeypatch, spoil, message):
    def discrepancy(on_tensor_cores, *arguments):
        REFERENCE.discrepancy(*arguments)
        if on_tensor_cores:
            spoil(arguments[-1])

    cpu = torch.device("cpu")
    check = first_use.TensorCoreCheck("Mock", cpu, discrepancy, None, None, 1)
    with monkeypatch.context() as during_capture:
        during_capture.setattr(first_use, "is_capturing", lambda device: True)
        assert not check.passes()
    with pytest.warns(RuntimeWarning, match=message):
        assert not check.passes()
