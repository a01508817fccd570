"""The planner: which algorithm computes a loss, in which precision, and in how many passes."""

import torch
from torch import Tensor, empty_like, float32, float64

from ..backends.constants import (
    COVARIANCES,
    DIFFERENCES,
    FLOAT32,
    FLOAT64,
    MAX_DIFFERENCE_ROWS,
    RING_PAIRS,
    TILES,
)
from ..backends.interface import Backend, Classes, Features, Plan, Problem

# When a GPU sums by differences, each block reads the whole batch. Reading this many values takes
# about as long as the two further launches that tiles need.
MAX_DIFFERENCE_READS = 150_000
# CORAL takes N²d operations over pairs of rows, and Nd² over covariances. Up to this many rows
# pairs are the faster whatever the width, since they need fewer passes.
MIN_COVARIANCE_ROWS = 128
# Beside an MMD term CORAL's pairs cost almost nothing, so they serve batches this many times as
# tall. Past that they cancel too often.
SHARED_PAIRS_FACTOR = 4


def evaluate(
    backend: Backend, problem: Problem, features: Features, classes: Classes, with_gradient: bool
) -> list[Tensor]:
    """The loss and then, if wanted, the gradient of each of `features`."""
    features = [x.contiguous() for x in features]
    if classes:
        classes = classes[0].contiguous(), classes[1].contiguous()
    algorithm = _algorithm(backend, problem, features, classes)
    if algorithm == COVARIANCES and problem.kernels:
        coral, mmd = problem._replace(kernels=()), problem._replace(coral_weight=0.0)
        terms = [evaluate(backend, term, features, (), with_gradient) for term in (coral, mmd)]
        return [x.add_(y) for x, y in zip(*terms, strict=True)]

    results = empty_results(features, with_gradient)
    if features[0].dtype is float64:
        backend.discrepancy(problem, Plan(algorithm, FLOAT64), features, classes, results)
    elif not problem.coral_weight:
        backend.discrepancy(problem, Plan(algorithm, FLOAT32), features, classes, results)
    elif _coral_products(algorithm, features) <= backend.cheap_float64_products:
        backend.discrepancy(problem, Plan(algorithm, FLOAT64), features, classes, results)
    else:
        # CORAL is a difference of large terms. Where float32 loses it, float64 takes over.
        cancelled = results[0].new_empty((), dtype=torch.int32)
        backend.discrepancy(problem, Plan(algorithm, FLOAT32, cancelled), features, (), results)
        if not cancelled.is_cpu or cancelled.item():
            retry = Plan(algorithm, FLOAT64, cancelled, is_retry=True)
            backend.discrepancy(problem, retry, features, (), results)
    return results


def empty_results(features: Features, with_gradient: bool) -> list[Tensor]:
    """For contiguous features. A gradient stays float32 until a loss scaler's factor is in it."""
    dtype = float64 if features[0].dtype is float64 else float32
    results = [features[0].new_empty((), dtype=dtype)]
    if with_gradient:
        results += [empty_like(x, dtype=dtype) for x in features]
    return results


def _algorithm(backend: Backend, problem: Problem, features: Features, classes: Classes) -> int:
    if problem.pairs == RING_PAIRS:
        return DIFFERENCES
    if not (problem.coral_weight or backend.has_all_differences):
        return TILES
    (n, width), m = features[0].shape, features[1].shape[0]
    if problem.coral_weight:
        factor = SHARED_PAIRS_FACTOR if problem.kernels else 1
        if n + m > max(width, MIN_COVARIANCE_ROWS) * factor:
            return COVARIANCES
        reads = 4 * width  # it reads the centres beside each feature
    else:
        reads = sum([x.shape[1] for x in (*features[::2], *classes[1:])])
    is_small = n + m <= MAX_DIFFERENCE_ROWS and (n + m) * reads <= MAX_DIFFERENCE_READS
    return DIFFERENCES if is_small and backend.has_all_differences else TILES


def _coral_products(algorithm: int, features: Features) -> int:
    (n, width), m = features[0].shape, features[1].shape[0]
    return (n + m) * width * (width if algorithm == COVARIANCES else n + m)
