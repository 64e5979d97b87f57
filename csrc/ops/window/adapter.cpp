#include "ops/window/adapter.h"

#include <ATen/ops/zeros.h>

#include <cmath>

#include "ops/check.h"
#include "ops/window/linear_part.h"

namespace linattn::ops::window {
namespace {

// The memory of each tensor that a Problem points to lives as long as this does.
class Runner {
 public:
  Runner(const Backend& backend, const WindowCall& call)
      : backend_(backend),
        call_(call),
        heads_(attention::count_kernel_heads(call.query, call.value)),
        histories_(backend, call),
        views_(call.query, heads_, backend.row_alignment),
        keys_{call.key, call.state_key},
        values_{call.value, call.state_value} {
    problem_.dtype = call.checked.dtype;
    problem_.heads = heads_;
    problem_.scale = call.softmax_scale.value_or(1 / std::sqrt(call.key.size(3)));
    problem_.eps = call.eps;
    problem_.log_weight = call.linear_log_weight;
    problem_.is_invariant = call.is_invariant;
    problem_.layout = histories_.layout();
    problem_.query = views_.tokens(call.query);
    problem_.key.width = static_cast<int>(call.key.size(3));
    problem_.value.width = static_cast<int>(call.value.size(3));
    call.form == Form::kStep ? view_step() : view_histories();
  }

  void forward() {
    problem_.out = views_.result(call_.out);
    problem_.near = views_.result(call_.near);
    problem_.mixes = views_.result(call_.mixes);
    for (const at::Tensor* result : {&call_.out, &call_.near, &call_.mixes}) {
      if (call_.cu_seqlens.defined() && result->defined()) result->zero_();  // for the tail
    }
    at::Tensor denominators;
    at::Tensor log_weights;
    if (call_.feature_map) {
      const at::Tensor& far = call_.far.defined() ? call_.far : call_.out;
      denominators = empty_in_state_dtype(call_.query, call_.checked.per_token(1));
      // For the sequences that the pool skips.
      if (call_.slots.defined() || !problem_.layout.pool.only_updates()) denominators.zero_();
      LinearPart(backend_, call_, histories_).forward(far, denominators);
      problem_.far = views_.input(far);
      problem_.denominators = views_.input(denominators);
      log_weights = log_weight_of_each_head();
      if (log_weights.defined()) problem_.head_log_weights = log_weights.const_data_ptr();
    }
    call_.form == Form::kStep ? step() : backend_.pass(problem_, Pass::kOutput);
    views_.finish();
    if (!call_.returns_state) return;
    histories_.gather(Gather::What::kFinal, {{call_.key, call_.state_key}, call_.final_key},
                      {{call_.value, call_.state_value}, call_.final_value}, call_.final_length);
  }

  // The linear part sets the gradients, and all else adds to them.
  void backward() {
    const HistoryTensors keys{call_.grad_key, call_.grad_state_key};
    const HistoryTensors values{call_.grad_value, call_.grad_state_value};
    start_gradients(find_deltas(), keys, values);
    histories_.scatter(Gather::What::kFinal, {keys, call_.grad_final_key},
                       {values, call_.grad_final_value});
    if (problem_.layout.sinks > 0) add_sink_grads(keys, values);
    add_token_grads(keys, values);
  }

 private:
  bool rounds_state() const {
    return backend_.rounds_state != nullptr && backend_.rounds_state(problem_);
  }

  void view_histories() {
    if (call_.kv.defined() && rounds_state()) {
      keys_.state = keys_.state.to(call_.key.scalar_type());
      values_.state = values_.state.to(call_.key.scalar_type());
    }
    problem_.key = keys_.read(views_);
    problem_.value = values_.read(views_);
  }

  void view_step() {
    const auto view = [&](const HistoryTensors& of) {
      HistoryRows rows = HistoryTensors{of.tokens, {}}.read(views_);
      rows.state = views_.in_place(of.state);
      rows.state_dtype = kernel_dtype("a history", of.state);
      return rows;
    };
    problem_.key = view(keys_);
    problem_.value = view(values_);
    problem_.step_lengths = call_.length.mutable_data_ptr<std::int64_t>();
    problem_.ring = call_.ring;
  }

  void step() {
    const Layout& layout = problem_.layout;
    const bool is_one_token =
        layout.sequences.length == 1 && !layout.sequences.offsets && !call_.is_invariant;
    if (layout.pool.needs_outputs() && is_one_token) return backend_.pass(problem_, Pass::kStep);
    if (layout.pool.needs_outputs() && layout.sequences.length > 0)
      backend_.pass(rounds_state() ? with_rounded_states() : problem_, Pass::kOutput);
    if (!call_.dry_run) backend_.pass(problem_, Pass::kAdvance);
  }

  // The step's problem on copies of the states that it reads, in the tokens' dtype.
  Problem with_rounded_states() {
    const auto copy_of = [&](const HistoryTensors& of) -> Gathered {
      return {of, empty_in_dtype_of(of.tokens, {problem_.layout.sequences.count, of.state.size(1),
                                                of.state.size(2), of.state.size(3)})};
    };
    const Gathered key = copy_of(keys_);
    const Gathered value = copy_of(values_);
    histories_.gather(Gather::What::kInitial, key, value);
    keys_.state = key.rows;
    values_.state = value.rows;
    Problem rounded = problem_;
    rounded.layout = histories_.by_sequence().layout();
    rounded.key = keys_.read(views_);
    rounded.value = values_.read(views_);
    return rounded;
  }

  at::Tensor log_weight_of_each_head() const {
    if (!call_.head_log_weights.defined()) return {};
    const at::Tensor given = call_.head_log_weights.to(state_dtype_for(call_.query));
    if (given.size(0) == heads_) return given.contiguous();
    return given.unsqueeze(1).expand({-1, heads_ / given.size(0)}).contiguous();
  }

  // Returns the blends, if there is a linear part.
  at::Tensor find_deltas() {
    const Checked& checked = call_.checked;
    at::Tensor blends;
    if (call_.feature_map) {
      blends = empty_in_state_dtype(call_.query, checked.per_token(2));
      if (call_.cu_seqlens.defined()) blends.zero_();
      problem_.far = views_.tokens(call_.far);
    }
    mixes_ = call_.mixes.clone(at::MemoryFormat::Contiguous);  // whatever its alignment
    problem_.mixes = views_.input(mixes_);
    problem_.near = views_.tokens(call_.near);
    problem_.grad.out = views_.tokens(call_.grad_out);
    problem_.grad.terms = views_.scratch(call_.key.size(0), call_.key.size(2), 4);
    problem_.grad.blends = views_.result(blends);
    backend_.pass(problem_, Pass::kDeltas);
    return blends;
  }

  void start_gradients(const at::Tensor& blends, const HistoryTensors& keys,
                       const HistoryTensors& values) const {
    const bool has_query_features = call_.query_features.defined();
    const bool has_key_features = call_.key_features.defined();
    const at::Tensor& weights = call_.grad_head_log_weights;
    if (!call_.feature_map || has_query_features) HistoryTensors{call_.grad_query, {}}.clear();
    if (!call_.feature_map || has_key_features) keys.clear();
    if (!call_.feature_map) {
      values.clear();
      if (weights.defined()) weights.zero_();
      return;
    }
    const HistoryTensors features{call_.grad_key_features, call_.grad_state_key_features};
    LinearPart(backend_, call_, histories_)
        .backward(blends, has_query_features ? call_.grad_query_features : call_.grad_query,
                  has_key_features ? features : keys, values);
    if (!weights.defined()) return;
    if (blends.numel() == 0) {
      weights.zero_();
      return;
    }
    // A log weight scales all of the linear part's weights; see base/blend.h.
    const at::Tensor of_heads =
        blends.select(3, 0).mul(blends.select(3, 1)).sum(at::IntArrayRef{0, 2}).neg();
    weights.copy_(of_heads.view({weights.size(0), -1}).sum(1));
  }

  // Each part of a sequence's queries has a share of its own, and the shares are summed.
  void add_sink_grads(const HistoryTensors& keys, const HistoryTensors& values) {
    constexpr std::int64_t kMostParts = 64;
    constexpr std::int64_t kQueriesPerPart = 512;
    const std::int64_t sinks = problem_.layout.sinks;
    const std::int64_t sequences = problem_.layout.sequences.count;
    const std::int64_t length = call_.key.size(2);
    // The shares stay far smaller than the keys.
    const std::int64_t room =
        call_.key.size(0) * length / greater<std::int64_t>(8 * sinks * sequences, 1);
    const auto parts = clamped<std::int64_t>(lesser(length / kQueriesPerPart, room), 1, kMostParts);
    const auto shares_of = [&](const at::Tensor& x) {
      return at::zeros({sequences * parts, call_.value.size(1), sinks, x.size(3)}, x.options());
    };
    const auto total = [&](const at::Tensor& shares, const at::Tensor& x) {
      const std::int64_t sharing = shares.size(1) / x.size(1);
      return shares.view({sequences, parts, x.size(1), sharing, sinks, x.size(3)})
          .sum(at::IntArrayRef{1, 3}, false, state_dtype_for(x));
    };
    const at::Tensor key_shares = shares_of(call_.key);
    const at::Tensor value_shares = shares_of(call_.value);
    problem_.grad.sink_parts = static_cast<int>(parts);
    problem_.grad.sink_key = views_.result(key_shares);
    problem_.grad.sink_value = views_.result(value_shares);
    backend_.pass(problem_, Pass::kSinkGrad);
    histories_.scatter(Gather::What::kFinal, {keys, total(key_shares, call_.key)},
                       {values, total(value_shares, call_.value)});
  }

  // No two tasks add to the same memory, so a head that several of them share gets a part for each.
  // A state that was rounded for the kernels gets a part in that dtype too.
  void add_token_grads(const HistoryTensors& keys, const HistoryTensors& values) {
    std::vector<std::pair<at::Tensor, at::Tensor>> totals_and_parts;
    const auto target = [&](const at::Tensor& total, const at::Tensor& of, std::int64_t heads) {
      if (!total.defined() || total.numel() == 0) return total;
      if (total.size(1) == heads && total.dtype() == of.dtype()) return total;
      const std::array sizes{total.size(0), heads, total.size(2), total.size(3)};
      return totals_and_parts.emplace_back(total, at::zeros(sizes, of.options())).second;
    };
    const auto targets = [&](const HistoryTensors& totals, const HistoryTensors& of) {
      const std::int64_t heads = call_.value.size(1);
      return HistoryTensors{target(totals.tokens, of.tokens, heads),
                            target(totals.state, of.state, heads)}
          .written(views_);
    };
    problem_.grad.query = views_.result(target(call_.grad_query, call_.query, heads_));
    problem_.grad.key = targets(keys, keys_);
    problem_.grad.value = targets(values, values_);
    if (problem_.layout.state_rows() > 0) backend_.pass(problem_, Pass::kQueryGrad);
    if (problem_.layout.window > 0) backend_.pass(problem_, Pass::kKeyGrad);
    for (const auto& [total, parts] : totals_and_parts)
      total.add_(parts.unflatten(1, {total.size(1), -1}).sum(2));
  }

  const Backend& backend_;
  const WindowCall& call_;
  const int heads_;
  const Histories histories_;
  Views views_;
  HistoryTensors keys_;
  HistoryTensors values_;
  at::Tensor mixes_;
  Problem problem_;
};

}  // namespace

void run_on(const Backend& backend, const Call& any_call) {
  const auto& call = static_cast<const WindowCall&>(any_call);
  Runner runner(backend, call);
  call.form == Form::kBackward ? runner.backward() : runner.forward();
}

}  // namespace linattn::ops::window
