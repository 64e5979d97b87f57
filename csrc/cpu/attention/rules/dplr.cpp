// RWKV-7's rule, in the rows of attention/rules/dplr.h: the even rows of a chunk are given, and the
// odd ones are fed back. The build compiles this file once for each instruction set.
#include "cpu/attention/route_runner.h"

namespace linattn::cpu::attention::LINATTN_ISA {
namespace {

constexpr int kTokens = kChunk / 2;

// The tensor behind the given or the fed-back rows.
struct Source {
  const Rows& rows;
  DType dtype;
  int shift = 0;  // 1 if token t's row holds that of t + 1
};

struct Sources {
  Source given;
  Source fed_back;
};

// The keys or the queries. Their values are v and u, or the upstream gradients.
template <class T>
struct Party {
  Sources features;
  Sources feature_grads;
  Sources values;
  T value_scale;  // of the given ones

  static Party keys(const Problem& problem) {
    const DType dtype = problem.dtype;
    const Gradients& grad = problem.grad;
    return {{{problem.key, dtype}, {problem.low_rank.b, dtype}},
            {{grad.key, dtype}, {grad.low_rank.b, dtype}},
            {{problem.value, dtype}, {grad.residuals, state_dtype(dtype)}},
            1};
  }

  static Party queries(const Problem& problem) {
    const DType dtype = problem.dtype;
    const Gradients& grad = problem.grad;
    return {{{problem.query, dtype}, {problem.low_rank.a, dtype, 1}},
            {{grad.query, dtype}, {grad.low_rank.a, dtype, 1}},
            {{grad.out, dtype}, {grad.residual_grads, state_dtype(dtype), 1}},
            T(problem.scale)};
  }
};

// Forward in time the keys write and the queries read. In reverse they trade places.
template <class T, Sweep kDirection, bool kDifferentiates>
class DplrSweep : public SweepBase<T, kDirection> {
  using Base = SweepBase<T, kDirection>;
  static constexpr bool kForward = kDirection == Sweep::kForward;
  static constexpr bool kSolves = !(kForward && kDifferentiates);  // or else u is known

 public:
  DplrSweep(const Problem& problem, const Plan& plan)
      : Base(problem, plan),
        writing_(kForward ? Party<T>::keys(problem) : Party<T>::queries(problem)),
        reading_(kForward ? Party<T>::queries(problem) : Party<T>::keys(problem)) {}

 protected:
  using Base::problem_, Base::state_, Base::ahead_, Base::decay_, Base::multiplier_;
  static constexpr bool kTakesSpans = kDifferentiates;

  void open(const Route& route) {
    task_ = &route.task;
    only_sums_ = route.target >= 0 || !problem_.pool.needs_outputs();
    fed_back_.clear();
    if (kForward) take_tokens(task_->keys.begin - kTokens);  // the lead-in
  }

  void close() {
    if (!kForward) take_tokens(task_->keys.begin - kTokens);
  }

  void load_writers(const Chunk<T>& /*chunk*/, const Chunk<T>& next) {
    const int key_dim = problem_.key_dim;
    for (const Sources* features : {&writing_.features, &reading_.features}) {
      next.prefetch(features->given.rows, key_dim, ahead_);
      next.prefetch(features->fed_back.rows, key_dim, ahead_);
    }
    next.as(problem_.log_decay.dtype).prefetch(problem_.log_decay.rows, key_dim, ahead_);
    next.prefetch(writing_.values.given.rows, problem_.value_dim, ahead_);
    if (problem_.out) next.prefetch(problem_.out, problem_.value_dim, ahead_);
    if (!problem_.backward || only_sums_) return;
    const Gradients& grad = problem_.grad;
    next.in_state_dtype().prefetch(grad.residuals, problem_.value_dim, ahead_);
    if (!kDifferentiates) return;
    next.prefetch(reading_.values.given.rows, problem_.value_dim, ahead_);
    next.in_state_dtype().prefetch(grad.residual_grads, problem_.value_dim, ahead_);
    if (grad.log_decay) next.in_state_dtype().prefetch(grad.log_decay, key_dim, ahead_);
    if (kForward) return;
    for (const Rows* rows : {&grad.key, &grad.low_rank.b}) next.prefetch(*rows, key_dim, ahead_);
    next.prefetch(grad.value, problem_.value_dim, ahead_);
  }

  void advance(const Chunk<T>& chunk, const Chunk<T>& /*next*/, Sees /*sees*/) {
    for (const int first : {kForward ? 0 : kTokens, kForward ? kTokens : 0}) {
      if (first < chunk.size()) take_tokens(chunk.first_token() + first);
    }
  }

  void write_state(const Chunk<T>& chunk, const Chunk<T>& next) {
    advance(chunk, next, sees_of(kDirection));
  }

 private:
  __attribute__((noinline)) void take_tokens(std::int64_t first) {
    first_ = first;
    if constexpr (!kDifferentiates) {
      const auto row_of = [&](std::int64_t token) {
        return 2 * static_cast<int>(clamped<std::int64_t>(token - first, 0, kTokens));
      };
      multiplier_->use_rows({row_of(task_->keys.begin - 1), row_of(task_->keys.end)});
    }
    load_rows(writing_.features, writers_);
    load_rows(reading_.features, readers_);
    load_rows(writing_.values.given, 0, values_, writing_.value_scale);
    decay_->template load_channels<2>([&](TokenRows<T>& logs) {
      load_rows({problem_.log_decay.rows, problem_.log_decay.dtype}, 0, logs);
    });
    if constexpr (kSolves) {
      if (multiplier_->may_round()) inspect();
      multiplier_->score(writers_, readers_, sees_of(kDirection), scores_);
      score_second_writes(writers_, readers_);
      multiplier_->read(nullptr, results_);
      substitute();
      if (!only_sums_) store_results();
    } else {
      load_rows(writing_.values.fed_back, 1, values_);
    }
    if (kDifferentiates && !only_sums_) differentiate_readers();
    multiplier_->write(writers_, values_, nullptr);
  }

  // Gives the multiplier each fed-back reader's gain. For a = -beta k and b = k, |a|^2 |b|^2 / -a.b
  // is the delta rule's beta |k|^2. b goes into the odd rows of grads_, which a forward pass
  // leaves at zero.
  void inspect() {
    load_rows({problem_.low_rank.b, problem_.dtype, 1}, 1, grads_);
    T aa[kChunk];
    T bb[kChunk];
    T gains[kChunk];
    dot_rows<T>(readers_, readers_, grads_.columns, aa);
    dot_rows<T>(grads_, grads_, grads_.columns, bb);
    dot_rows<T>(readers_, grads_, grads_.columns, gains);
    for (int i = 0; i < kChunk; i += kLanes<T>) {
      const Vec<T> sizes = load(aa + i) * load(bb + i);
      store(gains + i, sizes == 0 ? Vec<T>{} : sizes / -load(gains + i));
    }
    multiplier_->inspect(gains);
  }

  // The row of a token that the sweep meets first sees the other too, which score() leaves out.
  void score_second_writes(const TokenRows<T>& writers, const TokenRows<T>& readers) {
    for (int i = kForward ? 0 : 1; i < kChunk; i += 2)
      scores_[i ^ 1][i] = dot(writers[i ^ 1], readers[i], writers.columns);
  }

  // Adds the chunk's own writes to the results, token by token, and so finds the fed-back values.
  void substitute() {
    const View<T> scores = scores_;
    const View<T> values = values_;
    const View<T> results = results_;
    for (int c = 0; c < values_.columns; c += kLanes<T>) {
      Vec<T> sums[kChunk];
      each<kChunk>([&](int i) LINATTN_LAMBDA { sums[i] = load(results[i] + c); });
      Vec<T> fed_back = load(fed_back_[0] + c);
      LINATTN_UNROLL
      for (int n = 0; n < kChunk; n += 2) {
        const int j = nth(kDirection, n) & ~1;
        const Vec<T> given = load(values[j] + c);
        store(values[j + 1] + c, fed_back);
        LINATTN_UNROLL
        for (int m = n; m < kChunk; ++m) {
          const int i = nth(kDirection, m);
          sums[i] = sums[i] + given * scores(j, i) + fed_back * scores(j + 1, i);
        }
        fed_back = sums[j + 1];
        store(results[j] + c, sums[j]);
        store(results[j + 1] + c, fed_back);
      }
      store(fed_back_[0] + c, fed_back);
    }
  }

  // The output, or dv. The backward pass also keeps u, or du.
  void store_results() const {
    const Gradients& grad = problem_.grad;
    const DType dtype = problem_.dtype;
    if (!problem_.backward)
      return store_rows(results_, 0, {problem_.out, dtype}, T(problem_.scale));
    if (kForward) return store_rows(values_, 1, writing_.values.fed_back);
    store_rows(results_, 0, {grad.value, dtype});
    store_rows(results_, 1, {grad.residual_grads, state_dtype(dtype)});
  }

  // A reader's gradient is the state that it sees, times the reader's own value.
  void differentiate_readers() {
    load_rows(reading_.values, reader_values_, reading_.value_scale);
    value_columns_.transpose_from(reader_values_);
    score(values_, value_columns_, sees_of(kDirection), scores_);
    score_second_writes(values_, reader_values_);
    T partners[kChunk];  // each row's score with the other of its token
    for (int i = 0; i < kChunk; ++i) {
      partners[i] = scores_(i ^ 1, i);
      scores_[i ^ 1][i] = 0;
    }
    read_keys(value_columns_, state_.kv, state_.z[0], scores_, writers_, Sees::kNone, grad_columns_,
              ahead_);
    grads_.transpose_from(grad_columns_);
    decay_->gather(&scores_, writers_, grads_);
    if (problem_.grad.log_decay) add_decay_terms();
    for (int i = 0; i < kChunk; ++i) {
      const T own = scores_(i, i);
      for (int c = 0; c < grads_.columns; c += kLanes<T>) {
        const Vec<T> undecayed =
            load(writers_[i] + c) * own + load(writers_[i ^ 1] + c) * partners[i];
        store(grads_[i] + c, load(grads_[i] + c) + undecayed);
      }
    }
    store_rows(grads_, 0, reading_.feature_grads.given);
    store_rows(grads_, 1, reading_.feature_grads.fed_back);
  }

  void add_decay_terms() const {
    for (int t = 0; t < kTokens; ++t) {
      if (!is_in_segment(first_ + t)) continue;
      T* terms = problem_.grad.log_decay.template at<T>(task_->batch, task_->head, first_ + t);
      decay_->add_channel_terms(terms, [&](int c) LINATTN_LAMBDA {
        return load(readers_[2 * t] + c) * load(grads_[2 * t] + c) +
               load(readers_[2 * t + 1] + c) * load(grads_[2 * t + 1] + c);
      });
    }
  }

  bool is_in_segment(std::int64_t token) const {
    return task_->keys.begin <= token && token < task_->keys.end;
  }
  bool is_live(std::int64_t token) const {
    return DplrRule::is_live(problem_, task_->batch, task_->keys, token);
  }

  // Calls visit(token, its row in the chunk, a function for its row in the tensor).
  template <class Visit>
  LINATTN_INLINE void for_each_row(const Source& source, int parity, Visit visit) const {
    std::byte* head = source.rows.at(task_->batch, task_->head);
    with_storage<T>(source.dtype, [&]<class Stored>() LINATTN_LAMBDA {
      for (int t = 0; t < kTokens; ++t) {
        const std::int64_t token = first_ + t + source.shift;
        visit(token, 2 * t + parity, [&]() LINATTN_LAMBDA {
          return reinterpret_cast<Stored*>(head + token * source.rows.row_stride);
        });
      }
    });
  }

  void load_rows(const Sources& from, TokenRows<T>& to, T given_scale = 1) const {
    load_rows(from.given, 0, to, given_scale);
    load_rows(from.fed_back, 1, to);
  }

  __attribute__((noinline)) void load_rows(const Source& from, int parity, TokenRows<T>& to,
                                           T scale = 1) const {
    const int width = to.width;
    for_each_row(from, parity, [&](std::int64_t token, int i, auto stored) LINATTN_LAMBDA {
      if (!is_live(token)) return to.clear_row(i);
      read_row(stored(), width, to[i], [=](Vec<T> x, int) LINATTN_LAMBDA { return x * scale; });
    });
  }

  __attribute__((noinline)) void store_rows(const TokenRows<T>& from, int parity, const Source& to,
                                            T scale = 1) const {
    const int width = from.width;
    for_each_row(to, parity, [&](std::int64_t token, int i, auto stored) LINATTN_LAMBDA {
      const T* row = from[i];
      if (is_live(token)) {
        write_row<T>(stored(), width, [=](int c) LINATTN_LAMBDA { return load(row + c) * scale; });
      } else if (is_in_segment(token)) {
        std::memset(stored(), 0, width * sizeof *stored());
      }
    });
  }

  const Party<T> writing_;
  const Party<T> reading_;
  const Task* task_ = nullptr;
  bool only_sums_ = false;
  std::int64_t first_ = 0;  // token of the rows below

  Features<T> writers_{problem_.key_dim};
  TokenRows<T> values_{problem_.value_dim};
  Features<T> readers_{problem_.key_dim};
  TokenRows<T> scores_{kChunk};
  TokenRows<T> results_{problem_.value_dim};
  Matrix<T> fed_back_{1, problem_.value_dim};  // the next token's value

  TokenRows<T> reader_values_{problem_.value_dim};
  TokenColumns<T> value_columns_{problem_.value_dim};
  TokenColumns<T> grad_columns_{problem_.key_dim};
  TokenRows<T> grads_{problem_.key_dim};
};

}  // namespace

template <class T, class Rule>
void sweep_with_rule(Pass pass, const Problem& problem, const Plan& plan, const Pairing& pairing,
                     Queue& queue) {
  if (sweep_of(pass) == Sweep::kReverse) {
    sweep_tasks<T, DplrSweep<T, Sweep::kReverse, true>>(pass, problem, plan, pairing, queue);
  } else if (pass == Pass::kQueryGrad) {
    sweep_tasks<T, DplrSweep<T, Sweep::kForward, true>>(pass, problem, plan, pairing, queue);
  } else {
    sweep_tasks<T, DplrSweep<T, Sweep::kForward, false>>(pass, problem, plan, pairing, queue);
  }
}

template void sweep_with_rule<float, DplrRule>(Pass, const Problem&, const Plan&, const Pairing&,
                                               Queue&);
template void sweep_with_rule<double, DplrRule>(Pass, const Problem&, const Plan&, const Pairing&,
                                                Queue&);

}  // namespace linattn::cpu::attention::LINATTN_ISA
