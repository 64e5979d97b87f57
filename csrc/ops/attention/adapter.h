// Turns a checked call into a Problem and runs it, the same way for every device.
#pragma once

#include <functional>

#include "attention/plan.h"
#include "attention/shift.h"
#include "ops/call.h"

namespace linattn::ops::attention {

using linattn::attention::Problem, linattn::attention::RawGateTotals,
    linattn::attention::StateSpaceTotals;
using linattn::attention::Shift, linattn::attention::ShiftPass;

struct Backend {
  std::function<void(const Problem& problem, std::byte* workspace)> attend;
  // Runs the sequences of a step that go token by token; attend() then runs any others.
  std::function<void(const Problem& problem)> step;
  // The most tokens for which step() is faster than attend().
  std::int64_t (*most_steps)(const Problem& problem) = nullptr;
  // What attend() needs from torch's allocator. May be null.
  std::int64_t (*workspace_bytes)(const Problem& problem) = nullptr;
  int row_alignment = 1;  // in bytes, of the tokens
  // Over how many output heads attend() sums the query's and the key's gradient. Null means 1.
  int (*summed_heads)(const Problem& problem) = nullptr;
  std::int64_t (*skip_shares)(const Problem& problem) = linattn::attention::span_shares;
  // Sums a state space's shares after attend(). If this is null, torch does.
  std::function<void(const Problem& problem, const StateSpaceTotals& totals)> finish_state_space =
      {};
  // Takes the gates' gradients back to the raw gates, after attend() and with its workspace.
  std::function<void(const Problem& problem, const RawGateTotals& totals, std::byte* workspace)>
      finish_raw_gates = {};
  // A call with a bonus runs attend() between this function's two passes, unless it is a forward
  // call and attend() takes the bonus itself.
  std::function<void(const Problem& problem, const Shift& shift, ShiftPass pass)> run_shift = {};
  bool takes_bonus_forward = false;
};

void run_on(const Backend& backend, const Call& call);

}  // namespace linattn::ops::attention
