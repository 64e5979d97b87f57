// One back end's entry points, for every operator.
#pragma once

#include <functional>
#include <string>

#include "attention/problem.h"
#include "conv/problem.h"
#include "norm/problem.h"
#include "scan/plan.h"
#include "window/gather.h"

namespace linattn::test {

struct NormBackend {
  std::function<void(const norm::Problem&)> run;
  std::function<std::int64_t(const norm::Problem&)> share_count;
  bool sums_shares;
};

struct Backend {
  std::string name;
  std::function<void(const attention::Problem&)> attend;
  std::function<void(const attention::Problem&)> step;
  std::function<std::int64_t(const attention::Problem&)> skip_shares;
  std::function<void(const attention::Problem&, const attention::RawGateTotals&)> finish_raw_gates;
  std::function<void(const conv::Problem&)> convolve;
  std::function<std::int64_t(const conv::Problem&)> share_count;
  std::function<scan::Plan(const scan::Problem&)> plan_scan;
  std::function<void(const scan::Problem&, const scan::Plan&)> run_scan;
  std::function<void(const window::Problem&, window::Pass)> window_pass;
  std::function<void(const window::Gather&)> window_gather;
  NormBackend norm;

  // Null unless the back end does so. The bytes of attention's Problem::saved for each head, and
  // the heads over which it sums the gradients of the query and the key.
  std::function<std::int64_t(const attention::Problem&)> saved_bytes = nullptr;
  std::function<int(const attention::Problem&)> summed_heads = nullptr;
};

}  // namespace linattn::test
