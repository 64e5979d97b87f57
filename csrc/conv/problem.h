// One call of the short convolution as the kernels see it.
//
// Each channel is on its own. Let e be a sequence's inputs: the W - 1 of its initial state, then
// its n tokens that are not ignored. For token i from 0 on,
//
//   y_i = act(p_i)     p_i = bias + sum_j weight_j e_{i+j}     final state_j = e_{n+j}
//
// and with dp_i = dy_i act'(p_i),
//
//   de_m = sum_j weight_j dp_{m-j} + d(final state)_{m-n}      dweight_j = sum_i dp_i e_{i+j}
//
// Both passes slide a window of W inputs forward in time. An input gathers its gradient for as long
// as it is in the window, and that is stored when it leaves.
#pragma once

#include "base/planes.h"
#include "base/pool.h"
#include "base/sequences.h"
#include "base/silu.h"

namespace linattn::conv {

inline constexpr int kMaxTaps = 8;  // the adapter runs a wider convolution in parts

inline constexpr int kStepTaps = 4;  // of the steps that models make

// A state, or the one row of the weight or the bias, with a plane for each tap. Beside float32
// arithmetic it may have any dtype but float64.
using Taps = Planes;

struct Gradients {
  Rows out;
  Taps final;

  Rows x;
  Taps initial;
  // [segments, 1, W + 1, C] in the state dtype: each segment's share of the weight's gradient, then
  // of the bias's. The caller sums them.
  Rows shares;
};

struct Problem {
  DType dtype = DType::kFloat32;
  bool silu = false;
  int taps = 1;  // W
  int channels = 0;
  std::int64_t batch = 0;
  Sequences sequences;

  Rows x;  // [B, 1, T, C], as are the output and their gradients
  Rows out;
  Taps weight;
  Taps bias;
  Mask mask;
  Taps initial;  // absent is zeros
  Taps final;    // in a step, the same as `initial`
  // A step's state may have W inputs, of which no tap reads the first.
  bool keeps_oldest = false;
  Pool pool;

  bool backward = false;
  Gradients grad;

  LINATTN_INLINE bool is_in_place() const { return final && final.data == initial.data; }

  // The planes of a state: those before the window's inputs, and all of them.
  LINATTN_INLINE int unread_inputs() const { return keeps_oldest ? 1 : 0; }
  LINATTN_INLINE int kept_inputs() const { return unread_inputs() + taps - 1; }

  // Whether this is a step as models make it, for which each back end has a kernel: of kStepTaps
  // taps, with a weight and a state that are contiguous along channels and taps.
  bool is_interleaved_step() const {
    const auto is_interleaved = [](const Taps& tensor, int planes) {
      const std::int64_t size = size_of(tensor.dtype);
      return tensor.plane_stride == size && tensor.channel_stride == planes * size;
    };
    return is_in_place() && taps == kStepTaps && is_interleaved(weight, taps) &&
           is_interleaved(final, kept_inputs());
  }

  // The result that has a row for each token.
  LINATTN_INLINE const Rows& token_result() const { return backward ? grad.x : out; }
};

}  // namespace linattn::conv
