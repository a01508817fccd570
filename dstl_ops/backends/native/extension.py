"""What the C++ and CUDA extensions share. csrc/common/arguments.h reads these tuples."""

import importlib
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, empty_like

from ..interface import DTYPE_CODES, Backend, Features, Operands, Plan, UnavailableError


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


def plan_tuple(plan: Plan) -> tuple[int, ...]:
    algorithm, precision, cancelled, is_retry, rank, ranks = plan
    flag = 0 if cancelled is None else cancelled.data_ptr()
    return algorithm, precision, flag, is_retry, rank, ranks


def batch_tuple(features: Features, operands: Operands, results: list[Tensor]) -> tuple[Any, ...]:
    layers = []
    for i in range(0, len(features), 2):
        source, target = features[i], features[i + 1]
        source_out = target_out = 0
        if len(results) > 1:
            source_out, target_out = results[i + 1].data_ptr(), results[i + 2].data_ptr()
        (rows, width), code = source.shape, DTYPE_CODES[source.dtype]
        layers.append((source.data_ptr(), target.data_ptr(), source_out, target_out, width, code))
    labels, probabilities, weights, bandwidths = operands
    of_weights = (0, 0, 0, 0, 0)
    if labels is not None and probabilities is not None:
        columns, code = probabilities.shape[1], DTYPE_CODES[probabilities.dtype]
        of_weights = labels.data_ptr(), probabilities.data_ptr(), 0, columns, code
    elif weights is not None:
        of_weights = 0, 0, weights.data_ptr(), weights.shape[1], 0
    of_bandwidths = 0 if bandwidths is None else bandwidths.data_ptr()
    return rows, target.shape[0], layers, of_weights, of_bandwidths, results[0].data_ptr()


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
