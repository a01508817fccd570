"""Checks of single arguments. Each error says what was expected and what came."""

import math
from numbers import Integral, Real
from typing import TypeVar

import torch
from torch import Tensor

from ..backends.interface import DTYPE_CODES

Choice = TypeVar("Choice")


def choice(name: str, value: object, choices: dict[str, Choice]) -> Choice:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, but got {value!r}")
    return choices[value]


def finite(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, Real)):
        hint = ": pass its .item()" if isinstance(value, torch.Tensor) else ""
        raise TypeError(f"{name} must be a number, but got {type(value).__name__}{hint}")
    if not -math.inf < float(value) < math.inf:
        raise ValueError(f"{name} must be finite, but got {value}")
    return float(value)


def positive(name: str, value: object) -> float:
    number = finite(name, value)
    if number <= 0:
        raise ValueError(f"{name} must be above 0, but got {value}")
    return number


def count(name: str, value: object, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"{name} must be an integer, but got {type(value).__name__}")
    if not 1 <= int(value) <= most:
        allowed = "at least 1" if most == math.inf else f"from 1 to {most}"
        raise ValueError(f"{name} must be {allowed}, but got {value}")
    return int(value)


def seed(value: object) -> int:
    """63 bits. Without a value they come from torch's generator."""
    if value is None:
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"seed must be an integer or None, but got {type(value).__name__}")
    return int(value) % 2**63


def is_floats(x: object) -> bool:
    return (
        isinstance(x, Tensor)
        and x.dtype in DTYPE_CODES
        and x.layout is torch.strided
        and not x.is_nested
    )


def not_floats(**tensors: object) -> TypeError:
    """The error for the first of these that fails `is_floats`."""
    name, x = next(item for item in tensors.items() if not is_floats(item[1]))
    if not isinstance(x, Tensor):
        return TypeError(f"{name} must be a tensor, but got {type(x).__name__}")
    if x.dtype not in DTYPE_CODES:
        return TypeError(f"{name} must be float32, float64, float16 or bfloat16, but got {x.dtype}")
    return TypeError(f"{name} must be a dense tensor, but got a sparse or nested one")


def not_on_one_device(**tensors: Tensor) -> ValueError:
    places = ", ".join(f"{name} on {x.device}" for name, x in tensors.items())
    return ValueError(f"all tensors must be on one device, but got {places}")
