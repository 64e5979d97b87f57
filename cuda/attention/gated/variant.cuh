// A Format as the constants of a kernel.
#pragma once

#include "cuda/attention/gated/work.h"
#include "cuda/tiles/row_tiles.cuh"

namespace linattn::cuda::attention::gated {

template <DType kHalfType, Kind kRuleKind, Operands kOperands>
struct Variant {
  static constexpr Format kFormat{kHalfType, kRuleKind, kOperands};
  static constexpr DType kDType = kHalfType;
  static constexpr Kind kKind = kRuleKind;
  static constexpr bool kRaw = kFormat.is_raw();
  static constexpr bool kErases = kFormat.erases();
  static constexpr bool kTakesStateSpace = kRaw && !kErases;
  static constexpr bool kTakesRawGates = kKind == Kind::kDelta;
  static constexpr bool kRemainders = kFormat.has_remainders();
  static constexpr bool kSavesTriangles = kFormat.saves_triangles();
  static constexpr int kSpan = kFormat.span();
  static constexpr int kInputTerms = kFormat.input_terms();
  static constexpr int kValueTerms = kFormat.value_terms();
  static constexpr int kMatrixTerms = kFormat.matrix_terms();
  static constexpr int kSweepMatrixTerms = kFormat.sweep_matrix_terms();
  static constexpr int kWriteTerms = kFormat.write_terms();
  static constexpr int kStateTerms = kFormat.state_terms();
  static constexpr int kSavedValueTerms = kFormat.saved_value_terms();

  using Half = Halves<kDType>;
};

// A sweep's variant also fixes the padded K, and the tokens in a chunk.
template <class Base, int kPaddedKeyTiles, int kTokenTiles>
struct SweepVariant : Base {
  static constexpr int kKeyTiles = kPaddedKeyTiles;
  // Whether key_tiles() is kKeyTiles for every head that the instance takes.
  static constexpr bool kFitsExactly =
      kKeyTiles == 4 || (kKeyTiles == 8 && Base::kFormat.sweep_tiles(4) == 4);
  static constexpr int kTiles = kTokenTiles;
  static constexpr int kChunk = kTile * kTiles;
  static constexpr int kPairs = kTiles * (kTiles + 1) / 2;
  static_assert(Base::kSpan % kChunk == 0 && kChunk <= kWarp);

  using Tiles = Floats[kTiles];

  template <class Visit>
  LINATTN_DEVICE static void for_each_tile(Visit visit) {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) visit(i);
  }
};

// Rows::at() for what the kernels save, which no two heads share.
template <class T = std::byte>
LINATTN_DEVICE T* own_row(const Rows& rows, std::int64_t batch, int head, std::int64_t row) {
  return reinterpret_cast<T*>(rows.data + batch * rows.batch_stride + head * rows.head_stride +
                              row * rows.row_stride);
}

}  // namespace linattn::cuda::attention::gated
