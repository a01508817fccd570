// Builds W, and the order in which the rows are packed.
//
// LMMD's source rows are sorted by class. Two of them weigh nothing unless their classes agree, so
// most source-source tiles drop out, and a source-target tile needs only a few columns of W.
#pragma once

#include <numeric>

#include "common/weights.h"
#include "cpu/gemm/product.h"

namespace dstl::DSTL_ISA {

template <class T>
struct Weights {
  Validity validity = Validity::kValid;
  double divisor = 1;
  Index* order;            // the caller's row at each packed position
  PackedMatrix<T> matrix;  // packed rows across, columns in depth
  Index columns;
  Index sorted_rows = 0;  // each of these first rows has its one entry in column_of[row]
  Index* column_of;       // `columns` for a class that does not count

  // The columns in which both runs of rows have entries. It may be empty or reversed.
  Span common_columns(Span a, Span b) const {
    const Span of_a = columns_of(a), of_b = columns_of(b);
    return {greater(of_a.begin, of_b.begin), lesser(of_a.end, of_b.end)};
  }
  bool has_zero_weight(Span a, Span b) const { return common_columns(a, b).size() <= 0; }

 private:
  Span columns_of(Span rows) const {
    if (rows.end > sorted_rows) return {0, columns};
    return {column_of[rows.begin], lesser(column_of[rows.end - 1] + 1, columns)};
  }
};

namespace detail {

template <class T>
Validity tally_classes(const Batch& batch, ClassTally* tally) {
  Validity validity = Validity::kValid;
  const Index classes = batch.classes();
  for (Index i = 0; i < batch.rows[kSource]; ++i) {
    const Index label = batch.labels[i];
    if (0 <= label && label < classes)
      ++tally[label].source_rows;
    else
      validity = Validity::kInvalid;
  }
  const T* row = static_cast<const T*>(batch.probabilities);
  for (Index i = 0; i < batch.rows[kTarget]; ++i, row += classes) {
    double sum = 0;
    T least = row[0], most = row[0];
    Index likeliest = 0;
    for (Index c = 0; c < classes; ++c) {
      tally[c].target_mass += row[c];
      sum += row[c];
      least = lesser(least, row[c]);
      likeliest = row[c] > most ? c : likeliest;
      most = greater(most, row[c]);
    }
    tally[likeliest].predicted = true;
    validity = greater(validity, check_probabilities(sum, least));
  }
  return validity;
}

template <class T>
void allocate(Weights<T>& weights, const Batch& batch, Scratch& scratch) {
  const Index padded = round_up(batch.total_rows(), kRowStep);
  weights.matrix = PackedMatrix<T>::take(scratch, padded, weights.columns);
  clear(weights.matrix, padded, weights.columns);
}

template <class T>
void fill_class_weights(Weights<T>& weights, int weighting, const Batch& batch, Scratch& scratch) {
  const Index classes = batch.classes(), source_rows = batch.rows[kSource];
  ClassTally* const tally = scratch.zeros<ClassTally>(classes);
  weights.validity = tally_classes<T>(batch, tally);
  if (weights.validity != Validity::kValid) return;

  // A counting sort, with the classes that do not count at the end.
  Index* const class_of = scratch.take<Index>(classes);
  Index* const next_row = scratch.take<Index>(classes);
  Index* const column = scratch.take<Index>(classes);
  Index placed = 0;
  weights.columns = 0;
  for (const bool counted : {true, false})
    for (Index c = 0; c < classes; ++c) {
      if (tally[c].counts(weighting) != counted) continue;
      next_row[c] = std::exchange(placed, placed + tally[c].source_rows);
      column[c] = weights.columns;
      if (counted) class_of[weights.columns++] = c;
    }
  weights.divisor = class_divisor(weighting, weights.columns, classes);
  weights.sorted_rows = source_rows;
  weights.column_of = scratch.take<Index>(source_rows);
  allocate(weights, batch, scratch);

  for (Index i = 0; i < source_rows; ++i) {
    const Index c = batch.labels[i], row = next_row[c]++;
    weights.order[row] = i;
    weights.column_of[row] = column[c];
    if (column[c] < weights.columns)
      weights.matrix.element(row, column[c]) = T(1) / tally[c].source_rows;
  }
  const T* row = static_cast<const T*>(batch.probabilities);
  double* const factor = scratch.take<double>(weights.columns);
  for (Index k = 0; k < weights.columns; ++k) factor[k] = tally[class_of[k]].target_factor();
  for (Index i = 0; i < batch.rows[kTarget]; ++i, row += classes) {
    T* const to = &weights.matrix.element(source_rows + i, 0);
    for (Index k = 0; k < weights.columns; ++k) to[k * kLanes<T>] = T(row[class_of[k]] * factor[k]);
  }
}

}  // namespace detail

template <class T>
Weights<T> build_weights(const Problem& problem, const Batch& batch, Scratch& scratch) {
  Weights<T> weights{};
  const Index rows = batch.total_rows();
  weights.order = scratch.take<Index>(rows);
  std::iota(weights.order, weights.order + rows, 0);
  if (batch.labels) {
    detail::fill_class_weights(weights, problem.weighting, batch, scratch);
  } else {
    weights.columns = domain_columns(problem.pairs);
    detail::allocate(weights, batch, scratch);
    for (Index k = 0; k < weights.columns; ++k) {
      const T of[2] = {T(domain_weight(batch, kSource, k)), T(domain_weight(batch, kTarget, k))};
      for (Index i = 0; i < rows; ++i) weights.matrix.element(i, k) = of[batch.domain_of(i)];
    }
  }
  return weights;
}

}  // namespace dstl::DSTL_ISA
