// How a warp holds part of a product in its registers.
//
// The layout is that of the tensor cores' accumulators. The FMA product adopts it, so each epilogue
// is written once. Four neighbouring lanes share two rows that lie 8 apart, and each of the four
// has two neighbouring columns out of every eight.
#pragma once

#include "cuda/runtime/reductions.cuh"

namespace dstl::cuda {

constexpr int kStep = 16;  // the edge of a Fragment, and the depth that is multiplied at a time
constexpr int kPatchRows = kStep, kPatchColumns = 2 * kStep;

// A lane's entries of 16 × 16, and of 16 × 32. A patch is two fragments side by side.
template <class T>
using Fragment = Pack<T, 8>;
template <class T>
using Patch = Pack<T, 16>;

// Which of its lane's two rows an entry lies in.
DSTL_DEVICE constexpr int row_slot(int entry) { return entry / 2 % 2; }
DSTL_DEVICE int row_of(int entry) { return lane() / 4 + 8 * row_slot(entry); }
DSTL_DEVICE int column_of(int entry) { return entry / 4 * 8 + lane() % 4 * 2 + entry % 2; }

// Calls visit(entry, row, column) for each of this lane's entries.
template <class T, int N, class Visit>
DSTL_DEVICE void each_entry(const Pack<T, N>&, Visit visit) {
  DSTL_UNROLL
  for (int entry = 0; entry < N; ++entry) visit(entry, row_of(entry), column_of(entry));
}

// Shared memory in which a warp lays out a patch, for lanes to read each other's entries.
template <class T>
struct PatchScratch {
  static constexpr int kPitch = kPatchColumns + 2;  // puts the rows of a column in different banks
  alignas(2 * sizeof(T)) T entry[kPatchRows][kPitch];

  DSTL_DEVICE void fill(const Patch<T>& patch) {
    __syncwarp();  // the last patch has been read
    each_entry(patch, [&](int e, int row, int column) { entry[row][column] = patch[e]; });
    __syncwarp();
  }
};

// Shared memory in which each thread of a block keeps a fragment that its registers have no room
// for.
template <class T>
struct ParkedFragment {
  static constexpr int kRun =
      16 / sizeof(T);  // the lanes' runs lie side by side, in different banks
  Pack<T, kRun> run[8 / kRun][kThreads];

  DSTL_DEVICE Fragment<T> load() const {
    Fragment<T> fragment;
    each_entry(fragment,
               [&](int e, int, int) { fragment[e] = run[e / kRun][threadIdx.x][e % kRun]; });
    return fragment;
  }
  DSTL_DEVICE void store(const T* entries) {
    each_entry(Fragment<T>{},
               [&](int e, int, int) { run[e / kRun][threadIdx.x][e % kRun] = entries[e]; });
  }
};

}  // namespace dstl::cuda
