"""What the kernels gain in a whole training step, and CoMMDA's features against a loop."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import pytest
import rivals
import torch
from dstl_models.features import statistics as features
from harness import machine
from harness.race import Contender, compiled
from harness.results import OURS
from scipy import stats
from torch import Tensor
from workloads.cases import HEADLINE, MAIN, REST
from workloads.training import ROWS, WINDOW, training_step

import dstl_ops

Measure = Callable[..., None]
Step = Callable[[], object]


def with_plain_ops(step: Step, loss: Callable[..., Tensor], layer: Callable[..., Tensor]) -> Step:
    """The step with this LMMD and this ConvLSTM layer in place of ours."""

    def replaced() -> None:
        calls = []

        def lmmd(*tensors: Tensor, **keywords: Any) -> Tensor:
            calls.append(keywords)
            return loss(*tensors, detach_bandwidth=keywords["detach_bandwidth"])

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dstl_ops, "lmmd", lmmd)
            patch.setattr(dstl_ops.nn.SAConvLSTM1d, "forward", lambda *x: (layer(*x), None))
            step()
        assert calls, "the step does not call dstl_ops.lmmd by that name, so it was not replaced"

    return replaced


def in_a_cuda_graph(step: Step) -> Step:
    """Captures the step in its first call, and replays it. A rehearsal has no graphs."""
    if not machine.ON_GPU:
        return step

    @cache
    def captured() -> torch.cuda.CUDAGraph:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # The outer block also restores the current stream if the capture fails.
        with torch.cuda.stream(stream):
            for _ in range(3):  # Compilers, cuDNN and Adam set themselves up in the first steps.
                step()
            with torch.cuda.graph(graph, stream=stream):
                step()
        return graph

    return lambda: captured().replay()


@pytest.mark.parametrize("launch", ["CUDA graph", "op by op"] if machine.GPU_PLAN else ["op by op"])
@pytest.mark.parametrize(
    "method",
    [
        pytest.param(method, marks=pytest.mark.row("training step", rank))
        for method, rank in [("lmmd", HEADLINE), ("dstln", MAIN)]
    ],
    ids=str,
)
def test_training_step(measure: Measure, method: str, launch: str) -> None:
    def contender(*ops: Callable[..., Tensor]) -> Step:
        step = with_plain_ops(training_step(method), *ops) if ops else training_step(method)
        return in_a_cuda_graph(step) if launch == "CUDA graph" else step

    plain = rivals.lmmd, rivals.layer
    contenders = {
        OURS: Contender(contender(), "ours"),
        "eager": Contender(contender(*plain), "rival"),
        "compiled": Contender(contender(*map(compiled, plain)), "rival", compiles=True),
        "published form": Contender(
            contender(rivals.published_form(rivals.lmmd), rivals.layer), "other"
        ),
    }
    measure(launch, f"{method}, {ROWS} + {ROWS} windows of {WINDOW}", contenders)


def features_of(x: np.ndarray) -> list[float]:
    """One window's features, as they are usually written."""
    size = np.abs(x)
    rms, peak, mean, root = (
        np.sqrt(np.mean(x**2)),
        size.max(),
        size.mean(),
        np.sqrt(size).mean() ** 2,
    )
    centred = x - x.mean()
    power, frequency = np.abs(np.fft.rfft(centred)) ** 2, np.fft.rfftfreq(len(x))
    power /= power.sum()
    centre, square = power @ frequency, power @ frequency**2
    trajectory = np.lib.stride_tricks.sliding_window_view(centred, features.EMBEDDING)
    return [
        *(rms, np.ptp(x), peak, mean, x.var(), x.std(), root, stats.skew(x)),
        *(peak / rms, rms / mean, peak / mean, peak / root, stats.kurtosis(x, fisher=False)),
        *(centre, square, np.sqrt(square), square - centre**2, np.sqrt(square - centre**2)),
        *(stats.entropy(power), stats.entropy(np.linalg.svd(trajectory, compute_uv=False))),
    ]


@pytest.mark.row("CoMMDA's features", REST)
@pytest.mark.skipif(machine.GPU_PLAN, reason="these features are computed on the CPU")
def test_features(measure: Measure) -> None:
    windows = torch.randn(16, 21, WINDOW)
    loop = partial(np.apply_along_axis, features_of, -1, windows.numpy())
    contenders = {
        OURS: Contender(partial(features.extract, windows), "ours"),
        "NumPy and SciPy loop": Contender(loop, "other"),
    }
    measure("random, float32", f"16 windows of 21 × {WINDOW}", contenders)
