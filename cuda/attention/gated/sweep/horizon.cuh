// How far back from a cut the tokens still matter to its carry.
//
// A stretch's transition is no larger than its total decay under the additive rule, and under the
// delta rule with "l2norm" and beta in [0, 2]. Once a decay per token has summed to kForgotten,
// even the largest float32 state has shrunk below 1e-7. The summaries leave out all that came
// before.
#pragma once

#include "cuda/attention/gated/token_gates.cuh"

namespace linattn::cuda::attention::gated {

template <class V, Sweep kSweep>
class Horizon {
  static constexpr float kForgotten = -105 * kLog2E;
  static constexpr int kWarps = 2 * kSweepingWarps;
  static constexpr int kRun = 128;  // tokens; the horizon is a whole number of runs

 public:
  static constexpr std::int64_t kNone = -1;

  // `cut` is the first token after it.
  LINATTN_DEVICE Horizon(const Problem& problem, std::int64_t batch, int head, std::int64_t cut)
      : problem_(problem), gates_(problem, batch, head), batch_(batch), cut_(cut) {}

  // The number of tokens that matter, among the `reach` that the sweep meets last before the cut,
  // or kNone if earlier ones do too. The whole block calls it, and it uses the shared memory.
  LINATTN_DEVICE std::int64_t within(std::int64_t reach) const {
    if (V::kKind == Kind::kDplr || !can_forget(problem_)) return kNone;
    float total = 0;
    for (std::int64_t first = 0; first + kRun <= reach; first += kWarp * kRun) {
      const LaneSums sums = LaneSums::of(sum_runs(first, reach));
      const std::uint32_t beyond = __ballot_sync(~0U, total + sums.before < kForgotten);
      total += sums.total;
      if (beyond == 0 && !(total < kForgotten)) continue;
      return first + (beyond == 0 ? kWarp : __ffs(static_cast<int>(beyond)) - 1) * kRun;
    }
    return kNone;
  }

 private:
  // Gives lane n the log2 decay of the n-th run from `first` on. It is 0 for a run that reaches
  // too far, and infinite for one with a beta that could expand the state.
  LINATTN_DEVICE float sum_runs(std::int64_t first, std::int64_t reach) const {
    constexpr int kLoads = kRun / kWarp;
    auto* sums = reinterpret_cast<float*>(ptx::shared_memory());
#pragma unroll 1
    for (int run = warp(); run < kWarp; run += kWarps) {
      const std::int64_t distance = first + run * kRun + lane();
      const bool exists = first + (run + 1) * kRun <= reach;
      PendingGates pending[kLoads];
#pragma unroll
      for (int n = 0; n < kLoads; ++n)
        pending[n] = gates_.load(token_at(distance + n * kWarp), exists);
      float sum = 0;
#pragma unroll
      for (int n = 0; n < kLoads; ++n) {
        const bool is_live =
            exists && !problem_.mask.ignores(batch_, token_at(distance + n * kWarp));
        const TokenGates gates = gates_.read(pending[n], is_live);
        const bool contracts = !V::kErases || (gates.weight >= 0 && gates.weight <= 2);
        sum += contracts ? gates.log2_decay() : kInfinity<float>;
      }
      sum = sum_lanes(sum);
      if (lane() == 0) sums[run] = sum;
    }
    __syncthreads();
    const float own = sums[lane()];
    __syncthreads();
    return own;
  }

  LINATTN_DEVICE std::int64_t token_at(std::int64_t distance) const {
    return kSweep == Sweep::kForward ? cut_ - 1 - distance : cut_ + distance;
  }

  const Problem& problem_;
  const TokenGateReader<V> gates_;
  const std::int64_t batch_;
  const std::int64_t cut_;
};

}  // namespace linattn::cuda::attention::gated
