// The additive rule: S <- exp(g) S + phi(k) v^T. It serves every call that asks for no other.
// Its members are what every rule must state, but for Decays, which only Mamba-2's replaces.
#pragma once

#include <array>

#include "attention/pass.h"
#include "attention/problem.h"

namespace linattn::attention {

struct AdditiveRule {
  // Whether a token reads the state to decide what it writes. A segment then multiplies the state
  // by a matrix, where otherwise it only decays it.
  static constexpr bool kErases = false;

  // Whether its calls have only a decay per token, and neither a feature map nor a normaliser.
  static constexpr bool kIsBare = false;

  // Of a token. With two, the second is Problem::low_rank's, and the rule brings sweeps of its own
  // to each back end. One that erases with a single write also has write().
  static constexpr int kWrites = 1;

  // Whether the kernels take their path with decay. A call without log_decay has a decay of 1
  // there.
  LINATTN_INLINE static bool decays(const Problem& problem) { return bool(problem.log_decay); }

  // One head's log decays, for the passes that run along them alone. In decay_grad.h, for_grad()
  // loads what a token's gradient depends on, and store_grad() takes that gradient.
  template <class T>
  struct Decays : DecayReader<T> {
    static constexpr int kGradTokens = 16;  // whose gates a GPU's thread can hold

    struct Gate {
      T log = 0;
    };

    LINATTN_INLINE Decays(const Problem& problem, std::int64_t batch, int head)
        : DecayReader<T>(problem.log_decay_of<T>(batch, head)) {}

    LINATTN_INLINE Gate for_grad(std::int64_t token, int channel) const {
      return {(*this)(token, channel)};
    }
    LINATTN_INLINE void store_grad(std::int64_t /*token*/, Gate /*gate*/, T grad, T& to) const {
      to = grad;
    }
  };

  static constexpr std::array kBackwardPasses{Pass::kQueryGrad, Pass::kKeyGrad};

  // visit(rows, width) for the scratch of its backward passes, and for the gradients of its own
  // gates. Both have a row of `width` numbers per token and output head, in the state dtype.
  template <class Visit>
  static void for_each_scratch(Problem& /*problem*/, Visit /*visit*/) {}
  template <class Visit>
  LINATTN_INLINE static void for_each_gate_grad(const Problem& /*problem*/, Visit /*visit*/) {}
};

}  // namespace linattn::attention
