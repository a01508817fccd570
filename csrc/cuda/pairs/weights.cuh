// LMMD's classes: what Call::weight needs, and whether the labels and probabilities are valid.
// These run as extra blocks of the launch in moments.cuh.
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

// A warp checks one row of probabilities and marks its likeliest class, the first if they tie.
template <class T>
DSTL_DEVICE void inspect_probabilities(const Call<T>& call, Index row) {
  if (row >= call.batch.rows[kTarget]) return;
  double sum = 0, least = 0, most = -1;
  int likeliest = 0;
  for (Index c = lane(); c < call.batch.classes(); c += kWarp) {
    const double probability = call.probability(row, c);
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
  if (lane() != 0) return;
  if (sum > 0) atomicOr(&call.tally[likeliest].predicted, 1);
  if (validity != Validity::kValid) atomicOr(&call.control->bad_probabilities, 1);
}

struct ClassSummary {
  double divisor;
  bool valid;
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
          labelled == call.batch.rows[kSource] && !call.control->bad_probabilities};
}

}  // namespace dstl::cuda
