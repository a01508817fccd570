// The second kernel of a panel, which multiplies its slopes G into the gradient. For row i of group
// g,
//
//     Σ_j G_ij (z_i − z_j) = r_i Σ_h S_ih + Σ_h S_ih (μ_g − μ_h) − Σ_j G_ij r_j,
//
// where S_ih sums G_ij over the rows j of group h. That holds for any set of partners, so a block
// finishes its panel's part by itself, and adds it straight to the caller's gradient.
#pragma once

#include "cuda/pairs/gradient/product.cuh"

namespace dstl::cuda {

template <class F, int Edge, class T>
DSTL_DEVICE void finish_gradient(const Call<T>& call, const Packed<F>& packed, int l, int first,
                                 int feature, typename PanelProduct<F, Edge>::Results& results,
                                 bool adds) {
  using Quads = TileQuads<Edge>;
  const auto& layer = packed.layer[l];
  const LayerConstants<T>& constants = call.constants->layer[l];
  const int k = feature + Quads::column(), groups = layer.groups->count;
  if (k >= call.batch.layer[l].width) return;
  // The polynomial's gradient has no term in the row itself, and CORAL's slopes sum to zero.
  const bool has_own_term = call.constants->has_mmd && constants.is_radial;
  const T operand_unit = layer.groups->operand_unit, scale = constants.scale,
          unit = constants.gradient_unit;
  const auto centre = [&](int group) {
    return quad_at(layer.centres + Index(group) * layer.residuals.columns, k);
  };

  struct Own {
    Quad<T> residual;
    int row;
  };
  each_loaded<4>(
      0, Quads::kPerThread, 1,
      [&](int q) {
        const int position = first + Quads::row(q);
        return Own{F::load_quad(layer.residuals, position, k), packed.row_at[position]};
      },
      [&](int q, const Own& own) {
        if (own.row < 0) return;
        const T* const sums = results.sums[Quads::row(q)];
        T sum = has_own_term ? sums[0] : 0;
        Quad<T> between_groups{};
        if (groups > 1) {
          const Quad<T> own_centre = centre(layer.group_at[first + Quads::row(q)]);
          sum = 0;
#pragma unroll 2
          for (int h = 0; h < groups; ++h) {
            sum += sums[h];
            between_groups += (own_centre - centre(h)) * scale * sums[h];
          }
        }
        const Quad<T> products = results.products.view().quad(Quads::row(q), Quads::column());
        const Quad<T> gradient =
            (between_groups += (own.residual * sum - products) * operand_unit) * unit;
        call.store_gradient(l, own.row, k, gradient, adds);
      });
}

template <int Edge>
DSTL_SHARED int strips_of(const FeaturePair& layer) {
  return int(ceil_div(layer.width, Edge));
}

// The grid's axes are the strips of all layers' features, the blocks of owners, and the splits of
// the partners. The rows before `written` already hold part of their gradient.
template <class F, int Edge, class T>
__global__ void __launch_bounds__(kThreads, TileProduct<F, Edge>::kResidentBlocks)
    pair_gradient(const __grid_constant__ Call<T> call, const __grid_constant__ Packed<F> packed,
                  const __grid_constant__ Panel<F, Edge> panel, const SplitK<T> split,
                  int written) {
  if (call.is_idle()) return;
  auto& memory = ptx::shared_memory<typename PanelProduct<F, Edge>::Memory>();
  int l = 0, strip = blockIdx.x;
  while (strip >= strips_of<Edge>(call.batch.layer[l]))
    strip -= strips_of<Edge>(call.batch.layer[l++]);
  const auto& layer = packed.layer[l];
  const int owner = blockIdx.y * Edge, first = panel.position_of(owner), feature = strip * Edge;
  const Span partners = panel.partners_of(owner).part(blockIdx.z, split.count, Edge);

  PanelProduct<F, Edge> product;
  product.add(memory, panel, l, first, partners, layer.residuals.from(partners.begin, feature),
              layer.groups->count > 1 ? layer.group_at : nullptr);
  if (!split.gather(blockIdx.y * gridDim.x + blockIdx.x, blockIdx.z, product.total)) return;
  product.park(memory.results);
  finish_gradient<F, Edge>(call, packed, l, first, feature, memory.results, first < written);
}

}  // namespace dstl::cuda
