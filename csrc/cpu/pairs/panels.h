// The sum over all pairs of rows, with its gradient, in 3N²d operations and O(Nd) memory.
//
// The N × N matrix of slopes G is symmetric. Its upper triangle is visited one bounded panel at a
// time, by all threads together, in two steps:
//
//   forward   A task owns a tile of the panel, and writes its slopes and their mirror image.
//   gradient  A task owns a block of rows and a run of features, and adds to their gradient.
//
// Few rows of many features make a single panel. There each thread keeps to its own features from
// the moments to the gradient, and only z zᵀ and G cross between caches.
#pragma once

#include "cpu/gemm/pack.h"
#include "cpu/pairs/forward.h"
#include "cpu/pairs/gradient.h"

namespace dstl::DSTL_ISA {
namespace detail {

// Packs a run of features at a time, and adds its products while it is still in L1.
template <class T>
void pack_and_multiply(const PairPass<T>& pass, int l, Span columns, Packed<T> z,
                       PackedMatrix<T> products) {
  const Span rows{0, pass.tiling.rows};
  const Index block = pass.tiling.block;
  for (Index s = 0; s < columns.runs(kDepthBlock); ++s) {
    const Span run = columns.run(s, kDepthBlock);
    pack(pass.features[l], pass.constants.layer[l].scale, pass.weights.order, rows, run, z);
    for (Index i = 0; i < rows.runs(block); ++i)
      for (Index j = i; j < rows.runs(block); ++j) {
        if (pass.weights.has_zero_weight(rows.run(j, block), rows.run(i, block))) continue;
        each_band(rows.run(j, block), rows.run(i, block), [&](Span across, Span down) {
          multiply_into(products.from(across.begin, down.begin), z.by_row.from(down.begin, 0),
                        z.by_row.from(across.begin, 0), down.size(), across.size(), run.size(),
                        s > 0);
        });
      }
  }
}

template <class T>
void prepare_layer(PairPass<T>& pass, int l, Scratch& scratch) {
  const Tiling& tiling = pass.tiling;
  const Batch& batch = pass.batch;
  const Index width = pass.features[l].width, rows = tiling.rows;
  const bool split_features = tiling.splits_features(batch, l);
  LayerMemory<T>& layer = pass.layer[l];
  layer.slopes[0] = PackedMatrix<T>::take(scratch, tiling.panel, tiling.panel);
  if (batch.wants_gradient()) {
    layer.by_feature = PackedMatrix<T>::take(scratch, width, rows);
    if (rows > tiling.panel)
      layer.slopes[1] = PackedMatrix<T>::take(scratch, tiling.panel, tiling.panel);
  }

  // For each split: the norms of all rows, then their products with the gap.
  const int copies = split_features ? tiling.team.threads : 1;
  double* const sums = scratch.take<double>(copies * 2 * rows);
  const bool with_gap = pass.constants.has_coral && pass.constants.has_mmd;
  const auto packed = [=, by_feature = layer.by_feature](PackedMatrix<T> by_row, int copy,
                                                         Span own) {
    double* const norm = sums + copy * 2 * rows;
    std::fill(norm + own.begin, norm + own.end, 0);
    std::fill(norm + rows + own.begin, norm + rows + own.end, 0);
    return Packed<T>{by_row, by_feature, norm, with_gap ? norm + rows : nullptr};
  };

  if (split_features) {
    layer.splits = copies;
    layer.partial = scratch.take<PackedMatrix<T>>(copies);
    for (int s = 0; s < copies; ++s)
      layer.partial[s] = s ? PackedMatrix<T>::take(scratch, rows, rows) : layer.slopes[0];
    const PackedMatrix<T> runs = PackedMatrix<T>::take(scratch, copies * rows, kDepthBlock);
    tiling.team.split(width, kFeatureStep, [=, &pass, partial = layer.partial](Span own, int s) {
      pack_and_multiply(pass, l, own, packed(runs.from(s * rows, 0), s, {0, rows}), partial[s]);
    });
    for (int s = 1; s < copies; ++s)
      for (Index i = 0; i < (with_gap ? 2 : 1) * rows; ++i) sums[i] += sums[s * 2 * rows + i];
  } else {
    layer.by_row = PackedMatrix<T>::take(scratch, rows, round_up(width, kLanes<T>));
    tiling.team.for_work(kPassOperations * rows * width)
        .each(ceil_div(rows, tiling.block), [&](Index b, int) {
          const Span own = Span{0, rows}.run(b, tiling.block);
          pack(pass.features[l], pass.constants.layer[l].scale, pass.weights.order, own, {0, width},
               packed(layer.by_row, 0, own));
        });
  }
  std::copy_n(sums, rows, layer.norm = scratch.take<T>(rows));

  if (!pass.constants.has_coral) return;
  CoralRow<T*>& coral =
      pass.coral = {scratch.zeros<T>(rows), scratch.zeros<T>(rows), scratch.zeros<T>(rows)};
  for (Index i = 0; i < batch.total_rows(); ++i) {
    const CoralRow<T> row = coral_row(batch, pass.constants, batch.domain_of(i), T(sums[rows + i]));
    coral.weight[i] = row.weight;
    coral.fraction[i] = row.fraction;
    coral.gap_projection[i] = row.gap_projection;
  }
}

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
                    const GradientWorkspace<T>* workspaces) {
  const Tiling& tiling = pass.tiling;
  const Index block = tiling.block, first_side = panel.rows[0].runs(block);
  const Index blocks = first_side + (panel.sides() - 1) * panel.rows[1].runs(block);
  // With fewer blocks than would keep the threads evenly busy, they split the features too.
  const int threads = tiling.team.threads;
  const bool few_blocks = blocks % threads && blocks < 8 * threads;

  tiling.team.each(threads, [=, &pass](Index, int thread) {
    for (int l = 0; l < pass.constants.layers; ++l) {
      const Span all{0, pass.features[l].width};
      const bool split = pass.layer[l].splits || (few_blocks && all.size() >= 64 * threads);
      const Span own = split ? all.part(thread, threads, kFeatureStep) : all;
      // Runs of features that stay in L2 with their gradient.
      constexpr Index kRun = 1536 / sizeof(T);
      for (Index b = split ? 0 : thread; b < blocks; b += split ? 1 : threads) {
        const int side = b >= first_side;
        const Span rows = panel.rows[side].run(b - side * first_side, block);
        const PairGradient<T> gradient(pass, panel, l, side, rows, workspaces[thread]);
        for (Index r = 0; r < own.runs(kRun); ++r) {
          gradient.add_products(own.run(r, kRun));
          for (const Tile<T>* tile = tiles; tile != tiles + count; ++tile)
            if (tile->close_count[l]) gradient.add_close_pairs(*tile, own.run(r, kRun));
        }
      }
    }
  });
}

}  // namespace detail

template <class T>
Sums sum_pairs(PairPass<T> pass, Scratch& scratch) {
  const Tiling& tiling = pass.tiling;
  Index widest = 0, tile_work = 64;
  for (int l = 0; l < pass.constants.layers; ++l) {
    detail::prepare_layer(pass, l, scratch);
    widest = greater(widest, pass.features[l].width);
    if (!pass.layer[l].splits) tile_work += 2 * pass.features[l].width;
  }
  const Index blocks = ceil_div(tiling.panel, tiling.block), pairs = tiling.panel * tiling.panel;
  Tile<T>* const tiles = scratch.take<Tile<T>>(blocks * blocks);
  ClosePair<T>* const close = scratch.take<ClosePair<T>>(pass.constants.layers * pairs);
  GradientWorkspace<T>* const workspaces = scratch.take<GradientWorkspace<T>>(tiling.team.threads);
  for (int thread = 0; thread < tiling.team.threads; ++thread)
    workspaces[thread] = {scratch.take<Neighbour<T>>(tiling.block * kMaxBlock),
                          scratch.take<T>(widest)};

  Sums sums{};
  const Span all{0, tiling.rows};
  for (Index i = 0; i < all.runs(tiling.panel); ++i)
    for (Index j = i; j < all.runs(tiling.panel); ++j) {
      const Panel panel{{all.run(j, tiling.panel), all.run(i, tiling.panel)}};
      const Index count = detail::list_tiles(pass, panel, close, tiles);
      tiling.team.for_work(2 * pairs * tile_work).each(count, [=, &pass](Index t, int) {
        PairForward<T>(pass, panel, tiles[t]).run();
      });
      for (Index t = 0; t < count; ++t) sums.add(tiles[t].sums);
      if (pass.batch.wants_gradient())
        detail::panel_gradient(pass, panel, tiles, count, workspaces);
    }
  return sums;
}

}  // namespace dstl::DSTL_ISA
