// Small batches and the linear estimator, in one launch after the moments.
//
// A block owns a row. Its warps find the distances to the row's partners from the differences of
// the caller's own rows, a thread evaluates each pair, and then the threads share out the features
// of the gradient. Nothing cancels, nothing is packed, and G never leaves shared memory. Each block
// reads every partner twice, from L2, which is what limits this path to small batches.
#pragma once

#include "cuda/pairs/call.cuh"

namespace dstl::cuda {

constexpr int kMaxPartners = MAX_DIFFERENCE_ROWS, kRowThreads = 512;

template <class T>
class RowPairs {
 public:
  struct Memory {
    Index partner[kMaxPartners];
    T weight[kMaxPartners];
    Pack<T, 1> slot[MAX_LAYERS][kMaxPartners];  // the distance, and then the slope
    T coral[kMaxPartners];                      // the product, and then the slope
  };

  DSTL_DEVICE RowPairs(const Call<T>& call, Memory& memory, Index row)
      : call_(call),
        constants_(*call.constants),
        memory_(memory),
        row_(row),
        is_ring_(call.pairs == RING_PAIRS),
        partners_(is_ring_ ? kRingPartners : int(call.batch.total_rows())) {}

  DSTL_DEVICE void find_distances() const {
    for (int p = warp(); p < partners_; p += warps()) {
      const Partner partner = is_ring_ ? ring_partner(call_.batch, row_, p) : weighted_partner(p);
      for (int l = 0; l < constants_.layers; ++l)
        with_dtype<T>(call_.batch.layer[l].dtype,
                      [&](auto* type) { find_distance(type, l, p, partner.row); });
      if (lane() != 0) continue;
      memory_.partner[p] = partner.row;
      memory_.weight[p] = T(partner.weight);
    }
  }

  DSTL_DEVICE void find_slopes(Sums& sums) const {
    const int p = threadIdx.x;
    if (p >= partners_) return;
    if (constants_.has_mmd)
      sums.mmd += mmd_term<ThreadMath<T>>(
          constants_, Pack<T, 1>{memory_.weight[p]}, [&](int l) { return memory_.slot[l][p]; },
          [&](int l, Pack<T, 1> slope) { memory_.slot[l][p] = slope; });
    if (constants_.has_coral) {
      const auto weight_of = [&](Index i) {
        return T(covariance_weight(call_.batch, call_.batch.domain_of(i)));
      };
      CoralSums<T> pair{};
      memory_.coral[p] =
          coral_pair(constants_, memory_.coral[p], weight_of(row_) * weight_of(p), pair);
      sums.add({0, pair.sum, pair.magnitude});
    }
  }

  template <class Input>
  DSTL_DEVICE void write_gradient(const Input* type, int l) const {
    const T scale = constants_.layer[l].scale;
    for (Index k = threadIdx.x; k < call_.batch.layer[l].width; k += blockDim.x) {
      const T own = constants_.layer[l].is_radial ? widen(call_.row(type, l, row_)[k]) : 0;
      T sum = 0, part = 0;
      if (constants_.has_mmd) {
#pragma unroll 8
        for (int p = 0; p < partners_; ++p) {
          part += (own - widen(call_.row(type, l, memory_.partner[p])[k])) * scale *
                  memory_.slot[l][p][0];
          kahan_add(sum, part);
        }
      }
      if (constants_.has_coral) {
#pragma unroll 4
        for (int p = 0; p < partners_; ++p)
          sum -= about_own_mean(p, k, widen(call_.row(type, l, p)[k])) * memory_.coral[p];
      }
      call_.gradient(l, row_, k, [&](auto& out) { out = sum * constants_.layer[l].gradient_unit; });
    }
  }

 private:
  DSTL_DEVICE Partner weighted_partner(Index partner) const {
    T weight = 0;
    for (Index c = lane(); constants_.has_mmd && c < call_.weight_columns(); c += kWarp)
      weight += call_.weight(row_, c) * call_.weight(partner, c);
    weight = warp_sum(weight);
    return {partner, call_.pairs == DISTINCT_PAIRS && partner == row_ ? 0 : weight};
  }

  DSTL_DEVICE T about_own_mean(Index i, Index k, T x) const {
    return call_.residual(0, group_of(call_.batch.domain_of(i)), k, x);
  }

  template <class Input>
  DSTL_DEVICE void find_distance(const Input* type, int l, int p, Index partner) const {
    const Input *const own = call_.row(type, l, row_), *const other = call_.row(type, l, partner);
    const Index width = call_.batch.layer[l].width;
    if (constants_.has_mmd) {
      const T scale = constants_.layer[l].scale;
      const bool is_radial = constants_.layer[l].is_radial;
      T distance = 0;
#pragma unroll 8
      for (Index k = lane(); k < width; k += kWarp) {
        const T a = widen(own[k]), b = widen(other[k]), difference = (a - b) * scale;
        distance += is_radial ? difference * difference : -2 * (a * scale) * (b * scale);
      }
      distance = warp_sum(distance);
      if (lane() == 0) memory_.slot[l][p][0] = distance;
    }
    if (constants_.has_coral) {
      T product = 0;
#pragma unroll 4
      for (Index k = lane(); k < width; k += kWarp)
        product +=
            about_own_mean(row_, k, widen(own[k])) * about_own_mean(partner, k, widen(other[k]));
      product = warp_sum(product);
      if (lane() == 0) memory_.coral[p] = product;
    }
  }

  const Call<T>& call_;
  const KernelConstants<T>& constants_;
  Memory& memory_;
  const Index row_;
  const bool is_ring_;
  const int partners_;
};

template <class T>
__global__ void __launch_bounds__(kRowThreads, 1) sum_rows(const __grid_constant__ Call<T> call) {
  if (call.is_idle()) return;
  __shared__ typename RowPairs<T>::Memory memory;
  Sums sums{};
  for (Index row = blockIdx.x; row < call.batch.total_rows(); row += gridDim.x) {
    const RowPairs<T> pairs(call, memory, row);
    pairs.find_distances();
    __syncthreads();
    pairs.find_slopes(sums);
    __syncthreads();
    for (int l = 0; call.batch.wants_gradient() && l < call.batch.layers; ++l)
      with_dtype<T>(call.batch.layer[l].dtype, [&](auto* type) { pairs.write_gradient(type, l); });
    __syncthreads();
  }
  finish_loss(call, sums, blockIdx.x, gridDim.x);
}

template <class Scalar>
class RowSum {
 public:
  using T = Scalar;

  RowSum(Call<T>& call, const Stream& stream, Arena& arena)
      : blocks_(stream.resident_blocks(call.batch.total_rows())) {
    call.sums_of_block = arena.take<double>(blocks_ * kSums);
  }

  void launch(const Call<T>& call, const Stream& stream) const {
    // There is a thread for each partner, and where they are few, a warp.
    const Index partners = call.pairs == RING_PAIRS ? kRingPartners : call.batch.total_rows();
    stream.launch(sum_rows<T>, blocks_, int(lesser<Index>(partners * kWarp, kRowThreads)), call);
  }

 private:
  int blocks_;
};

}  // namespace dstl::cuda
