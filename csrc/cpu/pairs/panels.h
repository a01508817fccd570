// The sum over all pairs of rows, with its gradient, in 3N²d operations and O(Nd) memory.
//
// The N × N matrix of slopes G is symmetric. Its upper triangle is visited one bounded panel at a
// time, in two steps:
//
//   forward   Each tile of the panel gets its slopes and their mirror image.
//   gradient  Each block of rows multiplies those into its gradient, a run of features at a time.
//
// Moving G between cores can take as long as computing it, so the threads split the work in one of
// three ways. In a large batch each thread has panels of its own, in rounds that share no rows. In
// a smaller one they share the tiles and blocks of each panel. With few rows of many features, each
// keeps to its own features from the moments to the gradient, and only r rᵀ and G cross over.
#pragma once

#include <numeric>

#include "cpu/pairs/forward.h"
#include "cpu/pairs/gradient.h"
#include "cpu/pairs/prepare/pack.h"

namespace dstl::DSTL_ISA {

// What needs_full_products asks of a layer with 16-bit products. It is all 0 for any other.
struct RoundingEstimate {
  double relative_error, terms, mean_norm;
};

namespace detail {

// Whoever works on one panel at a time: a thread, or the whole team.
template <class T>
class alignas(kCacheLine) PanelWorker {
 public:
  PanelWorker(const PairPass<T>& pass, ThreadTeam team, Scratch& scratch)
      : pass_(pass), team_(team) {
    const Tiling& tiling = pass.tiling;
    const bool has_mirror = pass.batch.wants_gradient() && tiling.rows > tiling.panel;
    for (int l = 0; l < pass.constants.layers; ++l)
      for (int side = 0; side <= has_mirror; ++side)
        slopes[l][side] = PackedMatrix<T>::take(scratch, tiling.panel, tiling.panel);
    const Index blocks = ceil_div(tiling.panel, tiling.block);
    tiles_ = scratch.take<Tile<T>>(blocks * blocks);
    close_ = scratch.take<ClosePair<T>>(pass.constants.layers * tiling.panel * tiling.panel);
    workspaces_ = scratch.take<GradientWorkspace<T>>(team.threads);
    for (int thread = 0; thread < team.threads; ++thread)
      workspaces_[thread] = {
          scratch.take<Neighbour<T>>(tiling.block * kMaxBlock),
          PackedMatrix<T>::take(scratch, kGradientRun<T>, tiling.block),
          QuantisedMatrix::take(scratch, tiling.block, tiling.panel, tiling.block),
          {}};
  }

  // The panel of two runs of rows, by their numbers.
  void run(Index a, Index b) {
    const Span all{0, pass_.tiling.rows};
    const Index size = pass_.tiling.panel;
    if (greater(a, b) >= all.runs(size)) return;
    const Panel<T> panel{{all.run(greater(a, b), size), all.run(lesser(a, b), size)}, slopes};
    const Index count = list_tiles(panel);
    Index work_per_pair = 64;
    for (int l = 0; l < pass_.constants.layers; ++l)
      if (!pass_.layer[l].splits) work_per_pair += 2 * pass_.features[l].width;
    team_.for_work(2.0 * size * size * work_per_pair).each(count, [this, panel](Index t, int) {
      PairForward<T>(pass_, panel, tiles_[t]).run();
    });
    for (Index t = 0; t < count; ++t) sums.add(tiles_[t].sums);
    if (pass_.batch.wants_gradient())
      team_.each(team_.threads,
                 [this, panel, count](Index, int thread) { add_gradient(panel, count, thread); });
  }

  double rounded_terms(int l) const {
    double sum = 0;
    for (int thread = 0; thread < team_.threads; ++thread) sum += workspaces_[thread].terms[l];
    return sum;
  }

  PackedMatrix<T> slopes[MAX_LAYERS][2];
  Sums sums{};

 private:
  // Lists the tiles whose pairs have any weight, and returns their number. They go by diagonals.
  // Tiles on the main one are half the work, and round-robin then spreads them over the threads.
  Index list_tiles(const Panel<T>& panel) const {
    const Index block = pass_.tiling.block;
    const Index columns = panel.rows[0].runs(block), rows = panel.rows[1].runs(block);
    ClosePair<T>* close = close_;
    Index count = 0;
    for (Index shift = panel.sides() == 2 ? 1 - rows : 0; shift < columns; ++shift)
      for (Index i = greater<Index>(0, -shift); i < lesser(rows, columns - shift); ++i) {
        const Span across = panel.rows[0].run(i + shift, block), down = panel.rows[1].run(i, block);
        if (pass_.weights.has_zero_weight(across, down)) continue;
        tiles_[count++] = {{across, down}, {}, {}, close};
        close += pass_.constants.layers * across.size() * down.size();
      }
    return count;
  }

  void add_gradient(const Panel<T>& panel, Index tiles, int thread) const {
    [[maybe_unused]] const FlushSubnormals flush;
    const Index block = pass_.tiling.block, first_side = panel.rows[0].runs(block);
    const Index blocks = first_side + (panel.sides() - 1) * panel.rows[1].runs(block);
    // With fewer blocks than would keep the threads evenly busy, they split the features too.
    const int threads = team_.threads;
    const bool few_blocks = blocks % threads && blocks < 8 * threads;
    // Rows are first met in their own panel on the diagonal, unless another rank has that.
    const bool is_first = panel.sides() == 1 && pass_.plan.ranks == 1;

    for (int l = 0; l < pass_.constants.layers; ++l) {
      const Span all{0, pass_.features[l].width};
      const bool split = pass_.layer[l].splits || (few_blocks && all.size() >= 64 * threads);
      const Span own = split ? all.part(thread, threads, kFeatureStep) : all;
      for (Index b = split ? 0 : thread; b < blocks; b += split ? 1 : threads) {
        const int side = b >= first_side;
        const Span rows = panel.rows[side].run(b - side * first_side, block);
        const PairGradient<T> gradient(pass_, panel, l, side, rows, is_first, workspaces_[thread]);
        for (Index r = 0; r < own.runs(kGradientRun<T>); ++r) {
          gradient.add_products(own.run(r, kGradientRun<T>));
          for (const Tile<T>* tile = tiles_; tile != tiles_ + tiles; ++tile)
            if (tile->close_count[l]) gradient.add_close_pairs(*tile, own.run(r, kGradientRun<T>));
        }
      }
    }
  }

  const PairPass<T>& pass_;
  const ThreadTeam team_;
  Tile<T>* tiles_;
  ClosePair<T>* close_;
  GradientWorkspace<T>* workspaces_;
};

}  // namespace detail

template <class T>
Sums sum_pairs(PairPass<T>& pass, Scratch& scratch, RoundingEstimate* rounding) {
  const Tiling& tiling = pass.tiling;
  const ThreadTeam owners = tiling.threads_own_panels ? tiling.team : ThreadTeam::alone();
  std::vector<detail::PanelWorker<T>> workers;
  workers.reserve(owners.threads);
  for (int thread = 0; thread < owners.threads; ++thread)
    workers.emplace_back(pass, tiling.threads_own_panels ? ThreadTeam::alone() : tiling.team,
                         scratch);
  for (int l = 0; l < pass.constants.layers; ++l)
    LayerPacker<T>(pass, l, scratch).run(workers[0].slopes[l][0]);

  // Runs of rows meet as teams do in a round-robin tournament: the last stays put, and the others
  // move round a circle. Each meets one other in a round, and in the first round also itself.
  // Ranks take turns at the rounds, and count the diagonal as one more, since it is as much work.
  const Index last = round_up(ceil_div(tiling.rows, tiling.panel), 2) - 1;
  for (Index round = 0; round < last; ++round) {
    const bool diagonal = round == 0 && pass.plan.covers(last), across = pass.plan.covers(round);
    if (!diagonal && !across) continue;
    owners.each((last + 1) / 2, [&, round, last, diagonal, across](Index match, int thread) {
      const Index a = (round + match) % last, b = match ? (round + last - match) % last : last;
      if (diagonal) workers[thread].run(a, a), workers[thread].run(b, b);
      if (across) workers[thread].run(a, b);
    });
  }

  Sums sums{};
  for (const auto& worker : workers) sums.add(worker.sums);
  for (int l = 0; l < pass.constants.layers; ++l) {
    if (pass.layer[l].form != Form::kHalfProducts) continue;
    rounding[l].relative_error = QuantisedMatrix::relative_error(tiling.block);
    for (const auto& worker : workers) rounding[l].terms += worker.rounded_terms(l);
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
