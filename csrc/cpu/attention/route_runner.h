// Takes one of the passes built on sweep.h along a route, chunk by chunk.
#pragma once

#include "cpu/attention/sweep.h"
#include "cpu/attention/transitions.h"

namespace linattn::cpu::attention::LINATTN_ISA {

template <class T, class SweepPass>
class RouteRunner : SweepPass {
 public:
  template <class... More>
  RouteRunner(const Problem& problem, const Plan& plan, const Pairing& pairing, More&... more)
      : SweepPass(problem, plan, more...) {
    multiplier_ =
        make_multiplier<T, kSweep>({problem, state_, this->decay_.get(), ahead_}, pairing);
  }

  __attribute__((noinline)) void run(const Route& route) {
    start(route);
    const bool is_causal_output = problem_.causal && !problem_.backward && route.target < 0;
    is_causal_output ? sweep_in_pieces(route) : sweep_route(route);
    if (route.target >= 0) return store_sum(route);
    if (route.task.is_last(kSweep)) finish(route);
  }

 private:
  using SweepPass::kSweep, SweepPass::problem_, SweepPass::plan_, SweepPass::state_,
      SweepPass::centre_, SweepPass::ahead_, SweepPass::multiplier_;

  void start(const Route& route) {
    const Origin origin = origin_of(problem_, plan_, route);
    state_.load_from(origin.state, origin.row, route.task.head,
                     origin.is_pool ? callers_format(problem_) : StateFormat{});
    multiplier_->take_state();
    if (!is_centred(problem_)) return;
    const T* centre = first_centre<T>(problem_, plan_, route);
    const bool uncentred = origin.state.kv && must_centre(problem_, route);
    centre_.set(uncentred ? nullptr : centre);
    if (uncentred) centre_.move(state_, kSweep, centre);
  }

  // A forward sweep prefetches up to the token `horizon`, if that is beyond its own.
  __attribute__((noinline)) void sweep_route(const Route& route, std::int64_t horizon = 0) {
    this->open(route);
    // A call without keys only reads its initial state, and one without queries only sums.
    const Range written = problem_.key || problem_.backward ? route.written : Range{};
    const Range read = problem_.query || problem_.backward ? route.read : Range{};
    for_each_chunk_of(route, written, horizon, [&](const Chunk<T>& chunk, const Chunk<T>& next) {
      this->load_writers(chunk, next);
      this->write_state(chunk, next);
    });

    this->take_state();
    const Sees sees = problem_.causal ? sees_of(kSweep) : Sees::kNone;
    for_each_chunk_of(route, read, horizon, [&](const Chunk<T>& chunk, const Chunk<T>& next) {
      if (problem_.causal) this->load_writers(chunk, next);
      this->advance(chunk, next, sees);
    });
    this->close();
  }

  // Sweeps a segment in pieces, each as if it were a call of its own, with nothing but the state
  // between them. A piece ends at the snapshot, and wherever an invariant call might have been cut.
  void sweep_in_pieces(Route route) {
    constexpr std::int64_t kCut = 64;
    const Range all = route.task.keys;
    const Snapshot snapshot = snapshot_in(problem_, route.task.sequence, all);
    for (Range piece{all.begin, all.begin};;) {
      if (snapshot && snapshot.token == piece.end)
        state_.store_to(problem_.final, snapshot.row, route.task.head, callers_format(problem_));
      if (piece.end == all.end) return;
      piece = {piece.end, snapshot && snapshot.token > piece.end ? snapshot.token : all.end};
      if (problem_.is_invariant) piece = piece.slice(0, kCut - (piece.begin - all.begin) % kCut);
      route.task.keys = route.task.queries = piece;
      route.written = route.read = {};
      (problem_.pool.needs_outputs() ? route.read : route.written) = piece;
      sweep_route(route, all.end);
    }
  }

  // At the end of a sequence.
  void finish(const Route& route) {
    const Task& task = route.task;
    if (!problem_.backward) return state_.store_final(problem_, task);
    if (kSweep == Sweep::kForward || !problem_.grad.initial.kv) return;
    if (must_uncentre(problem_, route)) centre_.move(state_, kSweep, nullptr);
    state_.store_to(problem_.grad.initial, task.sequence, task.head);
  }

  void store_sum(const Route& route) {
    const int head = route.task.head;
    if (moves_centre(problem_)) {
      std::memcpy(plan_.sum_centres.at(route.target, head), centre_.get(),
                  problem_.value_dim * sizeof(T));
    }
    if (problem_.log_decay && !plan_.has_transitions) sum_decay<T>(problem_, plan_, route);
    state_.store_to(plan_.states, route.target, head);
  }

  template <class Visit>
  void for_each_chunk_of(const Route& route, Range tokens, std::int64_t horizon, Visit visit) {
    const Task& task = route.task;
    const Range all{tokens.begin, greater(tokens.end, horizon)};
    const auto sweep = [&](Range part) {
      for_each_chunk<T>(problem_, task, part, all, kSweep,
                        [&](const Chunk<T>& chunk, const Chunk<T>& next) {
                          ahead_.clear();
                          visit(chunk, next);
                        });
    };
    if constexpr (SweepPass::kTakesSpans) {
      for_each_span(
          problem_, plan_, route, kSweep, tokens, stops_at_spans(problem_, route),
          [&](const Span& span) { move_centre(route, span); }, sweep,
          [&](std::int64_t entry) { checkpoint(task, entry); });
    } else {
      sweep(tokens);
    }
  }

  __attribute__((noinline)) void move_centre(const Route& route, const Span& span) {
    T* centre = stored_centre<T>(plan_, route, span);
    this->return_state();
    if constexpr (kSweep == Sweep::kForward) centre_.choose(state_, route.task, span, centre);
    centre_.move(state_, kSweep, centre);
    this->take_state();
  }

  __attribute__((noinline)) void checkpoint(const Task& task, std::int64_t entry) {
    this->return_state();
    if (kSweep == plan_.first_gradient_sweep)
      return state_.store_to(plan_.states, entry, task.head);
    state_.multiply_channels(plan_.states, entry, task.head,
                             plan_.decays.template at<T>(entry, task.head));
  }
};

// One worker of a pass that sweeps, or of a scan with transitions, which may have to.
template <class T, class SweepPass>
void sweep_tasks(Pass pass, const Problem& problem, const Plan& plan, const Pairing& pairing,
                 Queue& queue) {
  const auto sum_with = [](const Problem& columns, const Plan& stores, const Pairing& how,
                           const Route& route) {
    RouteRunner<T, SweepPass>(columns, stores, how).run(route);
  };
  const SumRoute sum{sum_with, pairing};
  if (is_scan(pass)) {
    for (std::int64_t index = 0; take(queue, index);)
      scan_transitions<T>(problem, plan, sweep_of(pass), index, sum);
    return;
  }
  if (only_sums(pass) && plan.has_transitions) {
    for (std::int64_t index = 0; take(queue, index);) {
      if (const Route route = route_of(problem, plan, pass, index / 2); route.task)
        sum_columns<T>(problem, plan, route, index % 2 == 1, sum);
    }
    return;
  }
  RouteRunner<T, SweepPass> runner(problem, plan, pairing);
  for (std::int64_t index = 0; take(queue, index);) {
    if (const Route route = route_of(problem, plan, pass, index); route.task) runner.run(route);
  }
}

// The same for a rule with two writes, whose file in rules/ defines and instantiates it.
template <class T, class Rule>
void sweep_with_rule(Pass pass, const Problem& problem, const Plan& plan, const Pairing& pairing,
                     Queue& queue);

}  // namespace linattn::cpu::attention::LINATTN_ISA
