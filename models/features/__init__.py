"""What is computed from a window's samples, for a network or for a diagnosis."""

from .statistics import NAMES, extract, prune

__all__ = ["NAMES", "extract", "prune"]
