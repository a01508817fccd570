"""Fused kernels for domain adaptation in PyTorch."""

from . import kernels, nn
from ._ops.autograd import stored as _stored  # noqa: F401, since it registers an operator
from .backends.selection import use_backend
from .coral import cor_mmd, coral
from .drift import DriftMonitor
from .gate import sa_convlstm_step
from .mmd import jmmd, lmmd, mk_mmd
from .two_sample import mmd_test

__version__ = "0.2.0"
__all__ = [
    "DriftMonitor",
    "cor_mmd",
    "coral",
    "jmmd",
    "kernels",
    "lmmd",
    "mk_mmd",
    "mmd_test",
    "nn",
    "sa_convlstm_step",
    "use_backend",
]
