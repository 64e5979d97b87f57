// The plain forward pass for bfloat16, on the dot product of pairs, which has twice the rate. Every
// operand is rounded to bfloat16, as on tensor cores; the sums and the state stay float32.
#pragma once

#include "cpu/attention/sweep.h"
#include "cpu/tiles/pairs.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// A product's operands are paired along the index that it sums over.
template <class T>
class PairedOutput : public KeySweep<T> {
 public:
  PairedOutput(const Problem& problem, const Plan& plan)
      : KeySweep<T>(problem, plan),
        queries_(problem.key_dim),
        out_(problem.value_dim),
        channel_pairs_(state_.kv.rows / 2),
        query_columns_(state_.kv.rows / 2),
        key_pairs_(kChunk / 2, problem.key_dim),
        value_pairs_(kChunk / 2, problem.value_dim),
        state_pairs_(state_.kv.rows / 2, problem.value_dim) {}

 protected:
  using Base = KeySweep<T>;
  using Base::problem_, Base::state_, Base::ahead_, Base::keys_, Base::values_;
  static constexpr bool kTakesSpans = false;

  void take_state() { pair_rows(state_.kv, state_pairs_); }

  void write_state(const Chunk<T>& /*chunk*/, const Chunk<T>& /*next*/) {
    pair_rows(keys_, key_pairs_);
    pair_rows(values_, value_pairs_);
    for_each_band<T>(out_.columns, [&](auto band) LINATTN_LAMBDA { write_band<false>(band); });
    state_.add_to_z(keys_);
  }

  void advance(const Chunk<T>& chunk, const Chunk<T>& next, Sees sees) {
    chunk.load_features(problem_.query, Side::kQuery, queries_);
    next.prefetch(problem_.query, problem_.key_dim, ahead_);
    next.prefetch(problem_.out, problem_.value_dim, ahead_);
    pair_channels(queries_);
    query_columns_.transpose_from(channel_pairs_);
    const bool causal = sees != Sees::kNone;
    if (causal) {
      pair_channels(keys_);
      score<T, PairProduct>(channel_pairs_, query_columns_, sees, scores_);
      pair_rows(scores_, score_pairs_);
      pair_rows(keys_, key_pairs_);
      pair_rows(values_, value_pairs_);
    }
    weigh(chunk);
    read_then_write(causal);
    if (causal) state_.add_to_z(keys_);
    chunk.store_values(out_, Side::kQuery, problem_.out);
  }

 private:
  static_assert(kLanes<T> == kChunk);

  static void pair_rows(View<T> from, Matrix<T>& to) {
    const View<T> pairs = to;
    const int columns = to.columns;
    for (int r = 0; r < to.rows; ++r) {
      for (int c = 0; c < columns; c += kLanes<T>) {
        store(pairs[r] + c, pair_lanes(load(from[2 * r] + c), load(from[2 * r + 1] + c)));
      }
    }
  }

  void pair_channels(const TokenRows<T>& features) {
    const View<T> from = features;
    const View<T> to = channel_pairs_;
    const int columns = features.columns;
    for (int c = 0; c < columns; c += 2 * kLanes<T>) {
      const bool whole = c + kLanes<T> < columns;
      LINATTN_UNROLL
      for (int i = 0; i < kChunk; ++i) {
        const Vec<T> second = whole ? load(from[i] + c + kLanes<T>) : Vec<T>{};
        store(to[i] + c / 2, pair_neighbours(load(from[i] + c), second));
      }
    }
  }

  // With the scores as they were rounded, so that a token's weights still sum to 1.
  void weigh(const Chunk<T>& chunk) {
    if (!problem_.normalize) return store(weights_, splat(T(problem_.scale)));
    constexpr auto kOnes = __builtin_bit_cast(T, 0x3f803f80);
    dot_rows<T>(queries_, {state_.z[0], 0}, queries_.columns, weights_);
    Vec<T> sum{};
    for (int j = 0; j < kChunk / 2; ++j) PairProduct::add(sum, load(score_pairs_[j]), kOnes);
    store(weights_, load(weights_) + sum);
    chunk.weigh_outputs(weights_);
  }

  __attribute__((noinline)) void read_then_write(bool causal) {
    const Transposed<T> scores{score_pairs_};
    const Transposed<T> queries{query_columns_};
    for_each_band<T>(out_.columns, [&](auto band) LINATTN_LAMBDA {
      band.for_each_tile(kChunk, [&](auto tile) LINATTN_LAMBDA {
        if (causal) tile.add_product(scores, value_pairs_, 0, tile.row_end() / 2, PairProduct{});
        tile.add_product(queries, state_pairs_, state_pairs_.rows, ahead_, PairProduct{});
        tile.store_to(out_,
                      [&](Vec<T> sum, int i, int) LINATTN_LAMBDA { return sum * weights_[i]; });
      });
      if (causal) write_band<true>(band);
    });
  }

  // If `kPairs`, it also renews state_pairs_.
  template <bool kPairs, int kVectors>
  LINATTN_INLINE void write_band(Band<T, kVectors> band) {
    const View<T> state = state_.kv;
    const View<T> pairs = state_pairs_;
    band.for_each_tile(state_.kv.rows, [&](auto tile) LINATTN_LAMBDA {
      tile.add_product(Transposed<T>{key_pairs_}, value_pairs_, kChunk / 2, ahead_, PairProduct{});
      Vec<T> above[kVectors] = {};
      tile.store_to(state, [&](Vec<T> sum, int r, int c) LINATTN_LAMBDA {
        Vec<T>& other = above[(c - tile.column) / kLanes<T>];
        sum += load(state[r] + c);
        if (kPairs && (r - tile.row) % 2 == 1) store(pairs[r / 2] + c, pair_lanes(other, sum));
        return other = sum;
      });
    });
  }

  Features<T> queries_;
  TokenRows<T> scores_{kChunk};
  TokenRows<T> out_;
  TokenRows<T> channel_pairs_;  // of the queries, and then of the keys
  TokenColumns<T> query_columns_;
  Matrix<T> score_pairs_{kChunk / 2, kChunk};
  Matrix<T> key_pairs_;
  Matrix<T> value_pairs_;
  Matrix<T> state_pairs_;
  T weights_[kChunk] = {};
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
