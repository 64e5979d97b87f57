// One call as the kernels see it: pointers, strides and options that have already been checked.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portability.h"

namespace linattn {

inline constexpr int kMaxDim = 1024;  // of K and of V
inline constexpr double kL2NormEps = 1e-6;

enum class DType : std::uint8_t { kFloat32, kFloat64, kBFloat16, kFloat16 };
enum class FeatureMap : std::uint8_t { kElu, kRelu, kIdentity, kL2Norm };

LINATTN_INLINE constexpr int size_of(DType dtype) {
  if (dtype == DType::kFloat64) return 8;
  return dtype == DType::kFloat32 ? 4 : 2;
}

// The type of states and of all arithmetic.
LINATTN_INLINE constexpr DType state_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

// A [batch, head, row, column] tensor whose columns are adjacent. Strides are in bytes.
// It is indexed by output head: `sharing` neighbouring output heads see the same head of it.
struct Rows {
  std::byte* data = nullptr;
  std::int64_t batch_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t row_stride = 0;
  int sharing = 1;

  LINATTN_INLINE explicit operator bool() const { return data != nullptr; }

  template <class T = std::byte>
  LINATTN_INLINE T* at(std::int64_t batch, int head, std::int64_t row = 0) const {
    return reinterpret_cast<T*>(data + batch * batch_stride + head / sharing * head_stride +
                                row * row_stride);
  }

  // Whether `head` is the one that acts for all that share its data.
  LINATTN_INLINE bool owned_by(int head) const { return data != nullptr && head % sharing == 0; }
};

// kv is [N, H, K, V] and z is [N, H, 1, K], in the state dtype. Either may be absent.
struct StateRows {
  Rows kv;
  Rows z;
};

// The key padding mask, [B, T].
struct Mask {
  const bool* data = nullptr;
  std::int64_t batch_stride = 0;
  std::int64_t token_stride = 0;

  LINATTN_INLINE bool ignores(std::int64_t batch, std::int64_t token) const {
    return data != nullptr && data[batch * batch_stride + token * token_stride];
  }
};

// log_decay or beta: [B, H, T, width], in the tokens' dtype or the state's.
struct Gates {
  Rows rows;
  DType dtype = DType::kFloat32;
  int width = 0;  // 1, or K for a decay per channel; 0 if there are none

  LINATTN_INLINE explicit operator bool() const { return width != 0; }
};

// cu_seqlens, [N + 1]. Those on a GPU have not been checked.
struct Offsets {
  const void* data = nullptr;
  std::int64_t stride = 0;
  bool is_64_bit = false;

  LINATTN_INLINE explicit operator bool() const { return data != nullptr; }

  LINATTN_INLINE std::int64_t operator[](std::int64_t i) const {
    return is_64_bit ? static_cast<const std::int64_t*>(data)[i * stride]
                     : static_cast<const std::int32_t*>(data)[i * stride];
  }
};

// What the backward pass adds to a Problem. Results have one head per output head; the caller sums
// those that share an input.
struct Gradients {
  Rows out;
  StateRows final;

  Rows query;
  Rows key;
  Rows value;
  StateRows initial;

  // A dense [B, heads, Tq, 2] in the state dtype, when normalising. The query pass leaves each
  // token's TokenWeights here for the key pass.
  Rows weights;

  // These and the rest are in the state dtype.
  Rows log_decay;  // absent if it is not wanted
  Rows beta;       // dense along the tokens

  // What the delta rule's passes leave for each other.
  Rows residuals;    // v - S^T phi(k), which beta turns into the value that is written
  Rows exact_value;  // `value` before rounding; may be the same memory
  Rows partial_key;  // what reaches phi(k) through its write; may be the memory of `key`
};

// With out = numerator * weight, the gradient that reaches the numerator is `weight` * d(out), and
// the one that reaches phi(q) . z is `denominator_grad`.
template <class T>
struct TokenWeights {
  T weight;
  T denominator_grad;
};

struct Problem {
  DType dtype = DType::kFloat32;
  FeatureMap feature_map = FeatureMap::kElu;
  bool causal = true;
  bool normalize = true;
  double scale = 1;
  double eps = 0;

  std::int64_t batch = 0;
  std::int64_t sequences = 0;  // the batch, or the number of packed sequences
  std::int64_t query_length = 0;
  std::int64_t key_length = 0;
  int heads = 0;  // of the output
  int key_dim = 0;
  int value_dim = 0;

  Rows query;
  Rows key;
  Rows value;
  Rows out;
  Mask mask;
  Offsets offsets;
  Gates log_decay;
  Gates beta;
  StateRows initial;
  StateRows final;  // a decode step updates this one in place

  // [N, heads, 1, V] in the state dtype: a mean of each sequence's values, which the forward pass
  // writes and the backward pass subtracts from them. See docs/numerics.md.
  Rows centre;

  bool backward = false;
  Gradients grad;

  // Kernels treat the delta rule without decay as one with a decay of 1.
  LINATTN_INLINE bool gated() const { return log_decay || beta; }

  // The factor that turns phi(q)^T S into the output, given phi(q) . z as a T or a vector.
  template <class T, class Lanes>
  LINATTN_INLINE Lanes output_weight(Lanes query_dot_z) const {
    const Lanes denominator = T(scale) * query_dot_z + T(eps);
    return denominator == 0 ? Lanes{} : T(scale) / denominator;
  }

  // A normalised token's weights. `query_dot_u` is phi(q)^T S d(out), with S built from centred
  // values, and `grad_dot_centre` is d(out) . centre.
  template <class T>
  LINATTN_INLINE TokenWeights<T> token_weights(T query_dot_z, T query_dot_u,
                                               T grad_dot_centre) const {
    const T weight = output_weight<T>(query_dot_z);
    if (weight == 0) return {0, 0};
    const T delta = weight * (query_dot_u - T(eps) / T(scale) * grad_dot_centre);
    return {weight, -weight * delta};
  }
};

}  // namespace linattn
