// Centres and scales a layer into the operands of the products, with zero rows as padding.
//
// The first blocks each turn a square of 32 × 32 through shared memory, so that both layouts are
// written in whole lines. In the others a warp describes a row: its norm, and its weights.
#pragma once

#include "common/pair.h"
#include "cuda/gemm/product.cuh"
#include "cuda/pairs/call.cuh"

namespace dstl::cuda {

template <class T>
struct Layouts {
  Matrix<T> by_row;      // rows across, features in depth
  Matrix<T> by_feature;  // features across, rows in depth
};

// Whatever is null is left out.
template <class T>
struct Packed : Layouts<T> {
  // The caller's own rows, scaled but not centred and so not rounded. Their differences are exact.
  Layouts<T> given;
  T* norm;
  Matrix<T> weights;  // rows across, the columns of W in depth
  CoralRow<T>* coral;
};

template <class T>
DSTL_DEVICE void pack_square(const Call<T>& call, int l, const Packed<T>& z, Index row, Index k) {
  __shared__ T squares[2][kWarp][kWarp + 1];
  const Index width = call.batch.layer[l].width;
  for (int r = warp(); r < kWarp; r += kWarps) {
    const Index i = row + r, feature = k + lane();
    T centred = 0, given = 0;
    if (i < call.batch.total_rows() && feature < width) {
      const T x = call.feature(l, i, feature);
      centred = call.centred(l, i, feature, x);
      // Only a feature that is the same in all rows can overflow, and then any value serves.
      given = x * call.constants->layer[l].scale;
      if (!std::isfinite(given)) given = 0;
    }
    squares[0][r][lane()] = centred;
    squares[1][r][lane()] = given;
    if (feature < z.by_feature.width) z.by_feature.at(i, feature) = centred;
    if (feature < z.given.by_feature.width) z.given.by_feature.at(i, feature) = given;
  }
  __syncthreads();
  for (int c = warp(); c < kWarp && k + c < width; c += kWarps) {
    if (z.by_row.data) z.by_row.at(k + c, row + lane()) = squares[0][lane()][c];
    if (z.given.by_row.data) z.given.by_row.at(k + c, row + lane()) = squares[1][lane()][c];
  }
}

template <class T>
DSTL_DEVICE void describe_row(const Call<T>& call, int l, const Packed<T>& z, Index i) {
  const bool is_real = i < call.batch.total_rows();
  // In float64, since an error in a norm would enter every distance of that row alike.
  double norm = 0, along_gap = 0;
  if (is_real)
    with_dtype<T>(call.batch.layer[l].dtype, [&](auto* type) {
      const auto* row = call.row(type, l, i);
#pragma unroll 8
      for (Index k = lane(); k < call.batch.layer[l].width; k += kWarp) {
        const T value = call.centred(l, i, k, widen(row[k]));
        norm += value * value;
        if (z.coral) along_gap += value * call.gap[k];
      }
    });
  norm = warp_sum(norm);
  along_gap = warp_sum(along_gap) * call.constants->layer[l].scale;
  if (lane() == 0) z.norm[i] = T(norm);
  if (lane() == 0 && z.coral)
    z.coral[i] = is_real
                     ? coral_row(call.batch, *call.constants, call.batch.domain_of(i), T(along_gap))
                     : CoralRow<T>{};
  for (Index c = lane(); z.weights.data && c < call.weight_columns(); c += kWarp)
    z.weights.at(c, i) = is_real ? call.weight(i, c) : 0;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    pack(const __grid_constant__ Call<T> call, int l, const __grid_constant__ Packed<T> z,
         Index squares) {
  if (call.is_idle()) return;
  const Index block = blockIdx.x, across = ceil_div(call.batch.layer[l].width, kWarp);
  if (block < squares)
    pack_square(call, l, z, block / across * kWarp, block % across * kWarp);
  else
    describe_row(call, l, z, (block - squares) * kWarps + warp());
}

// `rows` is the padded count, a multiple of 32.
template <class T>
void launch_pack(const Call<T>& call, int l, const Packed<T>& z, Index rows, const Stream& stream) {
  const Index squares = rows / kWarp * ceil_div(call.batch.layer[l].width, kWarp);
  stream.launch(pack<T>, unsigned(squares + (z.norm ? rows / kWarps : 0)), kThreads, call, l, z,
                squares);
}

}  // namespace dstl::cuda
