"""The one training loop. It is given no target label, and so cannot use one."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from tqdm import tqdm

from ..data.windows import Inputs, evenly
from ..errors import InputError, TrainingError
from ..methods import Step, create_method
from ..networks import NETWORKS, Network, infer
from ..settings import Settings

_CURVE_POINTS = 20
_SETTLING_BATCHES = 20
# torch's generator belongs to the process, and a Dask worker runs tasks on several threads.
_GENERATOR_LOCK = threading.Lock()

Point = dict[str, float | None]
Observer = Callable[[Network], Point]


@dataclass(frozen=True)
class TrainingData:
    source: Inputs
    source_labels: Tensor
    target: Inputs
    guesses: Tensor
    """The target's pseudo-labels, with −1 for none."""
    untrained: Callable[[], Network]


class Batch(NamedTuple):
    """Source rows, followed by target rows if there is a method."""

    rows: Tensor
    labels: Tensor
    guesses: Tensor


@dataclass(frozen=True)
class Fitted:
    network: Network
    history: list[Point]


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"--device {name} is not available: {str(error).splitlines()[0]}"
        ) from None


def ramp(progress: float) -> float:
    """DSTLN's schedule for λ and μ."""
    return 2 / (1 + math.exp(-10 * progress)) - 1


class Trainer:
    """A network, the method that adapts it if any, and their optimiser."""

    def __init__(self, network: Network, settings: Settings) -> None:
        self.device = find_device(settings.device)
        self.network = network.to(self.device).train()
        self.method = create_method(network, settings)
        parameters = list(network.parameters())
        if self.method is not None:
            parameters += self.method.to(self.device).parameters()
        self.optimiser = torch.optim.Adam(parameters, settings.learning_rate, fused=True)

    def step(self, batch: Batch, weight: float) -> Tensor:
        """One update. Both domains pass through the network together, and share batch statistics.

        Returns the cross-entropy, the adaptation loss and the accuracy on the source rows.
        """
        rows, labels, guesses = (part.to(self.device) for part in batch)
        count = len(labels)
        embedding = self.network(rows)
        logits = self.network.classify(embedding[:count], drop=True)
        classification = cross_entropy(logits, labels)
        adaptation = torch.zeros_like(classification)
        if self.method is not None:
            both = self.network.classify(embedding)
            source, target = embedding.tensor_split([count])
            adaptation = self.method(
                Step(source, target, labels, both[:count], both[count:], guesses, weight)
            )
        self.optimiser.zero_grad()
        (classification + adaptation).backward()
        self.optimiser.step()
        accuracy = (logits.argmax(1) == labels).float().mean()
        return torch.stack([classification, adaptation, accuracy]).detach()


def fit(
    data: TrainingData,
    settings: Settings,
    observe: Observer,
    *,
    progress: bool,
    source_only: Fitted | None = None,
) -> Fitted:
    """Trains by the settings and returns the last step's network.

    A two-stage network adapts from `source_only`, which is trained here unless it is given.
    """
    kind, adapts = NETWORKS[settings.network], settings.adapts
    if kind.two_stage and adapts and source_only is None:
        source_only = fit(data, replace(settings, method="source-only"), observe, progress=progress)
    if kind.two_stage and not adapts:
        settings = replace(
            settings,
            steps=settings.pretrain_steps,
            epochs=settings.pretrain_epochs,
            learning_rate=settings.pretrain_learning_rate,
        )
    with _repeatable(settings.seed, find_device(settings.device)):
        if kind.two_stage and adapts and source_only:
            network = source_only.network.second_stage()
        else:
            network = data.untrained()
        history = _loop(Trainer(network, settings), data, settings, observe, progress)
    _check_for_collapse(network, data, history)
    return Fitted(network.eval(), history)


def _loop(
    trainer: Trainer, data: TrainingData, settings: Settings, observe: Observer, progress: bool
) -> list[Point]:
    steps = settings.steps
    if settings.epochs:
        steps = settings.epochs * math.ceil(len(data.source) / settings.batch_size)
    stream = _stream(data, settings)
    history: list[Point] = []
    recent: list[Tensor] = []
    with tqdm(
        range(steps), settings.method, disable=not progress, unit="step", mininterval=1
    ) as bar:
        for step in bar:
            if settings.schedule == "cosine":
                decay = (1 + math.cos(math.pi * step / steps)) / 2
                trainer.optimiser.param_groups[0]["lr"] = settings.learning_rate * decay
            recent.append(trainer.step(next(stream), settings.weight * ramp(step / steps)))
            is_last = step + 1 == steps
            if (step + 1) % math.ceil(steps / _CURVE_POINTS) and not is_last:
                continue
            classification, adaptation, accuracy = torch.stack(recent).mean(0).tolist()
            recent.clear()
            if not math.isfinite(classification + adaptation):
                raise TrainingError(
                    f"training diverged by step {step + 1}: the loss is not finite. "
                    "Try a lower --learning-rate or --weight"
                )
            if is_last:
                _settle_batch_norm(trainer, stream)
            point: Point = {
                "step": step + 1,
                "classification_loss": classification,
                "adaptation_loss": adaptation,
                "source_train_accuracy": accuracy,
            }
            history.append(point | observe(trainer.network))
            bar.set_postfix(loss=f"{classification:.3f}", refresh=False)
    return history


def _stream(data: TrainingData, settings: Settings) -> Iterator[Batch]:
    sources = _shuffled(len(data.source), settings.batch_size, settings.seed)
    targets = _shuffled(len(data.target), settings.batch_size, settings.seed + 1)
    for source, target in zip(sources, targets, strict=True):
        rows = data.source[source]
        if settings.adapts:
            rows = torch.cat([rows, data.target[target]])
        yield Batch(rows, data.source_labels[source], data.guesses[target])


def _shuffled(count: int, size: int, seed: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    queue = torch.empty(0, dtype=torch.long)
    while True:
        while len(queue) < size:
            queue = torch.cat([queue, torch.randperm(count, generator=generator)])
        yield queue[:size]
        queue = queue[size:]


def _settle_batch_norm(trainer: Trainer, stream: Iterator[Batch]) -> None:
    """Recomputes the batch-norm statistics, since the running averages lag behind the weights."""
    torch.optim.swa_utils.update_bn(
        islice(stream, _SETTLING_BATCHES), trainer.network, trainer.device
    )


def _check_for_collapse(network: Network, data: TrainingData, history: list[Point]) -> None:
    """A collapsed network gives every window the same features, or has lost what it learnt."""
    some = evenly(len(data.source), 128)
    embedding, probabilities = infer(network, data.source[some])
    accuracy = (probabilities.argmax(1) == data.source_labels[some]).float().mean().item()
    chance = data.source_labels[some].bincount().max().item() / len(some)
    best = max(point["source_train_accuracy"] or 0 for point in history)
    forgot = accuracy < chance + 0.1 * (1 - chance) and best > chance + 0.5 * (1 - chance)
    if forgot or not embedding.std(0).max() > 1e-6:
        raise TrainingError(
            f"the network collapsed: it gets {accuracy:.0%} of the source's training windows "
            f"right, where guessing gets {chance:.0%}. Try a lower --learning-rate or --weight"
        )


@contextmanager
def _repeatable(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds torch, and leaves the caller's generator and cuDNN flags as they were."""
    gpus = [device] if device.type == "cuda" else []
    if gpus:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    cudnn = torch.backends.cudnn
    with _GENERATOR_LOCK, torch.random.fork_rng(gpus):
        before = cudnn.deterministic, cudnn.benchmark
        cudnn.deterministic, cudnn.benchmark = True, False
        torch.manual_seed(seed)
        try:
            yield
        finally:
            cudnn.deterministic, cudnn.benchmark = before
