// Centres and scales rows into the layouts that the products read.
#pragma once

#include "cpu/gemm/product.h"
#include "cpu/pairs/moments.h"

namespace dstl::DSTL_ISA {

// Packs kLanes rows, and calls emit(k, square) for each vector of features k …, with one vector
// per row in the square. Only the first `count` of `order` are rows: the rest are padding, and 0.
template <class T, class Emit>
DSTL_SHARED void pack_rows(const Features<T> features, T scale, const Index* order, Index count,
                           Span columns, Emit emit) {
  const T* row[kLanes<T>];
  Domain domain[kLanes<T>];
  T factor[kLanes<T>];
  for (int r = 0; r < kLanes<T>; ++r) {
    // A padding row reads the centre, so that the loop below needs no test for it.
    domain[r] = r < count ? features.batch->domain_of(order[r]) : kSource;
    row[r] = r < count ? features.row(order[r]) : features.centre[kSource];
    factor[r] = r < count ? scale : 0;
  }
  const auto sweep = [&](auto domain_of) {
    each_vector<T>(columns, [&](Index k, auto lanes) {
      Vector<T> square[kLanes<T>];
      DSTL_UNROLL
      for (int r = 0; r < kLanes<T>; ++r)
        square[r] = features.centred(row[r], domain_of(r), k, lanes) * factor[r];
      emit(k, square);
    });
  };
  // Nearly always the rows share a centre, which is then loaded once for all of them.
  if (count <= 0 || domain[0] == domain[lesser<Index>(count, kLanes<T>) - 1])
    sweep([shared = domain[0]](int) { return shared; });
  else
    sweep([&](int r) { return domain[r]; });
}

// Where one layer's z goes. A null member is left out.
template <class T>
struct Packed {
  PackedMatrix<T> by_row;      // rows across, features in depth: the operands of z zᵀ
  PackedMatrix<T> by_feature;  // features across, rows in depth: the right operand of G z
  double* norm;                // ‖z‖². An error here would enter every distance of that row alike
  double* along_gap;           // z · δ, for CoralRow
};

// Packs a run of rows and of features, and adds to their sums. `by_row` is written from depth 0.
template <class T>
void pack(const Features<T>& features, T scale, const Index* order, Span rows, Span columns,
          const Packed<T> z) {
  const Index total = features.batch->total_rows();
  for (Index i = rows.begin; i < rows.end; i += kLanes<T>) {
    WideSum<T> norm, along_gap;
    pack_rows(features, scale, order + lesser(i, total), total - i, columns,
              [&](Index k, const Vector<T>* square) __attribute__((always_inline)) {
                Vector<T> transposed[kLanes<T>], squares[2] = {}, along{};
                transpose<T>(square, transposed);
                DSTL_UNROLL
                for (int c = 0; c < kLanes<T>; ++c) {
                  z.by_row.at(i, k - columns.begin)[c] = transposed[c];
                  squares[c % 2] += transposed[c] * transposed[c];
                }
                norm.add(squares[0] + squares[1]);
                if (z.by_feature.data) {
                  DSTL_UNROLL
                  for (int r = 0; r < kLanes<T>; ++r) z.by_feature.at(k, i)[r] = square[r];
                }
                if (z.along_gap) {
                  DSTL_UNROLL
                  for (int c = 0; c < kLanes<T>; ++c) along += transposed[c] * features.gap[k + c];
                  along_gap.add(along * scale);
                }
              });
    norm.add_lanes_to(z.norm + i);
    if (z.along_gap) along_gap.add_lanes_to(z.along_gap + i);
  }
}

}  // namespace dstl::DSTL_ISA
