// How the pairs of rows are cut up, and what the two steps of panels.h share.
#pragma once

#include <cmath>

#include "common/calibration.h"
#include "cpu/pairs/moments.h"
#include "cpu/pairs/weights.h"

namespace dstl::DSTL_ISA {

// Three strips of this depth fit in L1.
constexpr Index kMaxBlock = 96;

// Rows are cut into blocks, a pair of blocks is a tile, and a square of tiles is a panel.
struct Tiling {
  ThreadTeam team;
  Index rows;  // padded to kRowStep
  Index block, panel;

  Tiling(const Batch& batch, ThreadTeam offered) : rows(round_up(batch.total_rows(), kRowStep)) {
    constexpr double kKernelAsFeatures = 16;  // a pair's kernel costs as much as so many
    double width = 0;
    for (int l = 0; l < batch.layers; ++l) width += batch.layer[l].width + kKernelAsFeatures;
    team = offered.for_work(rows * (3 * rows + 3 * kPassOperations) * width * 12 / kLanes<float>);

    // A panel has enough tiles for every thread, and is no larger, so that it stays in cache.
    const Index most = kMaxBlock * lesser<Index>(16, 2 + 3 * std::sqrt(team.threads));
    const Index panels = ceil_div(rows, most), even = ceil_div(rows, panels);
    // Blocks go round-robin. LMMD's source blocks cost less than its target blocks, so each thread
    // gets two if possible.
    const Index multiple = team.threads == 1 || splits_features(batch, 0) ? 1 : 2 * team.threads;
    block = rows > most
                ? kMaxBlock
                : round_up(ceil_div(rows, round_up(ceil_div(rows, kMaxBlock), multiple)), kRowStep);
    panel = lesser(rows, round_up(even, block));
  }

  // Threads that split the rows must exchange z, N × d. Where that is the larger, they split the
  // features and exchange their partial sums of z zᵀ.
  bool splits_features(const Batch& batch, int l) const {
    return rows <= 5 * kMaxBlock &&
           2 * batch.layer[l].width >= greater(rows, 2 * kFeatureStep) * team.threads;
  }
};

// Side 0 of a panel holds the slopes of rows[0] against rows[1], and side 1 their mirror image.
// On the diagonal the two coincide.
struct Panel {
  Span rows[2];
  int sides() const { return rows[0].begin == rows[1].begin ? 1 : 2; }
};

// A pair whose slope is kept out of G. Its rows are counted within their blocks.
template <class T>
struct ClosePair {
  std::uint16_t row[2];
  T slope;
};

template <class T>
struct alignas(64) Tile {
  Span rows[2];
  Sums sums;
  int close_count[MAX_LAYERS];
  ClosePair<T>* close;  // room for a whole tile in each layer

  bool on_diagonal() const { return rows[0].begin == rows[1].begin; }
  ClosePair<T>* close_pairs(int l) const { return close + l * rows[0].size() * rows[1].size(); }
};

template <class T>
struct LayerMemory {
  PackedMatrix<T> by_row, by_feature;  // see Packed
  PackedMatrix<T> slopes[2];           // a side's own rows across, their partners in depth
  T* norm;
  // Where the threads split the features: their split-K partials of z zᵀ, of which the first is
  // slopes[0].
  int splits;
  PackedMatrix<T>* partial;
};

template <class T>
struct PairPass {
  const Batch& batch;
  const KernelConstants<T>& constants;
  const Features<T>* features;
  const Weights<T>& weights;
  const Tiling tiling;
  LayerMemory<T> layer[MAX_LAYERS] = {};
  CoralRow<T*> coral = {};

  const T* given_row(int l, Index row) const { return features[l].row(weights.order[row]); }

  // The slopes of a side's rows from `own` on, against their partners from `partner` on.
  PackedMatrix<T> slopes(const Panel& panel, int l, int side, Index own, Index partner) const {
    return layer[l].slopes[panel.sides() == 2 ? side : 0].from(
        own - panel.rows[side].begin, partner - panel.rows[1 - side].begin);
  }
};

}  // namespace dstl::DSTL_ISA
