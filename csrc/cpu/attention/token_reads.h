// A group of tokens reads the state as it was before the first of them. With D(s, t) for the decay
// after token s up to token t:
//
//   S_t = D(0, t) S + sum over s <= t of D(s, t) key_s value_s^T
//   x^T S_t = reader^T S + sum over s <= t of score_s value_s
//
// where reader = D(0, t) x and score_s = D(s, t) x . key_s. Nothing is divided by a decay.
#pragma once

#include "cpu/attention/token.h"
#include "cpu/tiles/lane_sums.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// When, within its own token, a vector reads the state.
enum class Moment : std::uint8_t { kBeforeDecay, kAfterDecay, kAfterWrites };

// The rows that the scores weigh, along V or along K.
template <class T, int kTokens>
struct ScoredRows {
  const T* values[kTokens][2];
  // A rule that erases forms a token's last value as gain (given - what it has read).
  const T* given[kTokens];
  T gains[kTokens];
};

// One read for each token of a group. kWrites is the rule's number of writes a token.
template <class T, int kTokens>
struct alignas(kVectorBytes) TokenReads {
  TokenRow<T> readers[kTokens];
  TokenRow<T> results[kTokens];  // S^T readers[t], and then the whole read
  // [t][s][w], for read t and write w of token s
  alignas(kVectorBytes) T scores[round_up(kTokens * kTokens * 2, kLanes<T>)];

  template <int kWrites>
  LINATTN_INLINE static constexpr int index(int t, int s, int w) {
    return (t * kTokens + s) * kWrites + w;
  }

  // Forms the readers and the scores of the vectors x, which may lie in `readers`.
  template <int kWrites, Moment kMoment>
  LINATTN_INLINE void trace(const T* const (&x)[kTokens], const Token<T> (&tokens)[kTokens],
                            int width) {
    constexpr int kScores = kTokens * kTokens * kWrites;
    Vec<T> sums[kScores] = {};
    along<T>(width, [&](int c) LINATTN_LAMBDA {
      Vec<T> decays[kTokens];
      each<kTokens>([&](int t) LINATTN_LAMBDA {
        decays[t] = tokens[t].decay.factor_at(c);
        Vec<T> reader = load(x[t] + c);
        each<kTokens>([&](int back) LINATTN_LAMBDA {
          const int s = t - back;
          if (s < 0 || (s == t && kMoment == Moment::kBeforeDecay)) return;
          each<kWrites>([&](int w) LINATTN_LAMBDA {
            if (s < t || kMoment == Moment::kAfterWrites)
              sums[index<kWrites>(t, s, w)] += reader * load(tokens[s].keys[w] + c);
          });
          reader *= decays[s];
        });
        store(readers[t] + c, reader);
      });
    });
    if constexpr (kScores % kLanes<T> == 0) {
      each<kScores / kLanes<T>>([&](int i) LINATTN_LAMBDA {
        store(scores + i * kLanes<T>, folded<T, kLanes<T>>(sums + i * kLanes<T>));
      });
    } else if constexpr (kMoment == Moment::kAfterWrites || kTokens > 1) {
      each<kScores>([&](int i) LINATTN_LAMBDA { scores[i] = sum_lanes<T>(sums[i]); });
    }
  }

  // to[t] = first[t] + the values up to token t, each times its score. With kErases it is the value
  // that token t forms from that sum, which leaves out its own writes. `to` may be `first`.
  template <int kWrites, bool kErases>
  LINATTN_INLINE void combine(const T* const (&first)[kTokens], const ScoredRows<T, kTokens>& rows,
                              int width, TokenRow<T> (&to)[kTokens]) const {
    along<T>(width, [&](int c) LINATTN_LAMBDA {
      Vec<T> values[kTokens][kWrites];
      each<kTokens>([&](int t) LINATTN_LAMBDA {
        each<kErases ? kWrites - 1 : kWrites>(
            [&](int w) LINATTN_LAMBDA { values[t][w] = load(rows.values[t][w] + c); });
        Vec<T> sum = load(first[t] + c);
        each<kTokens * kWrites>([&](int i) LINATTN_LAMBDA {
          const int s = i / kWrites;
          if (s < t || (s == t && !kErases))
            sum += values[s][i % kWrites] * scores[index<kWrites>(t, s, i % kWrites)];
        });
        if (kErases) sum = values[t][kWrites - 1] = (load(rows.given[t] + c) - sum) * rows.gains[t];
        store(to[t] + c, sum);
      });
    });
  }
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
