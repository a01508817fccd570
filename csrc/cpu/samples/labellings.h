// sum_labellings of dstl_ops/backends/reference/labellings.py.
//
// Marks are 0 or 1, so a form is the sum of its entries between the marked bins. The smaller sample
// has a quarter of the pairs at most, and each entry serves several kernels in its lanes.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "cpu/entry_points.h"
#include "cpu/runtime/scratch.h"

namespace dstl::DSTL_ISA {

class LabellingSums {
 public:
  LabellingSums(const LabellingArgs& args, Scratch& scratch)
      : args_(args),
        chosen_(std::count(args.is_source, args.is_source + args.moving, true)),
        marks_target_(2 * chosen_ > args.moving),
        table_(scratch.take<Entry>(args.bins * args.bins)),
        linear_totals_(scratch.zeros<double>(args.linear_rows)) {
    if (args.moving > MOST_MOVING_BINS || args.bins > kMostBins || chosen_ == args.moving)
      throw std::invalid_argument("these bins cannot be labelled");
    for (Index i = 0; i < args.linear_rows * args.bins; ++i)
      linear_totals_[i / args.bins] += args.linear[i];
  }

  void run(ThreadTeam team) {
    team = team.for_work(double(args_.labellings) * args_.bins * args_.bins);
    for (Index first = 0; first < args_.kernels; first += kKernels) {
      const Entry constant = fill_table(first);
      team.each_run(args_.labellings, 1024, [&](Span own, int) {
        for (Index p = own.begin; p < own.end; ++p) {
          int bins[kMostBins];
          const int count = find_marked(p, bins);
          Entry sum = sum_pairs(bins, count);
          sum += constant;
          for (Index k = first; k < lesser(first + kKernels, args_.kernels); ++k)
            args_.forms[k * args_.labellings + p] = lane_of(sum, k - first);
          if (first == 0) write_linear_forms(p, bins, count);
        }
      });
    }
  }

 private:
  static constexpr Index kKernels = 8;
  static constexpr Index kMostBins = MOST_MOVING_BINS + 4;  // each sample has two more that rest
  using Entry = Pack<Vector<double>, kKernels / kLanes<double>>;

  static double& lane_of(Entry& entry, Index k) { return reinterpret_cast<double*>(&entry)[k]; }

  // For the kernels from `first` on. The centre adds a term for each marked bin, which joins the
  // diagonal, and a constant, which is returned.
  Entry fill_table(Index first) {
    const Index bins = args_.bins, kernels = lesser(kKernels, args_.kernels - first);
    const double centre = marks_target_ ? 1 - args_.centre : args_.centre;
    for (Index a = 0; a < bins; ++a) {
      std::fill_n(table_ + a * bins + a, bins - a, Entry{});
      for (Index k = 0; k < kernels; ++k) {
        const double* const row = args_.sums + ((first + k) * bins + a) * bins;
        for (Index b = a; b < bins; ++b) lane_of(table_[a * bins + b], k) = row[b];
      }
    }
    Entry total{}, of_column[kMostBins] = {};
    for (Index a = 0; a < bins; ++a) {
      Entry* const row = table_ + a * bins;
      Entry of_row{};
      for (Index b = a; b < bins; ++b) of_row += row[b], of_column[b] += row[b];
      total += of_row;
      row[a] += (of_row += of_column[a]) * broadcast(-centre);
    }
    return total * broadcast(centre * centre);
  }

  // Leaves the smaller sample's bins in labelling p, in rising order, and returns their number.
  int find_marked(Index p, int* bins) const {
    const int moving = int(args_.moving);
    std::uint32_t keys[MOST_MOVING_BINS];
    for (int b = 0; b < moving; ++b) keys[b] = (args_.keys[p * moving + b] & -MOST_MOVING_BINS) | b;
    // Bisection finds a bound that just so many keys lie below, mostly in under ten steps.
    std::uint32_t bound = 0;
    for (std::uint32_t bit = 1u << 31, reached = 0; reached != chosen_; bit >>= 1) {
      std::uint32_t below = 0;
      for (int b = 0; b < moving; ++b) below += keys[b] < (bound | bit);
      if (below <= chosen_) bound |= bit, reached = below;
    }
    int count = 0;
    for (int b = 0; b < args_.bins; ++b) {
      bins[count] = b;
      count += (b < moving ? keys[b] < bound : args_.is_source[b]) != marks_target_;
    }
    return count;
  }

  // Four rows go together, so that their additions overlap and share the bins' numbers.
  Entry sum_pairs(const int* bins, int count) const {
    constexpr int kRows = 4;
    const auto row_of = [&](int i) { return table_ + bins[i] * args_.bins; };
    Entry sums[kRows] = {};
    int i = 0;
    for (; i + kRows <= count; i += kRows) {
      const Entry* const rows[] = {row_of(i), row_of(i + 1), row_of(i + 2), row_of(i + 3)};
      DSTL_UNROLL
      for (int r = 0; r < kRows; ++r) {
        DSTL_UNROLL
        for (int j = r; j < kRows; ++j) sums[r] += rows[r][bins[i + j]];
      }
      for (int j = i + kRows; j < count; ++j) {
        DSTL_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r] += rows[r][bins[j]];
      }
    }
    for (; i < count; ++i)
      for (int j = i; j < count; ++j) sums[0] += row_of(i)[bins[j]];
    return (sums[0] += sums[1]) += (sums[2] += sums[3]);
  }

  void write_linear_forms(Index p, const int* bins, int count) const {
    for (Index l = 0; l < args_.linear_rows; ++l) {
      const double* const row = args_.linear + l * args_.bins;
      double sum = 0;
      for (int i = 0; i < count; ++i) sum += row[bins[i]];
      args_.forms[(args_.kernels + l) * args_.labellings + p] =
          marks_target_ ? linear_totals_[l] - sum : sum;
    }
  }

  const LabellingArgs& args_;
  const std::uint32_t chosen_;  // of the moving bins, for the source
  const bool marks_target_;
  Entry* const table_;  // [bin][bin]
  double* const linear_totals_;
};

}  // namespace dstl::DSTL_ISA
