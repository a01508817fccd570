// CORAL through the d × d matrix M = C_source − C_target, for batches with more rows than features.
// It takes Nd² operations for the upper triangle of M and 2Nd² for the gradient, which is a · M.
//
// Rows are centred as they are needed, into a buffer that stays in cache: there is no packed copy.
#pragma once

#include <numeric>

#include "common/pair.h"
#include "cpu/runtime/features.h"

namespace dstl::DSTL_ISA {

template <class T>
class CovarianceSum {
 public:
  CovarianceSum(const Batch& batch, const KernelConstants<T>& constants,
                const Features<T>& features, ThreadTeam team, Scratch& scratch)
      : batch_(batch),
        constants_(constants),
        features_(features),
        team_(team.for_work(3.0 * batch.total_rows() * features.width * features.width)),
        scratch_(scratch),
        width_(round_up(features.width, kRowStep)),
        difference_(PackedMatrix<T>::take(scratch, width_, width_)) {}

  Sums run() {
    const Sums sums{0, width_ <= kMaxSplitWidth ? subtract_by_rows() : subtract_by_tiles(), 0};
    if (batch_.wants_gradient()) write_gradient();
    return sums;
  }

 private:
  using V = Vector<T>;
  static constexpr Index kTile = 96;
  static constexpr Index kMaxSplitWidth = 4 * kTile;

  // Calls visit(rows, domain) for runs of at most `length` rows that each lie in one domain.
  template <class Visit>
  void each_run(Span rows, Index length, Visit visit) const {
    const Index border = greater(rows.begin, lesser(rows.end, batch_.rows[kSource]));
    for (const Domain domain : {kSource, kTarget}) {
      const Span own = domain == kSource ? Span{rows.begin, border} : Span{border, rows.end};
      for (Index r = 0; r < own.runs(length); ++r) visit(own.run(r, length), domain);
    }
  }

  // Centres a run of rows into a matrix that has the features across.
  void pack_by_feature(Span rows, Domain domain, PackedMatrix<T> to) const {
    const Index used = round_up(features_.width, kLanes<T>);
    clear(to.from(used, 0), width_ - used, rows.size());
    if (rows.size() > 0)
      features_.centre_rows(rows, features_.mean[domain], constants_.layer[0].scale,
                            {0, features_.width}, to);
  }

  // Narrow features: each thread sums its own rows into its own M. Returns ‖M‖².
  double subtract_by_rows() {
    constexpr Index kRun = 256;
    const int copies = team_.threads;
    double* const sums = scratch_.take<double>(copies * width_ * width_);
    const PackedMatrix<T> packed = PackedMatrix<T>::take(scratch_, copies * width_, kRun);
    team_.split(batch_.total_rows(), kRowStep, [=](Span part, int thread) {
      double* const own = sums + thread * width_ * width_;
      const PackedMatrix<T> z = packed.from(thread * width_, 0);
      std::fill_n(own, width_ * width_, 0.0);
      each_run(part, kRun, [&](Span rows, Domain domain) {
        pack_by_feature(rows, domain, z);
        for (Index t = 0; t < tiles(); ++t) add_tile(own, z, rows.size(), domain, t, false);
      });
    });
    return round_and_mirror(sums, copies);
  }

  // Wide features: the threads pack a run together, and share out the tiles of one M.
  double subtract_by_tiles() {
    constexpr Index kRun = 1024;
    double* const sums = scratch_.take<double>(width_ * width_);
    const PackedMatrix<T> z = PackedMatrix<T>::take(scratch_, width_, kRun);
    each_run({0, batch_.total_rows()}, kRun, [&](Span rows, Domain domain) {
      team_.split(rows.size(), kRowStep, [=](Span own, int) {
        pack_by_feature({rows.begin + own.begin, rows.begin + own.end}, domain,
                        z.from(0, own.begin));
      });
      team_.each(tiles(),
                 [=](Index t, int) { add_tile(sums, z, rows.size(), domain, t, rows.begin == 0); });
    });
    return round_and_mirror(sums, 1);
  }

  Index tiles() const { return ceil_div(width_, kTile) * (ceil_div(width_, kTile) + 1) / 2; }

  // Adds a run's part of one tile of M's upper triangle. `sums` is laid out as PackedMatrix<T> is.
  void add_tile(double* sums, PackedMatrix<T> z, Index depth, Domain domain, Index tile,
                bool overwrite) const {
    Index column = 0;
    while (tile > column) tile -= ++column;
    const Span all{0, width_};
    const double weight = covariance_weight(batch_, domain);
    each_band(all.run(column, kTile), all.run(tile, kTile), [&](Span across, Span down) {
      V storage[kTile * kTile / kLanes<T>];
      const PackedMatrix<T> product{storage, down.size()};
      multiply_into(product, z.from(down.begin, 0), z.from(across.begin, 0), down.size(),
                    across.size(), depth);
      for (Index j = 0; j < across.size(); j += kLanes<T>) {
        const T* const from = &product.element(j, 0);
        double* const to = sums + (across.begin + j) * width_ + down.begin * kLanes<T>;
        for (Index i = 0; i < down.size() * kLanes<T>; i += kLanes<double>)
          store(to + i,
                (overwrite ? Vector<double>{} : load(to + i)) + weight * load_as_double(from + i));
      }
    });
  }

  double round_and_mirror(double* sums, Index copies) {
    const Index strips = width_ / kLanes<T>;
    double* const squares = scratch_.take<double>(strips);
    team_.for_work(kPassOperations * copies * width_ * width_).each(strips, [=](Index strip, int) {
      const Index column = strip * kLanes<T>, above = column * kLanes<T>;
      const Index count = above + kLanes<T> * kLanes<T>;
      double* const sum = sums + column * width_;
      for (Index copy = 1; copy < copies; ++copy)
        for (Index i = 0; i < count; ++i) sum[i] += sum[copy * width_ * width_ + i];
      Vector<double> square{};
      for (Index i = 0; i < count; i += kLanes<double>)
        square += load(sum + i) * load(sum + i) * (i < above ? 2.0 : 1.0);
      squares[strip] = sum_lanes<double>(square);
      std::copy_n(sum, count, &difference_.element(column, 0));
      transpose_into(difference_.from(0, column), difference_.from(column, 0), kLanes<T>, column);
    });
    return std::accumulate(squares, squares + strips, 0.0);
  }

  void write_gradient() {
    const Index depth = round_up(features_.width, kLanes<T>);
    const PackedMatrix<T> packed = PackedMatrix<T>::take(scratch_, team_.threads * kTile, depth);
    const PackedMatrix<T> products = PackedMatrix<T>::take(scratch_, team_.threads * kTile, kTile);
    const Span all{0, batch_.total_rows()};
    const Index wave = ThreadTeam::kTasksBetweenPolls * kTile * team_.threads;
    for (Index w = 0; w < all.runs(wave); ++w)
      team_.split(all.run(w, wave).size(), kRowStep, [=](Span own, int thread) {
        each_run({w * wave + own.begin, w * wave + own.end}, kTile, [&](Span rows, Domain domain) {
          write_run(rows, domain, packed.from(thread * kTile, 0), products.from(thread * kTile, 0));
        });
      });
  }

  void write_run(Span rows, Domain domain, PackedMatrix<T> z, PackedMatrix<T> product) const {
    const T factor = covariance_factor(batch_, constants_, domain);
    const T unit = constants_.layer[0].gradient_unit;
    for (Index i = 0; i < round_up(rows.size(), kRowStep); i += kLanes<T>)
      for (Index k = 0; k < features_.width; k += kDepthBlock) {
        const Span columns{k, lesser(features_.width, k + kDepthBlock)};
        LocalMatrix<T, kDepthBlock, kLanes<T>> centred;
        const Span own{rows.begin + i, lesser(rows.end, rows.begin + i + kLanes<T>)};
        if (own.size() < kLanes<T>) clear(centred.matrix(), columns.size(), kLanes<T>);
        if (own.size() > 0)
          features_.centre_rows(own, features_.mean[domain], constants_.layer[0].scale, columns,
                                centred.matrix());
        transpose_into(z.from(i, k), centred.matrix(), columns.size(), kLanes<T>);
      }
    const Span all{0, features_.width};
    if (all.size() <= kDepthBlock && rows.size() % kBlockRows == 0 && all.size() % kLanes<T> == 0)
      return multiply(z, difference_, rows.size(), all.size(), all.size(),
                      [=, out = features_.gradient(rows.begin)](Index i, Index k, V sum) {
                        store(out + i * all.end + k, sum * factor * unit);
                      });
    for (Index c = 0; c < all.runs(kTile); ++c) {
      const Span columns = all.run(c, kTile);
      multiply_into(product, z, difference_.from(columns.begin, 0),
                    round_up(rows.size(), kBlockRows), columns.size(), all.size());
      T* out = features_.gradient(rows.begin) + columns.begin;
      for (Index i = 0; i < rows.size(); ++i, out += all.size())
        each_vector<T>({0, columns.size()}, [=](Index k, auto count) {
          store(out + k, *product.at(k, i) * factor * unit, count);
        });
    }
  }

  const Batch& batch_;
  const KernelConstants<T>& constants_;
  const Features<T>& features_;
  const ThreadTeam team_;
  Scratch& scratch_;
  const Index width_;
  const PackedMatrix<T> difference_;  // M
};

}  // namespace dstl::DSTL_ISA
