"""`python -m dstl_ops --check` passes a right back end, and catches each kind of wrong one."""

import itertools
import runpy
import sys

import pytest
import torch

from dstl_ops._ops import selfcheck
from dstl_ops.backends.native.cpu import CpuBackend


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


def crash(results):
    raise RuntimeError("an illegal memory access")


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda results: results[0].mul_(1.0003), "the value's error"),
        (lambda results: results[-1].mul_(1.0003), "the gradient's error"),
        (lambda results: results[-1][-1, -1].fill_(torch.nan), "the gradient's error"),
        (lambda results: results[-1].mul_(1 + 1e-6 * (next(CALLS) % 2)), "two calls differ"),
        (crash, "RuntimeError('an illegal memory access')"),
    ],
    ids=["value", "gradient", "nan", "race", "crash"],
)
def test_a_wrong_back_end_fails_and_the_other_cases_still_run(run, monkeypatch, spoil, fault):
    right = CpuBackend.discrepancy

    def wrong(*arguments):
        results = right(*arguments)
        spoil(results)
        return results

    monkeypatch.setattr(CpuBackend, "discrepancy", wrong)
    status, output = run("--check", "cpu")
    assert status == "The check failed for cpu."
    assert f"FAILED: {fault}" in output
    assert "cpu: 1 of 2 cases are right" in output


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_back_end_that_was_asked_for_must_be_usable(run):
    assert run("--check", "cuda", "cpu")[0] == "The check failed for cuda."
