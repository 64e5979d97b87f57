// The state before each chunk, for a backward pass that visits the chunks in reverse.
#pragma once

#include "cpu/attention/paired/matrices.h"
#include "cpu/attention/sweep.h"

namespace linattn::cpu::attention::LINATTN_ISA {

// One sweep forward keeps a checkpoint for each span of kSpan tokens, and the residuals of a rule
// that erases. A span's states are rebuilt from those when the first of them is asked for. They are
// transposed, so that a product with them sums over the value channels.
class SpanStates : KeySweep<float> {
 public:
  // It points the residuals of `problem` to memory of its own, which stays in the worker's cache.
  SpanStates(Problem& problem, const Plan& plan, const Pairing& pairing)
      : KeySweep(problem, plan),
        residual_rows_(problem.grad.residuals),
        chunks_(
            static_cast<int>(ceil_div<std::int64_t>(lesser(problem.key_length, kSpan), kChunk))),
        pair_rows_(padded(state_.kv.columns / 2)),
        pairs_(chunks_ * pair_rows_, problem.key_dim) {
    multiplier_ = make_multiplier<float, kSweep>({problem, state_, decay_.get(), ahead_}, pairing);
  }

  // Takes a task's forward route.
  void sweep(const Route& route) {
    task_ = route.task;
    const std::int64_t spans = span_count(task_);
    reserve(checkpoints_, spans * state_.kv.rows, problem_.value_dim);
    if (erases(problem_)) {
      reserve(residuals_, task_.keys.size(), problem_.value_dim);
      const std::int64_t stride = residuals_->stride * std::int64_t{sizeof(float)};
      residual_rows_ = {reinterpret_cast<std::byte*>(residuals_->data) - task_.keys.begin * stride,
                        0, 0, stride};
    }
    const Origin origin = origin_of(problem_, plan_, route);
    state_.load_from(origin.state, origin.row, task_.head);
    for (std::int64_t span = 0; span < spans; ++span) {
      std::memcpy(checkpoint(span), state_.kv.data, state_bytes());
      write_span(span, /*holds=*/span == spans - 1,
                 [&](const Chunk<float>& chunk, const Chunk<float>& next) {
                   load_writers(chunk, next);
                   rule_->save_writes(chunk, next);
                 });
    }
  }

  // The state before a chunk, in pairs of value channels.
  View<float> paired(const Chunk<float>& chunk) {
    if (span_of(chunk) != held_span_) rebuild(span_of(chunk));
    return {pairs_[place_of(chunk) * pair_rows_], pairs_.stride};
  }

  // The same in float32. Most spans never need that, so they are first rebuilt without it.
  View<float> exact(const Chunk<float>& chunk) {
    if (span_of(chunk) != held_span_ || !holds_exact_) {
      wants_exact_ = true;
      rebuild(span_of(chunk));
    }
    wants_exact_ = true;
    return exact_place(chunk);
  }

  // A chunk's decay, forward in time.
  const Decay<float, kSweep>& decay(const Chunk<float>& chunk) {
    load_decay(chunk, chunk);
    return *decay_;
  }

 private:
  static void reserve(std::unique_ptr<Matrix<float>>& matrix, std::int64_t rows, int width) {
    if (!matrix || matrix->rows < rows)
      matrix = std::make_unique<Matrix<float>>(static_cast<int>(rows), width);
  }

  std::int64_t span_of(const Chunk<float>& chunk) const {
    return (chunk.first_token() - task_.keys.begin) / kSpan;
  }
  int place_of(const Chunk<float>& chunk) const {
    return static_cast<int>((chunk.first_token() - task_.keys.begin) % kSpan / kChunk);
  }
  View<float> exact_place(const Chunk<float>& chunk) const {
    return {(*exact_)[place_of(chunk) * state_.kv.columns], exact_->stride};
  }
  float* checkpoint(std::int64_t span) const {
    return (*checkpoints_)[static_cast<int>(span) * state_.kv.rows];
  }
  std::size_t state_bytes() const { return state_.kv.rows * state_.kv.stride * sizeof(float); }

  // The writes round as they did in sweep(), where the next tokens' residuals corrected for that.
  void rebuild(std::int64_t span) {
    std::memcpy(state_.kv.data, checkpoint(span), state_bytes());
    write_span(span, /*holds=*/true, [&](const Chunk<float>& chunk, const Chunk<float>& next) {
      load_keys(chunk, next);
      rule_->load_written_values(chunk, next, nullptr, values_);
      rule_->prepare_grads(chunk, keys_, nullptr, *multiplier_);
    });
  }

  // Writes a span's chunks, each after load(chunk, next). If it `holds` the state before each, it
  // leaves out the last write.
  template <class Load>
  void write_span(std::int64_t span, bool holds, Load load) {
    const Range tokens = task_.keys.slice(span, kSpan);
    if (holds) {
      held_span_ = span;
      holds_exact_ = wants_exact_;
      wants_exact_ = false;
      if (holds_exact_)
        reserve(exact_, std::int64_t{chunks_} * state_.kv.columns, problem_.key_dim);
    }
    multiplier_->take_state();
    const auto visit = [&](const Chunk<float>& chunk, const Chunk<float>& next) {
      ahead_.clear();
      load(chunk, next);
      if (holds) hold(chunk);
      if (!holds || chunk.first_token() + kChunk < tokens.end) write_state(chunk, next);
    };
    for_each_chunk<float>(problem_, task_, tokens, task_.keys, kSweep, visit);
  }

  void hold(const Chunk<float>& chunk) {
    const Matrix<float>& kv = state_.kv;
    pair_columns(kv, paired(chunk));
    if (holds_exact_) transpose_into<float>(kv, kv.rows, kv.columns, exact_place(chunk));
  }

  Rows& residual_rows_;
  Task task_;
  const int chunks_;     // of a span
  const int pair_rows_;  // of one state
  Matrix<float> pairs_;
  std::unique_ptr<Matrix<float>> exact_;
  std::unique_ptr<Matrix<float>> checkpoints_;
  std::unique_ptr<Matrix<float>> residuals_;
  std::int64_t held_span_ = -1;
  bool holds_exact_ = false;
  bool wants_exact_ = false;  // whether exact() was called since the last span was held
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
