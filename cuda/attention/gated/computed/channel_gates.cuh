// The log decays of a decay per channel, a tile of channels at a time.
#pragma once

#include "cuda/attention/gated/variant.cuh"

namespace linattn::cuda::attention::gated {

// kTiles tiles of tokens, from `first_row` on. The gates are in the tokens' dtype or in float32.
template <DType kDType, int kTiles>
class ChannelGates {
 public:
  LINATTN_DEVICE ChannelGates(const Gates& gates, std::byte* first_row, LiveRows live)
      : gates_(gates), first_row_(first_row), live_(live) {}

  LINATTN_DEVICE void load(int channels, Floats (&logs)[kTiles]) const {
    if (gates_.dtype == DType::kFloat32) return load<DType::kFloat32>(channels, logs);
    Halves<kDType> halves[kTiles];
    load<kDType>(channels, halves);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) logs[i] = times(halves[i]);
  }

 private:
  template <DType kStored, class Tensor = RowTiles<kStored, kTiles>>
  LINATTN_DEVICE void load(int channels, typename Tensor::Tile (&to)[kTiles]) const {
    const Tensor tensor(gates_.rows, first_row_, gates_.width,
                        Tensor::are_aligned(gates_.rows, gates_.width));
    tensor[channels].load(live_, to);
  }

  const Gates& gates_;
  std::byte* first_row_;
  LiveRows live_;
};

}  // namespace linattn::cuda::attention::gated
