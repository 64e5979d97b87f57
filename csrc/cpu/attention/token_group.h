// A few tokens of one state. Their queries read the state as it was before the first of them. With
// D(s, t) for the decay after token s up to token t:
//
//   S_t = D(0, t) S + sum over s <= t of D(s, t) key_s value_s^T
//   q^T S_t = (D(0, t) q)^T S + sum over s <= t of (D(s, t) q . key_s) value_s
//
// A rule that erases reads the same way for its keys, and forms its values token by token from
// those reads. So the group reads the state for all its tokens, and then writes it once. A single
// token of any other rule reads and writes in the same pass.
//
// If no one keeps the state, such a rule's values need not be formed. Each is a known part plus
// S^T p, for some p that is made of the keys. A query adds its score times p to its own reader,
// which halves the reads.
#pragma once

#include "cpu/attention/token.h"
#include "cpu/attention/token_sweep.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// A weighted sum of a first row and up to kMore others.
template <class T, int kMore>
class RowSum {
 public:
  LINATTN_INLINE RowSum(const T* first, T weight) : first_(first), weight_(weight) {}

  LINATTN_INLINE void add(const T* row, T weight) {
    rows_[count_] = row;
    weights_[count_++] = weight;
  }

  // to[c] = map(sum[c], c). `to` may be the first row.
  template <class Map>
  LINATTN_INLINE void store_to(T* to, int width, Map map) const {
    int c = 0;
    const auto store_all = [&]<int kCount>() LINATTN_LAMBDA {
      for (; c + (kCount - 1) * kLanes<T> < width; c += kCount * kLanes<T>) {
        Vec<T> sums[kCount];
        const auto at = [&](int i) LINATTN_LAMBDA { return c + i * kLanes<T>; };
        each<kCount>([&](int i) LINATTN_LAMBDA { sums[i] = load(first_ + at(i)) * weight_; });
        for (int n = 0; n < count_; ++n) {
          each<kCount>([&](int i)
                           LINATTN_LAMBDA { sums[i] += load(rows_[n] + at(i)) * weights_[n]; });
        }
        each<kCount>([&](int i) LINATTN_LAMBDA { store(to + at(i), map(sums[i], at(i))); });
      }
    };
    store_all.template operator()<4>();
    store_all.template operator()<1>();
  }

  LINATTN_INLINE void store_to(T* to, int width) const {
    store_to(to, width, [](Vec<T> sum, int) LINATTN_LAMBDA { return sum; });
  }

 private:
  const T* first_;
  T weight_;
  int count_ = 0;
  const T* rows_[kMore];
  T weights_[kMore];
};

// Takes up to kTokens tokens at a time.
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
    int writes = 0;
    for (int t = 0; t < size(); ++t) {
      access_.load_writes(place(t, first.head), tokens_[t]);
      writes += tokens_[t].writes;
    }
    const bool stores = writes > 0 && states.to;
    const bool has_outputs = problem_.pool.needs_outputs();
    const bool fuses = kTokens == 1 && stores && has_outputs && !erases_;
    folds_ = kTokens > 1 && erases_ && !stores;
    const int reads = size() * (int{has_outputs} + int{erases_ && !folds()});
    sweep_.start(states, fuses ? 0 : reads, stores ? writes : 0);

    const int end = first.head + (has_outputs ? problem_.value.sharing : 1);
    for (int head = first.head; head < end; ++head) {
      const bool forms_values = erases_ && head == first.head;
      for (int t = 0; t < size(); ++t) {
        if (forms_values && tokens_[t].writes > 0) queue_eraser(t);
        if (has_outputs && has_output(t)) queue_query(t, head);
      }
      if (fuses && head + 1 == end) queue_writes();
      sweep_.finish();
      for (int t = 0; t < size(); ++t) {
        if (forms_values && tokens_[t].writes > 0) form_value(t);
        if (has_outputs) store_output(t, head, z);
      }
    }
    if (problem_.normalize) update_normalizer(z);
    if (stores && !fuses) {
      queue_writes();
      sweep_.finish();
    }
    return stores;
  }

 private:
  using Sum = RowSum<T, 2 * kTokens>;

  // A read of the state after some tokens: weight S^T reader, plus their values times the scores.
  struct alignas(kVectorBytes) Read {
    TokenRow<T> copy;    // room for the reader
    TokenRow<T> result;  // S^T reader, and then the whole read
    const T* reader;
    T weight;
    int tokens;
    T scores[kTokens][2];
  };

  LINATTN_INLINE int size() const { return kTokens == 1 ? 1 : count_; }

  // Whether the keys' reads of the state are folded into those of the queries.
  LINATTN_INLINE bool folds() const { return kTokens > 1 && folds_; }

  LINATTN_INLINE TokenPlace place(int t, int head) const {
    return {first_.batch, head, first_.time + t};
  }

  LINATTN_INLINE bool has_output(int t) const {
    return tokens_[t].writes > 0 || !problem_.masks_queries();
  }

  // Makes the read find in the state before the token's decay what it found after it.
  LINATTN_INLINE void undo_decay(Read& read, const Token<T>& token) const {
    if (problem_.log_decay.width > 1) {
      const T* x = read.reader;
      along<T>(problem_.key_dim, [&](int c) {
        store(read.copy + c, load(x + c) * (load(token.kept + c) + load(token.rate + c)));
      });
      read.reader = read.copy;
    } else if (decays_) {
      read.weight *= token.kept[0] + token.rate[0];
    }
  }

  // Takes a read of the state after `tokens` tokens back to the group's start.
  LINATTN_INLINE void trace(Read& read, int tokens) {
    read.tokens = tokens;
    for (int t = lesser(tokens, kTokens) - 1; t >= 0; --t) {
      const Token<T>& token = tokens_[t];
      for (int w = 0; w < token.writes; ++w)
        read.scores[t][w] = read.weight * dot(read.reader, token.keys[w], problem_.key_dim);
      if (token.writes > 0) undo_decay(read, token);
    }
    if (folds()) fold(read, tokens);
  }

  // Adds to the reader what the values that it sees have read from the state.
  LINATTN_INLINE void fold(Read& read, int tokens) const {
    Sum sum(read.reader, read.weight);
    for (int t = 0; t < tokens; ++t) {
      const int writes = tokens_[t].writes;
      if (writes > 0) sum.add(erasers_[t].reader, read.scores[t][writes - 1] * erasers_[t].weight);
    }
    sum.store_to(read.copy, problem_.key_dim);
    read.reader = read.copy;
    read.weight = 1;
  }

  // The delta rule reads after the token's decay, and RWKV-7 before it.
  LINATTN_INLINE void queue_eraser(int t) {
    Read& read = erasers_[t];
    read.reader = tokens_[t].eraser;
    read.weight = 1;
    if (!problem_.low_rank) undo_decay(read, tokens_[t]);
    trace(read, t);
    if (!folds()) return sweep_.queue_read(read.reader, read.result);
    if (!problem_.low_rank) read.weight = -delta_write(t).beta;
  }

  // With a bonus the query reads before its own token, whose value has a score of its own.
  LINATTN_INLINE void queue_query(int t, int head) {
    Read& read = queries_[t];
    read.reader = access_.query(place(t, head), read.copy);
    read.weight = 1;
    if (problem_.bonus)
      read.scores[t][0] = access_.bonus_score(place(t, head), read.reader, tokens_[t].keys[0]);
    trace(read, problem_.bonus ? t : t + 1);
    read.tokens = t + 1;
    sweep_.queue_read(read.reader, read.result);
  }

  LINATTN_INLINE DeltaRule::Write<T> delta_write(int t) const {
    return DeltaRule::write<T>(problem_, first_.batch, first_.head, first_.time + t);
  }

  // Adds each of the group's values that the read sees, times its score.
  LINATTN_INLINE void add_values(const Read& read, Sum& sum) const {
    for (int t = 0; t < lesser(read.tokens, kTokens); ++t) {
      const Token<T>& token = tokens_[t];
      for (int w = 0; w < token.writes; ++w) sum.add(token.values[w], read.scores[t][w]);
    }
  }

  // RWKV-7 writes what it has read, and the delta rule beta times v less that.
  LINATTN_INLINE void form_value(int t) {
    Token<T>& token = tokens_[t];
    Read& read = erasers_[t];
    Sum sum(folds() ? kZeros<T> : read.result, folds() ? 0 : read.weight);
    add_values(read, sum);
    if (problem_.low_rank) {
      sum.store_to(read.result, problem_.value_dim);
    } else {
      const auto written = delta_write(t);
      const T* given = token.given_value;
      sum.store_to(read.result, problem_.value_dim,
                   [&](Vec<T> recalled, int c) { return written(load(given + c), recalled); });
    }
    token.values[token.writes - 1] = read.result;
  }

  // z is the normaliser before the group.
  LINATTN_INLINE void store_output(int t, int head, const T* z) {
    const TokenPlace at = place(t, head);
    if (!has_output(t)) return clear_output(problem_, at);
    Read& read = queries_[t];
    Sum sum(read.result, read.weight);
    add_values(read, sum);
    sum.store_to(read.result, problem_.value_dim);
    T weight = T(problem_.scale);
    if (problem_.normalize) {
      T query_dot_z = read.weight * dot(read.reader, z, problem_.key_dim);
      for (int s = 0; s <= t; ++s) query_dot_z += tokens_[s].writes > 0 ? read.scores[s][0] : 0;
      save_denominator(problem_, at.batch, head, at.time, query_dot_z);
      weight = output_weight<T>(problem_, query_dot_z);
    }
    access_.store_output(at, tokens_[t], read.result, weight);
  }

  LINATTN_INLINE void update_normalizer(T* z) const {
    for (int t = 0; t < size(); ++t) {
      const Token<T>& token = tokens_[t];
      if (token.writes == 0) continue;
      along<T>(problem_.key_dim, [&](int c) LINATTN_LAMBDA {
        const Vec<T> old = load(z + c);
        const Vec<T> key = load(token.keys[0] + c);
        store(z + c,
              decays_ ? decayed(old, load(token.kept + c), load(token.rate + c), key) : old + key);
      });
    }
  }

  // Queues the group's decay and writes. It overwrites the keys and the decays, so it comes last.
  LINATTN_INLINE void queue_writes() {
    const Token<T>* later = nullptr;
    for (int t = size() - 1; t >= 0; --t) {
      Token<T>& token = tokens_[t];
      if (token.writes == 0) continue;
      if (later != nullptr && decays_) add_later_decay(token, *later);
      for (int w = 0; w < token.writes; ++w) sweep_.queue_write(token.keys[w], token.values[w]);
      later = &token;
    }
    if (later != nullptr && decays_) sweep_.queue_decay(later->kept, later->rate);
  }

  // Multiplies the token's keys and its decay by the decay of `later`. Two weak decays stay weak.
  LINATTN_INLINE void add_later_decay(Token<T>& token, const Token<T>& later) const {
    for (int w = 0; w < token.writes; ++w) {
      const T* key = token.keys[w];
      T* copy = token.copies.keys[w];
      along<T>(problem_.key_dim, [&](int c) {
        store(copy + c, load(key + c) * (load(later.kept + c) + load(later.rate + c)));
      });
      token.keys[w] = copy;
    }
    along<T>(problem_.key_dim, [&](int c) LINATTN_LAMBDA {
      const Vec<T> kept[2] = {load(token.kept + c), load(later.kept + c)};
      const Vec<T> rate[2] = {load(token.rate + c), load(later.rate + c)};
      store(token.kept + c, kept[0] * kept[1]);
      store(token.rate + c, rate[0] * (kept[1] + rate[1]) + kept[0] * rate[1]);
    });
  }

  const Problem& problem_;
  const bool erases_;
  const bool decays_;
  TokenPlace first_;
  int count_ = 0;
  bool folds_ = false;
  Token<T> tokens_[kTokens];
  Read erasers_[kTokens];
  Read queries_[kTokens];
  TokenAccess<T> access_;
  TokenSweep<T, kTokens> sweep_;
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
