// The entry points of the CPU kernels, of which there is one set per instruction set.
// They take float32 or float64 tensors, and one of the two throughout a call.
#pragma once

#include "common/convlstm.h"
#include "common/gate.h"
#include "common/problem.h"
#include "cpu/runtime/threads.h"

namespace dstl {

// Writes the loss and, if the batch has room for them, the gradients. Returns false, and writes
// nothing, if a label or a row of probabilities is invalid.
using DiscrepancyKernel = bool(const LossArgs&, ThreadTeam);
using StepKernel = void(const GateStepArgs&, ThreadTeam);
using ConvLstmKernel = void(const ConvLstmArgs&, ThreadTeam);

#define DSTL_DECLARE_KERNELS(isa) \
  namespace isa {                 \
  DiscrepancyKernel discrepancy;  \
  StepKernel step;                \
  ConvLstmKernel sequence;        \
  }
DSTL_DECLARE_KERNELS(baseline)
DSTL_DECLARE_KERNELS(avx2)
DSTL_DECLARE_KERNELS(avx512)

}  // namespace dstl
