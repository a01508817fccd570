"""Vibration fault diagnosis across operating conditions, on the losses of dstl_ops.

Each `dstl` command is a function of the same name here.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .commands import COMMANDS
from .errors import ExportError, InputError, TrainingError

if TYPE_CHECKING:
    from .commands.demo import demo
    from .commands.export import export
    from .commands.inspect import inspect
    from .commands.predict import predict
    from .commands.scan import scan
    from .commands.shift import shift
    from .commands.simulate import simulate
    from .commands.sweep import sweep
    from .commands.train import train

__all__ = [
    "ExportError",
    "InputError",
    "TrainingError",
    "demo",
    "export",
    "inspect",
    "predict",
    "scan",
    "shift",
    "simulate",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `dstl --help` should not wait for.
    if name not in COMMANDS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".commands.{name}", __name__), name)
