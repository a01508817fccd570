// Reads the caller's rows four features at a time, in any dtype.
#pragma once

#include "cuda/runtime/reductions.cuh"

namespace dstl::cuda {

template <class V, class Function>
DSTL_DEVICE auto of_each(const Quad<V>& quad, Function function) {
  return Quad<decltype(function(quad[0]))>{function(quad[0]), function(quad[1]), function(quad[2]),
                                           function(quad[3])};
}

// The quad from index k on, of an array that is aligned for it.
template <class V>
DSTL_DEVICE Quad<V> quad_at(const V* values, int k) {
  return *reinterpret_cast<const Quad<V>*>(values + k);
}

template <class T>
DSTL_DEVICE T dot(const Quad<T>& a, const Quad<T>& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3];
}

// Each of the readers below gives row(i), and then with (row, k) the quad from feature k on. Past
// the row's end its entries are 0.
struct RowFinder {
  const Batch& batch;
  const FeaturePair& layer;
  int entry_bytes;

  static DSTL_DEVICE RowFinder of(const Batch& batch, int l) {
    const DType dtype = batch.layer[l].dtype;
    return {batch, batch.layer[l], dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2};
  }

  DSTL_DEVICE const char* row(int i) const {
    const int n = int(batch.rows[kSource]);
    return static_cast<const char*>(i < n ? layer.features[kSource] : layer.features[kTarget]) +
           Index(i < n ? i : i - n) * (int(layer.width) * entry_bytes);
  }
};

template <class T, class Stored>
struct AlignedRows : RowFinder {
  DSTL_DEVICE Quad<T> operator()(const char* row, int k) const {
    return of_each(quad_at(reinterpret_cast<const Stored*>(row), k), [](Stored x) { return T(x); });
  }
};

struct AlignedHalfRows : RowFinder {
  DSTL_DEVICE Quad<float> operator()(const char* row, int k) const {
    const Pack<unsigned, 2> bits = *reinterpret_cast<const Pack<unsigned, 2>*>(row + 2 * k);
    return of_each(Quad<int>{0, 1, 2, 3}, [&](int e) {
      const float as_bfloat16 =
          bit_cast<float>(e % 2 ? bits[e / 2] & 0xffff0000 : bits[e / 2] << 16);
      return layer.dtype == DType::kBFloat16 ? as_bfloat16 : ptx::from_halves(bits[e / 2])[e % 2];
    });
  }
};

template <class T>
struct AnyRows : RowFinder {
  DSTL_DEVICE Quad<T> operator()(const char* row, int k) const {
    Quad<T> quad{};
    with_dtype<T>(layer.dtype, [&](auto* type) {
      DSTL_UNROLL
      for (int e = 0; e < 4; ++e)
        if (k + e < int(layer.width))
          quad[e] = widen((reinterpret_cast<decltype(type)>(row) + k)[e]);
    });
    return quad;
  }
};

// Calls body(the fastest reader that layer l allows). Choosing outside a loop lets its loads
// overlap.
template <class T, class Body>
DSTL_DEVICE void with_rows(const Batch& batch, int l, Body body) {
  const RowFinder finder = RowFinder::of(batch, l);
  const FeaturePair& layer = finder.layer;
  const auto address = [&](Domain domain) {
    return reinterpret_cast<std::uintptr_t>(layer.features[domain]);
  };
  if (layer.width % 4 == 0 && (address(kSource) | address(kTarget)) % 16 == 0) {
    if (finder.entry_bytes == 4) return body(AlignedRows<T, float>{finder});
    if constexpr (sizeof(T) == 4) return body(AlignedHalfRows{finder});
    if constexpr (sizeof(T) == 8)
      if (finder.entry_bytes == 8) return body(AlignedRows<T, double>{finder});
  }
  body(AnyRows<T>{finder});
}

}  // namespace dstl::cuda
