// What the two-sample test wants to know of its samples: see Backend.inspect_samples.
#pragma once

#include "common/problem.h"

namespace dstl {

// The facts of one sample in a band of its columns. The columns' own come last: the sums of their
// neighbours' products, and then those of the products' squares.
template <class T>
struct BandFacts {
  T extent;
  T steps[SAMPLED_STEPS];
  T of_neighbours[NEIGHBOUR_ROWS - 1];

  // The facts take the place of the loss.
  static DSTL_SHARED BandFacts& of(const Batch& batch, Index band, Index band_width) {
    T* const all = static_cast<T*>(batch.loss);
    return *reinterpret_cast<BandFacts*>(all +
                                         band * (sizeof(BandFacts) / sizeof(T) + 2 * band_width));
  }
  DSTL_SHARED T* of_columns() { return reinterpret_cast<T*>(this + 1); }
};

// Step s lies between this row and that of s + 1.
DSTL_SHARED Index sampled_row(int s, Index rows) { return s * (rows - 1) / SAMPLED_STEPS; }

}  // namespace dstl
