// A step of a few tokens, as models make it: with four taps, and a contiguous weight and state.
// Such a step waits on memory more than it moves any, so a thread starts all its loads before it
// uses one.
#pragma once

#include "cuda/conv/channels.cuh"

namespace linattn::cuda::conv {

inline constexpr int kStepThreads = 128;
inline constexpr int kStepChannels = 4;  // of a thread
inline constexpr int kMostSteps = 8;     // tokens

// The unit of a load or store.
struct alignas(8) WordPair {
  std::uint32_t words[2];
};

// kCount adjacent elements as they lie in memory, in any dtype but float64. Absent ones are 0.
template <int kCount>
class Elements {
 public:
  LINATTN_DEVICE Elements(DType dtype, const std::byte* from) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      if (from != nullptr && (i < kCount / 4 || dtype == DType::kFloat32))
        pairs_[i] = reinterpret_cast<const WordPair*>(from)[i];
    }
  }

  LINATTN_DEVICE void widen(DType dtype, float (&to)[kCount]) const {
    if (dtype == DType::kBFloat16) return widen_as<DType::kBFloat16>(to);
    dtype == DType::kFloat16 ? widen_as<DType::kFloat16>(to) : widen_as<DType::kFloat32>(to);
  }

  LINATTN_DEVICE static void store(const float (&from)[kCount], DType dtype, std::byte* to) {
    if (dtype == DType::kBFloat16) return store_as<DType::kBFloat16>(from, to);
    dtype == DType::kFloat16 ? store_as<DType::kFloat16>(from, to)
                             : store_as<DType::kFloat32>(from, to);
  }

 private:
  template <DType kDType>
  LINATTN_DEVICE void widen_as(float (&to)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      to[i] = kDType == DType::kFloat32 ? __uint_as_float(pairs_[i / 2].words[i % 2])
                                        : unpack<kDType>(pairs_[i / 4].words[i / 2 % 2], i % 2);
    }
  }

  template <DType kDType>
  LINATTN_DEVICE static void store_as(const float (&from)[kCount], std::byte* to) {
    const auto word = [&](int w) {
      if constexpr (kDType == DType::kFloat32) {
        return __float_as_uint(from[w]);
      } else {
        return pack<kDType>(from[2 * w], from[2 * w + 1]);
      }
    };
#pragma unroll
    for (int i = 0; i < kCount * size_of(kDType) / 8; ++i)
      reinterpret_cast<WordPair*>(to)[i] = {{word(2 * i), word(2 * i + 1)}};
  }

  WordPair pairs_[kCount / 2] = {};
};

// Adds the weighted inputs to y, and moves x into each channel's kKept inputs. It sums in
// the order of Forward, so a step has the bits of a whole call.
template <int kKept>
LINATTN_DEVICE void take_token(const float (&weights)[kStepChannels * kStepTaps],
                               const float (&x)[kStepChannels],
                               float (&inputs)[kStepChannels * kKept], float (&y)[kStepChannels]) {
#pragma unroll
  for (int c = 0; c < kStepChannels; ++c) {
    const int end = (c + 1) * kKept;
#pragma unroll
    for (int j = 0; j + 1 < kStepTaps; ++j)
      y[c] += weights[c * kStepTaps + j] * inputs[end - (kStepTaps - 1) + j];
    y[c] += weights[c * kStepTaps + kStepTaps - 1] * x[c];
#pragma unroll
    for (int j = end - kKept; j + 1 < end; ++j) inputs[j] = inputs[j + 1];
    inputs[end - 1] = x[c];
  }
}

// A block has some channels of one sequence, whose state has kKept inputs for each.
template <int kKept>
__global__ void __launch_bounds__(kStepThreads, 6)
    step_kernel(const __grid_constant__ Problem problem, unsigned blocks_per_sequence) {
  using Token = Elements<kStepChannels>;
  using State = Elements<kStepChannels * kKept>;
  const unsigned n = blockIdx.x / blocks_per_sequence;
  const std::int64_t first =
      (blockIdx.x % blocks_per_sequence * kStepThreads + thread_index()) * kStepChannels;
  if (first >= problem.channels) return;
  const DType dtype = problem.dtype;
  const DType stored = problem.final.dtype;
  const auto token_of = [&](const Rows& rows, int t) {
    return rows.data + n * rows.batch_stride + t * rows.row_stride + first * size_of(dtype);
  };
  const auto state_of = [&](std::int64_t row) { return problem.final.at(row, first, 0); };

  Token next(dtype, token_of(problem.x, 0));
  const Token given_bias(problem.bias.dtype, problem.bias ? problem.bias.at(0, first, 0) : nullptr);
  const Elements<kStepChannels * kStepTaps> given_weights(problem.weight.dtype,
                                                          problem.weight.at(0, first, 0));
  const auto length = static_cast<int>(problem.sequences.length);
  const PoolRows rows = problem.pool.rows_of(n, length);
  const State state(stored, rows.read == kNoRow ? nullptr : state_of(rows.read));

  float bias[kStepChannels], weights[kStepChannels * kStepTaps], inputs[kStepChannels * kKept];
  given_bias.widen(problem.bias.dtype, bias);
  given_weights.widen(problem.weight.dtype, weights);
  state.widen(stored, inputs);
#pragma unroll 1
  for (int t = 0;; ++t) {
    if (rows.snapshot != kNoRow && t == rows.snapshot_at)
      State::store(inputs, stored, state_of(rows.snapshot));
    if (t == length) break;
    float x[kStepChannels], y[kStepChannels] = {};
    next.widen(dtype, x);
    if (t + 1 < length) next = Token(dtype, token_of(problem.x, t + 1));
    if (t < rows.tokens && !problem.mask.ignores(n, t)) {
      unrolled<kStepChannels>([&](int c) { y[c] = bias[c]; });
      take_token<kKept>(weights, x, inputs, y);
      if (problem.silu) unrolled<kStepChannels>([&](int c) { y[c] *= fast_sigmoid(y[c]); });
    }
    if (problem.pool.needs_outputs()) Token::store(y, dtype, token_of(problem.out, t));
  }
  if (rows.written != kNoRow) State::store(inputs, stored, state_of(rows.written));
}

}  // namespace linattn::cuda::conv
