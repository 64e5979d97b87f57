// One token of a step: its operands as whole vectors of T, and the last touches to its output.
#pragma once

#include "attention/normalizer.h"
#include "attention/rules.h"
#include "cpu/attention/raw_gates.h"
#include "cpu/attention/rules/state_space.h"
#include "cpu/attention/token_decay.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// Room for K or V numbers. The excess keeps the first columns in different sets of the cache.
template <class T>
using TokenRow = T[kMaxDim + 9 * kCacheLine / sizeof(T)];

// Where a token lies. `head` is an output head.
struct TokenPlace {
  std::int64_t batch = 0;
  int head = 0;
  std::int64_t time = 0;
};

LINATTN_INLINE std::byte* row_in(const Rows& rows, const TokenPlace& at) {
  const int head = rows.sharing == 1 ? at.head : at.head / rows.sharing;  // mostly saves a division
  return rows.data + at.batch * rows.batch_stride + head * rows.head_stride +
         at.time * rows.row_stride;
}

// Calls visit(column) for each vector of a row.
template <class T, class Visit>
LINATTN_INLINE void along(int width, Visit visit) {
  for (int c = 0; c < width; c += kLanes<T>) visit(c);
}

LINATTN_INLINE void clear_output(const Problem& problem, const TokenPlace& at) {
  std::memset(problem.out.at(at.batch, at.head, at.time), 0,
              std::size_t(problem.value_dim) * size_of(problem.dtype));
}

// What a token does to the state. Operands are padded with zeros to whole vectors.
template <class T>
struct alignas(kVectorBytes) Token {
  // Becomes a token that changes nothing.
  LINATTN_INLINE void clear() {
    writes = 0;
    keys[0] = keys[1] = value = eraser = kZeros<T>;
    decay = TokenDecay<T>::none();
  }

  struct {
    TokenRow<T> keys[2], value, eraser, kept, rate;
  } copies;  // room for the operands that cannot be used where they lie

  int writes;  // products of a key and a value that it adds
  const T* keys[2];
  const T* value;
  const T* eraser;  // what a rule that erases reads the state with
  TokenDecay<T> decay;
};

// Moves tokens between the call's tensors and vectors of T. With kPrefetches, reading a row of a
// token also prefetches the same row of the next head.
template <class T, bool kPrefetches>
class TokenAccess {
 public:
  explicit TokenAccess(const Problem& problem) : problem_(problem) {}

  // For a token that is not ignored.
  LINATTN_INLINE void load_token(const TokenPlace& at, Token<T>& token) const {
    const int width = problem_.key_dim;
    auto& copies = token.copies;
    const T* key = features(problem_.key, at, copies.keys[0]);
    token.writes = 1;
    token.keys[0] = token.eraser = key;
    token.value = tokens(problem_.value, at, problem_.value_dim, copies.value);
    if (problem_.state_space) {
      const auto gate = StateSpaceRule::Decays<T>(problem_, at.batch, at.head).gate(at.time);
      T* weighed = copies.keys[0];
      along<T>(width, [&](int c) { store(weighed + c, load(key + c) * gate.step.size); });
      token.keys[0] = weighed;
      set_decay(gate.log, token);
    } else if (problem_.log_decay.width == 1) {
      set_decay(problem_.log_decay_of<T>(at.batch, at.head)(at.time), token);
    } else if (problem_.log_decay) {
      load_channel_decays(at, token);
    } else {
      token.decay = TokenDecay<T>::none();
    }
    if (!problem_.low_rank) return;
    token.writes = 2;
    token.eraser = tokens(problem_.low_rank.a, at, width, copies.eraser);
    token.keys[1] = tokens(problem_.low_rank.b, at, width, copies.keys[1]);
  }

  LINATTN_INLINE const T* query(const TokenPlace& at, T* copy) const {
    return features(problem_.query, at, copy);
  }

  // The weight of the token's own value in its output, under RWKV-6's bonus.
  LINATTN_INLINE T bonus_score(int head, const T* query, const T* key) {
    const T* bonus = weights(problem_.bonus, head);
    Vec<T> sum{};
    along<T>(problem_.key_dim,
             [&](int c) { sum += load(query + c) * load(bonus + c) * load(key + c); });
    return sum_lanes<T>(sum);
  }

  // Stores weight * y as the token's output, after Mamba-2's skip and gate, which overwrite y, and
  // over any divisor.
  LINATTN_INLINE void store_output(const TokenPlace& at, const Token<T>& token, T* y, T weight) {
    const StateSpace& space = problem_.state_space;
    const int width = problem_.value_dim;
    const T* value = token.value;
    if (space.skip.width == 1) {
      const T skip = space.skip.of_head<T>(at.head);
      along<T>(width, [&](int c) { store(y + c, load(y + c) + load(value + c) * skip); });
    } else if (space.skip) {
      const T* skip = weights(space.skip, at.head);
      along<T>(width, [&](int c) { store(y + c, load(y + c) + load(value + c) * load(skip + c)); });
    }
    if (space.gate) {
      const T* z = tokens(space.gate, at, width, weights_);
      along<T>(width, [&](int c) {
        store(y + c, load(y + c) * (load(z + c) * sigmoids_of<T>(load(z + c))));
      });
    }
    if (space.divisor) weight *= space.inverse_divisor<T>(at.batch, at.head, at.time);
    with_storage<T>(problem_.dtype, [&]<class Stored>() LINATTN_LAMBDA {
      write_row<T>(reinterpret_cast<Stored*>(row_in(problem_.out, at)), width,
                   [&](int c) LINATTN_LAMBDA { return load(y + c) * weight; });
    });
  }

 private:
  // The row as whole vectors of T: itself if it is that already, and otherwise a copy.
  LINATTN_INLINE static const T* as_vectors(const std::byte* row, DType dtype, int width, T* copy) {
    if (size_of(dtype) == sizeof(T) && width % kLanes<T> == 0)
      return reinterpret_cast<const T*>(row);
    copy_row(row, dtype, width, copy);
    return copy;
  }

  __attribute__((noinline)) static void copy_row(const std::byte* row, DType dtype, int width,
                                                 T* to) {
    with_storage<T>(dtype, [&]<class Stored>() LINATTN_LAMBDA {
      read_row(reinterpret_cast<const Stored*>(row), width, to, [](Vec<T> x, int) { return x; });
    });
  }

  LINATTN_INLINE const T* vectors_of(const Rows& rows, const TokenPlace& at, DType dtype, int width,
                                     T* copy) const {
    const std::byte* row = row_in(rows, at);
    for (int i = 0; kPrefetches && i < width * size_of(dtype); i += kCacheLine)
      __builtin_prefetch(row + rows.head_stride + i, 0, 2);
    return as_vectors(row, dtype, width, copy);
  }

  LINATTN_INLINE const T* tokens(const Rows& rows, const TokenPlace& at, int width, T* copy) const {
    return vectors_of(rows, at, problem_.dtype, width, copy);
  }

  // Numbers that all tokens of the head share.
  LINATTN_INLINE const T* weights(const Gates& gates, int head) {
    return as_vectors(gates.rows.at(0, head), gates.dtype, gates.width, weights_);
  }

  LINATTN_INLINE const T* features(const Rows& rows, const TokenPlace& at, T* copy) const {
    const T* given = tokens(rows, at, problem_.key_dim, copy);
    if (problem_.feature_map == FeatureMap::kIdentity) return given;
    map_features(given, copy);
    return copy;
  }

  __attribute__((noinline)) void map_features(const T* given, T* to) const {
    read_features(problem_.feature_map, given, problem_.key_dim, to);
  }

  LINATTN_INLINE void load_channel_decays(const TokenPlace& at, Token<T>& token) const {
    const Gates& gates = problem_.log_decay;
    const T* logs = vectors_of(gates.rows, at, gates.dtype, gates.width, token.copies.rate);
    if (problem_.raw_gates.has_decay()) logs = logs_of_raw(logs, at.head, token.copies.rate);
    int c = 0;
    for (; c + 4 * kLanes<T> <= gates.width; c += 4 * kLanes<T>)
      store_decays<4>(c, logs + c, token);
    for (; c < gates.width; c += kLanes<T>) store_decays<1>(c, logs + c, token);
    token.decay = {token.copies.kept, token.copies.rate, TokenDecay<T>::kPerChannel};
  }

  __attribute__((noinline)) const T* logs_of_raw(const T* projections, int head, T* logs) const {
    const HeadDecay<T> decay(problem_, head);
    read_row(projections, problem_.key_dim, logs,
             [&](Vec<T> a, int c) LINATTN_LAMBDA { return decay.log_decay(a, c); });
    return logs;
  }

  // Stores the decays of kCount vectors of logs, from channel c on.
  template <int kCount>
  LINATTN_INLINE static void store_decays(int c, const T* logs, Token<T>& token) {
    Vec<T> rounded[kCount];
    each<kCount>([&](int i) LINATTN_LAMBDA { rounded[i] = load(logs + i * kLanes<T>); });
    exp_of<T>(rounded);
    each<kCount>([&](int i) LINATTN_LAMBDA {
      const Vec<T> log = load(logs + i * kLanes<T>);
      store_decay(c + i * kLanes<T>, DecayFactor<Vec<T>>::template of<T>(log, rounded[i]), token);
    });
  }

  LINATTN_INLINE static void store_decay(int c, DecayFactor<Vec<T>> factor, Token<T>& token) {
    const auto [high, low] = factor;
    store(token.copies.kept + c, high == 1 ? high : Vec<T>{});
    store(token.copies.rate + c, high == 1 ? low : high);
  }

  // One log decay for all channels.
  LINATTN_INLINE static void set_decay(T log, Token<T>& token) {
    store_decay(0, decay_factor<T>(splat(log)), token);
    token.decay = {token.copies.kept, token.copies.rate, TokenDecay<T>::kShared};
  }

  const Problem& problem_;
  alignas(kVectorBytes) TokenRow<T> weights_;
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
