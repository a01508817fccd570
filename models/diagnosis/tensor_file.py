"""Tensors and their JSON description in one safetensors file, which cannot hold code."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor


def to_bytes(tensors: dict[str, Tensor], description: dict[str, Any]) -> bytes:
    return safetensors.torch.save(tensors, {"dstl": json.dumps(description)})


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with safetensors.safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["dstl"])
    return safetensors.torch.load_file(path), description
