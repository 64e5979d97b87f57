// Takes one of the passes built on sweep.h along a route, chunk by chunk.
#pragma once

#include "cpu/attention/scans.h"
#include "cpu/attention/sweep.h"

namespace linattn::cpu::attention::LINATTN_ISA {

template <class T, class SweepPass>
class RouteRunner : SweepPass {
 public:
  using SweepPass::SweepPass;

  void run(Pass pass, const Route& route) {
    const Task& task = route.task;
    const Origin origin = origin_of(problem_, plan_, route);
    this->load_centre(task);
    state_.load_from(origin.state, origin.row, task.head);
    if (origin.uncentred) this->centre_state();
    write(task, route.written);
    if (route.target >= 0) {
      if (problem_.log_decay) sum_decay<T>(problem_, plan_, route);
      return state_.store_to(plan_.states, route.target, task.head);
    }

    this->take_state();
    for_each_span(
        problem_, plan_, route, problem_.grad.log_decay && pass != Pass::kResiduals,
        [&](Range tokens) { read(task, tokens); },
        [&](std::int64_t entry) { checkpoint(task, entry); });
    if (task.is_last(kSweep)) this->finish(task);
  }

 private:
  using SweepPass::kSweep, SweepPass::problem_, SweepPass::plan_, SweepPass::state_,
      SweepPass::ahead_;

  void write(const Task& task, Range tokens) {
    for_each_chunk<T>(problem_, task, tokens, kSweep,
                      [&](const Chunk<T>& chunk, const Chunk<T>& next) {
                        ahead_.clear();
                        this->load_writers(chunk, next);
                        this->write_state();
                      });
  }

  // In a causal call the tokens write too.
  void read(const Task& task, Range tokens) {
    const Sees sees = problem_.causal ? sees_of(kSweep) : Sees::kNone;
    for_each_chunk<T>(problem_, task, tokens, kSweep,
                      [&](const Chunk<T>& chunk, const Chunk<T>& next) {
                        ahead_.clear();
                        if (problem_.causal) this->load_writers(chunk, next);
                        this->advance(chunk, next, sees);
                      });
  }

  void checkpoint(const Task& task, std::int64_t entry) {
    this->return_state();
    if (kSweep == plan_.first_gradient_sweep)
      return state_.store_to(plan_.states, entry, task.head);
    state_.multiply_channels(plan_.states, entry, task.head,
                             plan_.decays.template at<T>(entry, task.head));
  }
};

}  // namespace linattn::cpu::attention::LINATTN_ISA
