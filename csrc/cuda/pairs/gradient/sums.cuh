// What the kernels over pairs add up for one layer's gradient. For row i in group g, that gradient
// is
//
//     Σ_j G_ij (z_i − z_j) = r_i Σ_h S_ih + Σ_h S_ih (μ_g − μ_h) − Σ_j G_ij r_j,
//
// where S_ih sums G_ij over the rows j of group h. finish.cuh puts these together.
//
// Blocks that share a row's partners each add to a split of their own. One warp at a time thus owns
// each entry, and no addition is atomic.
#pragma once

#include "cuda/runtime/device.cuh"

namespace dstl::cuda {

template <class T>
struct GradientSums {
  int splits, rows, columns;
  T* products;     // Σ_j G_ij r_j, in which a close pair has z_j − z_i in place of r_j
  double* slopes;  // S without the close pairs. The two domains' parts of it nearly cancel
  T* terms;        // Σ_j G_ij² ‖r_j‖² for needs_full_products, of which only the total counts

  static Index bytes_per_split(Index rows, Index columns) {
    return rows * ((columns + 1) * sizeof(T) + MAX_GROUPS * sizeof(double));
  }
  static GradientSums take(Arena& arena, int splits, int rows, int columns) {
    const Index all = Index(splits) * rows;
    return {splits,
            rows,
            columns,
            arena.take<T>(all * columns),
            arena.take<double>(all * MAX_GROUPS),
            arena.take<T>(all)};
  }

  DSTL_DEVICE Index slot(int split, int i) const { return Index(split) * rows + i; }
  DSTL_DEVICE T* products_of(int split, int i) const { return products + slot(split, i) * columns; }
  DSTL_DEVICE double* slopes_of(int split, int i) const {
    return slopes + slot(split, i) * MAX_GROUPS;
  }
  DSTL_DEVICE T& terms_of(int split, int i) const { return terms[slot(split, i)]; }

  // A warp calls this.
  DSTL_DEVICE void clear(int i) const {
    for (int split = 0; split < splits; ++split) {
      for (int k = lane(); k < columns; k += kWarp) products_of(split, i)[k] = 0;
      if (lane() < MAX_GROUPS) slopes_of(split, i)[lane()] = 0;
      if (lane() == 0) terms_of(split, i) = 0;
    }
  }
};

}  // namespace dstl::cuda
