// The delta rule within a chunk. With the residual r = v - S^T k, a token writes u = beta r.
//
// In reverse, du = dS^T k and dv = beta du, and the token then writes (k, -dv) into dS. Either way
// what a token writes depends on the writes before it, which is a triangular system.
#pragma once

#include "cpu/decay.h"

namespace linattn::cpu::LINATTN_ISA {

template <class T, Sweep kSweep>
class Delta {
 public:
  explicit Delta(const Problem& problem)
      : rows(problem.value_dim), problem_(problem), key_columns_(problem.key_dim) {}

  void take_up(const Chunk<T>& chunk) { chunk.load_gates(problem_.beta, betas); }

  // Turns v into u, and leaves r in `rows`.
  void correct(const Decay<T, kSweep>& decay, const TokenRows<T>& keys, Matrix<T>& state,
               TokenRows<T>& values, Lookahead& ahead) {
    decay.score(keys, keys, key_columns_, scores_);
    read(key_columns_, state, rows, ahead);
    substitute(rows, values);
  }

  // Completes du, which lacks this chunk's writes of -dv, and leaves -dv in `rows`.
  void correct_grads(const Decay<T, kSweep>& decay, const TokenRows<T>& keys, TokenRows<T>& grads) {
    decay.score(keys, keys, key_columns_, scores_);
    substitute(grads, rows);
  }

  T betas[kChunk] = {};
  TokenRows<T> rows;

 private:
  // `read` is what each key reads from all but this chunk's `written` rows.
  void substitute(View<T> read, View<T> written) const {
    constexpr bool kForward = kSweep == Sweep::kForward;
    const View<T> scores = scores_;
    for (int c = 0; c < rows.columns; c += kLanes<T>) {
      Vec<T> sums[kChunk];
      LINATTN_UNROLL
      for (int j = 0; j < kChunk; ++j) sums[j] = load(read[j] + c);
      LINATTN_UNROLL
      for (int n = 0; n < kChunk; ++n) {
        const int j = nth(kSweep, n);
        const Vec<T> solved = kForward ? load(written[j] + c) - sums[j] : sums[j];
        const Vec<T> value = solved * (kForward ? betas[j] : -betas[j]);
        store(read[j] + c, solved);
        store(written[j] + c, value);
        LINATTN_UNROLL
        for (int m = n + 1; m < kChunk; ++m)
          sums[nth(kSweep, m)] += value * scores(j, nth(kSweep, m));
      }
    }
  }

  const Problem& problem_;
  TokenColumns<T> key_columns_;
  TokenRows<T> scores_{kChunk};
};

}  // namespace linattn::cpu::LINATTN_ISA
