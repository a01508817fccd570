// The entry points of the CPU kernels, of which there is one set per instruction set.
// The layer takes float32 or float64 tensors, and the others take halves too.
#pragma once

#include "common/convlstm/gate.h"
#include "common/convlstm/layer.h"
#include "common/problem.h"
#include "cpu/runtime/threads.h"

namespace dstl {

// All contiguous. dstl_ops/backends/reference/labellings.py says what they mean.
struct LabellingArgs {
  Index labellings, moving, bins, kernels, linear_rows;
  const std::uint32_t* keys;
  const bool* is_source;
  const double *sums, *linear;
  double centre;
  double* forms;
};

struct EntryPoints {
  // Writes the loss and, if the batch has room for them, the gradients. Returns false, and writes
  // nothing, if a label or a row of probabilities is invalid. It also does for a set's mask.
  bool (*discrepancy)(const LossArgs&, ThreadTeam);
  void (*sum_blocks)(const LossArgs&, const Bins&, ThreadTeam);
  double (*median)(const LossArgs&, Index block_rows, ThreadTeam);
  void (*inspect_samples)(const Batch&, ThreadTeam);
  void (*sum_labellings)(const LabellingArgs&, ThreadTeam);
  void (*step)(const GateStepArgs&, ThreadTeam);
  // Returns false, and writes nothing, if float32 would be inaccurate on these values.
  bool (*layer)(const ConvLstmArgs&, ThreadTeam);
};

#define DSTL_DECLARE_ENTRY_POINTS(isa)                                                    \
  namespace isa {                                                                         \
  bool discrepancy(const LossArgs&, ThreadTeam);                                          \
  void sum_blocks(const LossArgs&, const Bins&, ThreadTeam);                              \
  double median(const LossArgs&, Index, ThreadTeam);                                      \
  void inspect_samples(const Batch&, ThreadTeam);                                         \
  void sum_labellings(const LabellingArgs&, ThreadTeam);                                  \
  void step(const GateStepArgs&, ThreadTeam);                                             \
  bool layer(const ConvLstmArgs&, ThreadTeam);                                            \
  constexpr EntryPoints kEntryPoints{discrepancy,    sum_blocks, median, inspect_samples, \
                                     sum_labellings, step,       layer};                  \
  }
DSTL_DECLARE_ENTRY_POINTS(baseline)
DSTL_DECLARE_ENTRY_POINTS(avx2)
DSTL_DECLARE_ENTRY_POINTS(avx512)

}  // namespace dstl
