// The gate step of common/gate.h: one launch forward, and two backward.
//
// The positions of all samples are numbered through, so that short samples fill a tile too. A block
// owns a tile of them in all channels. Lanes run along positions, which coalesces every access, and
// each thread takes one gate, or every fourth channel, so that no pooling crosses threads.
//
// The convolution reaches past the tile. Rather than wait for its neighbours, a block repeats their
// work on a margin. It thus passes over its tile two or three times, and only the first pass has to
// come from device memory. Between passes, a few numbers per position stay in shared memory.
#include <type_traits>

#include "cuda/runtime/reductions.cuh"

namespace dstl::cuda {
namespace {

// With the paper's 7 taps, a tile and its margins take one round of the block's threads.
constexpr int kTile = 64, kGateThreads = kGates * 80;
constexpr int kChannelSplits = kGates;
constexpr int kMaxSharedSpan = 96;  // a longer tile and margins go to the workspace

// What is known of one gate at one position. Its odd count of floats spreads lanes over all banks.
template <class T>
struct Site {
  T pooled[kPools], mask;
  int argmax;  // the first channel that has the max
  T mask_gradient[kChannelSplits], logit_gradient, pooled_gradient[kPools];
};

template <class T>
struct StepPlan {
  GateStepArgs step;
  Index gate_stride;        // from one gate of a channel to its next
  int reach;                // of the taps that can meet a sample
  int tile, margin;         // in positions
  Site<T>* sites;           // [block][gate][span], unless they fit in shared memory
  double* weight_gradient;  // [gate][pool][tap][block]

  DSTL_SHARED int span() const { return tile + 2 * margin; }
  DSTL_SHARED Index positions() const { return step.batch * step.length; }
  DSTL_SHARED Index weights() const { return kGates * kPools * step.taps; }
};

struct Math {
  static DSTL_DEVICE float sigmoid(float x) {
    return ptx::reciprocal(1 + ptx::exp2(x * float(-kLog2E)));
  }
  static DSTL_DEVICE double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
  template <class T>
  static DSTL_DEVICE T tanh(T x) {
    return std::tanh(x);
  }
};

template <class Stored>
using Wide = std::conditional_t<sizeof(Stored) == 8, double, float>;

template <class Stored>
class GateTile {
 public:
  using T = Wide<Stored>;

  DSTL_DEVICE GateTile(const StepPlan<T>& plan, Site<T>* sites, Index first)
      : plan_(plan),
        step_(plan.step),
        sites_(sites),
        first_(first),
        first_sample_(first / step_.length),
        owned_(int(lesser<Index>(plan.tile, plan.positions() - first))) {}

  DSTL_DEVICE void forward() const {
    find_masks(0);
    each_place(0, [&](int split, const Place& place) {
      const Pack<T, kGates> mask = masks(place);
      each_channel<false>(split, place, [&](int, Index cell, Index, const Inputs& in) {
        const Update update(in.gates * mask, in.cell);
        store(step_.value.hidden, cell, update.hidden());
        store(step_.value.next_cell, cell, update.next);
      });
    });
  }

  DSTL_DEVICE void backward() const {
    find_masks(plan_.reach);
    find_logit_gradients();
    add_weight_gradient();
    find_pooled_gradients();
    each_place(0, [&](int split, const Place& place) {
      const Pack<T, kGates> mask = masks(place);
      const Site<T> sites[] = {site(kInput, place.offset), site(kForget, place.offset),
                               site(kCandidate, place.offset), site(kOutput, place.offset)};
      each_channel<true>(split, place, [&](int h, Index cell, Index gates, Inputs in) {
        const Pack<T, kGates> masked =
            Update(in.gates * mask, in.cell).backward(in.upstream, in.cell_gradient);
        store(step_.gradient.cell, cell, in.cell_gradient);
        Stored* to = static_cast<Stored*>(step_.gradient.gates) + gates;
        DSTL_UNROLL
        for (int gate = 0; gate < kGates; ++gate, to += plan_.gate_stride) {
          const Site<T>& own = sites[gate];
          const T pooled =
              own.pooled_gradient[kMean] + (h == own.argmax ? own.pooled_gradient[kMax] : 0);
          *to = Stored(masked[gate] * mask[gate] + pooled);
        }
      });
    });
  }

 private:
  using Update = CellUpdate<Math, T>;

  struct Place {
    int offset;  // from the tile's first position
    Index position;
    Index cell, gates;  // the indices of channel 0
  };
  struct Inputs {
    Pack<T, kGates> gates;
    T cell, upstream, cell_gradient;
  };

  // One phase: visit(a gate or a split of the channels, a place) over the tile and a margin, and
  // then a barrier.
  template <class Visit>
  DSTL_DEVICE void each_place(int margin, Visit visit) const {
    const int span = owned_ + 2 * margin;
    for (int item = threadIdx.x; item < kGates * span; item += kGateThreads) {
      const int part = (item >= span) + (item >= 2 * span) + (item >= 3 * span),
                offset = item - part * span - margin;
      if (first_ + offset < 0 || first_ + offset >= plan_.positions()) continue;
      Index sample = first_sample_, position = first_ + offset - sample * step_.length;
      if (position < 0 || position >= step_.length) {
        sample = (first_ + offset) / step_.length;
        position = first_ + offset - sample * step_.length;
      }
      visit(part, Place{offset, position, sample * plan_.gate_stride + position,
                        sample * kGates * plan_.gate_stride + position});
    }
    __syncthreads();
  }

  // Calls visit(channel, its index in a cell, that of its first gate, its inputs) for one split of
  // the channels. The next channel's loads are in flight meanwhile.
  template <bool WithGradients, class Visit>
  DSTL_DEVICE void each_channel(int split, const Place& place, Visit visit) const {
    const auto inputs_at = [&](Index past) {
      Inputs in{{}, load(step_.value.cell, place.cell + past), 0, 0};
      const Stored* from = static_cast<const Stored*>(step_.value.gates) + place.gates + past;
      DSTL_UNROLL
      for (int gate = 0; gate < kGates; ++gate, from += plan_.gate_stride)
        in.gates[gate] = widen(*from);
      if (WithGradients) in.upstream = load(step_.gradient.hidden, place.cell + past);
      if (WithGradients && step_.gradient.next_cell)
        in.cell_gradient = load(step_.gradient.next_cell, place.cell + past);
      return in;
    };
    const int channels = int(step_.channels);
    const Index stride = kChannelSplits * step_.length;
    Index past = split * step_.length;
    Inputs next = split < channels ? inputs_at(past) : Inputs{};
    DSTL_NO_UNROLL
    for (int h = split; h < channels; h += kChannelSplits, past += stride) {
      const Inputs own = next;
      if (h + kChannelSplits < channels) next = inputs_at(past + stride);
      visit(h, place.cell + past, place.gates + past, own);
    }
  }

  // Calls visit(shift) for the taps that stay within the sample.
  template <class Visit>
  DSTL_DEVICE void each_shift(const Place& place, Visit visit) const {
    const int last = int(lesser<Index>(plan_.reach, step_.length - 1 - place.position));
    for (int shift = -int(lesser<Index>(plan_.reach, place.position)); shift <= last; ++shift)
      visit(shift);
  }

  DSTL_DEVICE void find_masks(int margin) const {
    each_place(margin + plan_.reach, [&](int gate, const Place& place) {
      const T inverse_count =
          T(1) / step_.channels;  // taken first, so that the sum cannot overflow
      T mean = 0, max = -INFINITY;
      int argmax = 0;
      const Stored* from =
          static_cast<const Stored*>(step_.value.gates) + place.gates + gate * plan_.gate_stride;
#pragma unroll 8
      for (int h = 0; h < int(step_.channels); ++h, from += step_.length) {
        const T value = widen(*from);
        mean += value * inverse_count;
        argmax = value > max ? h : argmax;
        max = greater(value, max);
      }
      Site<T>& own = site(gate, place.offset);
      own.pooled[kMean] = mean;
      own.pooled[kMax] = max;
      own.argmax = argmax;
    });
    each_place(margin, [&](int gate, const Place& place) {
      T logit = 0;
      each_shift(place, [&](int shift) {
        const T* const pooled = site(gate, place.offset + shift).pooled;
        logit +=
            weight(gate, kMean, shift) * pooled[kMean] + weight(gate, kMax, shift) * pooled[kMax];
      });
      site(gate, place.offset).mask = Math::sigmoid(logit);
    });
  }

  DSTL_DEVICE void find_logit_gradients() const {
    each_place(plan_.reach, [&](int split, const Place& place) {
      const Pack<T, kGates> mask = masks(place);
      Pack<T, kGates> sum{};
      each_channel<true>(split, place, [&](int, Index, Index, Inputs in) {
        sum += Update(in.gates * mask, in.cell).backward(in.upstream, in.cell_gradient) * in.gates;
      });
      DSTL_UNROLL
      for (int gate = 0; gate < kGates; ++gate)
        site(gate, place.offset).mask_gradient[split] = sum[gate];
    });
    each_place(plan_.reach, [&](int gate, const Place& place) {
      Site<T>& own = site(gate, place.offset);
      T sum = 0;
      for (const T part : own.mask_gradient) sum += part;
      own.logit_gradient = sum * Update::sigmoid_slope(own.mask);
    });
  }

  DSTL_DEVICE void find_pooled_gradients() const {
    each_place(0, [&](int gate, const Place& place) {
      T of_mean = 0, of_max = 0;
      each_shift(place, [&](int shift) {
        const T upstream = site(gate, place.offset + shift).logit_gradient;
        of_mean += weight(gate, kMean, -shift) * upstream;
        of_max += weight(gate, kMax, -shift) * upstream;
      });
      Site<T>& own = site(gate, place.offset);
      own.pooled_gradient[kMean] = of_mean / step_.channels;
      own.pooled_gradient[kMax] = of_max;
    });
  }

  // Four lanes own a weight, and add this tile to their block's sum.
  DSTL_DEVICE void add_weight_gradient() const {
    const Team team{4};
    const bool is_first_tile = first_ == Index(blockIdx.x) * plan_.tile;
    const int taps = int(step_.taps), weights = int(plan_.weights());
    // The weights come in whole warps, since there are eight for each tap.
    for (int w = team.index(); w < weights; w += kGateThreads / team.size) {
      const int row = w / taps, gate = row / kPools, pool = row % kPools,
                shift = w % taps - taps / 2;
      const int begin = team.rank() * (plan_.tile / team.size),
                end = lesser(begin + plan_.tile / team.size, owned_);
      Index position = (first_ + begin) % step_.length;
      T sum = 0;
      for (int offset = begin; offset < end; ++offset) {
        if (position + shift >= 0 && position + shift < step_.length)
          sum += site(gate, offset).logit_gradient * site(gate, offset + shift).pooled[pool];
        if (++position == step_.length) position = 0;
      }
      sum += __shfl_xor_sync(~0u, sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      double& total = plan_.weight_gradient[Index(w) * gridDim.x + blockIdx.x];
      if (team.rank() == 0) total = (is_first_tile ? 0 : total) + sum;
    }
  }

  DSTL_DEVICE Site<T>& site(int gate, int offset) const {
    return sites_[gate * plan_.span() + plan_.margin + offset];
  }
  DSTL_DEVICE T weight(int gate, Pool pool, int shift) const {
    const Index middle = (gate * kPools + pool) * step_.taps + step_.taps / 2;
    return static_cast<const T*>(step_.value.weight)[middle + shift];
  }
  DSTL_DEVICE Pack<T, kGates> masks(const Place& place) const {
    const auto of = [&](int gate) { return site(gate, place.offset).mask; };
    return {{of(kInput), of(kForget), of(kCandidate), of(kOutput)}};
  }

  static DSTL_DEVICE T load(const void* values, Index at) {
    return widen(static_cast<const Stored*>(values)[at]);
  }
  static DSTL_DEVICE void store(void* values, Index at, T value) {
    static_cast<Stored*>(values)[at] = Stored(value);
  }

  const StepPlan<T>& plan_;
  const GateStepArgs& step_;
  Site<T>* const sites_;
  const Index first_, first_sample_;
  const int owned_;
};

template <class Stored, bool IsBackward>
__global__ void __launch_bounds__(kGateThreads, sizeof(Stored) == 8 ? 1 : 3)
    step_tiles(const __grid_constant__ StepPlan<Wide<Stored>> plan) {
  __shared__ Site<Wide<Stored>> on_chip[kGates * kMaxSharedSpan];
  auto* const sites = plan.sites ? plan.sites + Index(blockIdx.x) * kGates * plan.span() : on_chip;
  for (Index first = Index(blockIdx.x) * plan.tile; first < plan.positions();
       first += Index(gridDim.x) * plan.tile) {
    const GateTile<Stored> tile(plan, sites, first);
    IsBackward ? tile.backward() : tile.forward();
  }
}

// A warp owns a weight, and adds up the blocks' sums in a fixed order.
template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_weight_gradient(const __grid_constant__ StepPlan<T> plan, int blocks) {
  const Index w = Index(blockIdx.x) * kWarps + warp();
  double sum = 0;
  each_loaded<8>(
      lane(), blocks, kWarp, [&](int block) { return plan.weight_gradient[w * blocks + block]; },
      [&](int, double part) { sum += part; });
  sum = warp_sum(sum);
  if (lane() == 0) static_cast<T*>(plan.step.gradient.weight)[w] = T(sum);
}
static_assert(kGates * kPools % kWarps == 0, "every warp has a weight");

template <class Stored>
void launch_step(const GateStepArgs& step, const Allocate& allocate, const Stream& stream) {
  using T = Wide<Stored>;
  StepPlan<T> plan{};
  plan.step = step;
  plan.gate_stride = step.channels * step.length;
  plan.reach = int(lesser(step.taps / 2, step.length - 1));
  // Backward needs the gradient of its neighbours' masks, and those need their own neighbours.
  plan.margin = plan.reach * (step.is_backward() ? 2 : 1);
  plan.tile = int(round_up(2 * plan.margin + 1, kTile));  // so margins at most double the work
  const int blocks = stream.resident_blocks(ceil_div(plan.positions(), plan.tile));

  if (plan.span() > kMaxSharedSpan)
    plan.sites =
        reinterpret_cast<Site<T>*>(allocate(sizeof(Site<T>) * blocks * kGates * plan.span()));
  if (!step.is_backward())
    return stream.launch(step_tiles<Stored, false>, blocks, kGateThreads, plan);
  plan.weight_gradient =
      reinterpret_cast<double*>(allocate(sizeof(double) * blocks * plan.weights()));
  stream.launch(step_tiles<Stored, true>, blocks, kGateThreads, plan);
  stream.launch(sum_weight_gradient<T>, unsigned(plan.weights() / kWarps), kThreads, plan, blocks);
}

}  // namespace

void gate_step(const Device& device, const GateStepArgs& step, const Allocate& allocate,
               std::uintptr_t handle) {
  const Stream stream(device, handle);
  switch (step.dtype) {
    case DType::kFloat32:
      return launch_step<float>(step, allocate, stream);
    case DType::kFloat64:
      return launch_step<double>(step, allocate, stream);
    case DType::kFloat16:
      return launch_step<__half>(step, allocate, stream);
    case DType::kBFloat16:
      return launch_step<__nv_bfloat16>(step, allocate, stream);
  }
}

}  // namespace dstl::cuda
