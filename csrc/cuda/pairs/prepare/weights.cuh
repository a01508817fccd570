// LMMD's classes: what Call::weight needs, and whether the labels and probabilities are valid.
// Layers that must hold probabilities are checked here too. These run as extra blocks of the launch
// in moments.cuh.
#pragma once

#include "cuda/pairs/call.cuh"

namespace dstl::cuda {

// A block counts one class.
template <class T>
DSTL_DEVICE void tally_class(const Call<T>& call, Index c) {
  double labelled = 0, mass = 0;
  for (Index i = threadIdx.x; i < call.batch.rows[kSource]; i += kThreads)
    labelled += call.batch.labels[i] == c;
  for (Index i = threadIdx.x; i < call.batch.rows[kTarget]; i += kThreads)
    mass += call.probability(i, c);
  labelled = block_sum(labelled);
  mass = block_sum(mass);
  if (threadIdx.x != 0) return;
  call.tally[c].source_rows = int(labelled);
  call.tally[c].target_mass = mass;
}

// A warp checks one row of probabilities, which `read` gives. Returns its likeliest class, the
// first if they tie, or −1 for a row of zeros.
template <class T, class Read>
DSTL_DEVICE int inspect_probabilities(const Call<T>& call, Index classes, Read read) {
  double sum = 0, least = 0, most = -1;
  int likeliest = 0;
  for (Index c = lane(); c < classes; c += kWarp) {
    const double probability = read(c);
    sum += probability;
    least = lesser(least, probability);
    likeliest = probability > most ? int(c) : likeliest;
    most = greater(probability, most);
  }
  const auto lower = [](auto a, auto b) { return lesser(a, b); };
  const bool has_most = -warp_reduce(-most, lower) == most;
  likeliest = warp_reduce(has_most ? likeliest : INT32_MAX, lower);
  sum = warp_sum(sum);
  const Validity validity = check_probabilities(sum, warp_reduce(least, lower));
  if (lane() == 0 && validity != Validity::kValid) atomicOr(&call.control->bad_probabilities, 1);
  return sum > 0 ? likeliest : -1;
}

// The rows that inspect_row must see.
inline Index rows_to_inspect(const Problem& problem, const Batch& batch) {
  for (int l = 0; l < problem.kernels; ++l)
    if (problem.kernel[l].expects_probabilities) return batch.total_rows();
  return batch.labels ? batch.rows[kTarget] : 0;
}

// A warp checks row i of LMMD's probabilities, and of each layer that must hold some.
template <class T>
DSTL_DEVICE void inspect_row(const Call<T>& call, const Problem& problem, Index i) {
  const Batch& batch = call.batch;
  if (batch.labels && i < batch.rows[kTarget]) {
    const int likeliest = inspect_probabilities(call, batch.classes(),
                                                [&](Index c) { return call.probability(i, c); });
    if (lane() == 0 && likeliest >= 0) atomicOr(&call.tally[likeliest].predicted, 1);
  }
  for (int l = 0; l < problem.kernels && i < batch.total_rows(); ++l)
    if (problem.kernel[l].expects_probabilities)
      inspect_probabilities(call, batch.layer[l].width,
                            [&](Index k) { return call.feature(l, i, k); });
}

struct ClassSummary {
  double divisor;
  bool has_valid_labels;
};

// One block, after all of the above.
template <class T>
DSTL_DEVICE ClassSummary find_class_factors(const Call<T>& call) {
  double counted = 0, labelled = 0;
  for (Index c = threadIdx.x; c < call.batch.classes(); c += kThreads) {
    const ClassTally tally = call.tally[c];
    const bool counts = tally.counts(call.weighting);
    call.class_factor[kSource][c] = counts ? 1.0 / tally.source_rows : 0;
    call.class_factor[kTarget][c] = counts ? tally.target_factor() : 0;
    counted += counts;
    labelled += tally.source_rows;
  }
  counted = block_sum(counted);
  labelled = block_sum(labelled);
  return {class_divisor(call.weighting, Index(counted), call.batch.classes()),
          labelled == call.batch.rows[kSource]};
}

}  // namespace dstl::cuda
