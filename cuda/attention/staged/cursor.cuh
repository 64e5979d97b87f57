// A warp's 16 channels of the values, the output or a gradient of them, as a sweep moves through
// the chunks of its slab.
#pragma once

#include "cuda/attention/staged/record.cuh"

namespace linattn::cuda::attention::staged {

template <class V, Sweep kSweep>
class Cursor {
  static constexpr int kStep = kSweep == Sweep::kForward ? V::kChunk : -V::kChunk;
  using Tiles = typename V::Half[V::kTiles];

 public:
  // `tensor` is at the token `first`, where the first of `chunks` begins. Only `tokens` exist.
  LINATTN_DEVICE Cursor(const typename V::Tensor& tensor, std::int64_t first, int chunks,
                        Range tokens)
      : tensor_(tensor) {
    const auto within = [&](std::int64_t token) {
      return static_cast<int>(clamped<std::int64_t>(token - first, 0, chunks * V::kChunk));
    };
    const int start = kSweep == Sweep::kForward ? 0 : (chunks - 1) * V::kChunk;
    tensor_.advance(start);
    position_ = start - within(tokens.begin);
    size_ = within(tokens.end) - within(tokens.begin);
  }

  // Both move on to the next chunk.
  LINATTN_DEVICE void load(Tiles& to) {
    tensor_.load(live(), to);
    advance();
  }
  LINATTN_DEVICE void store(const Tiles& from) {
    tensor_.store(live(), from);
    advance();
  }

 private:
  LINATTN_DEVICE LiveRows live() const {
    return LiveRows::first(position_ < 0 ? 0 : clamped(size_ - position_, 0, V::kChunk));
  }

  LINATTN_DEVICE void advance() {
    tensor_.advance(kStep);
    position_ += kStep;
  }

  typename V::Tensor tensor_;
  int position_;  // among the tokens that exist
  int size_;
};

}  // namespace linattn::cuda::attention::staged
