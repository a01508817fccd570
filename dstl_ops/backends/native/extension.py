"""What the C++ and CUDA extensions share. csrc/common/arguments.h reads these tuples."""

import importlib
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, empty_like

from ..interface import DTYPE_CODES, Backend, Classes, Features, Plan, UnavailableError


def import_extension(name: str, remedy: str) -> ModuleType:
    try:
        return importlib.import_module(f"..{name}", __package__)
    except ModuleNotFoundError:
        raise UnavailableError(
            f"the extension is not built in {Path(__file__).parents[1]}: {remedy}. A "
            "source checkout in the working directory hides an installed dstl_ops"
        ) from None
    except ImportError as error:
        raise UnavailableError(f"the extension does not load ({error}): {remedy}") from None


def plan_tuple(plan: Plan) -> tuple[int, int, int, bool]:
    algorithm, precision, cancelled, is_retry = plan
    return algorithm, precision, 0 if cancelled is None else cancelled.data_ptr(), is_retry


def batch_tuple(features: Features, classes: Classes, results: list[Tensor]) -> tuple[Any, ...]:
    layers = []
    for i in range(0, len(features), 2):
        source, target = features[i], features[i + 1]
        source_out = target_out = 0
        if len(results) > 1:
            source_out, target_out = results[i + 1].data_ptr(), results[i + 2].data_ptr()
        (rows, width), code = source.shape, DTYPE_CODES[source.dtype]
        layers.append((source.data_ptr(), target.data_ptr(), source_out, target_out, width, code))
    class_inputs = (0, 0, 0, 0)
    if classes:
        labels, probs = classes
        class_inputs = labels.data_ptr(), probs.data_ptr(), probs.shape[1], DTYPE_CODES[probs.dtype]
    return rows, target.shape[0], layers, class_inputs, results[0].data_ptr()


def addresses(tensors: Sequence[Tensor | None]) -> list[int]:
    """Null for a tensor that is absent or empty."""
    return [0 if x is None else x.data_ptr() for x in tensors]


class NativeBackend(Backend):
    """The gate step, whose arguments both extensions take as csrc's StepTuple."""

    @abstractmethod
    def launch_step(self, step: tuple[Any, ...]) -> None: ...

    def step_forward(self, gates: Tensor, cell: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        gates, cell, weight = gates.contiguous(), cell.contiguous(), weight.contiguous()
        outputs = empty_like(cell), empty_like(cell)
        values = addresses((gates, cell, weight, *outputs))
        self.launch_step(((*cell.shape, weight.shape[2]), DTYPE_CODES[cell.dtype], values, [0] * 5))
        return outputs

    def step_backward(
        self,
        gates: Tensor,
        cell: Tensor,
        weight: Tensor,
        hidden_gradient: Tensor,
        cell_gradient: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        gates, cell, weight = gates.contiguous(), cell.contiguous(), weight.contiguous()
        upstream = contiguous(hidden_gradient, cell_gradient)
        found = empty_like(gates), empty_like(cell), empty_like(weight)
        values, gradients = (
            addresses((gates, cell, weight, None, None)),
            addresses((*found, *upstream)),
        )
        self.launch_step(
            ((*cell.shape, weight.shape[2]), DTYPE_CODES[cell.dtype], values, gradients)
        )
        return found


def contiguous(*tensors: Any) -> list[Any]:
    return [x.contiguous() if isinstance(x, Tensor) else x for x in tensors]
