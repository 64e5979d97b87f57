// The recurrences are written once, for a Column that each back end provides: one chunk of tokens
// on a vector of channels on the CPU, and on a thread's one channel on a GPU.
//
//   Scalar, Lanes, kChunk      a number, one for each of the column's channels, and the most tokens
//   each(step)                 step(i) for each token; each_reversed(step) from the last
//   has_one_token()            if so, as in a step, a shorter way may be taken
//   kept(i)                    false for a token that must leave the state alone
//   load({fields}, to...)      the chunk's numbers, or 0 for a token that is not kept
//   store(field, from)         likewise
//   get(tile, plane)           and set(tile, plane, lanes)
//   rate(plane), bias(), skip()
//   basis(which, plane)[i]     a Scalar, or 0 for a token that is not kept
//   add_basis_grad(which, plane, i, lanes), and end_basis_grads(plane) after a plane's last
//   problem(), and repeat<count>(step) for a loop that a GPU unrolls
//   exp(x, rate, to)           exp(x[i] rate) for each token
//   exp(x) for x < 80, decay(log) and reciprocal(x), which are static and take Lanes
//   rounded(dtype, x)          the nearest number of a half-precision dtype; static, for float32
//   binary_exponent(x)         floor(log2 x) for a normal x > 0; likewise
//
// Inside a chunk a decay is one rounded number. What passes to the next chunk is formed apart, from
// the chunk's own sum and one DecayFactor for all of its tokens, so those roundings never add up.
#pragma once

#include "base/gates.h"
#include "scan/plan.h"

// For templates that run on a Column, so never on the host of a GPU.
#ifdef __CUDACC__
#define LINATTN_COLUMN __device__ __forceinline__
#define LINATTN_SWEEP __device__ __forceinline__
#else
#define LINATTN_COLUMN LINATTN_INLINE
#define LINATTN_SWEEP  // too large to copy into each caller
#endif

namespace linattn::scan {

// The names that every recurrence uses.
template <class Column>
struct Algebra {
  using T = typename Column::Scalar;
  using Lanes = typename Column::Lanes;
  using Chunk = Lanes[Column::kChunk];
  using Decay = DecayFactor<Lanes>;

  LINATTN_COLUMN static Lanes all(T x) { return x - Lanes{}; }

  // These keep a NaN in x.
  LINATTN_COLUMN static Lanes at_least(Lanes x, T low) { return x < low ? all(low) : x; }
  LINATTN_COLUMN static Lanes at_most(Lanes x, T high) { return x > high ? all(high) : x; }

  LINATTN_COLUMN static Lanes absolute(Lanes x) { return x < 0 ? -x : x; }

  // exp(-|x|), for the two functions below.
  LINATTN_COLUMN static void tails_of(const Column& column, const Chunk& x, Chunk& tails) {
    column.each([&](int i) LINATTN_LAMBDA { tails[i] = absolute(x[i]); });
    column.exp(tails, all(-1), tails);
  }

  LINATTN_COLUMN static Lanes sigmoid(Lanes x, Lanes tail) {
    return (x < 0 ? tail : all(1)) * Column::reciprocal(1 + tail);
  }

  LINATTN_COLUMN static Lanes softplus(Lanes x, Lanes tail) {
    return softplus_from<T>(x, tail * Column::reciprocal(2 + tail));
  }

  LINATTN_COLUMN static void add(const Column& column, Tile<T> tile, int plane, Lanes x) {
    column.set(tile, plane, column.get(tile, plane) + x);
  }
};

// What the recurrences share whose state is h itself, and whose output is linear in it.
template <class Column>
struct Linear : Algebra<Column> {
  using Base = Algebra<Column>;
  using typename Base::Lanes, typename Base::T;

  static constexpr bool kConvertsStates = false;  // from the carried planes to the caller's
  static constexpr bool kGradientNeedsStates = false;
  static constexpr int kCellPlanes = 1;
  static constexpr int kGradientCellPlanes = 1;

  LINATTN_COLUMN static T empty_state(int /*plane*/) { return 0; }
  LINATTN_COLUMN static T empty_gradient(int /*plane*/) { return 0; }

  // Takes h, or its gradient, across a segment that decays it by exp(log) and adds `summary`.
  LINATTN_COLUMN static void join(Lanes (&h)[1], const Lanes (&summary)[1], Lanes elapsed,
                                  Lanes rate) {
    const auto half = Column::decay(half_log_decay<T>(elapsed * rate));
    h[0] = half(half(h[0], Lanes{}), summary[0]);
  }
};

}  // namespace linattn::scan
