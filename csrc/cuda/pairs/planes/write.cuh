// The first launch of sum.cuh: all distances and pair weights of a batch, written out.
#pragma once

#include "cuda/pairs/differences/tile.cuh"
#include "cuda/pairs/prepare/survey.cuh"

namespace dstl::cuda {

// Squares with a value for each pair of positions. Each layer has some, whose sum is its distances,
// and the last one is WWᵀ.
struct Planes {
  int edge;
  int first[MAX_LAYERS + 1];
  int depth[MAX_LAYERS];  // the features of each of a layer's planes
  float* values;
  float* units;  // 1 / the scale of each layer's rows in here

  DSTL_DEVICE float& at(int plane, int i, int j) const {
    return values[unsigned((plane * edge + i) * edge + j)];
  }
};

// Padding repeats the last row, and has no weight.
DSTL_DEVICE int row_or_last(const Call<float>& call, int position) {
  return call.interleaved_row(lesser(position, int(call.batch.total_rows()) - 1));
}

// A power of two that keeps a layer's distances inside float32's range. The largest part of the
// moments serves for that, and a warp finds it in a third of the time that their sum would take.
DSTL_DEVICE float rough_scale(const MomentsPlan& plan) {
  int largest = 0;
  each_loaded<5>(
      lane(), plan.blocks, kWarp, [&](int block) { return plan.of_block[block]; },
      [&](int, const Moments& part) {
        const double scatter = part.scatter[kSource] + part.scatter[kTarget] + part.gap;
        largest = greater(largest, int(bit_cast<std::int64_t>(scatter) >> 52));
      });
  largest = warp_reduce(largest, Max{});
  const int exponent = largest > 0 ? greater(-120, lesser((1023 - largest) / 2, 120)) : 0;
  return bit_cast<float>((127 + exponent) << 23);
}

// The first block finds the constants. Each of the others owns a tile of a plane.
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    write_planes(const __grid_constant__ Call<T> call, const __grid_constant__ Survey survey,
                 const __grid_constant__ Planes planes) {
  ptx::follow_previous_launch();
  __shared__ Findings<T> findings;
  __shared__ typename DifferenceTile<T>::Memory memory;
  if (blockIdx.x == 0) return write_constants(call, survey, findings);
  const int tiles = DifferenceTile<T>::count_for(planes.edge), plane = (blockIdx.x - 1) / tiles;
  const int number = (blockIdx.x - 1) % tiles;
  DifferenceTile<T> tile(memory, number, [&](int position) { return row_or_last(call, position); });
  int l = 0;
  while (l < call.batch.layers && plane >= planes.first[l + 1]) ++l;
  if (l == call.batch.layers) {
    tile.template sum<true>(WeightRows<T>{call}, 0, int(call.weight_columns()),
                            [] { return T(1); });
    return tile.each_sum(true, [&](int i, int j, T sum) {
      const bool is_left_out =
          greater(i, j) >= call.batch.total_rows() || (i == j && call.pairs == DISTINCT_PAIRS);
      if (call.weighting == BY_GROUP)
        sum *= call.group_factor(row_or_last(call, i), row_or_last(call, j));
      planes.at(plane, i, j) = is_left_out ? 0 : sum;
    });
  }
  const int begin = (plane - planes.first[l]) * planes.depth[l];
  const int end = lesser(begin + planes.depth[l], int(call.batch.layer[l].width));
  T scale;
  with_rows<T>(call.batch, l, [&](auto rows) {
    tile.template sum<false>(rows, begin, end,
                             [&] { return scale = rough_scale(survey.moments[l]); });
  });
  if (begin == 0 && number == 0 && threadIdx.x == 0) planes.units[l] = 1 / scale;
  tile.each_sum(true, [&](int i, int j, T sum) { planes.at(plane, i, j) = sum; });
}

}  // namespace dstl::cuda
