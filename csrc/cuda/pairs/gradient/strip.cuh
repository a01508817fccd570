// A warp's part of the sums of sums.cuh: 16 rows, and a strip of their features. It stays in
// registers while patches of slopes arrive, from a panel or straight from the fused pass.
#pragma once

#include "cuda/pairs/epilogue.cuh"

namespace dstl::cuda {

// Beside a strip of 128 features the registers have no room for S. The narrower FMA strips do have
// it, and run where shared memory is scarce.
template <class F, bool ParksSlopes = F::kUsesTensorCores>
struct GradientMemory : StripMemory<F> {};
template <class F>
struct GradientMemory<F, true> : StripMemory<F> {
  ParkedFragment<float> slopes;
};

template <class F, class Product = StripProduct<F>>
class GradientStrip {
  using T = typename F::Scalar;
  static_assert(MAX_GROUPS == kStep, "the sums by group are one fragment");

 public:
  DSTL_DEVICE GradientStrip(const Call<T>& call, const Packed<F>& packed, int l, int split, int row,
                            int feature, GradientMemory<F>& memory)
      : call_(call),
        layer_(packed.layer[l]),
        memory_(memory),
        l_(l),
        split_(split),
        row_(row),
        feature_(feature) {
    keep_slopes({});
  }

  // `residuals` holds the strip's features of the 32 rows from `partner` on, in shared memory.
  DSTL_DEVICE void add(Pairs<T, 16> slopes, int partner, const Matrix<F>& residuals) {
    if (__ballot_sync(~0u, slopes.close)) move_close_pairs(slopes, partner);
    // One strip of each row also keeps the sums that belong to no feature.
    const RowFacts<T>* const facts = layer_.facts + partner;
    if (!F::kHasFullPrecision && feature_ == 0)
      each_entry(slopes.value, [&](int e, int, int j) {
        terms_ += slopes.value[e] * slopes.value[e] * greater<T>(facts[j].norm, 0);
      });
    const auto operand = F::Fine::as_operand(slopes.value, scratch());
    if (feature_ == 0) add_slopes(operand, facts, partner % kSlopesRun == 0);
    product_.add(operand, residuals, columns());
  }

  DSTL_DEVICE void flush() const {
    const GradientSums<T>& sums = layer_.gradient;
    const T unit = call_.groups[l_].operand_unit;
    __syncwarp();  // other lanes may have added close pairs to these entries
    DSTL_UNROLL
    for (int f = 0; f < Product::kFragments; ++f) {
      if (f * kStep >= columns()) break;
      each_entry(product_.total[f], [&](int e, int r, int c) {
        if (e % 2) return;
        auto& to = reinterpret_cast<Pack<T, 2>&>(
            (sums.products_of(split_, row_ + r) + feature_)[f * kStep + c]);
        to = {to[0] + product_.total[f][e] * unit, to[1] + product_.total[f][e + 1] * unit};
      });
    }
    if (feature_ > 0) return;
    flush_slopes(kept_slopes());
    if constexpr (!F::kHasFullPrecision) {
      const T terms = warp_sum(terms_);
      if (lane() == 0) sums.terms_of(split_, row_) += terms;
    }
  }

 private:
  // The partners over which S is summed before float64 takes over.
  static constexpr int kSlopesRun = 4 * kPatchColumns;

  DSTL_DEVICE int columns() const { return layer_.residuals.columns - feature_; }

  DSTL_DEVICE PatchScratch<T>& scratch() const { return memory_.scratch[warp()]; }

  // S since it was last flushed.
  DSTL_DEVICE Fragment<T> kept_slopes() const {
    if constexpr (F::kUsesTensorCores)
      return memory_.slopes.load();
    else
      return slopes_;
  }
  DSTL_DEVICE void keep_slopes(const Fragment<T>& sums) {
    if constexpr (F::kUsesTensorCores)
      memory_.slopes.store(sums.item);
    else
      slopes_ = sums;
  }

  // S is a product too, with a matrix that has a 1 in the column of each partner's group.
  template <class Operand>
  DSTL_DEVICE void add_slopes(const Operand& slopes, const RowFacts<T>* partners, bool starts_run) {
    Fragment<T> sums = kept_slopes();
    if (starts_run) {
      flush_slopes(sums);
      sums = {};
    }
    add_patch_product<typename F::Fine, true>(sums, slopes, [&](int step) {
      return F::Coarse::template gather<kRight>([own = partners + step * kStep](int group, int j) {
        return F::Coarse::pair_of(own[j].group == group, own[j + 1].group == group);
      });
    });
    keep_slopes(sums);
  }

  DSTL_DEVICE void flush_slopes(const Fragment<T>& sums) const {
    double* const totals = layer_.gradient.slopes_of(split_, row_);
    each_entry(sums, [&](int e, int r, int group) { totals[r * MAX_GROUPS + group] += sums[e]; });
  }

  // Takes the close pairs out of the patch, and adds them from the differences of the caller's
  // rows. The warp goes through them together, with its lanes across the features.
  DSTL_DEVICE void move_close_pairs(Pairs<T, 16>& slopes, int partner) const {
    Patch<T> moved;
    each_entry(moved, [&](int e, int, int) {
      const bool is_close = slopes.close >> e & 1;
      moved[e] = is_close ? slopes.value[e] : 0;
      slopes.value[e] = is_close ? 0 : slopes.value[e];
    });
    scratch().fill(moved);
    const int end = lesser(feature_ + kStripColumns<F>, int(call_.batch.layer[l_].width));
    const T scale = call_.constants->layer[l_].scale;
    with_dtype<T>(call_.batch.layer[l_].dtype, [&](auto* type) {
      DSTL_NO_UNROLL
      for (int r = 0; r < kPatchRows; ++r) {
        const unsigned close = __ballot_sync(~0u, scratch().entry[r][lane()] != 0);
        DSTL_NO_UNROLL
        for (int k = feature_ + lane(); close != 0 && k < end; k += kWarp) {
          const T own = widen(call_.row(type, l_, row_ + r)[k]);
          T sum = 0;
          DSTL_NO_UNROLL
          for (unsigned left = close; left != 0; left &= left - 1) {
            const int c = __ffs(left) - 1;
            sum +=
                (widen(call_.row(type, l_, partner + c)[k]) - own) * scale * scratch().entry[r][c];
          }
          layer_.gradient.products_of(split_, row_ + r)[k] += sum;
        }
      }
    });
  }

  const Call<T>& call_;
  const typename Packed<F>::Layer& layer_;
  GradientMemory<F>& memory_;
  const int l_, split_, row_, feature_;

  Product product_;
  Fragment<T> slopes_;  // unless they are parked
  T terms_ = 0;
};

}  // namespace dstl::cuda
