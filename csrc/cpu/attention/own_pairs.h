// The pairs of a chunk in which a token reads its own writes under their own weights. The sweeps
// leave those pairs out of their scores, and add them here. attention/state_space.h has the
// equations.
#pragma once

#include "cpu/attention/chunk.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// A token's positions differ only in their last bits. So position i meets each of them as i ^ n,
// for n below the rank, and a number for each pair is stored by n and i.
template <class T>
class OwnPairs {
  using Rows = TokenRows<T>;

 public:
  explicit OwnPairs(const Problem& problem)
      : problem_(problem), rank_(problem.state_space.rank), values_(problem.value_dim) {}

  // Loads the own weights and v, for the add_to_...() members.
  void load_chunk(const Chunk<T>& chunk, const Chunk<T>& next, Lookahead& ahead) {
    chunk.load_gates(problem_.state_space.own, weights_);
    chunk.load_values(problem_.value, Side::kKey, values_);
    next.prefetch(problem_.state_space.own, ahead);
  }

  void hide_in(View<T> scores) const {
    each_pair([&](int n, int i) { scores[i][i ^ n] = 0; });
  }

  void add_to_outputs(const Rows& queries, const Rows& keys, Rows& out) {
    find_dots(queries, keys, scores_);
    add_pairs(out, values_,
              [&](int n, int i) { return scale() * weights_[i ^ n] * scores_[n][i]; });
  }

  // `scale` is what `out_grads` lack of the call's.
  void add_to_query_grads(const Rows& out_grads, T scale, const Rows& keys, Rows& query_grads) {
    find_dots(out_grads, values_, score_grads_);
    add_pairs(query_grads, keys,
              [&](int n, int i) { return scale * weights_[i ^ n] * score_grads_[n][i]; });
  }

  // Also stores the own weights' gradient. `out_grads` have the scale.
  void add_to_value_grads(const Chunk<T>& chunk, const Rows& queries, const Rows& keys,
                          const Rows& out_grads, Rows& value_grads) {
    find_dots(queries, keys, scores_);
    find_dots(out_grads, values_, score_grads_);
    add_pairs(value_grads, out_grads,
              [&](int n, int j) { return weights_[j] * scores_[n][j ^ n]; });
    T sums[kChunk] = {};
    each_pair([&](int n, int i) { sums[i ^ n] += scores_[n][i] * score_grads_[n][i]; });
    std::memcpy(chunk.template row_of<T>(problem_.grad.state_space.own, 0), sums,
                chunk.size() * sizeof(T));
  }

  // After add_to_value_grads().
  void add_to_key_grads(const Rows& queries, Rows& key_grads) const {
    add_pairs(key_grads, queries,
              [&](int n, int j) { return weights_[j] * score_grads_[n][j ^ n]; });
  }

 private:
  T scale() const { return T(problem_.scale); }

  template <class Visit>
  LINATTN_INLINE void each_pair(Visit visit) const {
    for (int n = 0; n < rank_; ++n) {
      for (int i = 0; i < kChunk; ++i) visit(n, i);
    }
  }

  // dots[n][i] = readers[i] . writers[i ^ n]
  void find_dots(const Rows& readers, View<T> writers, T (&dots)[kMaxRank][kChunk]) const {
    for (int n = 0; n < rank_; ++n) dot_rows<T>(readers, writers, readers.columns, dots[n], n);
  }

  // to[i] += factor(n, i) from[i ^ n], for each n
  template <class Factor>
  void add_pairs(Rows& to, View<T> from, Factor factor) const {
    const int width = to.columns;
    const View<T> sums = to;
    each_pair([&](int n, int i) LINATTN_LAMBDA {
      const T own = factor(n, i);
      for (int c = 0; c < width; c += kLanes<T>)
        store(sums[i] + c, load(sums[i] + c) + load(from[i ^ n] + c) * own);
    });
  }

  const Problem& problem_;
  const int rank_;
  Rows values_;  // before any weight
  T weights_[kChunk] = {};
  T scores_[kMaxRank][kChunk] = {};       // q . k
  T score_grads_[kMaxRank][kChunk] = {};  // d(out) . v
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
