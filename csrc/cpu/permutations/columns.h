// aᵀKa and aᵀK1 for many columns a of 0 and 1, in one pass over the pairs.
//
// Multiplying by 0 or 1 is only choosing, so this uses the method of the four Russians. For a row
// of K and a few neighbouring columns j, one vector holds the sums of all their subsets. The bits
// of a for those j then index it, and one permute does the work of four multiplications in each of
// its lanes, on AVX-512.
#pragma once

#include "cpu/entry_points.h"
#include "cpu/pairs/distances.h"

namespace dstl::DSTL_ISA {

template <class T>
class ColumnSums {
 public:
  ColumnSums(const PairPass<T>& pass, const ColumnArgs& args, Scratch& scratch)
      : pass_(pass),
        args_(args),
        rows_(pass.batch.total_rows()),
        width_(round_up(args.columns, kLanes<T>)),
        words_(PackedMatrix<Word>::take(scratch, width_, ceil_div(pass.tiling.rows, kWordRows))),
        pitch_(round_up(width_ + pass.tiling.rows, kCacheLine)),
        sums_(scratch.zeros<double>(pass.tiling.team.threads * pitch_)),
        shift_(typical_kernel(pass.constants)) {}

  void run() const {
    const ThreadTeam team = pass_.tiling.team;
    team.each_run(ceil_div(pass_.tiling.rows, kWordRows), 64, [&](Span own, int) {
      for (Index w = own.begin; w < own.end; ++w) pack_word(w);
    });
    each_tile_of_distances(
        pass_, [&](Span, Span down) { return pass_.plan.covers(down.begin / pass_.tiling.block); },
        [&](Span across, Span down, PackedMatrix<T> tile, int thread) {
          double* const sums = sums_ + thread * pitch_;
          evaluate(across, down, tile, sums + width_);
          add_quadratic_forms(across, down, tile, sums);
        });

    for (int thread = 1; thread < team.threads; ++thread)
      for (Index i = 0; i < pitch_; ++i) sums_[i] += sums_[thread * pitch_ + i];
    team.split(args_.columns, kCacheLine, [&](Span own, int) { write_results(own); });
  }

 private:
  using V = Vector<T>;
  using Word = LaneIndex<T>;
  static constexpr int kBits = __builtin_ctz(kLanes<T>);  // of one index into a vector
  static constexpr Index kWordRows = 24;                  // a multiple of any kBits
  static constexpr int kStrips = kVectorRegisters == 32 ? 3 : 2;
  static_assert(kMaxBlock % kWordRows == 0 && kWordRows % kBlockRows == 0);

  // Word w of a column has a bit for each of 24 rows.
  void pack_word(Index w) const {
    Word line[kCacheLine];
    for (Index first = 0; first < width_; first += kCacheLine) {
      std::fill_n(line, kCacheLine, 0);
      const Index count = lesser(kCacheLine, args_.columns - first);
      for (Index i = w * kWordRows; i < lesser(rows_, (w + 1) * kWordRows); ++i)
        for (Index c = 0; c < count; ++c)
          line[c] |= Word(args_.members[i * args_.columns + first + c]) << i % kWordRows;
      for (Index c = 0; c < count; c += kLanes<T>) *words_.at(first + c, w) = load(line + c);
    }
  }

  // Turns distances into K − shift above the diagonal and 0 elsewhere, and adds up rows and
  // columns.
  void evaluate(Span across, Span down, PackedMatrix<T> tile, double* row_sums) const {
    V lane, of_row[kMaxBlock] = {};
    for (int c = 0; c < kLanes<T>; ++c) lane[c] = c;
    for (Index j = 0; j < round_up(across.size(), kWordRows); j += kLanes<T>) {
      // Rows from `end` on have no pair to the right of the diagonal in this strip.
      const Index column = across.begin + j;
      const Index end =
          j < across.size() ? lesser(down.size(), column + kLanes<T> - down.begin) : 0;
      WideSum<T> of_columns;
      for (Index i = 0; i < end; i += kBlockRows) {
        Pairs<T>& pairs = *reinterpret_cast<Pairs<T>*>(tile.at(j, i));
        const Pairs<T> kernel = evaluate_kernel<SimdMath<T>>(pass_.constants, 0, pairs).value;
        V of_column{};
        DSTL_UNROLL
        for (int r = 0; r < kBlockRows; ++r) {
          const auto counts = (lane > T(down.begin + i + r - column)) & (lane < T(rows_ - column));
          of_row[i + r] += pairs[r] = counts ? kernel[r] - shift_ : V{};
          of_column += pairs[r];
        }
        of_columns.add(of_column);
      }
      std::fill(tile.at(j, round_up(end, kBlockRows)), tile.at(j, down.size()), V{});
      if (end) of_columns.add_lanes_to(row_sums + column);
    }
    for (Index i = 0; i < down.size(); ++i) row_sums[down.begin + i] += sum_lanes<T>(of_row[i]);
  }

  void add_quadratic_forms(Span across, Span down, PackedMatrix<T> tile, double* sums) const {
    V has_bit[kBits];
    for (int b = 0; b < kBits; ++b)
      for (int c = 0; c < kLanes<T>; ++c) has_bit[b][c] = c >> b & 1;
    for (Index i = 0; i < down.size(); i += kBlockRows) {
      // On the diagonal, the words to the left of these rows meet only zeros.
      const Index skipped = across.begin == down.begin ? i / kWordRows * kWordRows : 0;
      const Span columns{skipped, round_up(across.size(), kWordRows)};
      V tables[kMaxBlock / kBits][kBlockRows];
      for (Index j = columns.begin; j < columns.end; j += kBits) {
        DSTL_UNROLL
        for (int r = 0; r < kBlockRows; ++r) {
          V table{};
          DSTL_UNROLL
          for (int b = 0; b < kBits; ++b) table += has_bit[b] * tile.element(j + b, i + r);
          tables[(j - skipped) / kBits][r] = table;
        }
      }
      const Span words{(across.begin + columns.begin) / kWordRows,
                       (across.begin + columns.end) / kWordRows};
      Index c = 0;
      for (; c + kStrips * kLanes<T> <= width_; c += kStrips * kLanes<T>)
        look_up_sums<kStrips>(tables, words, down.begin + i, c, sums);
      for (; c < width_; c += kLanes<T>) look_up_sums<1>(tables, words, down.begin + i, c, sums);
    }
  }

  // Adds Σ_i a_i Σ_j K_ij a_j for kBlockRows rows i, and for Count vectors of columns a.
  template <int Count>
  DSTL_SHARED void look_up_sums(const V (*tables)[kBlockRows], Span words, Index row, Index column,
                                double* sums) const {
    V sum[kBlockRows][Count] = {};
    for (Index w = words.begin; w < words.end; ++w) {
      Bits<T> bits[Count];
      DSTL_UNROLL
      for (int s = 0; s < Count; ++s) bits[s] = *words_.at(column + s * kLanes<T>, w);
      DSTL_NO_UNROLL
      for (int b = 0; b < kWordRows; b += kBits, ++tables) {
        DSTL_UNROLL
        for (int r = 0; r < kBlockRows; ++r) {
          DSTL_UNROLL
          for (int s = 0; s < Count; ++s) sum[r][s] += permute<T>((*tables)[r], bits[s]);
        }
        DSTL_UNROLL
        for (int s = 0; s < Count; ++s) bits[s] >>= kBits;
      }
    }
    DSTL_UNROLL
    for (int s = 0; s < Count; ++s) {
      const Bits<T> own = *words_.at(column + s * kLanes<T>, row / kWordRows) >> row % kWordRows;
      V total{};
      DSTL_UNROLL
      for (int r = 0; r < kBlockRows; ++r) total = (own & 1 << r) != 0 ? total + sum[r][s] : total;
      WideSum<T> wide;
      wide.add(total);
      wide.add_lanes_to(sums + column + s * kLanes<T>);
    }
  }

  // The pairs above the diagonal count twice.
  void write_results(Span own) const {
    double *const quadratic = args_.sums, *__restrict const linear = args_.sums + args_.columns;
    std::fill(linear + own.begin, linear + own.end, 0);
    for (Index i = 0; i < rows_; ++i) {
      const double row_sum = sums_[width_ + i] * pass_.constants.mmd_unit;
      const std::uint8_t* const members = args_.members + i * args_.columns;
      for (Index c = own.begin; c < own.end; ++c) linear[c] += row_sum * members[c];
    }
    for (Index c = own.begin; c < own.end; ++c)
      quadratic[c] = 2 * sums_[c] * pass_.constants.mmd_unit;
  }

  const PairPass<T>& pass_;
  const ColumnArgs& args_;
  const Index rows_, width_;
  const PackedMatrix<Word> words_;  // columns across, words in depth
  const Index pitch_;
  double* const sums_;  // for each thread: aᵀKa over the upper triangle, then the row sums of K
  const T shift_;
};

}  // namespace dstl::DSTL_ISA
