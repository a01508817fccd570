"""`dstl export`: a run's model as one ONNX file, from raw samples to class probabilities."""

import json
import logging
import statistics
import timeit
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

import dstl_ops

from ..diagnosis.model import FORMAT_VERSION, ONNX_FILE, Model
from ..errors import ExportError
from ..files import PathLike, claim, write_file
from ..networks.onnx_eigenvalues import eigenvalues

_TOLERANCE = 0.01


@dataclass(frozen=True)
class Export:
    path: Path
    inputs: dict[str, list[int | str]]
    classes: tuple[str, ...]
    size: int
    """In bytes."""
    latency: float
    """Seconds for one window under onnxruntime, on one core."""
    duration: float | None
    """The seconds that a window lasts, if the model has a sample rate."""


class _Pipeline(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network, self.spectra = model.network, model.reference.spectra
        self.sample_rate = model.sample_rate or 1.0

    def forward(self, samples: Tensor, rpm: Tensor | None = None) -> Tensor:
        speeds = None if rpm is None else rpm.abs() / (60 * self.sample_rate)
        embedding = self.network(self.network.prepare(samples, speeds, self.spectra))
        return self.network.classify(embedding).softmax(1)


def export(run: PathLike, *, out: PathLike | None = None, overwrite: bool = False) -> Export:
    """Writes the ONNX file, once onnxruntime has been seen to agree with the model.

    Args:
        run: the folder that `train` wrote.
        out: the file, by default model.onnx beside the model.
    """
    model = Model.load(Path(run))
    path = Path(out or (Path(run) if Path(run).is_dir() else Path(run).parent) / ONNX_FILE)
    claim([path], overwrite)
    pipeline, examples = _Pipeline(model).eval(), _examples(model)
    with torch.no_grad():
        expected = pipeline(**examples).numpy()
    content = _serialised(pipeline, examples, model)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    feed = {name: tensor.numpy() for name, tensor in examples.items()}
    if not (error := np.abs(session.run(None, feed)[0] - expected).max()) <= _TOLERANCE:
        raise ExportError(f"onnxruntime's probabilities differ from the model's by {error:.2g}")
    write_file(path, content)

    one = {name: array[:1] for name, array in feed.items()}
    latency = statistics.median(timeit.repeat(lambda: session.run(None, one), number=1, repeat=30))
    duration = model.window / model.sample_rate if model.sample_rate else None
    inputs = {port.name: port.shape for port in session.get_inputs()}
    return Export(path, inputs, model.classes, len(content), latency, duration)


def _examples(model: Model) -> dict[str, Tensor]:
    generator, spectra = torch.Generator().manual_seed(0), model.reference.spectra
    examples = {"samples": torch.randn(3, len(model.channels), model.window, generator=generator)}
    if model.network.takes_spectra and spectra.tracked and model.sample_rate:
        slowest = 60 * model.sample_rate * spectra.turns / model.window
        examples["rpm"] = slowest * (1 + torch.rand(3, 4, generator=generator))
    return examples


def _serialised(pipeline: nn.Module, examples: dict[str, Tensor], model: Model) -> bytes:
    axes: dict[str, Any] = {"samples": {0: "windows"}, "rpm": {0: "windows", 1: "points"}}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # about operators that we do not use
    # The fused kernels have no ONNX form, and the reference is made of operators that have.
    with dstl_ops.use_backend("reference"), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            pipeline,
            tuple(examples.values()),
            input_names=list(examples),
            output_names=["probabilities"],
            dynamic_shapes=tuple(axes[name] for name in examples),
            custom_translation_table={torch.ops.aten._linalg_eigh.default: eigenvalues},
            opset_version=18,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    facts = {k: getattr(model, k) for k in ("classes", "channels", "window", "sample_rate")}
    program.model.metadata_props["dstl"] = json.dumps({"format_version": FORMAT_VERSION} | facts)
    content: bytes = program.model_proto.SerializeToString()
    return content
