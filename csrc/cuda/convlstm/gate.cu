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
  int reach;                // of the taps that can meet a sample
  int tile, margin;         // in positions
  Site<T>* sites;           // [block][gate][span], unless they fit in shared memory
  double* weight_gradient;  // [block][gate][pool][tap]

  DSTL_SHARED int span() const { return tile + 2 * margin; }
  DSTL_SHARED Index positions() const { return step.batch * step.length; }
  DSTL_SHARED Index weights() const { return kGates * kPools * step.taps; }
};

struct Math {
  static DSTL_DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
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
        owned_(int(lesser<Index>(plan.tile, plan.positions() - first))) {}

  DSTL_DEVICE void forward() const {
    find_masks(0);
    each_place(0, [&](int split, const Place& place) {
      const Pack<T, kGates> mask = masks(place);
      for (Index h = split; h < step_.channels; h += kChannelSplits) {
        const Index at = cell_index(place, h);
        const Update update(masked(load_gates(place, h), mask), load(step_.value.cell, at));
        store(step_.value.hidden, at, update.hidden());
        store(step_.value.next_cell, at, update.next);
      }
    });
  }

  DSTL_DEVICE void backward() const {
    find_masks(plan_.reach);
    find_logit_gradients();
    add_weight_gradient();
    find_pooled_gradients();
    each_place(0, [&](int split, const Place& place) {
      each_gradient(split, place, [&](Index h, const Gradients& found) {
        store(step_.gradient.cell, cell_index(place, h), found.cell);
        DSTL_UNROLL
        for (int gate = 0; gate < kGates; ++gate) {
          const Site<T>& own = site(gate, place.offset);
          const T pooled =
              own.pooled_gradient[kMean] + (h == own.argmax ? own.pooled_gradient[kMax] : 0);
          store(step_.gradient.gates, gate_index(place, gate, h),
                found.masked[gate] * own.mask + pooled);
        }
      });
    });
  }

 private:
  using Update = CellUpdate<Math, T>;

  struct Place {
    int offset;  // from the tile's first position
    Index sample, position;
  };
  struct Gradients {
    Pack<T, kGates> gates, masked;  // the gates' values, and the gradient of gates · mask
    T cell;
  };

  // One phase: visit(a gate or a split of the channels, a place) over the tile and a margin, and
  // then a barrier.
  template <class Visit>
  DSTL_DEVICE void each_place(int margin, Visit visit) const {
    const int span = owned_ + 2 * margin;
    for (int item = threadIdx.x; item < kGates * span; item += kGateThreads) {
      const int offset = item % span - margin;
      const Index at = first_ + offset;
      if (at >= 0 && at < plan_.positions())
        visit(item / span, Place{offset, at / step_.length, at % step_.length});
    }
    __syncthreads();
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
#pragma unroll 8
      for (int h = 0; h < step_.channels; ++h) {
        const T value = load(step_.value.gates, gate_index(place, gate, h));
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

  // Calls visit(channel, its gradients) for one split of the channels.
  template <class Visit>
  DSTL_DEVICE void each_gradient(int split, const Place& place, Visit visit) const {
    const Pack<T, kGates> mask = masks(place);
    for (Index h = split; h < step_.channels; h += kChannelSplits) {
      const Index at = cell_index(place, h);
      Gradients found{load_gates(place, h), {}, 0};
      if (step_.gradient.next_cell) found.cell = load(step_.gradient.next_cell, at);
      const T upstream = load(step_.gradient.hidden, at), cell = load(step_.value.cell, at);
      found.masked = Update(masked(found.gates, mask), cell).backward(upstream, found.cell);
      visit(h, found);
    }
  }

  DSTL_DEVICE void find_logit_gradients() const {
    each_place(plan_.reach, [&](int split, const Place& place) {
      Pack<T, kGates> sum{};
      each_gradient(split, place, [&](Index, const Gradients& found) {
        DSTL_UNROLL
        for (int gate = 0; gate < kGates; ++gate)
          sum[gate] += found.masked[gate] * found.gates[gate];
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

  // A thread owns a weight, and adds this tile to its block's sum.
  DSTL_DEVICE void add_weight_gradient() const {
    const bool is_first_tile = first_ == Index(blockIdx.x) * plan_.tile;
    for (Index w = threadIdx.x; w < plan_.weights(); w += kGateThreads) {
      const int row = int(w / step_.taps), gate = row / kPools, pool = row % kPools;
      const int shift = int(w % step_.taps - step_.taps / 2);
      Index position = first_ % step_.length;
      T sum = 0;
      for (int offset = 0; offset < owned_; ++offset) {
        if (position + shift >= 0 && position + shift < step_.length)
          sum += site(gate, offset).logit_gradient * site(gate, offset + shift).pooled[pool];
        if (++position == step_.length) position = 0;
      }
      double& total = plan_.weight_gradient[blockIdx.x * plan_.weights() + w];
      total = (is_first_tile ? 0 : total) + sum;
    }
  }

  DSTL_DEVICE Site<T>& site(int gate, int offset) const {
    return sites_[gate * plan_.span() + plan_.margin + offset];
  }
  DSTL_DEVICE T weight(int gate, Pool pool, int shift) const {
    const Index middle = (gate * kPools + pool) * step_.taps + step_.taps / 2;
    return static_cast<const T*>(step_.value.weight)[middle + shift];
  }
  DSTL_DEVICE Index cell_index(const Place& place, Index h) const {
    return (place.sample * step_.channels + h) * step_.length + place.position;
  }
  DSTL_DEVICE Index gate_index(const Place& place, int gate, Index h) const {
    return ((place.sample * kGates + gate) * step_.channels + h) * step_.length + place.position;
  }

  template <class OfGate>
  static DSTL_DEVICE Pack<T, kGates> all_gates(OfGate of) {
    return {{of(kInput), of(kForget), of(kCandidate), of(kOutput)}};
  }
  DSTL_DEVICE Pack<T, kGates> masks(const Place& place) const {
    return all_gates([&](int gate) { return site(gate, place.offset).mask; });
  }
  DSTL_DEVICE Pack<T, kGates> load_gates(const Place& place, Index h) const {
    return all_gates([&](int gate) { return load(step_.value.gates, gate_index(place, gate, h)); });
  }
  static DSTL_DEVICE Pack<T, kGates> masked(const Pack<T, kGates>& gates,
                                            const Pack<T, kGates>& mask) {
    return all_gates([&](int gate) { return gates[gate] * mask[gate]; });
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
  const Index first_;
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
  for (int block = lane(); block < blocks; block += kWarp)
    sum += plan.weight_gradient[block * plan.weights() + w];
  sum = warp_sum(sum);
  if (lane() == 0) static_cast<T*>(plan.step.gradient.weight)[w] = T(sum);
}
static_assert(kGates * kPools % kWarps == 0, "every warp has a weight");

template <class Stored>
void launch_step(const GateStepArgs& step, const Allocate& allocate, const Stream& stream) {
  using T = Wide<Stored>;
  StepPlan<T> plan{};
  plan.step = step;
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
