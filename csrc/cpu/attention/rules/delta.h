// The delta rule within a chunk; attention/rules/delta.h has its equations. In either direction
// what a token writes depends on the writes before it, which is a triangular system.
#pragma once

#include "attention/rules/delta.h"
#include "cpu/attention/rules/additive.h"

namespace linattn::cpu::attention::LINATTN_ISA {

template <class T>
class ChunkRuleFor<T, DeltaRule> final : public ChunkRule<T> {
 public:
  ChunkRuleFor(const Problem& problem, const Plan& plan, Lookahead& ahead)
      : ChunkRule<T>(problem, plan, ahead),
        residuals_(problem.value_dim),
        erased_(problem.value_dim),
        erased_columns_(problem.value_dim),
        read_grads_(problem.key_dim),
        key_grads_(problem.key_dim) {}

  void to_log_decays(const Chunk<T>& chunk, T (&gates)[kChunk]) override {
    if (!problem_.raw_gates.has_decay()) return;
    const HeadDecay<T> raw(problem_, chunk.task().head);
    apply(chunk, gates, [&](Vec<T> a) LINATTN_LAMBDA { return raw.log_decay(a); });
  }

  // v becomes u = beta (v - S^T k).
  void prepare_writes(const Chunk<T>& chunk, const Chunk<T>& next,
                      const Writes<T>& writes) override {
    load_betas(chunk);
    next.prefetch(problem_.beta, ahead_);
    writes.multiplier.inspect(writes.keys, betas_, nullptr);
    writes.multiplier.score(writes.keys, writes.keys, Sees::kEarlier, scores_);
    writes.multiplier.read(&writes.values, residuals_);
    substitute<Sweep::kForward>(residuals_, writes.values);
  }

  void save_writes(const Chunk<T>& chunk, const Chunk<T>& next) override {
    next.in_state_dtype().prefetch(problem_.grad.residuals, problem_.value_dim, ahead_);
    chunk.in_state_dtype().store_values(residuals_, Side::kKey, problem_.grad.residuals);
  }

  void load_written_values(const Chunk<T>& chunk, const Chunk<T>& next, const T* /*centre*/,
                           TokenRows<T>& to) override {
    load_betas(chunk);
    chunk.in_state_dtype().load_values(problem_.grad.residuals, Side::kKey, to, nullptr, betas_);
    next.in_state_dtype().prefetch(problem_.grad.residuals, problem_.value_dim, ahead_);
  }

  void prepare_grads(const Chunk<T>& chunk, const Features<T>& keys, const Features<T>* queries,
                     Multiplier<T>& multiplier) override {
    load_betas(chunk);
    multiplier.inspect(keys, betas_, queries);
  }

  // Completes du, and writes (k, -dv) into dS.
  void erase(const Chunk<T>& /*chunk*/, const WriteGrads<T>& grads) override {
    grads.multiplier.score(grads.keys, grads.keys, Sees::kLater, scores_);
    substitute<Sweep::kReverse>(grads.value_grads, erased_);
    grads.multiplier.write_again(grads.keys, erased_);
  }

  // Turns du into dv and dbeta.
  void differentiate_values(const Chunk<T>& chunk, const WriteGrads<T>& grads) override {
    store_beta_grads(chunk, grads.value_grads);
    for (int i = 0; i < kChunk; ++i) {
      for (int c = 0; c < erased_.columns; c += kLanes<T>)
        store(grads.value_grads[i] + c, -load(erased_[i] + c));
    }
  }

  // Adds the writes of erase() to dk, and leaves dv for read_for_grads().
  void differentiate_keys(const Chunk<T>& chunk, const WriteGrads<T>& grads) override {
    const Gradients& results = problem_.grad;
    if (results.unrounded_value.data != results.value.data) {
      chunk.in_state_dtype().store_values(grads.value_grads, Side::kKey, results.unrounded_value);
    }
    score(erased_, grads.value_columns, Sees::kLater, scores_);
    grads.decay->template gather<false>(&scores_, grads.keys, grads.key_grads);
  }

  void store_key_grads(const Chunk<T>& chunk, const WriteGrads<T>& grads) override {
    chunk.in_state_dtype().store_values(grads.key_grads, Side::kKey, problem_.grad.partial_key);
  }

  // The key has read the state for its residual, which adds S (-dv) to dk.
  void read_for_grads(const Chunk<T>& chunk, const Chunk<T>& next, const Features<T>& /*queries*/,
                      const Writes<T>& writes, View<T> transposed_kv) override {
    const Gradients& results = problem_.grad;
    T signs[kChunk];
    for (T& sign : signs) sign = -1;
    chunk.in_state_dtype().load_values(results.unrounded_value, Side::kKey, erased_, nullptr,
                                       signs);
    next.in_state_dtype().prefetch(results.unrounded_value, problem_.value_dim, ahead_);
    next.in_state_dtype().prefetch(results.partial_key, problem_.key_dim, ahead_);
    erased_columns_.transpose_from(erased_);
    score(writes.values, erased_columns_, Sees::kEarlier, scores_);
    read(erased_columns_, transposed_kv, read_grads_, ahead_);
    writes.decay->gather(&scores_, writes.keys, read_grads_);
    writes.decay->add_terms(chunk, writes.keys, read_grads_);

    chunk.in_state_dtype().load_values(results.partial_key, Side::kKey, key_grads_);
    for (T& sign : signs) sign = 1;
    add_rows<T>(key_grads_, signs, read_grads_, key_grads_.columns);
    chunk.store_feature_grads(writes.keys, key_grads_, Side::kKey, results.key);
  }

 private:
  using ChunkRule<T>::problem_, ChunkRule<T>::ahead_;

  // Replaces the chunk's raw gates by gate(raw). Those of absent and ignored tokens stay 0.
  template <class Gate>
  LINATTN_INLINE static void apply(const Chunk<T>& chunk, T (&gates)[kChunk], Gate gate) {
    for (int i = 0; i < kChunk; i += kLanes<T>) store(gates + i, gate(load(gates + i)));
    for (int i = 0; i < kChunk; ++i) {
      if (!chunk.has_key(i)) gates[i] = 0;
    }
  }

  void load_betas(const Chunk<T>& chunk) {
    chunk.load_gates(problem_.beta, betas_);
    if (!problem_.raw_gates.has_beta()) return;
    apply(chunk, betas_, [&](Vec<T> b) LINATTN_LAMBDA { return raw_beta<T>(problem_, b).value; });
  }

  // dbeta = du . r
  void store_beta_grads(const Chunk<T>& chunk, const TokenRows<T>& written_grads) {
    chunk.in_state_dtype().load_values(problem_.grad.residuals, Side::kKey, residuals_);
    T beta_grads[kChunk];
    dot_rows<T>(written_grads, residuals_, residuals_.columns, beta_grads);
    std::memcpy(chunk.template row_of<T>(problem_.grad.beta, 0), beta_grads,
                chunk.size() * sizeof(T));
  }

  // Solves the system by substitution. `read` starts as what each key reads from all but this
  // chunk's `written` rows. Forward, it ends as r, and `written` turns from v into u. In reverse it
  // ends as du, and `written` becomes -dv.
  template <Sweep kSweep>
  void substitute(View<T> read, View<T> written) const {
    constexpr bool kForward = kSweep == Sweep::kForward;
    const View<T> scores = scores_;
    for (int c = 0; c < residuals_.columns; c += kLanes<T>) {
      Vec<T> sums[kChunk];
      LINATTN_UNROLL
      for (int j = 0; j < kChunk; ++j) sums[j] = load(read[j] + c);
      LINATTN_UNROLL
      for (int n = 0; n < kChunk; ++n) {
        const int j = nth(kSweep, n);
        const Vec<T> solved = kForward ? load(written[j] + c) - sums[j] : sums[j];
        const Vec<T> value = solved * (kForward ? betas_[j] : -betas_[j]);
        store(read[j] + c, solved);
        store(written[j] + c, value);
        LINATTN_UNROLL
        for (int m = n + 1; m < kChunk; ++m)
          sums[nth(kSweep, m)] += value * scores(j, nth(kSweep, m));
      }
    }
  }

  T betas_[kChunk] = {};
  TokenRows<T> residuals_;
  TokenRows<T> erased_;  // -dv
  TokenColumns<T> erased_columns_;
  TokenRows<T> scores_{kChunk};
  TokenRows<T> read_grads_;  // S (-dv)
  TokenRows<T> key_grads_;
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
