"""The launches of a loss.

The host never reads device memory: whatever depends on the data is found by one kernel and left for
the next. Three launches prepare each layer, one of four algorithms sums, and finish.py turns the
sums into results.
"""

from math import gcd, isqrt
from typing import Any, NamedTuple

from torch import Tensor, float64

from ... import constants as shared
from ...interface import Features, Operands, Plan, Problem
from ..language import ceil_div
from . import layout
from .blocks import FUSED_FEATURES
from .covariance import SLABS_PER_RUN, add_partials, covariance_gradient, sum_covariances
from .finish import assess_gradient, finish_gradient, finish_loss, remove_radial_part
from .pairs.fused import sum_pairs_fused
from .pairs.panels import pair_forward, pair_gradient
from .pairs.ring import PARTNERS, ring_forward, ring_gradient
from .prepare import Layer, Workspace


def discrepancy(
    on_tensor_cores: bool,
    problem: Problem,
    plan: Plan,
    features: Features,
    operands: Operands,
    results: list[Tensor],
) -> None:
    loss, *gradients = results
    work = Workspace(on_tensor_cores, problem, plan, features, operands, bool(gradients))
    if plan.algorithm == shared.COVARIANCES:
        _sum_covariances(work, gradients)
        _finish_loss(work, loss)
        return
    is_ring = plan.algorithm == shared.DIFFERENCES
    layers = (_sum_ring if is_ring else _sum_fused if work.is_fused else _sum_panels)(work)
    _finish_loss(work, loss)
    for layer in layers if gradients else ():
        _finish_gradient(work, layer, gradients[2 * layer.number : 2 * layer.number + 2])


def _pair_options(work: Workspace, layer: Layer) -> dict[str, Any]:
    """What both kernels that evaluate tiles of pairs are compiled for."""
    return {
        "family": layer.kernel.family,
        "has_coral": work.has_coral,
        "is_distinct": work.problem.pairs == shared.DISTINCT_PAIRS,
        "columns": work.columns,
        "products": work.products,
        "tile": work.blocks.tile,
        "chunk": min(work.blocks.chunk, layer.features),
        "num_warps": work.blocks.warps,
    }


def _sum_fused(work: Workspace) -> list[Layer]:
    (layer,), plan, tiles = work.prepare(work.tiles), work.plan, work.tiles
    # Steps of the golden ratio spread most evenly, and reach every tile if they share no factor.
    stride = next(x for x in range(round(0.618 * tiles), tiles + 1) if gcd(x, tiles) == 1)
    head = min(layer.pitch, FUSED_FEATURES)
    sum_pairs_fused[len(range(plan.rank, tiles, plan.ranks)),](
        work.only_if, work.totals, layer.constants, layer.residuals, layer.given, layer.fields,
        layer.partial if work.with_gradient else layer.fields,  # untouched, but of the same type
        work.weights, work.height, stride, plan.rank, plan.ranks, int(work.with_gradient),
        head=head, tail=layer.pitch - head, **_pair_options(work, layer),
    )  # fmt: skip
    return [layer]


class Panel(NamedTuple):
    """In tiles: its first row and column, and its height and width."""

    top: int
    left: int
    down: int
    across: int


def _panels(work: Workspace) -> tuple[int, list[Panel]]:
    """The side of a panel in tiles, and the panels that this rank covers."""
    tiles, most_rows = work.tiles, isqrt(work.blocks.panel_rows**2 // (len(work.features) // 2))
    edge = ceil_div(tiles, ceil_div(work.height, most_rows))
    panels = [
        Panel(top, left, min(edge, tiles - top), min(edge, tiles - left))
        for top in range(0, tiles, edge)
        for left in range(top, tiles, edge)
    ]
    return edge, panels[work.plan.rank :: work.plan.ranks]


def _sum_panels(work: Workspace) -> list[Layer]:
    edge, panels = _panels(work)
    layers, size = work.prepare(edge * edge), edge * work.blocks.tile
    slopes = work.empty(len(layers) + (len(layers) > 1), size, size)
    for panel in panels:
        for layer in layers:
            _pair_forward(work, layer, slopes, panel, edge)
        for layer in layers if work.with_gradient else ():
            _pair_gradient(work, layer, slopes, panel, edge)
    return layers


def _pair_forward(work: Workspace, layer: Layer, squares: Tensor, panel: Panel, edge: int) -> None:
    layers = len(work.features) // 2
    pair_forward[panel.across, panel.down](
        work.only_if, work.totals, layer.constants, layer.residuals, layer.given, layer.fields,
        work.weights, squares, layer.pitch, work.height, layer.number, layers,
        panel.top, panel.left, edge, is_joint=layers > 1,
        slab=min(work.blocks.slab, layer.features), **_pair_options(work, layer),
    )  # fmt: skip


def _pair_gradient(work: Workspace, layer: Layer, slopes: Tensor, panel: Panel, edge: int) -> None:
    blocks, features = work.blocks, gcd(layer.pitch, work.blocks.gradient_features)
    row_tiles = panel.down + (panel.across if panel.left > panel.top else 0)
    pair_gradient[layer.pitch // features, row_tiles](
        work.only_if, layer.constants, layer.residuals, layer.given, layer.fields, layer.partial,
        slopes, layer.pitch, work.height, layer.number, *panel, edge,
        work.is_rounded, work.products, blocks.tile, min(blocks.chunk, features), blocks.slab,
        features, num_warps=blocks.warps,
        num_stages=2,  # a third would not fit the 99 KB of shared memory that some GPUs have
    )  # fmt: skip


def _sum_ring(work: Workspace) -> list[Layer]:
    layers, rows = work.prepare(work.row_blocks), work.blocks.rows
    slopes = work.empty(len(layers) + 1, work.height, PARTNERS.value)
    for layer in layers:
        ring_forward[work.row_blocks,](
            work.totals, layer.constants, layer.given, slopes, work.n, layer.pitch, work.height,
            layer.number, len(layers), layer.kernel.family, rows, layer.features,
        )  # fmt: skip
    for layer in layers if work.with_gradient else ():
        ring_gradient[work.row_blocks,](
            layer.constants, layer.given, layer.partial, slopes, work.n, layer.pitch, work.height,
            layer.number, layer.kernel.family, rows, layer.features,
        )  # fmt: skip
    return layers


def _sum_covariances(work: Workspace, gradients: list[Tensor]) -> None:
    blocks, pitch = work.blocks, work.pitch_for(work.features[0].shape[1])
    edge = ceil_div(pitch, blocks.features)
    (layer,), n, m = work.prepare(edge * edge), work.n, work.m
    # Enough splits of the rows to fill a GPU, and few enough to add up quickly.
    runs = ceil_div(max(n, m), SLABS_PER_RUN.value * blocks.slab)
    splits = min(runs, ceil_div(512, edge * (edge + 1)), 64)
    partials, matrix = work.empty(splits, pitch, pitch, dtype=float64), work.operand(pitch, pitch)
    sum_covariances[edge, edge, splits](
        work.only_if, layer.residuals, partials, n, m, pitch,
        work.products, blocks.slab, layer.features, num_warps=blocks.warps,
    )  # fmt: skip
    add_partials[edge, edge](
        work.only_if, work.totals, partials, matrix, splits, pitch, layer.features, num_warps=8
    )
    if gradients:
        covariance_gradient[work.tiles, edge](
            work.only_if, work.totals, layer.constants, layer.residuals, matrix, *gradients,
            n, m, layer.width, pitch, work.products, blocks.tile,
            min(blocks.slab, layer.features), layer.features, num_warps=blocks.warps,
        )  # fmt: skip


def _finish_loss(work: Workspace, loss: Tensor) -> None:
    problem, plan = work.problem, work.plan
    # A product with the energy kernel is not positive definite, nor need a polynomial be.
    is_definite = all(
        len(problem.kernels) == 1 if kernel.family == shared.ENERGY else kernel.offset >= 0
        for kernel in problem.kernels
    )
    is_a_norm = is_definite and problem.pairs == shared.ALL_PAIRS and plan.ranks == 1
    cancelled = None if plan.is_retry else plan.cancelled
    finish_loss[1,](work.only_if, work.totals, loss, cancelled, work.programs, int(is_a_norm))


def _finish_gradient(work: Workspace, layer: Layer, gradients: list[Tensor]) -> None:
    programs, is_live = work.row_blocks, layer.kernel.live
    sizes, blocks = (work.n, work.m, layer.width, layer.pitch), (work.blocks.rows, layer.features)
    measures = None
    if is_live or work.is_rounded:
        measures = work.empty(programs, layout.TABLE_COLUMNS.value, dtype=float64)
    finish_gradient[programs,](
        work.only_if, work.totals, layer.moments, layer.centres, layer.constants,
        layer.residuals, layer.given, layer.fields, layer.partial, measures, *gradients,
        *sizes, work.height, layer.kernel.family != shared.POLYNOMIAL, *blocks,
    )  # fmt: skip
    if measures is not None:
        assess_gradient[1,](
            work.only_if, work.totals, layer.constants, measures,
            work.plan.cancelled if work.is_rounded else None,
            programs, work.n + work.m, int(is_live),
        )  # fmt: skip
    if is_live:
        remove_radial_part[programs,](
            work.only_if, layer.moments, layer.constants, layer.given, *gradients, *sizes, *blocks
        )
