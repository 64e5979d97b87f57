// One call of a diagonal scan as the kernels see it.
//
// Each channel has a few planes of state, and each plane follows h <- exp(log decay) h + input on
// its own. A recurrence (recurrences/) forms the log decay, the input and the output on the fly.
//
//               kX   kGate   kZ   rate   bias      skip   planes
//   gated       x    g                                    1
//   selective   x    dt      z    A      dt_bias   D      S
//   RWKV-4      v    k            w      u                3
#pragma once

#include "base/planes.h"
#include "base/pool.h"
#include "base/sequences.h"
#include "base/step_size.h"

namespace linattn::scan {

// A CUDA block keeps its state in shared memory. The adapter runs a larger state in parts.
inline constexpr int kMaxPlanes = 128;

enum class Kind : std::uint8_t { kGated, kSelective, kRwkv4 };

// The tensors with a number for each token and channel.
enum Field : std::uint8_t { kX, kGate, kZ, kGradOut, kOut, kGradX, kGradGate, kGradZ, kFields };

// Mamba's B and C, which write and read the planes. The channels of a group share them.
enum Basis : std::uint8_t { kB, kC, kBases };

// The planes of Gradients::weight_shares. From kRatePlanes on, the rate has one for each cell.
enum WeightPlane : std::uint8_t { kBiasPlane, kSkipPlane, kRatePlanes };

// [B, groups, T, columns]. Beside float32 states it may have any dtype but float64.
struct Tokens {
  Rows rows;
  DType dtype = DType::kFloat32;

  LINATTN_INLINE explicit operator bool() const { return rows.data != nullptr; }

  LINATTN_INLINE std::byte* at(std::int64_t batch, std::int64_t token, int group = 0) const {
    return rows.data + batch * rows.batch_stride + group * rows.head_stride +
           token * rows.row_stride;
  }
};

// No two tasks add to the same memory. Each stores its share, in the state dtype, and the caller
// sums them. Plan has the sizes.
struct Gradients {
  Planes final;
  Planes initial;
  std::byte* weight_shares = nullptr;  // [walks, weight planes, bands, width]
  std::byte* basis_shares = nullptr;   // [B, bands, kBases, S, T]
};

struct Problem {
  Kind kind = Kind::kGated;
  DType dtype = DType::kFloat32;  // of the rate and all arithmetic
  int channels = 0;
  int groups = 1;
  int planes = 1;
  std::int64_t batch = 0;
  Sequences sequences;
  Mask mask;
  Pool pool;
  bool is_invariant = false;  // of a forward call; see linattn/invariance.h

  Tokens tokens[kFields];
  Tokens bases[kBases];
  Planes rate, bias, skip;  // absent is zeros
  StepSize step_size;
  Planes initial;  // absent is the empty state; a step's may be in half precision
  Planes final;    // in a step, the same as `initial`; in a backward call, what the forward gave

  bool backward = false;
  Gradients grad;
  std::byte* workspace = nullptr;  // Plan::workspace_bytes, aligned for any vector

  LINATTN_INLINE bool is_in_place() const { return final && final.data == initial.data; }
  LINATTN_INLINE bool has_bases() const { return kind == Kind::kSelective; }

  // The parts of a channel's state that do not depend on each other.
  LINATTN_INLINE int cells() const { return has_bases() ? planes : 1; }

  LINATTN_INLINE int weight_planes() const {
    return kind == Kind::kGated ? 0 : kRatePlanes + cells();
  }

  // The planes of a state between two chunks. RWKV-4 adds one to the caller's; see its file.
  LINATTN_INLINE int carried_planes() const { return kind == Kind::kRwkv4 ? 4 : planes; }

  // What a task holds along the tokens: a carried state and then the time that has elapsed, or a
  // gradient, for which RWKV-4 needs more.
  LINATTN_INLINE int running_planes() const { return kind == Kind::kRwkv4 ? 9 : planes + 1; }
};

}  // namespace linattn::scan
