// The second launch of sum.cuh: from the planes to the loss and the gradient.
//
// A block owns 16 rows in a strip of their features. It keeps their slopes with all partners in
// shared memory, and streams the partners past them.
#pragma once

#include "cuda/pairs/planes/write.cuh"

namespace dstl::cuda {

constexpr int kPlaneOwners = 16;

// A strip is a few bands of features side by side, and a block's warps are dealt to its bands.
struct Strips {
  static constexpr int kBand = 64, kMostBands = 4;

  int bands;  // a power of two

  DSTL_SHARED int width() const { return bands * kBand; }
  DSTL_SHARED int count(const FeaturePair& layer) const {
    return int(layer.width + width() - 1) >> highest_bit(width());
  }
};

// For at most that many partners. A block has a multiprocessor to itself, and so few warps that
// each must hide its own latencies.
template <int Partners>
class PlaneRows {
  // A thread takes the slopes of a quad of the rows, with a few partners that lie this far apart.
  static constexpr int kPartnerStep = kThreads / 4, kOwnPartners = Partners / kPartnerStep;
  // And then the gradient of half of the rows, in a quad of a band's features.
  static constexpr int kOwnRows = kPlaneOwners / 2, kQuads = Strips::kBand / 4;
  // The most partners leave the smallest GPUs room for only half of the warps' sums at a time.
  static constexpr int kTurns = Partners == MAX_PLANE_ROWS ? 2 : 1;

 public:
  struct Memory {
    KernelConstants<float> constants;
    const char* partner[Partners];
    Quad<float> slopes[Partners][kPlaneOwners / 4];
    // Each warp's sums of those, and minus its least distance and its greatest.
    Quad<float> totals[kWarps][kPlaneOwners / 4];
    Pack<float, 2> ranges[kWarps];
    Quad<float> sums[kWarps / kTurns][kPlaneOwners][kQuads];
  };

  DSTL_DEVICE PlaneRows(const Call<float>& call, const Planes& planes, Memory& memory, int first)
      : call_(call), planes_(planes), memory_(memory), first_(first) {
    fetch_constants(memory.constants, *call.constants, call.components);
  }

  // Leaves the slopes and the partners of that layer, and returns this thread's part of the loss.
  DSTL_DEVICE float find_slopes(int layer) const {
    const int layers = call_.batch.layers;
    // The weights wait in the place of the slopes, which spares the registers.
    DSTL_UNROLL
    for (int p = 0; p < kOwnPartners; ++p)
      ptx::copy_async(&memory_.slopes[partner(p)][threadIdx.x % 4],
                      quad_of(planes_.first[layers], p), partner(p) < planes_.edge);
    ptx::commit_copies();
    Tally own;
    if (layers == 1) {
      add_slopes<kOwnPartners>(0, 0, 1, own);
    } else {  // whose products take registers too
      constexpr int kCount = Partners == 256 ? 4 : 2;
      DSTL_NO_UNROLL
      for (int p = 0; p * kPartnerStep < planes_.edge; p += kCount)
        add_slopes<kCount>(p, layer, layers, own);
    }
    DSTL_UNROLL
    for (int step = 4; step < kWarp; step *= 2)
      own.slopes += of_each(own.slopes, [&](float x) { return __shfl_xor_sync(~0u, x, step); });
    const Pack<float, 2> range{warp_reduce(-own.nearest, Max{}), warp_reduce(own.farthest, Max{})};
    if (lane() < 4) memory_.totals[warp()][lane()] = own.slopes;
    if (lane() == 0) memory_.ranges[warp()] = range;

    const RowFinder rows = RowFinder::of(call_.batch, layer);
    for (int j = threadIdx.x; j < planes_.edge; j += kThreads)
      memory_.partner[j] = rows.row(row_or_last(call_, j));
    __syncthreads();
    return own.loss;
  }

  // Of the strip that begins at that feature. The warps of a band share out the partners.
  DSTL_DEVICE void write_gradient(int l, int feature, Strips strips) const {
    const int width = int(call_.batch.layer[l].width), quad = lane() % kQuads;
    const int team_bits = highest_bit(kWarps) - highest_bit(strips.bands), team = 1 << team_bits;
    const int k = feature + (warp() >> team_bits) * Strips::kBand + 4 * quad;
    const int share = planes_.edge >> team_bits, begin = (warp() & (team - 1)) * share;
    Quad<float> sums[kOwnRows] = {};
    with_rows<float>(call_.batch, l, [&](auto rows) {
      add_partners(rows, l, k < width ? k : 0, begin, begin + share, sums);
    });

    __syncthreads();  // the last strip's sums have been read
    auto& place = memory_.sums[warp() / kTurns];
    DSTL_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      DSTL_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        if (warp() % kTurns != turn) continue;
        Quad<float>& sum = place[own_rows() + i][quad];
        sum = turn == 0 ? sums[i] : sums[i] += sum;
      }
      __syncthreads();
    }
    const int owner = threadIdx.x / kQuads, row = call_.interleaved_row(first_ + owner);
    if (first_ + owner >= call_.batch.total_rows()) return;
    Quad<float> parts[kWarps / kTurns], sum{};
    DSTL_UNROLL
    for (int i = 0; i < kWarps / kTurns; ++i) parts[i] = memory_.sums[i][owner][quad];
    DSTL_UNROLL
    for (int i = 0, k = feature + 4 * quad; i < kWarps / kTurns; ++i) {
      sum += parts[i];
      if ((i + 1) * kTurns & (team - 1)) continue;  // the band has more parts
      if (k < width)
        call_.store_gradient(l, row, k, sum * memory_.constants.layer[l].gradient_unit, false);
      sum = {}, k += Strips::kBand;
    }
  }

 private:
  // Of a thread's pairs.
  struct Tally {
    float loss = 0, nearest = HUGE_VALF, farthest = 0;
    Quad<float> slopes{};  // summed for each row
  };

  static DSTL_DEVICE int own_rows() { return lane() / kQuads * kOwnRows; }

  static DSTL_DEVICE int partner(int p) { return threadIdx.x / 4 + p * kPartnerStep; }

  // A partner past the last is the last.
  DSTL_DEVICE const float* quad_of(int plane, int p) const {
    return &planes_.at(plane, lesser(partner(p), planes_.edge - 1), first_ + threadIdx.x % 4 * 4);
  }

  // The distances in layer l to that many of the thread's partners, in units of z.
  template <int Count>
  DSTL_DEVICE Pack<float, 4 * Count> distances(int first, int l) const {
    using Run = Pack<float, 4 * Count>;
    const auto load = [&](int plane) {
      Run run;
      DSTL_UNROLL
      for (int p = 0; p < Count; ++p) {
        const Quad<float> quad = quad_at(quad_of(plane, first + p), 0);
        DSTL_UNROLL
        for (int e = 0; e < 4; ++e) run[4 * p + e] = quad[e];
      }
      return run;
    };
    const float unit = planes_.units[l];
    Run sum{};
    each_loaded<lesser(12, 24 / Count)>(planes_.first[l], planes_.first[l + 1], 1, load,
                                        [&](int, const Run& part) { sum += part; });
    if (first == 0 && l == 0) {
      ptx::wait_for_copies<0>();
      __syncthreads();  // the constants have arrived
    }
    const float ratio = memory_.constants.layer[l].scale * unit;
    return sum * (ratio * ratio);
  }

  // Turns the weights of those pairs into their slopes in that layer.
  template <int Count>
  DSTL_DEVICE void add_slopes(int first, int layer, int layers, Tally& tally) const {
    Pack<float, 4 * Count> kernel, slope;
    DSTL_NO_UNROLL
    for (int l = 0; l < layers; ++l) {
      const auto distance = distances<Count>(first, l);
      auto own = evaluate_quickly<SquaringMath>(memory_.constants, l, distance);
      DSTL_UNROLL
      for (int e = 0; e < 4 * Count; ++e) {
        // JMMD multiplies the layers' kernels, so a slope takes the kernels of all the others. Rows
        // that coincide would add nothing to the gradient but rounding.
        const bool counts = l == layer && distance[e] > 0;
        const float factor = counts ? own.slope[e] : l == layer ? 0 : own.value[e];
        slope[e] = l == 0 ? factor : slope[e] * factor;
        kernel[e] = l == 0 ? own.value[e] : kernel[e] * own.value[e];
        if (counts) tally.nearest = std::fmin(tally.nearest, distance[e]);
        if (l == layer) tally.farthest = std::fmax(tally.farthest, distance[e]);
      }
    }
    const float shift = memory_.constants.shift;
    DSTL_UNROLL
    for (int p = 0; p < Count; ++p) {
      Quad<float>& place = memory_.slopes[partner(first + p)][threadIdx.x % 4];
      const Quad<float> weight = place;
      tally.slopes += place = of_each(Quad<int>{0, 1, 2, 3}, [&](int e) {
        tally.loss += weight[e] * (kernel[4 * p + e] - shift);
        return weight[e] * slope[4 * p + e];
      });
    }
  }

  // No row lies as far from the mean as from its farthest partner, so that stands in for its norm.
  DSTL_DEVICE bool has_close_pairs(int l) const {
    float nearest = HUGE_VALF, farthest = 0;
    for (const Pack<float, 2>& range : memory_.ranges)
      nearest = std::fmin(nearest, -range[0]), farthest = std::fmax(farthest, range[1]);
    return nearest < call_.close_rule(memory_.constants, l).limit(farthest);
  }

  // Σ_j G_ij (z_i − z_j) over those partners, for the quad of features from k on. Without close
  // pairs it is taken as z_i Σ_j G_ij − Σ_j G_ij z_j, in half as many instructions.
  template <class Rows>
  DSTL_DEVICE void add_partners(const Rows& rows, int l, int k, int begin, int end,
                                Quad<float>* sums) const {
    constexpr int kAhead = 8;  // partners whose loads are under way. A share has a multiple of 4
    const auto read = [&](int j) { return rows(memory_.partner[j], k); };
    Quad<float> own[kOwnRows], next[kAhead];
    DSTL_UNROLL
    for (int r = 0; r < kAhead; ++r) next[r] = read(lesser(begin + r, end - 1));
    const Quad<float> mean = quad_at(call_.mean(l, kPooled, kRounded), k);
    const bool takes_differences = has_close_pairs(l);
    DSTL_UNROLL
    for (int i = 0; i < kOwnRows; ++i)
      if (takes_differences || begin == 0) own[i] = read(first_ + own_rows() + i);
    const float scale = memory_.constants.layer[l].scale;
    // Calls add(i, G_ij, z_j about that centre).
    const auto each_pair = [&](const Quad<float>& centre, auto add) {
      DSTL_NO_UNROLL
      for (int j = begin; j < end; j += kAhead) {
        DSTL_UNROLL
        for (int r = 0; r < kAhead; ++r) {
          if (r == 4 && j + r == end) break;
          const Quad<float> other = next[r] * scale - centre;
          next[r] = read(lesser(j + kAhead + r, end - 1));
          const Quad<float>* const slopes = memory_.slopes[j + r] + own_rows() / 4;
          const Quad<float> loaded[] = {slopes[0], slopes[1]};
          DSTL_UNROLL
          for (int i = 0; i < kOwnRows; ++i) add(i, loaded[i / 4][i % 4], other);
        }
      }
    };
    if (takes_differences) {
      for (Quad<float>& x : own) x = x * scale;
      return each_pair({}, [&](int i, float slope, auto& z) { sums[i] += (own[i] - z) * slope; });
    }
    const Quad<float> centre = mean * scale;
    each_pair(centre, [&](int i, float slope, auto& z) { sums[i] += z * -slope; });
    if (begin > 0) return;
    Quad<float> totals[2] = {};
    for (const auto& of_warp : memory_.totals)
      totals[0] += of_warp[own_rows() / 4], totals[1] += of_warp[own_rows() / 4 + 1];
    DSTL_UNROLL
    for (int i = 0; i < kOwnRows; ++i) sums[i] += (own[i] * scale - centre) * totals[i / 4][i % 4];
  }

  const Call<float>& call_;
  const Planes& planes_;
  Memory& memory_;
  const int first_;
};

// The grid's first axis is the blocks of rows. Along the second, blocks take turns at the strips of
// all layers, and the first sums the loss too. `losses` has room for each of those.
template <int Partners>
__global__ void __launch_bounds__(kThreads, 1)
    sum_planes(const __grid_constant__ Call<float> call, const __grid_constant__ Planes planes,
               const Strips strips, Pack<double, 1>* losses) {
  ptx::follow_previous_launch();
  auto& memory = ptx::shared_memory<typename PlaneRows<Partners>::Memory>();
  const PlaneRows<Partners> rows(call, planes, memory, blockIdx.x * kPlaneOwners);
  int strip = blockIdx.y;
  DSTL_NO_UNROLL
  for (int l = 0; l < call.batch.layers; strip -= strips.count(call.batch.layer[l++])) {
    if (strip >= strips.count(call.batch.layer[l])) continue;
    Pack<double, 1> loss{rows.find_slopes(l)};
    // The last warp has no row's own term to add, and so has the time.
    if (blockIdx.y == 0 && l == 0 &&
        grid_sums(loss, losses, &call.counters->ticket, gridDim.x, kWarps - 1))
      write_loss(call, memory.constants, {loss[0], 0, 0});
    if (!call.batch.wants_gradient()) return;
    DSTL_NO_UNROLL
    for (; strip < strips.count(call.batch.layer[l]); strip += gridDim.y)
      rows.write_gradient(l, strip * strips.width(), strips);
  }
}

}  // namespace dstl::cuda
