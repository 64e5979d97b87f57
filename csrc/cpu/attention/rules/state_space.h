// Mamba-2's rule and weighted writes within a chunk; attention/state_space.h has the equations.
#pragma once

#include "attention/rules/state_space.h"
#include "cpu/attention/rules/additive.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// One head's D, for each value channel.
template <class T>
void load_skip(const Problem& problem, int head, T* to) {
  const Gates& skip = problem.state_space.skip;
  if (skip.width <= 1) {
    const Vec<T> shared = splat(skip.of_head<T>(head));
    for (int c = 0; c < problem.value_dim; c += kLanes<T>) store(to + c, shared);
    return;
  }
  with_storage<T>(skip.dtype, [&]<class Stored>() {
    read_row(skip.rows.at<Stored>(0, head), skip.width, to, [](Vec<T> x, int) { return x; });
  });
}

template <class T>
LINATTN_INLINE Vec<T> sigmoids_of(Vec<T> x) {
  return sigmoid_from(x, tails_of<T>(x));
}

template <class T>
class ChunkRuleFor<T, StateSpaceRule> final : public ChunkRule<T> {
 public:
  ChunkRuleFor(const Problem& problem, const Plan& plan, Lookahead& ahead)
      : ChunkRule<T>(problem, plan, ahead),
        space_(problem.state_space),
        skip_(1, problem.value_dim),
        zeros_(1, problem.value_dim),
        values_(problem.value_dim),
        gates_(problem.value_dim),
        outputs_(problem.value_dim),
        query_columns_(problem.key_dim),
        output_columns_(problem.value_dim) {}

  void to_log_decays(const Chunk<T>& chunk, T (&gates)[kChunk]) override {
    if (!space_.has_rate()) return chunk.load_gates(space_.dt, steps_);
    const int head = chunk.task().head;
    if (head != skip_head_) load_skip(problem_, skip_head_ = head, skip_[0]);
    const HeadSteps<T> head_steps(space_, head);
    for (int i = 0; i < kChunk; i += kLanes<T>) {
      const Vec<T> dt = load(gates + i);
      const Vec<T> size = head_steps(dt, tails_of<T>(dt + head_steps.bias)).size;
      store(steps_ + i, size);
      store(gates + i, size * head_steps.rate);
    }
    for (int i = 0; i < kChunk; ++i) {
      if (!chunk.has_key(i)) steps_[i] = gates[i] = 0;
    }
  }

  void prepare_writes(const Chunk<T>& /*chunk*/, const Chunk<T>& next,
                      const Writes<T>& writes) override {
    prefetch_gates(next);
    const View<T> written = writes.values;  // copies, which no store can change
    const View<T> kept = values_;
    for (int c = 0; c < values_.columns; c += kLanes<T>) {
      each<kChunk>([&](int i) LINATTN_LAMBDA {
        const Vec<T> value = load(written[i] + c);
        store(kept[i] + c, value);
        store(written[i] + c, value * steps_[i]);
      });
    }
  }

  void finish_outputs(const Chunk<T>& chunk, TokenRows<T>& out) override {
    add_skip(out);
    apply_gate(chunk, out);
    divide(chunk, out);
  }

  void prepare_out_grads(const Chunk<T>& chunk, const Chunk<T>& next,
                         TokenRows<T>& out_grads) override {
    apply_gate(chunk, out_grads);
    divide(chunk, out_grads);
    prefetch_gates(next);
  }

  void load_written_values(const Chunk<T>& chunk, const Chunk<T>& next, const T* /*centre*/,
                           TokenRows<T>& to) override {
    ChunkRule<T>::load_written_values(chunk, next, nullptr, values_);
    each_vector([&](int i, int c)
                    LINATTN_LAMBDA { store(to[i] + c, load(values_[i] + c) * steps_[i]); });
  }

  // Stores du . v, turns du into dv, and adds to the span's share of d(skip).
  void differentiate_values(const Chunk<T>& chunk, const WriteGrads<T>& grads) override {
    const StateSpaceGrads& results = problem_.grad.state_space;
    T write_grads[kChunk];
    dot_rows<T>(grads.value_grads, values_, values_.columns, write_grads);
    std::memcpy(chunk.template row_of<T>(results.dt, 0), write_grads, chunk.size() * sizeof(T));
    each_vector([&](int i, int c) LINATTN_LAMBDA {
      T* grad = grads.value_grads[i] + c;
      store(grad, load(grad) * steps_[i] + load(grads.out_grads[i] + c) * load(skip_[0] + c));
    });
    if (!results.skip) return;
    const Task& task = chunk.task();
    const Span span = span_around(problem_, plan_, task, chunk.first_token());
    T* share = results.skip.at<T>(task.batch, task.head, span.share);
    T* sums = outputs_[0];
    read_row(share, problem_.value_dim, sums, [&](Vec<T> so_far, int c) LINATTN_LAMBDA {
      Vec<T> sum{};
      for (int i = 0; i < kChunk; ++i) sum += load(grads.out_grads[i] + c) * load(values_[i] + c);
      return so_far + sum;
    });
    std::memcpy(share, sums, problem_.value_dim * sizeof(T));
  }

  // Stores d(divisor). prepare_out_grads() has left the divisors' inverses.
  void differentiate_queries(const Chunk<T>& chunk, const Features<T>& queries,
                             const TokenRows<T>& query_grads) override {
    if (!space_.divisor) return;
    T dots[kChunk];
    dot_rows<T>(queries, query_grads, queries.columns, dots);
    T* results = chunk.template row_of<T>(problem_.grad.state_space.divisor, 0);
    for (int i = 0; i < chunk.size(); ++i)
      results[i] = chunk.has_key(i) ? -dots[i] * inverses_[i] : 0;
  }

  // Forms y again, for d(gate). prepare_out_grads() has left its other factor in gates_.
  void read_for_grads(const Chunk<T>& chunk, const Chunk<T>& next, const Features<T>& queries,
                      const Writes<T>& writes, View<T> transposed_kv) override {
    const Rows& results = problem_.grad.state_space.gate;
    if (!results) return;
    next.prefetch(results, problem_.value_dim, ahead_);
    writes.decay->score(writes.keys, queries, query_columns_, scores_);
    read_keys(query_columns_, transposed_kv, zeros_[0], scores_, writes.values, Sees::kEarlier,
              output_columns_, ahead_);
    outputs_.transpose_from(output_columns_);
    add_skip(outputs_);
    each_vector([&](int i, int c) LINATTN_LAMBDA {
      store(outputs_[i] + c, load(outputs_[i] + c) * load(gates_[i] + c));
    });
    chunk.store_values(outputs_, Side::kQuery, results);
  }

 private:
  using ChunkRule<T>::problem_, ChunkRule<T>::plan_, ChunkRule<T>::ahead_;

  // Calls visit(row, column) for each vector of a chunk of values.
  template <class Visit>
  LINATTN_INLINE void each_vector(Visit visit) const {
    const int columns = values_.columns;
    for (int i = 0; i < kChunk; ++i) {
      for (int c = 0; c < columns; c += kLanes<T>) visit(i, c);
    }
  }

  void add_skip(View<T> out) const {
    if (!space_.skip) return;
    const View<T> values = values_;
    for (int c = 0; c < values_.columns; c += kLanes<T>) {
      const Vec<T> skip = load(skip_[0] + c);
      each<kChunk>([&](int i) LINATTN_LAMBDA {
        store(out[i] + c, load(out[i] + c) + load(values[i] + c) * skip);
      });
    }
  }

  void divide(const Chunk<T>& chunk, View<T> rows) {
    if (!space_.divisor) return;
    chunk.load_gates(space_.divisor, inverses_);
    for (int i = 0; i < kChunk; ++i) inverses_[i] = chunk.has_key(i) ? 1 / inverses_[i] : 0;
    for (int i = 0; i < kChunk; ++i) scale_row(rows[i], values_.columns, inverses_[i]);
  }

  void prefetch_gates(const Chunk<T>& next) const {
    if (space_.gate) next.prefetch(space_.gate, problem_.value_dim, ahead_);
    if (!space_.has_rate()) next.prefetch(space_.dt, ahead_);
  }

  // Multiplies the rows by silu(gate), and leaves their product with its slope in gates_.
  void apply_gate(const Chunk<T>& chunk, View<T> rows) {
    if (!space_.gate) return;
    chunk.load_values(space_.gate, Side::kQuery, gates_);
    each_vector([&](int i, int c) LINATTN_LAMBDA {
      const Vec<T> gate = load(gates_[i] + c);
      const Vec<T> open = sigmoids_of<T>(gate);
      const Vec<T> row = load(rows[i] + c);
      store(rows[i] + c, row * (gate * open));
      store(gates_[i] + c, row * silu_slope(gate, open));
    });
  }

  const StateSpace& space_;
  T steps_[kChunk] = {};
  T inverses_[kChunk] = {};  // of the divisors
  int skip_head_ = -1;       // whose D is in skip_
  Matrix<T> skip_;
  Matrix<T> zeros_;
  TokenRows<T> values_;  // before the step size weighs them
  TokenRows<T> gates_;
  TokenRows<T> outputs_;
  TokenColumns<T> query_columns_;
  TokenColumns<T> output_columns_;
  TokenRows<T> scores_{kChunk};
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
