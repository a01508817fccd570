"""What the kernels gain in a whole training step, and CoMMDA's features against a loop."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import machine
import numpy as np
import pytest
import rivals
import torch

import dstl_ops

stats = pytest.importorskip("scipy.stats", reason="needs the extra [models]")
pytest.importorskip("tqdm", reason="needs the extra [models]")

from dstl_models import features  # noqa: E402
from dstl_models.networks import NETWORKS, WIDTH  # noqa: E402
from dstl_models.settings import Settings  # noqa: E402
from dstl_models.training.loop import Batch, Trainer  # noqa: E402

Measure = Callable[..., None]
ROWS, CLASSES, WINDOW = 32, 9, 2048
# In place of our LMMD: the form that is pasted from paper repositories, and the best plain one.
LOSSES = {"broadcast": rivals.broadcast_distances, "Gram form": rivals.gram_distances}


def backend_of(contender: str) -> AbstractContextManager[object]:
    return dstl_ops.use_backend("reference") if contender == "reference" else nullcontext()


@pytest.mark.parametrize(
    ("method", "contender"),
    [(m, c) for m in ("lmmd", "dstln") for c in ("dstl_ops", "reference")]
    + [("lmmd", loss) for loss in LOSSES],
)
def test_training_step(
    measure: Measure, monkeypatch: pytest.MonkeyPatch, method: str, contender: str
) -> None:
    settings = Settings.of(method=method, device=str(machine.DEVICE))
    trainer = Trainer(NETWORKS[settings.network](channels=1, classes=CLASSES), settings)
    labels = torch.arange(ROWS) % CLASSES
    batch = Batch(torch.randn(2 * ROWS, 1, WINDOW), labels, labels)
    if contender in LOSSES:
        loss = partial(rivals.lmmd, distances=LOSSES[contender])
        monkeypatch.setattr(dstl_ops, "lmmd", lambda *tensors, **_: loss(*tensors))
    with backend_of(contender):
        shape = f"{method} on {settings.network}, {ROWS} + {ROWS} windows"
        measure(lambda: trainer.step(batch, 0.5), "training step", shape, contender)


@pytest.mark.parametrize("contender", ["dstl_ops", "reference", *LOSSES])
def test_loss_of_that_step(measure: Measure, contender: str) -> None:
    source, target = (torch.randn(ROWS, WIDTH, requires_grad=True) for _ in range(2))
    arguments = source, target, torch.arange(ROWS) % CLASSES, torch.randn(ROWS, CLASSES).softmax(1)
    loss = partial(dstl_ops.lmmd, detach_bandwidth=False)
    if contender in LOSSES:
        loss = partial(rivals.lmmd, distances=LOSSES[contender])

    def step() -> None:
        torch.autograd.grad(loss(*arguments), [source, target])

    with backend_of(contender):
        measure(step, "training step", f"its LMMD alone, {ROWS} + {ROWS} rows", contender)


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


@pytest.mark.parametrize("contender", ["dstl_ops", "NumPy and SciPy loop"])
def test_features(measure: Measure, contender: str) -> None:
    windows = torch.randn(16, 21, WINDOW)
    extract = partial(features.extract, windows)
    if contender != "dstl_ops":
        extract = partial(np.apply_along_axis, features_of, -1, windows.numpy())
    measure(extract, "CoMMDA's features", f"16 windows of 21 × {WINDOW}", contender)
