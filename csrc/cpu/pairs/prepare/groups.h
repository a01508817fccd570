// Centring by group, which keeps collapsed classes out of the slow path for close pairs.
//
// Row i joins a group g with the centre μ_g, and the large products see only r_i = z_i − μ_g. With
// δ = μ_g − μ_h and A_i[h] = ‖r_i‖² + 2 δ·r_i + ‖δ‖² / 2, and for a row j of group h,
//
//   D_ij = A_i[h] + A_j[g] − 2 r_i·r_j                     z_i − z_j = r_i − r_j + δ
//
// This holds for any grouping, so a small sample may choose it. A poor choice only costs time.
#pragma once

#include "common/calibration.h"
#include "cpu/runtime/features.h"

namespace dstl::DSTL_ISA {

template <class T>
struct Groups {
  int count = 1;
  Centre<T> centre[MAX_GROUPS];
  LaneIndex<T>* of_row;                  // by packed position
  PackedMatrix<T> offsets;               // μ: features across, groups in depth
  T separation[MAX_GROUPS][MAX_GROUPS];  // ‖δ‖²
};

namespace detail {

template <class T>
class GroupFinder {
 public:
  GroupFinder(const Features<T>& features, T scale, const Index* order, Scratch& scratch,
              Groups<T>& groups)
      : features_(features),
        scale_(scale),
        order_(order),
        scratch_(scratch),
        groups_(groups),
        rows_(features.batch->total_rows()),
        runs_(
            lesser(ceil_div(features.width, kFeatureStep), GROUP_SAMPLE_FEATURES / kFeatureStep)) {}

  void use_pivots(ThreadTeam team) {
    const Index count = lesser<Index>(rows_, kSample), padded = round_up(count, kRowStep);
    Index sampled[kSample];
    // The quadratic term keeps labels that come round in turn from falling into step with this.
    for (Index s = 0; s < count; ++s)
      sampled[s] = order_[s * rows_ / count + s * (s + 1) / 2 % (rows_ / count)];
    Storage<kSample, kDepth> sample;
    for (Index s = 0; s < padded; s += kLanes<T>)
      sketch(sampled + s, count - s, sample.matrix().from(s, 0));

    Storage<kSample, kSample> distances;
    const PackedMatrix<T> distance = distances.matrix();
    multiply_into(distance, sample.matrix(), sample.matrix(), padded, padded, depth());
    T norm[kSample], total = 0;
    for (Index s = 0; s < padded; ++s) total += norm[s] = distance.element(s, s);
    const Vector<T> radius = broadcast(T(GROUP_RADIUS) * total / count);
    std::uint64_t near[kSample] = {};
    for (Index s = 0; s < count; ++s)
      for (Index t = 0; t < padded; t += kLanes<T>) {
        Vector<T>& own = *distance.at(t, s);
        own = load(norm + t) + norm[s] - 2 * own;
        near[s] |= std::uint64_t(lanes_below<T>(own, radius)) << t;
      }

    Storage<MAX_GROUPS, kDepth> pivots{};
    T pivot_norm[MAX_GROUPS] = {};
    std::uint64_t uncovered = ~std::uint64_t(0) >> (64 - count);
    for (Index s = 0; s < count && groups_.count < MAX_GROUPS; ++s) {
      const std::uint64_t members = near[s] & uncovered;
      if (!(uncovered >> s & 1) || __builtin_popcountll(members) <= GROUP_MIN_NEIGHBOURS) continue;
      const int pivot = medoid(members, distance, padded), group = groups_.count;
      uncovered &= ~(members | near[pivot]);
      if (!add_pivot(sampled[pivot])) continue;
      pivot_norm[group] = norm[pivot];
      for (Index k = 0; k < depth(); ++k)
        pivots.matrix().element(group, k) = sample.matrix().element(pivot, k);
    }
    if (groups_.count == 1) return;

    team.for_work(2 * kPassOperations * rows_ * kDepth).split(rows_, kRowStep, [&](Span own, int) {
      Storage<kLanes<T>, kDepth> rows;
      for (Index i = own.begin; i < own.end; i += kLanes<T>) {
        if (rows_ > kSample) sketch(order_ + i, rows_ - i, rows.matrix());
        join_nearest(rows_ > kSample ? rows.matrix() : sample.matrix().from(i, 0), pivots.matrix(),
                     pivot_norm, i);
      }
    });
  }

 private:
  static constexpr Index kSample = GROUP_SAMPLE_ROWS, kDepth = GROUP_SAMPLE_FEATURES;
  static_assert(kSample <= 64, "a set of sampled rows is one word");

  template <Index Across, Index Depth>
  using Storage = LocalMatrix<T, Across, Depth>;

  Index depth() const { return runs_ * kFeatureStep; }

  // The sampled features of up to kLanes rows: a few cache lines, spread evenly over the width.
  void sketch(const Index* rows, Index count, PackedMatrix<T> to) const {
    const Index lines = ceil_div(features_.width, kFeatureStep);
    Index first[kDepth / kFeatureStep];
    for (Index run = 0; run < runs_; ++run) first[run] = run * lines / runs_ * kFeatureStep;
    Storage<kDepth, kLanes<T>> staged;
    for (Index r = 0; r < kLanes<T>; ++r)
      features_.with_row(r < count ? rows[r] : 0, [&](auto* row) {
        for (Index at = 0; at < depth(); at += kLanes<T>) {
          const Index k = first[at / kFeatureStep] + at % kFeatureStep;
          const bool is_real = r < count && k < features_.width;
          *staged.matrix().at(at, r) =
              is_real ? features_.pooled.offset_of(row, k, features_.width - k) * scale_
                      : Vector<T>{};
        }
      });
    transpose_into(to, staged.matrix(), depth(), kLanes<T>);
  }

  // The member with the least sum of distances to the others. A row at the edge of a class would
  // leave those at its core close to each other.
  static int medoid(std::uint64_t members, PackedMatrix<T> distance, Index padded) {
    T sums[kSample] = {};
    for (std::uint64_t left = members; left; left &= left - 1)
      for (Index t = 0; t < padded; t += kLanes<T>) {
        const Vector<T> square = at_least(T(1e-30), *distance.at(t, __builtin_ctzll(left)));
        store(sums + t, load(sums + t) + square * SimdMath<T>::rsqrt(square));
      }
    int best = __builtin_ctzll(members);
    for (std::uint64_t left = members; left; left &= left - 1)
      if (sums[__builtin_ctzll(left)] < sums[best]) best = __builtin_ctzll(left);
    return best;
  }

  // Adds a group that is centred on this row, unless it lies too near another centre.
  bool add_pivot(Index row) {
    const Index padded = round_up(features_.width, kFeatureStep);
    if (!zeros_) {
      zeros_ = scratch_.zeros<T>(padded);
      groups_.offsets = PackedMatrix<T>::take(scratch_, features_.width, MAX_GROUPS);
      clear(groups_.offsets, features_.width, 1);
      groups_.separation[0][0] = 0;
    }
    const int own = groups_.count;
    features_.centre_row(row, features_.pooled, scale_, {0, features_.width},
                         groups_.offsets.from(0, own));
    measure_separation();
    const auto& apart = groups_.separation;
    for (int other = 0; other < own; ++other)
      if (!(apart[own][other] > T(GROUP_SEPARATION) * (apart[own][0] + apart[other][0])))
        return false;

    T* const values = scratch_.take<T>(padded);
    features_.with_row(row, [&](auto* from) {
      each_vector<T>({0, features_.width},
                     [&](Index k, auto count) { store(values + k, load_as<T>(from + k, count)); });
    });
    groups_.centre[groups_.count++] = {values, zeros_};
    return true;
  }

  // From the offset that follows the last group's to each of the groups.
  void measure_separation() {
    const int own = groups_.count;
    Vector<T> sums[MAX_GROUPS] = {};
    for (Index k = 0; k < features_.width; k += kLanes<T>) {
      const Vector<T>* const offset = groups_.offsets.at(k, 0);
      for (int other = 0; other < own; ++other)
        sums[other] += (offset[own] - offset[other]) * (offset[own] - offset[other]);
    }
    for (int other = 0; other <= own; ++other)
      groups_.separation[own][other] = groups_.separation[other][own] = sum_lanes<T>(sums[other]);
  }

  // Chooses the groups of a vector of rows, from position `first` on.
  void join_nearest(PackedMatrix<T> rows, PackedMatrix<T> pivots, const T* pivot_norm,
                    Index first) const {
    Vector<T> least{};  // ‖z − μ‖² − ‖z‖², which is 0 for group 0
    Bits<T> nearest{};
    multiply(pivots, rows, round_up(groups_.count, kBlockRows), kLanes<T>, depth(),
             [&](Index group, Index, Vector<T> product) {
               const Vector<T> excess = pivot_norm[group] - 2 * product;
               nearest = excess < least ? LaneIndex<T>(group) : nearest;
               least = lesser(excess, least);
             });
    std::memcpy(groups_.of_row + first, &nearest, sizeof nearest);
  }

  const Features<T>& features_;
  const T scale_;
  const Index* const order_;
  Scratch& scratch_;
  Groups<T>& groups_;
  const Index rows_, runs_;
  T* zeros_ = nullptr;
};

}  // namespace detail

template <class T>
void find_groups(const Features<T>& features, const KernelConstants<T>& constants, int l,
                 const Index* order, ThreadTeam team, Scratch& scratch, Groups<T>& groups) {
  groups.centre[0] = features.pooled;
  groups.of_row = scratch.zeros<LaneIndex<T>>(round_up(features.batch->total_rows(), kRowStep));
  if (constants.has_coral) {  // whose rows are centred on their own domain's mean
    std::copy_n(features.mean, 2, groups.centre);
    std::fill_n(groups.of_row + features.batch->rows[kSource], features.batch->rows[kTarget], 1);
  } else if (constants.layer[l].is_radial) {
    detail::GroupFinder<T>(features, constants.layer[l].scale, order, scratch, groups)
        .use_pivots(team);
  }
}

}  // namespace dstl::DSTL_ISA
