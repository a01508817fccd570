"""The random subsets of a permutation test, which are the same on every machine and back end."""

import numpy as np
import torch
from torch import Tensor

from .native.cpu import CpuBackend
from .selection import load


def select_subsets(members: Tensor, size: int, seed: int, first: int) -> None:
    """Fills each column of a [rows, columns] bool tensor on the CPU with `size` random marks.

    Column c depends only on the seed and on `first` + c.
    """
    backend = load("cpu", members.device)
    if isinstance(backend, CpuBackend):
        arguments = members.data_ptr(), *members.shape, size, seed, first
        backend.kernels.select_subsets(*arguments, torch.get_num_threads())
    else:
        rows, columns = members.shape
        members.copy_(torch.from_numpy(reference_subsets(rows, columns, size, seed, first)))


def reference_subsets(rows: int, columns: int, size: int, seed: int, first: int) -> np.ndarray:
    """Selection sampling: a row is marked with the chance of marks left over rows left.

    Each column has a SplitMix64 generator, which starts from the output of one more.
    """
    step = np.uint64(0x9E3779B97F4A7C15)

    def mix(state: np.ndarray) -> np.ndarray:
        state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return np.asarray(state ^ state >> np.uint64(31))

    state = mix(np.arange(first, first + columns).astype(np.uint64) * step + np.uint64(seed))
    left, members = np.full(columns, size, np.uint64), np.empty((rows, columns), bool)
    for row in range(rows):
        state += step
        members[row] = (mix(state) >> np.uint64(32)) * np.uint64(rows - row) >> np.uint64(32) < left
        left -= members[row]
    return members
