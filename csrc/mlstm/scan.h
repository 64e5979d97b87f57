// Runs a recurrence on one number along a sequence, with a team of threads: a CUDA block, or one
// thread of the CPU. Each back end provides a Team:
//
//   Scalar, scratch()        the type of all arithmetic, and the team's own Scratch
//   each(count, step)        step(i) for each i below count, in any order; then the team meets
//   load(tensor, b, t, h)    and store(tensor, b, t, h, x), on Planes of any dtype
//   exp(x)
//
// Each token has a Map, which takes the number before it to the number after it. The maps are
// composed within chunks, side by side, and the number is then carried from chunk to chunk. So it
// is rounded to a Scalar after each chunk, as it is between two calls, and a cut there changes no
// bit.
#pragma once

#include <cstdint>

#include "base/portability.h"

// For templates that run on a Team, so never on the host of a GPU.
#ifdef __CUDACC__
#define LINATTN_TEAM __device__ __forceinline__
#else
#define LINATTN_TEAM LINATTN_INLINE
#endif

namespace linattn::mlstm {

inline constexpr int kChunk = 64;

// Each recurrence says what the two numbers mean.
template <class T>
struct Map {
  T a, b;
};

// For the chunks that a team takes at once. The padding spreads them over shared memory's banks.
template <class T, int kCount>
struct Scratch {
  static constexpr int kTokens = kCount * kChunk;

  Map<T> own[kCount][kChunk + 1];
  Map<T> composed[kCount][kChunk + 1];  // from the chunk's first token to this one
  T starts[kCount];
  T carry;
};

// Takes scratch().carry through `count` tokens. The recurrence has:
//
//   map(t)                          token t's map
//   compose(first, second)          and apply(map, x)
//   finish(t, map, before, after)   stores token t's results
template <class Team, class Recurrence>
LINATTN_TEAM void scan(const Team& team, const Recurrence& recurrence, std::int64_t count) {
  using T = typename Team::Scalar;
  auto& scratch = team.scratch();
  for (std::int64_t first = 0; first < count; first += scratch.kTokens) {
    const auto tokens = static_cast<int>(lesser<std::int64_t>(count - first, scratch.kTokens));
    const int chunks = ceil_div(tokens, kChunk);
    const auto length = [&](int c) LINATTN_LAMBDA { return lesser(tokens - c * kChunk, kChunk); };

    team.each(tokens, [&](int t) LINATTN_LAMBDA {
      scratch.own[t / kChunk][t % kChunk] = recurrence.map(first + t);
    });
    team.each(chunks, [&](int c) LINATTN_LAMBDA {
      Map<T> running = scratch.composed[c][0] = scratch.own[c][0];
      for (int t = 1; t < length(c); ++t)
        scratch.composed[c][t] = running = Recurrence::compose(running, scratch.own[c][t]);
    });
    team.each(1, [&](int /*thread*/) LINATTN_LAMBDA {
      T carry = scratch.carry;
      for (int c = 0; c < chunks; ++c) {
        scratch.starts[c] = carry;
        carry = Recurrence::apply(scratch.composed[c][length(c) - 1], carry);
      }
      scratch.carry = carry;
    });
    team.each(tokens, [&](int token) LINATTN_LAMBDA {
      const int c = token / kChunk;
      const int t = token % kChunk;
      const T start = scratch.starts[c];
      const T before = t == 0 ? start : Recurrence::apply(scratch.composed[c][t - 1], start);
      const T after = Recurrence::apply(scratch.composed[c][t], start);
      recurrence.finish(first + token, scratch.own[c][t], before, after);
    });
  }
}

}  // namespace linattn::mlstm
