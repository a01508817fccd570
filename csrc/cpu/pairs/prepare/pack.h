// Turns a layer's rows into the operands of the products, and into what the distances need beside.
#pragma once

#include "cpu/pairs/tiling.h"

namespace dstl::DSTL_ISA {

template <class T>
class LayerPacker {
 public:
  LayerPacker(PairPass<T>& pass, int l, Scratch& scratch)
      : pass_(pass),
        l_(l),
        layer_(pass.layer[l]),
        features_(pass.features[l]),
        scratch_(scratch),
        scale_(pass.constants.layer[l].scale),
        rows_(pass.tiling.rows) {}

  // Threads that split the features leave the first of their partial products in `panel`.
  void run(PackedMatrix<T> panel = {}) {
    layer_.form = pass_.form_of(l_);
    if (layer_.form == Form::kDifferences) return pack_uncentred();
    const ThreadTeam team = pass_.tiling.team;
    find_groups(features_, pass_.constants, l_, pass_.weights.order, team, scratch_, layer_.groups);
    layer_.uses_groups = layer_.groups.count > 1;
    fields_ = 1 + (layer_.uses_groups ? layer_.groups.count : 0);

    const Index width = features_.width, block = pass_.tiling.block;
    if (pass_.batch.wants_gradient())
      layer_.by_feature = take(width, rows_, kRowStep);  // blocks begin at any multiple
    if (is_half() || !pass_.batch.wants_gradient())
      staged_ = PackedMatrix<T>::take(scratch_, team.threads * kRun, block);
    if (pass_.tiling.splits_features(pass_.batch, l_)) {
      pack_and_multiply(panel);
    } else {
      layer_.by_row = take(rows_, round_up(width, kLanes<T>), kRun);
      sums_ = scratch_.zeros<double>(fields_ * rows_);
      team.for_work(kPassOperations * rows_ * width)
          .each(pass_.tiling.blocks(), [this, width](Index b, int thread) {
            const Span own = pass_.tiling.block_rows(b);
            for (Index k = 0; own.size() > 0 && k < width; k += kRun)
              pack(own, {k, lesser(width, k + kRun)}, layer_.by_row.from(0, k), sums_, thread);
          });
    }
    finish_sums();
  }

 private:
  static constexpr Index kRun = 2 * kDepthBlock;  // features that are packed at a time

  bool is_half() const { return layer_.form == Form::kHalfProducts; }
  Operand<T> take(Index width, Index depth, Index block) const {
    if (is_half()) return {{}, QuantisedMatrix::take(scratch_, width, depth, block)};
    return {PackedMatrix<T>::take(scratch_, width, depth), {}};
  }

  // Scaling by a power of two rounds nothing, so the differences of these rows are exact.
  void pack_uncentred() const {
    const PackedMatrix<T> to = layer_.by_row.full =
        PackedMatrix<T>::take(scratch_, rows_, features_.width);
    for (Index i = 0; i < rows_; ++i)
      features_.with_row(i < pass_.batch.total_rows() ? pass_.weights.order[i] : 0, [&](auto* row) {
        for (Index k = 0; k < features_.width; ++k) {
          // Only a feature that is the same in all rows can overflow, and then any value serves.
          const T value = read_as<T>(row + k) * scale_;
          to.element(i, k) = std::isfinite(value) ? value : 0;
        }
      });
  }

  // Each thread packs a run of its own features at a time, and multiplies it while it is in cache.
  void pack_and_multiply(PackedMatrix<T> panel) {
    const ThreadTeam team = pass_.tiling.team;
    layer_.splits = team.threads;
    layer_.partial = scratch_.take<PackedMatrix<T>>(team.threads);
    for (int s = 0; s < team.threads; ++s)
      layer_.partial[s] = s ? PackedMatrix<T>::take(scratch_, rows_, rows_) : panel;
    const Operand<T> runs = take(team.threads * rows_, kRun, kRun);
    sums_ = scratch_.take<double>(team.threads * fields_ * rows_);

    team.split(features_.width, kFeatureStep, [this, runs](Span own, int thread) {
      const Span all{0, rows_};
      const Index block = pass_.tiling.block, length = is_half() ? kRun : kDepthBlock;
      const Operand<T> by_row = runs.from(thread * rows_, 0);
      double* const sums = sums_ + thread * fields_ * rows_;
      std::fill_n(sums, fields_ * rows_, 0);
      for (Index r = 0; r < own.runs(length); ++r) {
        const Span run = own.run(r, length);
        for (Index i = 0; i < all.runs(block); ++i)
          pack(all.run(i, block), run, by_row, sums, thread);
        for (Index i = 0; i < all.runs(block); ++i)
          for (Index j = i; j < all.runs(block); ++j) {
            if (pass_.weights.has_zero_weight(all.run(j, block), all.run(i, block))) continue;
            each_band(all.run(j, block), all.run(i, block), [&](Span across, Span down) {
              by_row.gram_into(layer_.partial[thread].from(across.begin, down.begin), across, down,
                               run.size(), r > 0);
            });
          }
      }
    });
    for (int s = 1; s < team.threads; ++s)
      for (Index i = 0; i < fields_ * rows_; ++i) sums_[i] += sums_[s * fields_ * rows_ + i];
  }

  // Packs a block of rows in a run of features, and adds to their sums. `by_row` is written from
  // depth 0. Rows past the last are padding, and 0.
  void pack(Span rows, Span columns, Operand<T> by_row, double* sums, int thread) const {
    const Groups<T>& groups = layer_.groups;
    const PackedMatrix<T> centred = staged_.data
                                        ? staged_.from(thread * kRun, 0)
                                        : layer_.by_feature.full.from(columns.begin, rows.begin);
    for (Index first = rows.begin; first < rows.end; first += kLanes<T>) {
      const PackedMatrix<T> own = centred.from(0, first - rows.begin);
      for (Index i = first; i < first + kLanes<T>; ++i) {
        if (i < pass_.batch.total_rows())
          features_.centre_row(pass_.weights.order[i], groups.centre[groups.of_row[i]], scale_,
                               columns, own.from(0, i - first));
        else
          clear(own.from(0, i - first), columns.size(), 1);
      }
      LocalMatrix<T, kLanes<T>, kRun> local;
      const PackedMatrix<T> transposed = is_half() ? local.matrix() : by_row.full.from(first, 0);
      transpose_and_sum(own, columns, transposed, sums + first);
      if constexpr (sizeof(T) == 4)
        if (is_half()) by_row.half.from(first, 0).assign(transposed, kLanes<T>, columns.size());
    }
    if constexpr (sizeof(T) == 4)
      if (is_half() && pass_.batch.wants_gradient())
        layer_.by_feature.half.from(columns.begin, rows.begin)
            .assign(centred, columns.size(), rows.size());
  }

  // Field 0 of the sums is ‖r‖². It is summed in float64, since its error would enter every
  // distance of that row alike. Field 1 + h is r · μ_h.
  void transpose_and_sum(PackedMatrix<T> from, Span columns, PackedMatrix<T> to,
                         double* sums) const {
    WideSum<T> norm;
    Vector<T> projection[MAX_GROUPS];
    const Index groups = fields_ - 1;
    std::fill_n(projection, groups, Vector<T>{});
    for (Index k = 0; k < columns.size(); k += kLanes<T>) {
      Vector<T> square[kLanes<T>], squares[2] = {};
      transpose<T>(from.at(k, 0), square);
      DSTL_UNROLL
      for (int c = 0; c < kLanes<T>; ++c) {
        to.data[k + c] = square[c];
        squares[c % 2] += square[c] * square[c];
      }
      norm.add(squares[0] + squares[1]);
      for (Index h = 1; h < groups; ++h) {
        const T* const offset = &layer_.groups.offsets.element(columns.begin + k, h);
        Vector<T> part[2] = {};
        DSTL_UNROLL
        for (int c = 0; c < kLanes<T>; ++c) part[c % 2] += square[c] * offset[c];
        projection[h] += part[0] + part[1];
      }
    }
    norm.add_lanes_to(sums);
    for (Index h = 0; h < groups; ++h) {
      WideSum<T> wide;
      wide.add(projection[h]);
      wide.add_lanes_to(sums + (1 + h) * rows_);
    }
  }

  void finish_sums() const {
    std::copy_n(sums_, rows_, layer_.norm = scratch_.take<T>(rows_));
    if (!layer_.uses_groups) return;
    const Groups<T>& groups = layer_.groups;
    layer_.terms_by_group = PackedMatrix<T>::take(scratch_, rows_, groups.count);
    layer_.terms_by_row = scratch_.zeros<T>(rows_ * MAX_GROUPS);
    for (Index i = 0; i < rows_; ++i) {
      const Index own = groups.of_row[i];
      const double* const projection = sums_ + rows_ + i;
      for (Index h = 0; h < groups.count; ++h)
        layer_.terms_by_group.element(i, h) = layer_.terms_by_row[i * MAX_GROUPS + h] =
            T(sums_[i] + 2 * (projection[own * rows_] - projection[h * rows_]) +
              groups.separation[own][h] / 2);
    }
  }

  PairPass<T>& pass_;
  const int l_;
  PackedLayer<T>& layer_;
  const Features<T>& features_;
  Scratch& scratch_;
  const T scale_;
  const Index rows_;
  Index fields_;
  double* sums_;                 // [field][row]
  PackedMatrix<T> staged_ = {};  // for each thread, where centred rows go if they are not kept
};

}  // namespace dstl::DSTL_ISA
