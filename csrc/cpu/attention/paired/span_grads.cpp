// All gradients of a gated bfloat16 call in one reverse sweep. Below, q and k stand for the
// features and u for the values as they were written.
//
// The sweeps of query_grad.h and key_grad.h cannot round the states that they read: the decay's
// gradient is a running sum of their terms, in which those errors would not cancel. This sweep has
// both S and dS at each chunk, so that sum starts afresh there. It adds to KeyGrad's work on dS:
//
//   dq = S d(out)     dk = dS u - S dv (the latter under a rule that erases)
//
// each with the pairs within the chunk. The build compiles this file once for each instruction set.
#if LINATTN_VECTOR_BYTES == 64

#include "cpu/attention/key_grad.h"
#include "cpu/attention/paired/span_states.h"
#include "cpu/attention/route_runner.h"

namespace linattn::cpu::attention::LINATTN_ISA {
namespace {

class SpanGrads : public KeyGrad<float> {
 public:
  SpanGrads(const Problem& problem, const Plan& plan, SpanStates& states, const PairGemm& gemm)
      : KeyGrad(problem, plan),
        states_(states),
        erases_(erases(problem)),
        products_(gemm, kChunk, state_.kv.columns / 2, ahead_) {}

 protected:
  static constexpr bool kTakesSpans = false;

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): RouteRunner calls this one
  void advance(const Chunk<float>& chunk, const Chunk<float>& next, Sees sees) {
    const Gradients& results = problem_.grad;
    load_keys(chunk, next);
    rule_->load_written_values(chunk, next, nullptr, values_);
    next.prefetch(results.value, problem_.value_dim, ahead_);
    next.prefetch(results.key, problem_.key_dim, ahead_);
    next.prefetch(results.query, problem_.key_dim, ahead_);

    // Under a rule that erases, the reading decides whether to round, and dS changes only after it.
    if (erases_) read_value_grads_and_write(sees);
    const bool rounds = multiplier_->may_round();
    rounds ? pair_columns(state_.kv, state_grad_) : state_grad_.transpose_from(state_.kv);
    erases_ ? rule_->erase(chunk, write_grads()) : read_value_grads_and_write(sees);
    rule_->differentiate_values(chunk, write_grads());
    store_value_grads(chunk, next);

    const View<float> state = rounds ? states_.paired(chunk) : states_.exact(chunk);
    rounds ? read_states<PairProduct>(state) : read_states<PlainProduct>(state);
    if (results.state_space.gate) {
      const View<float> exact = states_.exact(chunk);
      rule_->read_for_grads(chunk, next, queries_,
                            {keys_, values_, &states_.decay(chunk), *multiplier_}, exact);
    }
    if (own_pairs_) own_pairs_->hide_in(scores_);
    add_chunk_pairs(chunk);
    if (own_pairs_) {
      own_pairs_->add_to_query_grads(out_grads_, 1, keys_, query_grads_);
      own_pairs_->add_to_key_grads(queries_, key_grads_);
    }
    rule_->differentiate_queries(chunk, queries_, query_grads_);
    if (results.log_decay) sum_decay_terms(chunk);
    chunk.store_feature_grads(queries_, query_grads_, Side::kQuery, results.query);
    chunk.store_feature_grads(keys_, key_grads_, Side::kKey, results.key);
  }

 private:
  using Rows = TokenRows<float>;

  // Everything that sums over the value channels: what the tokens read from S and dS, before any
  // decay, and their scores.
  template <class Product>
  void read_states(View<float> state) {
    read<Product>(values_, 1, value_columns_, state_grad_, key_grads_);
    read<Product>(out_grads_, 1, grad_columns_, state, query_grads_);
    score<Product>(1, scores_);
    if (erases_) {
      read<Product>(value_grads_, -1, grad_columns_, state, read_grads_);
      score<Product>(-1, erased_scores_);
    }
    if (problem_.grad.log_decay) start_decay_grads<Product>(state);
  }

  // out[i] = sign * state^T readers[i]. It leaves the transposed readers in `columns`.
  template <class Product>
  __attribute__((noinline)) void read(const Rows& readers, float sign, TokenColumns<float>& columns,
                                      View<float> state, Rows& out) {
    Product::kTerms == 2 ? pair_columns(readers, columns) : columns.transpose_from(readers);
    const View<float> to = out;
    const auto finish = [=](auto& tile) LINATTN_LAMBDA {
      for_each_sum(tile, to,
                   [=](Vec<float> sum, int, float* at) LINATTN_LAMBDA { store(at, sum * sign); });
    };
    products_.multiply<Product>(columns, state, readers.columns / Product::kTerms, kChunk, kChunk,
                                out.columns, finish);
  }

  // scores[i][j] = sign * grad_columns_[:, i] . u_j
  template <class Product>
  void score(float sign, Rows& scores) const {
    Tile<float, kChunk, 1> tile{0, 0};
    tile.add_product(Transposed<float>{grad_columns_}, value_columns_, 0,
                     values_.columns / Product::kTerms, Product{});
    tile.store_to(scores, [=](Vec<float> sum, int, int) LINATTN_LAMBDA { return sum * sign; });
  }

  // The gradient of the chunk's first gate, for each key channel. That gate decays S on its way to
  // the chunk's readers and to dS. The readers' part has the very roundings that their terms take
  // out of the running sum again.
  template <class Product>
  void start_decay_grads(View<float> state) {
    constexpr int kChains = kPad / 2;
    const int rows = values_.columns / Product::kTerms;
    for (int c = 0; c < keys_.columns; c += kLanes<float>) {
      Vec<float> sums[kChains] = {};
      for (int v = 0; v < rows; v += kChains) {
        each<kChains>([&](int i) LINATTN_LAMBDA {
          const Vec<float> a = load(state[v + i] + c);
          const Vec<float> b = load(state_grad_[v + i] + c);
          Product::kTerms == 2 ? add_dot_products(sums[i], a, b) : void(sums[i] += a * b);
        });
      }
      for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
      store(decay_grads_[0] + c, decay_->total().transposed()(sums[0], Vec<float>{}, 0, c));
    }
    add_to_decay_grads(decay_->carry(queries_), query_grads_);
    if (erases_) add_to_decay_grads(decay_->carry(keys_), read_grads_);
  }

  void add_to_decay_grads(View<float> readers, View<float> grads) {
    for (int c = 0; c < keys_.columns; c += kLanes<float>) {
      Vec<float> sum = load(decay_grads_[0] + c);
      each<kChunk>([&](int i) LINATTN_LAMBDA { sum += load(readers[i] + c) * load(grads[i] + c); });
      store(decay_grads_[0] + c, sum);
    }
  }

  // Decays what the tokens have read, and adds the pairs within the chunk. A token's pair with
  // itself comes last, since the decay's terms leave it out.
  void add_chunk_pairs(const Chunk<float>& chunk) {
    decay_->gather(&scores_, queries_, key_grads_);
    if (erases_) decay_->gather<false>(&erased_scores_, keys_, key_grads_);
    decay_->add_terms(chunk, keys_, key_grads_);

    const auto& forward = states_.decay(chunk);
    const auto add_readers = [&](const Rows& scores, const Rows& readers, Rows& grads) {
      forward_scores_.transpose_from(scores);
      forward.gather(&forward_scores_, keys_, grads);
      forward.add_terms(chunk, readers, grads);
    };
    add_readers(scores_, queries_, query_grads_);
    if (erases_) add_readers(erased_scores_, keys_, read_grads_);

    for (int i = 0; i < kChunk; ++i) {
      const float own = scores_(i, i);
      for (int c = 0; c < keys_.columns; c += kLanes<float>) {
        store(query_grads_[i] + c, load(query_grads_[i] + c) + load(keys_[i] + c) * own);
        store(key_grads_[i] + c,
              load(key_grads_[i] + c) + load(queries_[i] + c) * own + load(read_grads_[i] + c));
      }
    }
  }

  void sum_decay_terms(const Chunk<float>& chunk) {
    float* grads = decay_grads_[0];
    if (problem_.log_decay.width == 1) {
      Vec<float> sum{};
      for (int c = 0; c < keys_.columns; c += kLanes<float>) sum += load(grads + c);
      grads[0] = sum_lanes<float>(sum);
    }
    const Range tokens{chunk.first_token(), chunk.first_token() + chunk.size()};
    with_decays(problem_, [&]<class Rule>(Rule) {
      advance_decay_grads<float, Rule>(problem_, chunk.task(), tokens, grads);
    });
  }

  SpanStates& states_;
  const bool erases_;
  TileProducts products_;
  Matrix<float> state_grad_{state_.kv.columns, problem_.key_dim};  // dS^T after the chunk
  TokenColumns<float> grad_columns_{problem_.value_dim};           // d(out), and then dv
  Rows query_grads_{problem_.key_dim};
  Rows read_grads_{problem_.key_dim};  // -S dv; zeros unless the rule erases
  Rows erased_scores_{kChunk};
  Rows forward_scores_{kChunk};
  Matrix<float> decay_grads_{1, problem_.key_dim};
};

}  // namespace

void sweep_spans(const Problem& given, const Plan& given_plan, const Pairing& pairing,
                 Queue& queue) {
  Problem problem = given;
  Plan plan = given_plan;
  plan.first_gradient_sweep = Sweep::kReverse;  // in the order of add_chunk_pairs()
  SpanStates states(problem, plan, pairing);
  RouteRunner<float, SpanGrads> runner(problem, plan, pairing, states, pairing.gemm);
  for (std::int64_t index = 0; take(queue, index);) {
    const Route reverse = route_of(problem, plan, Pass::kKeyGrad, index);
    if (!reverse.task) continue;
    states.sweep(route_of(problem, plan, Pass::kResiduals, index));
    runner.run(reverse);
  }
}

}  // namespace linattn::cpu::attention::LINATTN_ISA

#endif
