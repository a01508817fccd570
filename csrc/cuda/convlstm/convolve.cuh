// A block convolves a signal in its shared memory, while the filter streams from the cache.
//
// A warp takes 16 outputs at 64 positions, so each weight that it loads serves four products. Where
// that leaves warps over, they share the depth and add their parts in turn.
#pragma once

#include "cuda/convlstm/operands.cuh"

namespace dstl::cuda {

// Plain numbers in shared memory, with a row for each channel.
struct Rows {
  float* data;
  int pitch;

  // Puts a fragment's entries in different banks, though they go in transposed.
  static DSTL_SHARED int pitch_for(int length) { return whole_steps(length) + 4; }
  DSTL_DEVICE float& operator()(int channel, int position) const {
    return data[channel * pitch + position];
  }
  DSTL_DEVICE Quad<float>& quad(int channel, int position) const {
    return reinterpret_cast<Quad<float>&>((*this)(channel, position));
  }
};

constexpr int kMostDown = 4;  // steps of positions in a warp's task

// How a block's warps share out a convolution: the tasks, and the parts of each.
struct Sharing {
  int steps_down, down, tasks;
  Divider by_tiles, by_parts;

  static Sharing of(int tiles, int length, int depth_steps, int warps) {
    constexpr int kLeastPartSteps = 2, kMostParts = 2 * kMostDown;
    const int steps = whole_steps(length) / kStep;
    const int down = steps < kMostDown ? 1 : kMostDown, tasks = tiles * int(ceil_div(steps, down));
    const int parts = lesser(lesser(warps / tasks, depth_steps / kLeastPartSteps), kMostParts);
    return {steps, down, tasks, Divider::by(tiles), Divider::by(greater(parts, 1))};
  }
};

// A warp's task: 16 outputs at up to 64 positions, over its part of each filter's depth.
template <class F>
class ConvolutionTask {
 public:
  DSTL_DEVICE ConvolutionTask(const Sharing& sharing, int first) : sharing_(sharing) {
    const auto [task, part] = sharing.by_parts(uniform_warp()).item;
    const auto [group, tile] = sharing.by_tiles(first + task).item;
    part_ = first + task < sharing.tasks ? part : -1;
    tile_ = tile;
    // The last task of a tile begins early, and skips what the one before it has.
    top_ = lesser(group * sharing.down, sharing.steps_down - sharing.down);
    skipped_ = group * sharing.down - top_;
  }

  // Of 16 outputs, numbered through all filters.
  DSTL_DEVICE int tile() const { return tile_; }

  // Adds a convolution, of whose filter this task has that tile. The signal's first row is the
  // first tap of position 0. The parts share a depth of `all_steps`, in which it begins at
  // `first_step`.
  DSTL_DEVICE void add(const Matrix<F>& signal, float signal_unit, const Filter<F>& filter,
                       int tile, int first_step, int all_steps) {
    const auto bound = [&](int part) {
      return sharing_.by_parts(all_steps * part)[0] - first_step;
    };
    if (part_ < 0) return;
    const int begin = greater(bound(part_), 0), end = lesser(bound(part_ + 1), filter.steps());
    if (begin >= end) return;
    const Fragment<float> units = by_column(filter.units + tile * kStep) * signal_unit;
    const Matrix<F> rows = signal.from(top_ * kStep, 0);
    sharing_.down == 1 ? multiply<1>(rows, filter, tile, units, begin, end)
                       : multiply<kMostDown>(rows, filter, tile, units, begin, end);
  }

  // The whole block calls this, with a barrier before and after. It adds whole steps of outputs and
  // positions. In each turn, every part has other slices of the task.
  DSTL_DEVICE void add_to(const Rows& out, int tile) const {
    const int parts = sharing_.by_parts.divisor;
    float* const corner = &out(tile * kStep + column_of(0), top_ * kStep + row_of(0));
    const unsigned own = part_ < 0 ? 0 : (1u << 2 * sharing_.down) - (1u << 2 * skipped_);
    unsigned every_part = 0;
    for (int slice = 0; slice < 2 * kMostDown; slice += parts) every_part |= 1u << slice;
    DSTL_NO_UNROLL
    for (int turn = 0, first = greater(part_, 0); turn < parts; ++turn) {
      if (turn > 0) __syncthreads();
      DSTL_UNROLL
      for (int slice = 0; slice < 2 * kMostDown; ++slice) {
        if (!((every_part << first & own) >> slice & 1)) continue;
        const auto at = [&](int e) -> float& {
          return corner[(slice % 2 * 8 + e % 2) * out.pitch + slice / 2 * kStep + e / 2 * 8];
        };
        const Quad<float> before{at(0), at(1), at(2), at(3)};
        DSTL_UNROLL
        for (int e = 0; e < 4; ++e) at(e) = before[e] + total_[slice / 2][slice % 2 * 4 + e];
      }
      first = first + 1 == parts ? 0 : first + 1;
    }
  }

 private:
  template <int Down>
  DSTL_DEVICE void multiply(const Matrix<F>& signal, const Filter<F>& filter, int tile,
                            const Fragment<float>& units, int begin, int end) {
    // Tensor cores truncate, so no sum runs on in them for longer than this.
    constexpr int kRunSteps = 4;
    Matrix<F> square = filter.square(tile, begin);
    auto next = F::template load_global<kRight>(square);
    const Pack<int, 2> start = filter.by_steps_in_tap(begin);
    const int steps_in_tap = filter.by_steps_in_tap.divisor;
    int within_tap = start[1], offset = start[0] * signal.pitch + within_tap * kStep * F::kBytes;
    const int to_next_tap = signal.pitch - (steps_in_tap - 1) * kStep * F::kBytes;
    DSTL_NO_UNROLL
    for (int step = begin; step < end;) {
      Fragment<float> run[Down] = {};
      DSTL_NO_UNROLL
      for (const int last = lesser(step + kRunSteps, end); step < last; ++step) {
        const auto weights = next;
        square.data += step + 1 < end ? filter.kSquareBytes : 0;
        next = F::template load_global<kRight>(square);
        DSTL_UNROLL
        for (int i = 0; i < Down; ++i) {
          const Matrix<F> window{signal.data + (offset + i * kStep * signal.pitch), signal.pitch,
                                 kStep};
          F::accumulate(run[i], F::template load<kLeft, false>(window), weights);
        }
        const bool ends_tap = ++within_tap == steps_in_tap;
        offset += ends_tap ? to_next_tap : kStep * F::kBytes;
        within_tap = ends_tap ? 0 : within_tap;
      }
      DSTL_UNROLL
      for (int i = 0; i < Down; ++i) total_[i] += run[i] * units;
    }
  }

  const Sharing& sharing_;
  int part_, tile_, top_, skipped_;  // a warp without a task has the part −1
  Fragment<float> total_[kMostDown] = {};
};

// The whole block calls run(task) for each of its rounds of tasks.
template <class F, class Run>
DSTL_DEVICE void each_task(const Sharing& sharing, Run run) {
  DSTL_NO_UNROLL
  for (int first = 0; first < sharing.tasks; first += warps()) {
    ConvolutionTask<F> task(sharing, first);
    run(task);
  }
}

}  // namespace dstl::cuda
