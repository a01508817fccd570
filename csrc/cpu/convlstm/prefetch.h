// Fetches what the step needs next from memory, while its arithmetic leaves the bus idle.
#pragma once

#include "cpu/runtime/scratch.h"

namespace dstl {

template <class T>
class Prefetcher {
 public:
  // `count` planes of `size` cells in a row.
  void add(const T* planes, Index count, Index size) {
    for (Index i = 0; i < count; ++i) plane_[planes_++] = planes + i * size;
  }

  // Starts these cells of every plane on their way into L2.
  DSTL_SHARED void fetch(Index at, Index cells) const {
    for (int p = 0; p < planes_; ++p)
      for (Index i = 0; i < cells; i += kCacheLine / sizeof(T))
        __builtin_prefetch(plane_[p] + at + i, 0, 2);
  }

 private:
  const T* plane_[12];  // as many as the step's backward pass touches
  int planes_ = 0;
};

}  // namespace dstl
