// The random subsets of a permutation test. dstl_ops/backends/subsets.py has the specification.
#pragma once

#include <algorithm>

#include "cpu/entry_points.h"

namespace dstl::DSTL_ISA {

inline void fill_subsets(const SubsetArgs& args, ThreadTeam team) {
  constexpr std::uint64_t kStep = 0x9E3779B97F4A7C15;
  const auto mix = [](std::uint64_t state) {
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9;
    state = (state ^ state >> 27) * 0x94D049BB133111EB;
    return state ^ state >> 31;
  };
  // A task owns a cache line of columns, over which the compiler vectorises.
  constexpr Index kRun = 64;
  const Span all{0, args.columns};
  team.for_work(2 * kPassOperations * args.rows * args.columns)
      .each(all.runs(kRun), [&](Index run, int) {
        const Span own = all.run(run, kRun);
        std::uint64_t state[kRun], left[kRun];
        for (Index c = 0; c < kRun; ++c) {
          state[c] = mix((args.first + own.begin + c) * kStep + args.seed);
          left[c] = args.size;
        }
        for (Index row = 0; row < args.rows; ++row) {
          const std::uint32_t rows_left = args.rows - row;
          std::uint8_t marks[kRun];
          for (Index c = 0; c < kRun; ++c) {
            const std::uint64_t is_marked =
                (mix(state[c] += kStep) >> 32) * rows_left >> 32 < left[c];
            left[c] -= is_marked;
            marks[c] = is_marked;
          }
          std::copy_n(marks, own.size(), args.members + row * args.columns + own.begin);
        }
      });
}

}  // namespace dstl::DSTL_ISA
