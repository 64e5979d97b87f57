// The products of one sweep with its state, which the passes and the rules are written against.
// Those here are in the precision of T. paired/multiplier.cpp has the ones for bfloat16.
#pragma once

#include <memory>

#include "attention/rules.h"
#include "cpu/attention/decay.h"
#include "cpu/attention/state.h"
#include "cpu/pair_gemm.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// Writers and readers are those of products.h, and every product applies the chunk's decay.
template <class T>
class Multiplier {
 public:
  virtual ~Multiplier() = default;

  // Must be called when a route has loaded the state.
  virtual void take_state() {}

  // Lets the next products skip the rows that hold no token.
  void use_rows(UsedRows used) { used_ = used; }

  // Tells the products of a delta rule's chunk what it erases, so that they can decide what to
  // round. Only a reverse sweep gives queries.
  virtual void inspect(const Features<T>& /*keys*/, const T* /*betas*/,
                       const Features<T>* /*queries*/) {}

  // The same for a forward chunk of RWKV-7: the gain (paired/rounding.h) of each reader's row.
  virtual void inspect(const T* /*gains*/) {}

  // Whether the chunk's other products may round their operands, as far as inspect() and the
  // readings have found.
  virtual bool may_round() const { return false; }

  // Scores the chunk, unless it sees none of itself, and sets the readers for the next three.
  virtual void score(const Features<T>& writers, const Features<T>& readers, Sees sees,
                     Matrix<T>& scores) = 0;

  // Each token's denominator: its reader's product with z, plus its scores.
  virtual void read_z(const Matrix<T>& scores, T* sums) const = 0;

  // out[i] = readers[i]^T state. The caller goes on to subtract that from `targets`, if given.
  virtual void read(const TokenRows<T>* targets, TokenRows<T>& out) = 0;

  // read_then_write() of products.h. It also adds to z, where no z_weights means ones.
  virtual void read_then_write(const Features<T>& writers, const TokenRows<T>& values,
                               const T* z_weights, const Matrix<T>& scores, Sees sees,
                               const T* weights, TokenRows<T>& out) = 0;

  virtual void write(const Features<T>& writers, const TokenRows<T>& values,
                     const T* z_weights) = 0;

  // A second write of the chunk, which does not decay the state again. In reverse, a rule that
  // erases must follow each read_then_write() with it, since the first write may wait until then.
  virtual void write_again(const Features<T>& writers, const TokenRows<T>& values) = 0;

 protected:
  UsedRows used_;
};

// What a sweep shares with its Multiplier.
template <class T, Sweep kSweep>
struct SweepParts {
  const Problem& problem;
  State<T>& state;
  Decay<T, kSweep>* decay;  // null unless the rule decays
  Lookahead& ahead;
};

template <class T, Sweep kSweep>
class PlainMultiplier : public Multiplier<T> {
 public:
  explicit PlainMultiplier(const SweepParts<T, kSweep>& parts)
      : state_(parts.state),
        decay_(parts.decay),
        ahead_(parts.ahead),
        columns_(parts.problem.key_dim) {}

  void score(const Features<T>& writers, const Features<T>& readers, Sees sees,
             Matrix<T>& scores) override {
    if (decay_) return decay_->score(writers, readers, columns_, scores);
    columns_.transpose_from(readers);
    if (sees != Sees::kNone) LINATTN_ISA::score(writers, columns_, sees, scores);
  }

  void read_z(const Matrix<T>& scores, T* sums) const override {
    constexpr int kChains = 4;
    for (int i = 0; i < kChunk; i += kLanes<T>) {
      Vec<T> chains[kChains] = {};
      LINATTN_UNROLL
      for (int j = 0; j < kChunk; ++j) chains[j % kChains] += load(scores[j] + i);
      for (int k = 0; k < columns_.rows; k += kChains) {
        LINATTN_UNROLL
        for (int c = 0; c < kChains; ++c)
          chains[c] += load(columns_[k + c] + i) * state_.z(0, k + c);
      }
      store(sums + i, (chains[0] + chains[1]) + (chains[2] + chains[3]));
    }
  }

  void read(const TokenRows<T>* /*targets*/, TokenRows<T>& out) override {
    LINATTN_ISA::read(columns_, state_.kv, out, ahead_, used_);
  }

  void read_then_write(const Features<T>& writers, const TokenRows<T>& values, const T* z_weights,
                       const Matrix<T>& scores, Sees sees, const T* weights,
                       TokenRows<T>& out) override {
    with_decay(writers, [&](const TokenRows<T>& carried, auto join) {
      LINATTN_ISA::read_then_write(columns_, carried, values, scores, sees, weights, state_.kv, out,
                                   ahead_, join, used_);
      if (sees != Sees::kNone) state_.add_to_z(carried, z_weights, join.transposed());
    });
  }

  void write(const Features<T>& writers, const TokenRows<T>& values, const T* z_weights) override {
    with_decay(writers, [&](const TokenRows<T>& carried, auto join) {
      LINATTN_ISA::write(carried, values, state_.kv, ahead_, join, used_);
      state_.add_to_z(carried, z_weights, join.transposed());
    });
  }

  void write_again(const Features<T>& writers, const TokenRows<T>& values) override {
    LINATTN_ISA::write(decay_->carry(writers), values, state_.kv, ahead_);
  }

 protected:
  using Multiplier<T>::used_;

  // Calls visit(the writers as they are at the chunk's end, how they join the state).
  template <class Visit>
  LINATTN_INLINE void with_decay(const TokenRows<T>& writers, Visit visit) {
    if (decay_) return visit(decay_->carry(writers), decay_->total());
    visit(writers, NoDecay{});
  }

  State<T>& state_;
  Decay<T, kSweep>* decay_;
  Lookahead& ahead_;
  TokenColumns<T> columns_;  // the readers, decayed
};

// Whether a pass may multiply bfloat16 pairs, and on whose product if not on its own.
struct Pairing {
  bool allowed = false;
  PairGemm gemm;
};

template <Sweep kSweep>
std::unique_ptr<Multiplier<float>> make_paired_multiplier(const SweepParts<float, kSweep>& parts,
                                                          const PairGemm& gemm);

// One worker of the sweep that gives a paired backward call all its gradients
// (paired/span_grads.cpp).
void sweep_spans(const Problem& problem, const Plan& plan, const Pairing& pairing, Queue& queue);

template <class T>
inline constexpr bool kHasPairs = kVectorBytes == 64 && std::is_same_v<T, float>;

// Whether a call multiplies pairs. With gates, a small state does not repay pairing the operands.
// A normalised backward pass takes small differences of large sums, and RWKV-7's has too few
// products that may round.
inline bool takes_pairs(const Problem& problem, const Pairing& pairing) {
  if (!pairing.allowed || problem.dtype != DType::kBFloat16) return false;
  if (!decays(problem)) return !problem.backward;
  const int least_side = problem.low_rank ? 128 : problem.decays_per_channel() ? 64 : 32;
  return problem.key_dim * problem.value_dim >= least_side * least_side &&
         !(problem.backward && (problem.normalize || problem.low_rank));
}

template <class T, Sweep kSweep>
std::unique_ptr<Multiplier<T>> make_multiplier(const SweepParts<T, kSweep>& parts,
                                               [[maybe_unused]] const Pairing& pairing) {
  if constexpr (kHasPairs<T>) {
    if (takes_pairs(parts.problem, pairing)) return make_paired_multiplier(parts, pairing.gemm);
  }
  return std::make_unique<PlainMultiplier<T, kSweep>>(parts);
}

}  // namespace linattn::cpu::attention::LINATTN_ISA
