// The tensor-core kernel's work on rows: from global memory through phi into operands, and from
// sums through the normaliser or phi's derivative back to global memory. Each thread keeps to its
// own pieces, so these steps need no barrier between them.
#pragma once

#include "cuda/roles.cuh"
#include "cuda/shared_tiles.cuh"

namespace linattn::cuda {

// This thread's pieces of one head of a tensor in global memory.
template <DType kDType, class S>
class GlobalPieces {
 public:
  using Piece = Halves<kDType>;
  using Tokens = Chunk<S::kChunk>;

  LINATTN_DEVICE GlobalPieces(const Rows& rows, const Task& task, int width)
      : rows_(rows),
        in_width_(S::piece_column() < width),
        column_(rows.at(task.batch, task.head) +
                (in_width_ ? S::piece_column() * size_of(kDType) : 0)) {}

  LINATTN_DEVICE bool has(const Tokens& chunk, int tile) const {
    return in_width_ && S::piece_row(tile) < chunk.size();
  }

  // Starts the copy of a chunk. What lies beyond its tokens or the head's width becomes zero.
  LINATTN_DEVICE void fetch(const Tokens& chunk, HalfChunk<kDType, S>& to) const {
#pragma unroll
    for (int tile = 0; tile < S::kTokenTiles; ++tile) {
      const bool present = has(chunk, tile);
      const std::byte* from = address(chunk, tile);
      ptx::copy_async(&to.piece(tile), present ? from : column_, present);
    }
  }

  LINATTN_DEVICE Piece load(const Tokens& chunk, int tile) const {
    const auto* from = reinterpret_cast<const Piece*>(address(chunk, tile));
    return has(chunk, tile) ? *from : Piece{};
  }

  LINATTN_DEVICE void store(const Tokens& chunk, int tile, const Piece& piece) const {
    auto* to = reinterpret_cast<Piece*>(address(chunk, tile));
    if (has(chunk, tile)) *to = piece;
  }

 private:
  LINATTN_DEVICE std::byte* address(const Tokens& chunk, int tile) const {
    return column_ + chunk.token(S::piece_row(0)) * rows_.row_stride +
           tile * kTile * chunk.direction * rows_.row_stride;
  }

  const Rows& rows_;
  const bool in_width_;
  std::byte* const column_;
};

// phi of one piece. For "l2norm" the whole warp must call these.
template <class S>
struct PieceFeatures {
  Floats y;
  float factor;

  template <DType kDType>
  LINATTN_DEVICE static PieceFeatures of(FeatureMap map, const Halves<kDType>& x) {
    const auto through = [&](FeatureMap known, float factor) {
      return PieceFeatures{Floats::of([&](int e) { return feature<true>(known, x[e], factor); }),
                           factor};
    };
    if (map == FeatureMap::kElu) return through(FeatureMap::kElu, 1);
    if (map == FeatureMap::kRelu) return through(FeatureMap::kRelu, 1);
    return through(FeatureMap::kIdentity,
                   map == FeatureMap::kL2Norm ? l2_factor(S::sum_row(dot(x, x))) : 1);
  }

  // The gradient of x, given that of y.
  LINATTN_DEVICE Floats backward(FeatureMap map, const Floats& grad) const {
    const auto through = [&](FeatureMap known, float along) {
      return Floats::of([&](int e) { return input_grad(known, y[e], grad[e], factor, along); });
    };
    if (map == FeatureMap::kElu) return through(FeatureMap::kElu, 0);
    if (map == FeatureMap::kRelu) return through(FeatureMap::kRelu, 0);
    return map == FeatureMap::kIdentity ? grad
                                        : through(FeatureMap::kL2Norm, S::sum_row(dot(y, grad)));
  }
};

// This thread's columns of a padded vector in shared memory.
template <class S>
LINATTN_DEVICE Floats piece_of(const float* vector) {
  return *reinterpret_cast<const Floats*>(vector + S::piece_column());
}

// Turns fetched rows into an operand, in place: phi or the centre (if any), and then the masks.
template <Input kInput, DType kDType, class S>
LINATTN_DEVICE void prepare_operand(const Problem& problem, const Chunk<S::kChunk>& chunk,
                                    const Token<float>* tokens, const float* centre,
                                    HalfChunk<kDType, S>& operand) {
  using Piece = Halves<kDType>;
  if (kInput == Input::kGradOut) return;
  const bool changes =
      has_features(kInput) ? problem.feature_map != FeatureMap::kIdentity : centre != nullptr;
  const bool masks = is_masked(kInput) && problem.mask.data != nullptr;
  if (!changes && !masks) return;
#pragma unroll
  for (int tile = 0; tile < S::kTokenTiles; ++tile) {
    Piece piece = operand.piece(tile);
    if (has_features(kInput)) {
      piece = Piece::from(PieceFeatures<S>::of(problem.feature_map, piece).y);
    } else if (changes) {
      const Floats mean = piece_of<S>(centre);
      piece = Piece::from(Floats::of([&](int e) { return piece[e] - mean[e]; }));
    }
    const int row = S::piece_row(tile);
    const bool ignored = is_masked(kInput) && tokens[row].ignored;
    const bool live =
        row < chunk.size() && S::piece_column() < width_of(problem, kInput) && !ignored;
    operand.piece(tile) = live ? piece : Piece{};  // phi(0) need not be 0
  }
}

}  // namespace linattn::cuda
