// The second kernel of a panel. A block owns a tile's rows and 64 of their features, and adds up
// Σ_j G_ij (z_i − z_j) over the panel, or over some of the partners j if blocks are few. One block
// writes each element, so it needs no atomics.
#pragma once

#include "cuda/pairs/tiling.cuh"

namespace dstl::cuda {

// z_i Σ_j G_ij and Σ_j G_ij z_j nearly cancel. Subtracting them after each tile of partners, while
// both are small, keeps the rounding error small too.
template <class T, int Edge>
DSTL_DEVICE void gradient_by_product(Stage<T, Edge, 1>& stage, Matrix<T> slopes, Matrix<T> own,
                                     Matrix<T> partners, Tile<T, Edge, 1>& total) {
  Tile<T, Edge, 1> slope_sum;
  const auto product = multiply_and_sum(stage, slopes, partners, Edge * kSquare, slope_sum);
  DSTL_UNROLL
  for (int s = 0; s < Edge; ++s) {
    const Square<T> z = load_square(own.from(s * kSquare, 0));
    each_entry([&](int i, int, int) {
      total.square[s][i] += slope_sum.square[s][i] * z[i] - product.square[s][i];
    });
  }
}

template <class T, int Edge>
DSTL_DEVICE void gradient_by_differences(Stage<T, Edge, 1>& stage, Matrix<T> slopes, Matrix<T> own,
                                         Matrix<T> partners, Tile<T, Edge, 1>& total) {
  Tile<T, Edge, 1> x, part{};
  DSTL_UNROLL
  for (int s = 0; s < Edge; ++s) x.square[s] = load_square(own.from(s * kSquare, 0));
  sweep<Edge, 1>(
      stage, slopes, partners, Edge * kSquare,
      [&](int s, int i, T slope, T partner) {
        part.square[s][i] += slope * (x.square[s][i] - partner);
      },
      [&](const auto&) {
        x.each([&](int s, int i, int, int) { kahan_add(total.square[s][i], part.square[s][i]); });
      });
}

template <class T, int Edge>
__global__ void __launch_bounds__(kThreads, resident_tiles<T>(Edge))
    pair_gradient(const __grid_constant__ Call<T> call, const __grid_constant__ Panel<T> panel,
                  int l, const SplitK<T> split) {
  if (call.is_idle()) return;
  __shared__ Stage<T, Edge, 1> stage;
  constexpr int kTile = Edge * kSquare;
  const int side = int(blockIdx.y) >= panel.tiles[0], tile = blockIdx.y - side * panel.tiles[0];
  const Index row = panel.begin[side] + tile * kTile, feature = Index(blockIdx.x) * kSquare;
  const Packed<T>& packed = panel.layer[l].z;

  Tile<T, Edge, 1> total{};
  for (int other = blockIdx.z; other < panel.tiles[1 - side]; other += split.count) {
    const Matrix<T> slopes = panel.layer[l].slopes[side].from(other * kTile, tile * kTile);
    const Index partner = panel.begin[1 - side] + other * kTile;
    if (packed.given.by_feature.data && panel.has_close_pair(l, side, tile, other)) {
      const Matrix<T>& x = packed.given.by_feature;
      gradient_by_differences(stage, slopes, x.from(row, feature), x.from(partner, feature), total);
    } else {
      const Matrix<T>& z = packed.by_feature;
      gradient_by_product(stage, slopes, z.from(row, feature), z.from(partner, feature), total);
    }
  }
  if (!split.gather(blockIdx.y * gridDim.x + blockIdx.x, blockIdx.z, total.square)) return;

  // The gradient starts uninitialised. Each row is first met on side 0 of the top row of panels.
  const bool is_first = side == 0 && panel.begin[1] == 0;
  const T unit = call.constants->layer[l].gradient_unit;
  total.each([&](int s, int entry, int r, int c) {
    const Index i = row + r, k = feature + c;
    if (i < call.batch.total_rows() && k < call.batch.layer[l].width)
      call.gradient(l, i, k,
                    [&](auto& out) { out = (is_first ? 0 : out) + total.square[s][entry] * unit; });
  });
}

}  // namespace dstl::cuda
