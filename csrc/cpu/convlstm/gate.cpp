#include "cpu/convlstm/gate.h"

#include "cpu/entry_points.h"
#include "cpu/runtime/halves.h"

namespace dstl::DSTL_ISA {
namespace {

// The size of `cell` past which the step's dozen such tensors have to come from memory.
constexpr Index kMaxCachedBytes = 1 << 20;

// Halves are widened one sample at a time, into buffers that stay in cache.
template <class T, class Stored>
void run(const GateStepArgs& step, ThreadTeam team) {
  const Index plane = step.channels * step.length;
  team = team.for_work(step.batch * plane * GateStep<T>::kCellOperations);
  // Threads take whole samples, unless there are too few to share out evenly.
  const bool splits_samples = step.batch < 4 * team.threads && step.batch % team.threads &&
                              team.for_work(plane * GateStep<T>::kCellOperations / 4).threads > 1;
  const ThreadTeam across = splits_samples ? ThreadTeam::alone() : team;
  const ThreadTeam within = splits_samples ? team : ThreadTeam::alone();

  Scratch scratch;
  std::vector<GateStep<T>> workers;
  for (int thread = 0; thread < across.threads; ++thread)
    workers.emplace_back(step.channels, step.length, step.taps, (const T*)step.value.weight, within,
                         scratch);

  const StepTensors &value = step.value, &gradient = step.gradient;
  const Index bytes = step.batch * plane * sizeof(Stored);
  if (step.is_backward())
    prefer_huge_pages(gradient.gates, kGates * bytes), prefer_huge_pages(gradient.cell, bytes);
  else
    prefer_huge_pages(value.hidden, bytes), prefer_huge_pages(value.next_cell, bytes);

  // The tensors that a pass reads and then those that it writes, as the step takes them.
  struct Tensor {
    void* data;
    Index planes;
  };
  const Tensor forward[] = {
      {value.gates, kGates}, {value.cell, 1}, {value.hidden, 1}, {value.next_cell, 1}};
  const Tensor backward[] = {forward[0],
                             forward[1],
                             {gradient.hidden, 1},
                             {gradient.next_cell, 1},
                             {gradient.gates, kGates},
                             {gradient.cell, 1}};
  const Tensor* const tensors = step.is_backward() ? backward : forward;
  const int count = step.is_backward() ? 6 : 4, inputs = count - 2;
  constexpr bool kIsHalf = sizeof(Stored) == 2;
  const Index pitch = round_up(plane, kCacheLine) + kLanes<T>,
              buffer_size = (2 * kGates + 4) * pitch;
  T* const buffers = scratch.take<T>(kIsHalf * across.threads * buffer_size);

  across.each_run(step.batch, 1, [&](Span sample, int thread) {
    Prefetcher<T> ahead;
    Stored* stored[6];
    T *x[6], *buffer = buffers + kIsHalf * thread * buffer_size;
    for (int i = 0; i < count; ++i) {
      const auto [data, planes] = tensors[i];
      stored[i] = data ? static_cast<Stored*>(data) + sample.begin * planes * plane : nullptr;
      if constexpr (kIsHalf) {
        x[i] = data ? std::exchange(buffer, buffer + planes * pitch) : nullptr;
        if (data && i < inputs)
          within.split(planes * plane, kCacheLine,
                       [&](Span own, int) { widen_array(stored[i], own, x[i]); });
      } else {
        x[i] = stored[i];
        // The next sample's gates are pooled before any of its cells is reached. The rest is first
        // touched row by row.
        if (data && bytes > kMaxCachedBytes && sample.end < step.batch)
          ahead.add(x[i] + (i == 0 ? planes * plane : step.length), planes, plane);
      }
    }
    if (step.is_backward())
      workers[thread].backward(x[0], x[1], x[2], x[3], x[4], x[5], ahead);
    else
      workers[thread].forward(x[0], x[1], x[2], x[3], ahead);
    if constexpr (kIsHalf)
      for (int i = inputs; i < count; ++i)
        within.split(tensors[i].planes * plane, kCacheLine,
                     [&](Span own, int) { narrow_array(x[i], own, stored[i]); });
  });

  if (step.is_backward())
    sum_partials<T>(workers, gradient.weight, kGates * kPools * step.taps,
                    [](const auto& worker, Index i) { return worker.weight_gradient(i); });
}

}  // namespace

void step(const GateStepArgs& step, ThreadTeam team) {
  if (step.dtype == DType::kFloat16) return run<float, Float16>(step, team);
  if (step.dtype == DType::kBFloat16) return run<float, BFloat16>(step, team);
  step.dtype == DType::kFloat64 ? run<double, double>(step, team) : run<float, float>(step, team);
}

}  // namespace dstl::DSTL_ISA
