// The sum over all pairs of rows, with its gradient, in 3N²d operations and O(Nd) memory.
//
// The N × N matrix of slopes G is symmetric. Its upper triangle is visited one bounded panel at a
// time, by all threads together, in two steps:
//
//   forward   A task owns a tile of the panel, and writes its slopes and their mirror image.
//   gradient  A task owns a block of rows and a run of features, and adds to their gradient.
//
// Few rows of many features make a single panel. There each thread keeps to its own features from
// the moments to the gradient, and only r rᵀ and G cross between caches.
#pragma once

#include <numeric>

#include "cpu/pairs/forward.h"
#include "cpu/pairs/gradient.h"
#include "cpu/pairs/pack.h"

namespace dstl::DSTL_ISA {

// What needs_full_products asks of a layer with 16-bit products. It is all 0 for any other.
struct RoundingEstimate {
  double relative_error, terms, mean_norm;
};

namespace detail {

// Lists the tiles whose pairs have any weight and returns their number.
template <class T>
Index list_tiles(const PairPass<T>& pass, const Panel& panel, ClosePair<T>* close, Tile<T>* tiles) {
  const Index block = pass.tiling.block;
  Index count = 0;
  // They go by diagonals. Tiles on the main one are half the work, and round-robin then spreads
  // them evenly over the threads.
  const Index columns = panel.rows[0].runs(block), rows = panel.rows[1].runs(block);
  for (Index shift = panel.sides() == 2 ? 1 - rows : 0; shift < columns; ++shift)
    for (Index i = greater<Index>(0, -shift); i < lesser(rows, columns - shift); ++i) {
      const Span across = panel.rows[0].run(i + shift, block), down = panel.rows[1].run(i, block);
      if (pass.weights.has_zero_weight(across, down)) continue;
      tiles[count++] = {{across, down}, {}, {}, close};
      close += pass.constants.layers * across.size() * down.size();
    }
  return count;
}

template <class T>
void panel_gradient(const PairPass<T>& pass, const Panel panel, const Tile<T>* tiles, Index count,
                    GradientWorkspace<T>* workspaces) {
  const Tiling& tiling = pass.tiling;
  const Index block = tiling.block, first_side = panel.rows[0].runs(block);
  const Index blocks = first_side + (panel.sides() - 1) * panel.rows[1].runs(block);
  // With fewer blocks than would keep the threads evenly busy, they split the features too.
  const int threads = tiling.team.threads;
  const bool few_blocks = blocks % threads && blocks < 8 * threads;

  tiling.team.each(threads, [=, &pass](Index, int thread) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (int l = 0; l < pass.constants.layers; ++l) {
      const Span all{0, pass.features[l].width};
      const bool split = pass.layer[l].splits || (few_blocks && all.size() >= 64 * threads);
      const Span own = split ? all.part(thread, threads, kFeatureStep) : all;
      const Index run = kGradientRun<T>;
      for (Index b = split ? 0 : thread; b < blocks; b += split ? 1 : threads) {
        const int side = b >= first_side;
        const Span rows = panel.rows[side].run(b - side * first_side, block);
        // Each row is first met on side 0 of the top row of panels, unless another rank has that.
        const bool is_first = side == 0 && panel.rows[1].begin == 0 && pass.plan.ranks == 1;
        const PairGradient<T> gradient(pass, panel, l, side, rows, is_first, workspaces[thread]);
        for (Index r = 0; r < own.runs(run); ++r) {
          gradient.add_products(own.run(r, run));
          for (const Tile<T>* tile = tiles; tile != tiles + count; ++tile)
            if (tile->close_count[l]) gradient.add_close_pairs(*tile, own.run(r, run));
        }
      }
    }
  });
}

}  // namespace detail

template <class T>
Sums sum_pairs(PairPass<T>& pass, Scratch& scratch, RoundingEstimate* rounding) {
  const Tiling& tiling = pass.tiling;
  Index tile_work = 64;
  for (int l = 0; l < pass.constants.layers; ++l) {
    const bool has_mirror = pass.batch.wants_gradient() && tiling.rows > tiling.panel;
    for (int side = 0; side <= has_mirror; ++side)
      pass.layer[l].slopes[side] = PackedMatrix<T>::take(scratch, tiling.panel, tiling.panel);
    LayerPacker<T>(pass, l, scratch).run();
    if (!pass.layer[l].splits) tile_work += 2 * pass.features[l].width;
  }
  if (pass.constants.has_coral) {
    pass.coral_weight = scratch.zeros<T>(tiling.rows);
    for (const Domain domain : {kSource, kTarget})
      std::fill_n(pass.coral_weight + domain * pass.batch.rows[kSource], pass.batch.rows[domain],
                  T(covariance_weight(pass.batch, domain)));
  }
  const Index blocks = ceil_div(tiling.panel, tiling.block), pairs = tiling.panel * tiling.panel;
  Tile<T>* const tiles = scratch.take<Tile<T>>(blocks * blocks);
  ClosePair<T>* const close = scratch.take<ClosePair<T>>(pass.constants.layers * pairs);
  GradientWorkspace<T>* const workspaces = scratch.take<GradientWorkspace<T>>(tiling.team.threads);
  for (int thread = 0; thread < tiling.team.threads; ++thread)
    workspaces[thread] = {scratch.take<Neighbour<T>>(tiling.block * kMaxBlock),
                          PackedMatrix<T>::take(scratch, kGradientRun<T>, tiling.block),
                          QuantisedMatrix::take(scratch, tiling.block, tiling.panel, tiling.block),
                          {}};

  Sums sums{};
  const Span all{0, tiling.rows};
  for (Index i = 0, number = 0; i < all.runs(tiling.panel); ++i)
    for (Index j = i; j < all.runs(tiling.panel); ++j) {
      if (!pass.plan.covers(number++)) continue;
      const Panel panel{{all.run(j, tiling.panel), all.run(i, tiling.panel)}};
      const Index count = detail::list_tiles(pass, panel, close, tiles);
      tiling.team.for_work(2 * pairs * tile_work).each(count, [=, &pass](Index t, int) {
        PairForward<T>(pass, panel, tiles[t]).run();
      });
      for (Index t = 0; t < count; ++t) sums.add(tiles[t].sums);
      if (pass.batch.wants_gradient())
        detail::panel_gradient(pass, panel, tiles, count, workspaces);
    }

  for (int l = 0; l < pass.constants.layers; ++l) {
    if (pass.layer[l].form != Form::kHalfProducts) continue;
    rounding[l].relative_error = workspaces[0].slopes.relative_error();
    for (int thread = 0; thread < tiling.team.threads; ++thread)
      rounding[l].terms += workspaces[thread].terms[l];
    rounding[l].mean_norm =
        std::accumulate(pass.layer[l].norm, pass.layer[l].norm + tiling.rows, 0.0) / tiling.rows;
  }
  return sums;
}

// In multiples of its unit.
template <class T>
double square_norm_of_gradient(const Features<T>& features, T unit, ThreadTeam team,
                               Scratch& scratch) {
  const Index rows = features.batch->total_rows();
  if (!features.batch->wants_gradient()) return 0;
  team = team.for_work(kPassOperations * rows * features.width / 4);
  double* const partials = scratch.take<double>(team.threads);
  team.split(rows, 1, [&](Span own, int thread) {
    const T inverse = 1 / unit;
    WideSum<T> total;
    for (Index i = own.begin; i < own.end; ++i) {
      Bundle<T, 4> sum = 0;
      for (Index k = 0; k < features.width; k += sum.kSize) {
        const auto value = Bundle<T, 4>::of([&, row = features.gradient(i) + k](int v) {
          return load(row + v * kLanes<T>, greater<Index>(0, features.width - k - v * kLanes<T>)) *
                 inverse;
        });
        sum = sum + value * value;
      }
      total.add((sum.part[0] + sum.part[1]) + (sum.part[2] + sum.part[3]));
    }
    partials[thread] = total.total();
  });
  return std::accumulate(partials, partials + team.threads, 0.0);
}

}  // namespace dstl::DSTL_ISA
