// The decay within a chunk, per token or per channel.
//
// In a sweep's order, gate 0 decays the state, token 0 writes and reads, gate 1 follows, and so on
// up to gate 16. A gate is its token's exp(g). Forward in time the last gate is 1, and in reverse
// the first. Every factor is a product of gates, so nothing is divided and -inf is an ordinary g.
// With a bonus, which only the forward pass takes, a token reads before its own gate.
#pragma once

#include "attention/decay_grad.h"
#include "cpu/attention/chunk.h"
#include "cpu/attention/products.h"
#include "cpu/attention/raw_gates.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// The row of a chunk that a sweep meets n-th.
LINATTN_INLINE constexpr int nth(Sweep sweep, int n) {
  return sweep == Sweep::kForward ? n : kChunk - 1 - n;
}

template <class T, Sweep kSweep>
class Decay {
 public:
  Decay(const Problem& problem, const Plan& plan)
      : problem_(problem),
        plan_(plan),
        per_channel_(problem.decays_per_channel() || problem.bonus),
        gates_(per_channel_ ? kGates : 1, per_channel_ ? problem.key_dim : kGates),
        total_(2, problem.key_dim),
        carried_(problem.key_dim),
        logs_(problem.log_decay.width),
        bonus_(1, problem.bonus.width) {}

  // to_logs(gates) turns a decay per token from what is stored into its logs, in place.
  template <class ToLogs>
  void load_chunk(const Chunk<T>& chunk, const Chunk<T>& next, Lookahead& ahead, ToLogs to_logs) {
    const Gates& gates = problem_.log_decay;
    if (!per_channel_) {
      T logs[kChunk];
      chunk.load_gates(gates, logs);
      to_logs(logs);
      set_per_token(logs);
      return next.prefetch(gates, ahead);
    }
    load_channels<1>([&](TokenRows<T>& logs) {
      chunk.as(gates.dtype).load_values(gates.rows, Side::kKey, logs);
      if (!problem_.raw_gates.has_decay()) return;
      const HeadDecay<T> raw(problem_, chunk.task().head);
      for (int i = 0; i < kChunk; ++i) {
        if (chunk.has_key(i)) raw.to_logs(logs[i], gates.width);
      }
    });
    next.as(gates.dtype).prefetch(gates.rows, gates.width, ahead);
    if (problem_.bonus) load_bonus(chunk.task().head);
  }

  // A decay per channel, whose logs fill(rows) puts in every kStride-th row. The other gates are 1.
  template <int kStride, class Fill>
  void load_channels(Fill fill) {
    constexpr int kAtOnce = 4;
    fill(logs_);
    for (int c = 0; c < logs_.columns; c += kLanes<T>) {
      Vec<T> total{};
      for (int row = 0; row < kChunk; row += kAtOnce * kStride) {
        Vec<T> x[kAtOnce];
        each<kAtOnce>([&](int i)
                          LINATTN_LAMBDA { total += x[i] = load(logs_[row + i * kStride] + c); });
        exp_of<T>(x);
        each<kAtOnce * kStride>([&](int i) LINATTN_LAMBDA {
          store(gates_[gate_of(row + i)] + c, i % kStride == 0 ? x[i / kStride] : splat(T(1)));
        });
      }
      store(gates_[gate_of(kChunk)] + c, splat(T(1)));
      set_total(c, total);
    }
  }

  // The decay over the whole chunk.
  ChannelDecays<T> total() const { return {total_[0], total_[1]}; }

  bool per_channel() const { return per_channel_; }

  // For a decay per token, kChunk factors: from the chunk's start to each reader, from writer j to
  // each reader, and from each writer to the chunk's end.
  const T* to_readers() const { return readers_; }
  const T* from_writer(int j) const { return pairs_[j]; }
  const T* from_writers() const { return writers_; }

  // score() for rows of key channels, each pair decayed. `columns` becomes the transposed readers,
  // decayed for reading the state.
  void score(const TokenRows<T>& writers, const TokenRows<T>& readers, TokenColumns<T>& columns,
             Matrix<T>& scores) const {
    columns.transpose_from(readers);
    if (per_channel_) {
      score_per_channel(writers, columns, scores);
      if (problem_.bonus) score_own_writes(writers, readers, scores);
      return;
    }
    LINATTN_ISA::score(writers, columns, sees_of(kSweep), scores);
    for (int i = 0; i < kChunk; i += kLanes<T>) {
      for (int j = 0; j < kChunk; ++j) multiply(scores[j] + i, load(pairs_[j] + i));
      const Vec<T> factors = load(readers_ + i);
      for (int k = 0; k < columns.rows; ++k) multiply(columns[k] + i, factors);
    }
  }

  // Rows of key channels as they are at the chunk's end, to be written into the state.
  const TokenRows<T>& carry(const TokenRows<T>& writers) {
    for (int c = 0; c < writers.columns; c += kLanes<T>) {
      Vec<T> factor = splat(T(1));
      LINATTN_UNROLL
      for (int n = kChunk - 1; n >= 0; --n) {
        const int j = nth(kSweep, n);
        factor = per_channel_ ? factor * load(gates_[n + 1] + c) : splat(writers_[j]);
        store(carried_[j] + c, load(writers[j] + c) * factor);
      }
    }
    return carried_;
  }

  // Adds scores[j][i] writers[j], decayed, to rows[i] for each writer j before reader i. No scores
  // means ones. If kFromState, the rows hold a reading of the state, which is decayed too.
  template <bool kFromState = true>
  void gather(const Matrix<T>* scores, const TokenRows<T>& writers, TokenRows<T>& rows) const {
    T weights[kChunk][kChunk];
    for (int j = 0; j < kChunk; ++j) {
      for (int i = 0; i < kChunk; i += kLanes<T>) {
        const Vec<T> pairs = per_channel_ ? splat(T(1)) : load(pairs_[j] + i);
        store(weights[j] + i, scores == nullptr ? pairs : pairs * load((*scores)[j] + i));
      }
    }
    for (int c = 0; c < rows.columns; c += kLanes<T>) {
      if (per_channel_) {
        gather_column<true, kFromState>(weights, writers, rows, c);
      } else {
        gather_column<false, kFromState>(weights, writers, rows, c);
      }
    }
  }

  // Adds the terms of decay_grad.h, given features and their gradient from other tokens.
  void add_terms(const Chunk<T>& chunk, const TokenRows<T>& features,
                 const TokenRows<T>& grads) const {
    const Rows& terms = problem_.grad.log_decay;
    if (!terms) return;
    T dots[kChunk];
    if (!per_channel_) dot_rows<T>(features, grads, features.columns, dots);
    auto* row = chunk.template row_of<std::byte>(terms, 0);
    for (int i = 0; i < chunk.size(); ++i, row += terms.row_stride) {
      T* to = reinterpret_cast<T*>(row);
      if (!per_channel_) {
        add_decay_term(plan_, kSweep, dots[i], *to);
        continue;
      }
      add_channel_terms(
          to, [&](int c) LINATTN_LAMBDA { return load(features[i] + c) * load(grads[i] + c); });
    }
  }

  // The same for one token's row of terms, given term(c) for each vector of channels.
  template <class Term>
  LINATTN_INLINE void add_channel_terms(T* to, Term term) const {
    const int width = problem_.key_dim;
    write_row<T>(to, width, [&](int c) LINATTN_LAMBDA {
      const auto so_far = [&]() LINATTN_LAMBDA {
        return width - c < kLanes<T> ? load_some<T>(to + c, width - c) : load(to + c);
      };
      return with_decay_term(plan_, kSweep, term(c), so_far);
    });
  }

 private:
  static constexpr int kGates = kChunk + 1;

  LINATTN_INLINE static void multiply(T* at, Vec<T> by) { store(at, load(at) * by); }
  static constexpr int gate_of(int row) { return kSweep == Sweep::kForward ? row : kChunk - row; }

  // Whether each of the readers from `first` on comes after the n-th token.
  LINATTN_INLINE static auto come_after(int n, int first) {
    const T row = T(nth(kSweep, n) - first);
    return kSweep == Sweep::kForward ? lane_numbers<T>() > row : lane_numbers<T>() < row;
  }

  void set_total(int c, Vec<T> log) {
    const auto factor = decay_factor<T>(log);
    store(total_[0] + c, factor.high);
    store(total_[1] + c, factor.low);
  }

  void set_per_token(T (&logs)[kChunk]) {
    Vec<T> total{};
    for (int i = 0; i < kChunk; i += kLanes<T>) total += load(logs + i);
    set_total(0, splat(sum_lanes<T>(total)));
    for (int c = kLanes<T>; c < total_.columns; c += kLanes<T>) {
      for (int term = 0; term < 2; ++term) store(total_[term] + c, load(total_[term]));
    }
    for (int i = 0; i < kChunk; i += kLanes<T>) store(logs + i, exp_of<T>(load(logs + i)));
    T* gates = gates_[0];
    gates[gate_of(kChunk)] = 1;
    for (int row = 0; row < kChunk; ++row) gates[gate_of(row)] = logs[row];

    for (int i = 0; i < kChunk; i += kLanes<T>) {
      Vec<T> pairs = splat(T(1));
      LINATTN_UNROLL
      for (int n = kChunk - 1; n >= 0; --n) {
        pairs = come_after(n, i) ? pairs * gates[n + 1] : splat(T(1));
        store(pairs_[nth(kSweep, n)] + i, pairs);
      }
      store(readers_ + i, pairs * gates[0]);
    }
    for (int j = 0; j < kChunk; ++j)
      writers_[j] = pairs_[j][nth(kSweep, kChunk - 1)] * gates[kChunk];
  }

  // Takes each channel of the readers back through the gates, past every writer.
  void score_per_channel(const TokenRows<T>& writers, TokenColumns<T>& columns,
                         Matrix<T>& scores) const {
    constexpr int kAtOnce = 4;
    const View<T> gates = gates_;
    const View<T> keys = writers;
    const int lag = problem_.bonus ? 1 : 0;  // the gates that a reader skips
    for (int i = 0; i < kChunk; i += kLanes<T>) {
      Vec<T> sums[kChunk] = {};
      for (int k = 0; k < columns.rows; k += kAtOnce) {
        Vec<T> fresh[kAtOnce];
        Vec<T> decayed[kAtOnce];
        LINATTN_UNROLL
        for (int c = 0; c < kAtOnce; ++c) decayed[c] = fresh[c] = load(columns[k + c] + i);
        for (int n = kChunk - 1; n >= 0; --n) {
          const auto after = come_after(n + lag, i);
          Vec<T> sum = sums[n];
          LINATTN_UNROLL
          for (int c = 0; c < kAtOnce; ++c) {
            decayed[c] = after ? decayed[c] * gates(n + 1, k + c) : fresh[c];
            sum += decayed[c] * keys(nth(kSweep, n), k + c);
          }
          sums[n] = sum;
        }
        const auto after = come_after(lag - 1, i);
        LINATTN_UNROLL
        for (int c = 0; c < kAtOnce; ++c)
          store(columns[k + c] + i, after ? decayed[c] * gates(0, k + c) : fresh[c]);
      }
      for (int n = 0; n < kChunk; ++n) {
        store(scores[nth(kSweep, n)] + i, come_after(n - 1, i) ? sums[n] : Vec<T>{});
      }
    }
  }

  void load_bonus(int head) {
    const Gates& bonus = problem_.bonus;
    with_storage<T>(bonus.dtype, [&]<class Stored>() {
      read_row(bonus.rows.at<Stored>(0, head), bonus.width, bonus_[0],
               [](Vec<T> u, int) { return u; });
    });
  }

  // scores[i][i] = readers[i] . (bonus writers[i])
  void score_own_writes(View<T> writers, const TokenRows<T>& readers, Matrix<T>& scores) const {
    for (int i = 0; i < kChunk; ++i) {
      Vec<T> sum{};
      for (int c = 0; c < readers.columns; c += kLanes<T>)
        sum += load(readers[i] + c) * load(bonus_[0] + c) * load(writers[i] + c);
      scores[i][i] = sum_lanes<T>(sum);
    }
  }

  template <bool kPerChannel, bool kFromState>
  LINATTN_INLINE void gather_column(const T (&weights)[kChunk][kChunk], View<T> writers,
                                    View<T> rows, int c) const {
    const View<T> gates = gates_;
    Vec<T> sums[kChunk] = {};
    Vec<T> through = kPerChannel ? load(gates[0] + c) : Vec<T>{};
    LINATTN_UNROLL
    for (int n = 0; n < kChunk; ++n) {
      const int j = nth(kSweep, n);
      const Vec<T> factor = kPerChannel ? through : splat(readers_[j]);
      store(rows[j] + c, load(rows[j] + c) * (kFromState ? factor : splat(T(1))) + sums[n]);
      const Vec<T> writer = load(writers[j] + c);
      const Vec<T> gate = kPerChannel ? load(gates[n + 1] + c) : Vec<T>{};
      through *= gate;
      LINATTN_UNROLL
      for (int m = n + 1; m < kChunk; ++m) {
        sums[m] += writer * weights[j][nth(kSweep, m)];
        if (kPerChannel) sums[m] *= gate;
      }
    }
  }

  const Problem& problem_;
  const Plan& plan_;
  const bool per_channel_;
  Matrix<T> gates_;  // a row per gate, or all in one row
  Matrix<T> total_;  // the high and the low terms of a DecayFactor for each channel
  TokenRows<T> carried_;
  TokenRows<T> logs_;  // of a decay per channel
  Matrix<T> bonus_;

  // For a decay per token: from a writer to a later reader, to a reader, and from a writer.
  T pairs_[kChunk][kChunk] = {};
  T readers_[kChunk] = {};
  T writers_[kChunk] = {};
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
