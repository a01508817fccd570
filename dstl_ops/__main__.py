"""`python -m dstl_ops`: which back ends work on this machine, and why the others do not."""

import argparse
import sys

import torch

import dstl_ops

from ._ops.selfcheck import check
from .backends.selection import DEVICE_TYPES, load

KERNEL_BACKENDS = [name for name in DEVICE_TYPES if name != "reference"]


def list_backends() -> dict[str, torch.device]:
    """Prints each back end's state, and returns the device of each one that is usable."""
    print(f"dstl_ops on torch {torch.__version__}")
    usable = {}
    for name, device_type in DEVICE_TYPES.items():
        device = torch.device(device_type or "cpu")
        backend = load(name, device)
        if isinstance(backend, str):
            print(f"{name:<10} no   {backend}")
        else:
            print(f"{name:<10} yes  {backend.describe()}")
            usable[name] = device
    return usable


def main() -> None:
    parser = argparse.ArgumentParser("python -m dstl_ops", description=__doc__)
    parser.add_argument(
        "--check",
        nargs="*",
        choices=KERNEL_BACKENDS,
        help="compare these back ends, or every usable one, with the reference",
    )
    wanted = parser.parse_args().check
    usable = list_backends()
    if wanted is None:
        return
    names = wanted or [name for name in KERNEL_BACKENDS if name in usable]
    if not names:
        sys.exit("Only the reference is usable, so there is nothing to check.")
    print("\nRelative errors and speed-ups are against the reference in float64, which is slow.")
    failed = [
        name for name in names if not (name in usable and check(dstl_ops, name, usable[name]))
    ]
    if failed:
        sys.exit(f"The check failed for {' and '.join(failed)}.")


if __name__ == "__main__":
    main()
