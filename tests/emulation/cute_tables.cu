// Prints CuTe's own statement of the fragments' layouts: for each, a name and then the index that
// it gives to each value of each lane.
#include <cstdio>
#include <cute/tensor.hpp>

template <class Layout>
void print_table(const char* name) {
  std::printf("%s", name);
  for (int lane = 0; lane < cute::size<0>(Layout{}); ++lane)
    for (int value = 0; value < cute::size<1>(Layout{}); ++value)
      std::printf(" %d", int(Layout{}(lane, value)));
  std::printf("\n");
}

int main() {
  using Mma = cute::MMA_Traits<cute::SM80_16x8x16_F32F16F16F32_TN>;
  using Plain = cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>;
  using Transposed = cute::Copy_Traits<cute::SM75_U16x8_LDSM_T>;
  print_table<Mma::ALayout>("a");
  print_table<Mma::BLayout>("b");
  print_table<Mma::CLayout>("c");
  print_table<Plain::SrcLayout>("plain_source");
  print_table<Plain::DstLayout>("plain_target");
  print_table<Transposed::SrcLayout>("transposed_source");
  print_table<Transposed::DstLayout>("transposed_target");
}
