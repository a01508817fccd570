// The entry points of the CPU kernels, of which there is one set per instruction set.
// The layer takes float32 or float64 tensors, and the others take halves too.
#pragma once

#include "common/convlstm.h"
#include "common/gate.h"
#include "common/problem.h"
#include "cpu/runtime/threads.h"

namespace dstl {

// [rows, columns] of 0 or 1. Each column gets `size` marks, drawn from the seed and `first` +
// column.
struct SubsetArgs {
  std::uint8_t* members;
  Index rows, columns, size;
  std::uint64_t seed;
  Index first;
};

// The operands of Backend.sum_columns.
struct ColumnArgs {
  const std::uint8_t* members;  // [rows, columns]
  Index columns;
  double* sums;  // [2, columns]
};

struct EntryPoints {
  // Writes the loss and, if the batch has room for them, the gradients. Returns false, and writes
  // nothing, if a label or a row of probabilities is invalid.
  bool (*discrepancy)(const LossArgs&, ThreadTeam);
  void (*sum_columns)(const LossArgs&, const ColumnArgs&, ThreadTeam);
  double (*median)(const LossArgs&, Index block_rows, ThreadTeam);
  void (*select_subsets)(const SubsetArgs&, ThreadTeam);
  void (*step)(const GateStepArgs&, ThreadTeam);
  // Returns false, and writes nothing, if float32 would be inaccurate on these values.
  bool (*layer)(const ConvLstmArgs&, ThreadTeam);
};

#define DSTL_DECLARE_ENTRY_POINTS(isa)                                \
  namespace isa {                                                     \
  bool discrepancy(const LossArgs&, ThreadTeam);                      \
  void sum_columns(const LossArgs&, const ColumnArgs&, ThreadTeam);   \
  double median(const LossArgs&, Index, ThreadTeam);                  \
  void select_subsets(const SubsetArgs&, ThreadTeam);                 \
  void step(const GateStepArgs&, ThreadTeam);                         \
  bool layer(const ConvLstmArgs&, ThreadTeam);                        \
  constexpr EntryPoints kEntryPoints{                                 \
      discrepancy, sum_columns, median, select_subsets, step, layer}; \
  }
DSTL_DECLARE_ENTRY_POINTS(baseline)
DSTL_DECLARE_ENTRY_POINTS(avx2)
DSTL_DECLARE_ENTRY_POINTS(avx512)

}  // namespace dstl
