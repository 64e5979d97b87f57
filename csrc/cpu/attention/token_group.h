// A few tokens of one state. The group reads the state for all of its queries, and under a rule
// that erases for its keys too, as token_reads.h explains. It then writes the state once. A single
// token of a rule that does not erase reads and writes in the same pass.
//
// If no one keeps the state, the keys need not read it. Each value is a known part plus S^T p,
// where p is made of the keys' readers in the same way as the value is made of their results. A
// query adds each p times its score to its own reader. This folding halves the reads.
#pragma once

#include "cpu/attention/token_reads.h"
#include "cpu/attention/token_sweep.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// Takes up to kTokens tokens at a time, and fills a smaller group with empty ones.
template <class T, int kTokens>
class TokenGroup {
 public:
  TokenGroup(const Problem& problem, bool has_pairs)
      : problem_(problem),
        erases_(erases(problem)),
        decays_(problem.log_decay || problem.state_space),
        access_(problem),
        sweep_(problem, has_pairs) {}

  // Runs `count` tokens from `first` on, for all heads that share the state, and updates z. Returns
  // whether it wrote `states.to`, which it does if that is there and some token is not ignored.
  LINATTN_INLINE bool run(TokenPlace first, int count, const SweepStates& states, T* z) {
    first_ = first;
    count_ = count;
    const bool stores = load_tokens() > 0 && states.to != nullptr;
    const bool has_outputs = problem_.pool.needs_outputs();
    const bool fuses = kTokens == 1 && stores && has_outputs && !erases_;
    const bool folds = kTokens > 1 && erases_ && !stores;
    sweep_.start(states);

    if (erases_) read_for_keys(folds);
    const int end = first.head + (has_outputs ? problem_.value.sharing : 1);
    for (int head = first.head; head < end; ++head) {
      if (has_outputs) read_for_queries(head, folds);
      if (fuses && head + 1 == end) queue_writes();
      sweep_.finish();
      if (erases_ && head == first.head) form_values(folds);
      if (has_outputs) store_outputs(head, z);
    }
    if (problem_.normalize) update_normalizer(z);
    if (stores && !fuses) {
      queue_writes();
      sweep_.finish();
    }
    return stores;
  }

 private:
  using Reads = TokenReads<T, kTokens>;
  using Vectors = const T* [kTokens];

  LINATTN_INLINE int size() const { return kTokens == 1 ? 1 : count_; }

  LINATTN_INLINE TokenPlace place(int t, int head) const {
    return {first_.batch, head, first_.time + t};
  }

  LINATTN_INLINE bool has_output(int t) const {
    return tokens_[t].writes > 0 || (t < size() && !problem_.masks_queries());
  }

  // Returns the number of writes.
  LINATTN_INLINE int load_tokens() {
    int writes = 0;
    for (int t = 0; t < kTokens; ++t) {
      Token<T>& token = tokens_[t];
      const TokenPlace at = place(t, first_.head);
      const bool is_live = t < size() && !problem_.mask.ignores(at.batch, at.time);
      is_live ? access_.load_token(at, token) : token.clear();
      writes += token.writes;
      values_.values[t][0] = token.value;
      if (!erases_) continue;
      // RWKV-7's second value is what it has read.
      const bool is_delta = is_live && !problem_.low_rank;
      values_.values[t][problem_.low_rank ? 1 : 0] = keys_.results[t];
      values_.given[t] = is_delta ? token.value : kZeros<T>;
      values_.gains[t] =
          is_delta ? DeltaRule::beta_of<T>(problem_, at.batch, at.head)(at.time) : -1;
    }
    return writes;
  }

  // The delta rule reads after the token's decay, and RWKV-7 before it.
  LINATTN_INLINE void read_for_keys(bool folds) {
    Vectors x;
    for (int t = 0; t < kTokens; ++t) x[t] = tokens_[t].eraser;
    problem_.low_rank ? keys_.template trace<2, Moment::kBeforeDecay>(x, tokens_, problem_.key_dim)
                      : keys_.template trace<1, Moment::kAfterDecay>(x, tokens_, problem_.key_dim);
    if (folds) return fold<true>(keys_);
    for (int t = 0; t < kTokens; ++t) {
      if (tokens_[t].writes > 0) sweep_.queue_read(keys_.readers[t], keys_.results[t]);
    }
  }

  // With a bonus the query reads before its own token, whose value has a score of its own.
  LINATTN_INLINE void read_for_queries(int head, bool folds) {
    const int width = problem_.key_dim;
    Vectors x;
    T own[kTokens] = {};
    for (int t = 0; t < kTokens; ++t) {
      x[t] = has_output(t) ? access_.query(place(t, head), queries_.readers[t]) : kZeros<T>;
      if (problem_.bonus) own[t] = access_.bonus_score(head, x[t], tokens_[t].keys[0]);
      if (has_output(t)) sweep_.queue_read(queries_.readers[t], queries_.results[t]);
    }
    if (problem_.bonus) {
      queries_.template trace<1, Moment::kBeforeDecay>(x, tokens_, width);
      for (int t = 0; t < kTokens; ++t) queries_.scores[Reads::template index<1>(t, t, 0)] = own[t];
    } else if (problem_.low_rank) {
      queries_.template trace<2, Moment::kAfterWrites>(x, tokens_, width);
    } else {
      queries_.template trace<1, Moment::kAfterWrites>(x, tokens_, width);
    }
    if (folds) fold<false>(queries_);
  }

  // Adds each p times its score to the readers. Those of the keys become the p's themselves.
  template <bool kErases>
  LINATTN_INLINE void fold(Reads& reads) {
    ScoredRows<T, kTokens> parts;
    Vectors first;
    for (int t = 0; t < kTokens; ++t) {
      parts.values[t][0] = parts.given[t] = kZeros<T>;
      parts.values[t][problem_.low_rank ? 1 : 0] = keys_.readers[t];
      parts.gains[t] = values_.gains[t];
      first[t] = reads.readers[t];
    }
    combine<kErases>(reads, first, parts, problem_.key_dim, reads.readers);
  }

  template <bool kErases>
  LINATTN_INLINE void combine(const Reads& reads, const Vectors& first,
                              const ScoredRows<T, kTokens>& rows, int width,
                              TokenRow<T> (&to)[kTokens]) const {
    problem_.low_rank ? reads.template combine<2, kErases>(first, rows, width, to)
                      : reads.template combine<1, kErases>(first, rows, width, to);
  }

  LINATTN_INLINE void form_values(bool folds) {
    Vectors first;
    for (int t = 0; t < kTokens; ++t)
      first[t] = folds || tokens_[t].writes == 0 ? kZeros<T> : keys_.results[t];
    combine<true>(keys_, first, values_, problem_.value_dim, keys_.results);
  }

  // z is the normaliser before the group.
  LINATTN_INLINE void store_outputs(int head, const T* z) {
    Vectors first;
    for (int t = 0; t < kTokens; ++t) first[t] = has_output(t) ? queries_.results[t] : kZeros<T>;
    combine<false>(queries_, first, values_, problem_.value_dim, queries_.results);
    for (int t = 0; t < size(); ++t) {
      const TokenPlace at = place(t, head);
      if (has_output(t)) {
        const T weight = problem_.normalize ? normalized_weight(t, at, z) : T(problem_.scale);
        access_.store_output(at, tokens_[t], queries_.results[t], weight);
      } else {
        clear_output(problem_, at);
      }
    }
  }

  LINATTN_INLINE T normalized_weight(int t, const TokenPlace& at, const T* z) const {
    T query_dot_z = dot(queries_.readers[t], z, problem_.key_dim);
    for (int s = 0; s <= t; ++s) query_dot_z += queries_.scores[Reads::template index<1>(t, s, 0)];
    save_denominator(problem_, at.batch, at.head, at.time, query_dot_z);
    return output_weight<T>(problem_, query_dot_z);
  }

  LINATTN_INLINE void update_normalizer(T* z) const {
    for (int t = 0; t < size(); ++t) {
      const Token<T>& token = tokens_[t];
      if (token.writes == 0) continue;
      along<T>(problem_.key_dim, [&](int c) LINATTN_LAMBDA {
        const Vec<T> old = load(z + c);
        const Vec<T> key = load(token.keys[0] + c);
        store(z + c, decays_ ? decayed(old, token.decay.kept_at(c), token.decay.rate_at(c), key)
                             : old + key);
      });
    }
  }

  // Queues the group's decay and writes. It overwrites the keys and the decays, so it comes last.
  LINATTN_INLINE void queue_writes() {
    const Token<T>* later = nullptr;
    for (int t = size() - 1; t >= 0; --t) {
      Token<T>& token = tokens_[t];
      if (token.writes == 0) continue;
      if (later != nullptr && decays_) add_later_decay(token, later->decay);
      for (int w = 0; w < token.writes; ++w)
        sweep_.queue_write(token.keys[w], values_.values[t][w]);
      later = &token;
    }
    if (later != nullptr) sweep_.queue_decay(later->decay);
  }

  // Multiplies the token's keys and its decay by a later decay. Two weak decays stay weak.
  LINATTN_INLINE void add_later_decay(Token<T>& token, TokenDecay<T> later) const {
    auto& copies = token.copies;
    for (int w = 0; w < token.writes; ++w) {
      const T* key = token.keys[w];
      token.keys[w] = copies.keys[w];
      along<T>(problem_.key_dim, [&](int c) LINATTN_LAMBDA {
        store(copies.keys[w] + c, load(key + c) * later.factor_at(c));
      });
    }
    along<T>(later.mask == TokenDecay<T>::kShared ? 1 : problem_.key_dim,
             [&](int c) LINATTN_LAMBDA {
               const Vec<T> kept = load(copies.kept + c);
               store(copies.rate + c,
                     load(copies.rate + c) * later.factor_at(c) + kept * later.rate_at(c));
               store(copies.kept + c, kept * later.kept_at(c));
             });
  }

  const Problem& problem_;
  const bool erases_;
  const bool decays_;
  TokenPlace first_;
  int count_ = 0;
  ScoredRows<T, kTokens> values_;
  Token<T> tokens_[kTokens];
  Reads keys_;  // what a rule that erases reads for its values
  Reads queries_;
  TokenAccess<T, (kTokens > 1)> access_;
  TokenSweep<T, kTokens> sweep_;
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
