"""`python -m dstl_ops --check` passes a right back end, and catches each kind of wrong one."""

import itertools
import runpy
import sys

import pytest
import torch

import dstl_ops
from dstl_ops._ops import selfcheck
from dstl_ops.backends import selection


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command on the first cases of each op, and returns its exit status and output."""
    firsts = {case.op: case for case in reversed(selfcheck.cases(64))}
    monkeypatch.setattr(selfcheck, "cases", lambda rows: [firsts["lmmd"], firsts[selfcheck.STEP]])
    monkeypatch.setattr(selfcheck, "SECONDS_PER_TIMING", 1e-9)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["dstl_ops", *arguments])
        try:
            runpy.run_module("dstl_ops", run_name="__main__")
        except SystemExit as stop:
            return stop.code, capsys.readouterr().out
        return 0, capsys.readouterr().out

    return run


@pytest.mark.parametrize("case", selfcheck.cases(64), ids=str)
def test_the_cpu_passes_every_case(run, monkeypatch, case):
    monkeypatch.setattr(selfcheck, "cases", lambda rows: [case])
    status, output = run("--check", "cpu")
    assert not status, output
    assert "cpu: 1 of 1 cases are right" in output


def test_every_usable_back_end_is_checked_by_default(run):
    status, output = run("--check")
    assert not status, output
    assert "cpu: 2 of 2 cases are right" in output


CALLS = itertools.count()


def crash(loss, target):
    raise RuntimeError("an illegal memory access")


def scaling_the_gradient(factor):
    return lambda loss, target: loss + (factor() - 1) * (loss - loss.detach())


def one_nan_in_the_gradient(loss, target):
    target.register_hook(lambda gradient: gradient.put(torch.tensor(0), torch.tensor(torch.nan)))
    return loss


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda loss, target: loss + 3e-4 * loss.detach(), "the value's error"),
        (scaling_the_gradient(lambda: 1.0003), "the gradient's error"),
        (one_nan_in_the_gradient, "the gradient's error"),
        (scaling_the_gradient(lambda: 1 + 1e-6 * (next(CALLS) % 2)), "two calls differ"),
        (crash, "RuntimeError('an illegal memory access')"),
    ],
    ids=["value", "gradient", "nan", "race", "crash"],
)
def test_a_wrong_back_end_fails_and_the_other_cases_still_run(run, monkeypatch, spoil, fault):
    right = dstl_ops.lmmd

    def wrong_on_the_cpu_back_end(source, target, *classes):
        loss = right(source, target, *classes)
        is_cpu = selection.select(source.device) is selection.load("cpu", source.device)
        return spoil(loss, target) if is_cpu else loss

    monkeypatch.setattr(dstl_ops, "lmmd", wrong_on_the_cpu_back_end)
    status, output = run("--check", "cpu")
    assert status == "The check failed for cpu."
    assert f"FAILED: {fault}" in output
    assert "cpu: 1 of 2 cases are right" in output


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_back_end_that_was_asked_for_must_be_usable(run):
    assert run("--check", "cuda", "cpu")[0] == "The check failed for cuda."
