// A layer's rows as the caller gave them, and the points that they are centred on.
#pragma once

#include "cpu/gemm/product.h"
#include "cpu/runtime/halves.h"

namespace dstl::DSTL_ISA {

// Threads split features at whole cache lines, and a centre is padded with zeros to match.
constexpr Index kFeatureStep = 16;

// A point as a rounded value and the rest. The rounding error alone can be larger than the spread
// of features that lie far from the origin.
template <class T>
struct Centre {
  T *rounded, *rest;

  // `count` features from k on of a row, less this centre. Other lanes are 0.
  template <class Input>
  DSTL_SHARED Vector<T> offset_of(const Input* row, Index k, Index count) const {
    return load_as<T>(row + k, count) - load(rounded + k) - load(rest + k);
  }
};

template <class T>
struct Features {
  const Batch* batch;
  const FeaturePair* layer;
  Index width;
  Centre<T> pooled;  // near the mean of all rows, or the origin for a kernel that is not radial
  Centre<T> pooled_mean;  // that mean itself, if the bandwidth is live
  Centre<T> mean[2];      // of each domain, if there is a CORAL term

  DSTL_SHARED const void* row(Index i) const {
    const Index bytes = layer->dtype >= DType::kFloat16 ? 2 : sizeof(T);
    return static_cast<const char*>(layer->features[batch->domain_of(i)]) + offset(i) * bytes;
  }
  DSTL_SHARED T* gradient(Index i) const {
    return static_cast<T*>(layer->gradient[batch->domain_of(i)]) + offset(i);
  }
  DSTL_SHARED Index offset(Index i) const { return batch->within_domain(i) * width; }

  // Calls visit(row i as a pointer to its own type).
  template <class Visit>
  DSTL_SHARED void with_row(Index i, Visit visit) const {
    with_dtype<T>(layer->dtype, row(i), visit);
  }

  // Writes scale · (row − centre) for some rows of one domain, into a matrix that has the features
  // across.
  void centre_rows(Span rows, Centre<T> centre, T scale, Span columns, PackedMatrix<T> to) const {
    with_row(rows.begin, [=, width = width](auto* values) DSTL_INLINE {
      for (Index i = 0; i < rows.size(); ++i, values += width) {
        Vector<T>* next = to.data + i;
        each_vector<T>(columns, [&](Index k, auto count) DSTL_INLINE {
          *next = centre.offset_of(values, k, count) * scale;
          next += to.pitch;
        });
      }
    });
  }
  DSTL_SHARED void centre_row(Index i, Centre<T> centre, T scale, Span columns,
                              PackedMatrix<T> to) const {
    centre_rows({i, i + 1}, centre, scale, columns, to);
  }
};

}  // namespace dstl::DSTL_ISA
