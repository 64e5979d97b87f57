// One launch as its kernel sees it, and the launchers that backend.cpp calls.
#pragma once

#include "attention/route.h"
#include "cuda/attention/pool.h"

namespace linattn::cuda::attention {

using namespace linattn::attention;

// The result that a block computes; roles.cuh has their equations.
enum class Role : std::uint8_t { kOutput, kQueryGrad, kValueGrad, kKeyGrad, kErasureGrad };

// A job is a task in one role. With two roles a task's jobs are neighbours, so that they run
// together and share the L2 cache.
struct Work {
  Problem problem;
  Plan plan;
  Pass pass;
  Role even_role = Role::kOutput;
  Role odd_role = even_role;
  PoolWork pool = {};  // of a step

  LINATTN_INLINE int roles() const { return even_role == odd_role ? 1 : 2; }
  LINATTN_INLINE std::int64_t jobs() const { return task_count(problem, plan, pass) * roles(); }
  LINATTN_INLINE Role role(std::int64_t job) const { return job % 2 == 0 ? even_role : odd_role; }
  LINATTN_INLINE Route route(std::int64_t job) const {
    return route_of(problem, plan, pass, roles() == 2 ? job / 2 : job);
  }
};

// The build gives each instance a translation unit of its own. Heads are padded to kWidth.
template <DType kDType, int kWidth>
void launch_fused(const Work& work, cudaStream_t stream);

void launch_scan(const Work& work, cudaStream_t stream);
void launch_sum_decay(const Work& work, cudaStream_t stream);
void launch_decay_grad(const Work& work, cudaStream_t stream);
void launch_clear_tail(const Problem& problem, const Device& device, cudaStream_t stream);
void launch_step(const Problem& problem, cudaStream_t stream);

// The workspace that finish_raw_gates() needs.
std::int64_t raw_gate_share_bytes(const Problem& problem);

}  // namespace linattn::cuda::attention
