"""Which back end serves a device."""

import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal

import torch

from .interface import Backend, UnavailableError
from .native.cpu import CpuBackend
from .native.cuda import CudaBackend
from .reference import REFERENCE, ReferenceBackend
from .torch_compat import break_graph

BackendName = Literal["cuda", "triton", "cpu", "reference"]

# In order of choice. The reference takes any device.
DEVICE_TYPES = {"cuda": "cuda", "triton": "cuda", "cpu": "cpu", "reference": None}


class _Override(threading.local):
    name: str | None = None


_override = _Override()


@contextmanager
def use_backend(name: BackendName) -> Iterator[None]:
    """Sends this thread's calls to one back end. If it cannot serve a call, that call raises."""
    if name not in DEVICE_TYPES:
        raise ValueError(f"the back end must be one of {', '.join(DEVICE_TYPES)}, but got {name!r}")
    if torch.compiler.is_compiling():
        # A graph reads the choice when it runs, so the block cannot be traced into one.
        break_graph()
    previous, _override.name = _override.name, name
    try:
        yield
    finally:
        _override.name = previous


def select(device: torch.device) -> Backend:
    name = _override.name
    if name is None:
        return _best_for(device)
    backend = load(name, device)
    if isinstance(backend, str):
        raise RuntimeError(f"the {name} back end cannot serve this call: {backend}")
    return backend


def select_host(device: torch.device) -> CpuBackend | ReferenceBackend:
    """For the part of a call on that device that is left to the CPU."""
    backend: Backend | str = select(device)
    if not isinstance(backend, (CpuBackend, ReferenceBackend)):
        backend = load("cpu", torch.device("cpu"))
    return backend if isinstance(backend, CpuBackend) else REFERENCE


@cache
def load(name: str, device: torch.device) -> Backend | str:
    """The back end, or the reason why it cannot run on this device."""
    if name == "reference":
        return REFERENCE
    try:
        if name == "triton":
            return _load_triton(device)
        if device.type != DEVICE_TYPES[name]:
            return f"it takes {DEVICE_TYPES[name]} tensors, but got {device}"
        return CpuBackend() if name == "cpu" else CudaBackend(device)
    except UnavailableError as error:
        return str(error)


def _load_triton(device: torch.device) -> Backend:
    try:
        from .triton import TritonBackend
    except ImportError as error:
        remedy = "pip install triton" if sys.platform == "linux" else "it needs Linux, such as WSL"
        raise UnavailableError(f"Triton does not import ({error}): {remedy}") from None
    return TritonBackend(device)


@cache
def _best_for(device: torch.device) -> Backend:
    reasons: list[str] = []
    for name, device_type in DEVICE_TYPES.items():
        if device_type == device.type:
            backend = load(name, device)
            if isinstance(backend, Backend):
                if reasons and torch.version.hip is None:
                    message = f"dstl_ops is using its slower Triton kernels on {device}."
                    warnings.warn(f"{message} {reasons[0]}", RuntimeWarning, stacklevel=2)
                return backend
            reasons.append(f"{name}: {backend}.")
    if reasons:
        message = f"dstl_ops is using its slow reference code on {device}. {' '.join(reasons)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return REFERENCE
