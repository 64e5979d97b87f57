// How a block of the general kernel lays out its scratch, and where it keeps it.
#pragma once

#include <utility>

#include "attention/centre.h"
#include "cuda/attention/work.h"
#include "cuda/tiles/padding.h"

namespace linattn::cuda::attention {

inline constexpr int kGeneralChunk = kPanelRows;
inline constexpr int kSourceTableBytes = 384;  // see loader.cuh

// Where each array of job.cuh starts, in bytes. What shared memory cannot hold has a negative
// offset, from the end of the block's global memory. Only the first line of arrays can go there.
struct Placement {
  int selectors, readers, contents, gates, state, result, targets;
  int scores, decays, z, centre, survival, norms, total_high, total_low;
  int weights, offsets, diagonal, l2_factors, rule_gates, rule_values, sources, route;

  int shared_bytes;
  int global_bytes;
};

inline Placement place(const Problem& problem, const Device& device) {
  const int room = lesser(device.shared_bytes, kMostSharedBytes);
  Placement at{};
  const auto in_shared = [&](int packs) {
    return std::exchange(at.shared_bytes, at.shared_bytes + packs * kPackBytes);
  };
  const auto where_it_fits = [&](int packs) {
    if (at.shared_bytes + packs * kPackBytes <= room) return in_shared(packs);
    at.global_bytes += packs * kPackBytes;
    return -at.global_bytes;
  };

  const int element = size_of(state_dtype(problem.dtype));
  const int keys = packs_in(problem.key_dim, element);
  const int values = packs_in(problem.value_dim, element);
  const int tokens = packs_in(kGeneralChunk, element);
  const int channels = problem.decays_per_channel() ? keys : 0;

  // These take under two thirds of kMostSharedBytes, whatever the problem.
  at.scores = in_shared(kPanelStride * tokens);
  at.decays = in_shared(kPanelStride * (tokens + 1));
  at.z = in_shared(keys);
  at.centre = in_shared(values);
  at.survival = in_shared(keys);
  at.norms = in_shared(packs_in(Sample::kMaxSize, element));
  for (int* start : {&at.total_high, &at.total_low}) *start = in_shared(greater(1, channels));
  for (int* start : {&at.weights, &at.offsets, &at.diagonal, &at.l2_factors, &at.rule_gates})
    *start = in_shared(tokens);
  at.rule_values = in_shared(problem.low_rank ? values : 0);
  at.sources = in_shared(kSourceTableBytes / kPackBytes);
  at.route = in_shared(packs_in(1, sizeof(Route)));

  // Those that are read most often come first. The backward pass has roles with the state either
  // way round.
  const int inner = problem.backward ? greater(keys, values) : keys;
  const int outer = problem.backward ? greater(keys, values) : values;
  const int state = greater(keys * odd_stride(values), values * odd_stride(keys));
  at.selectors = where_it_fits(kPanelStride * inner);
  at.readers = where_it_fits(kPanelStride * inner);
  at.contents = where_it_fits(kPanelStride * outer);
  at.gates = where_it_fits(kPanelStride * channels);
  at.state = where_it_fits(state * (kPackBytes / element));
  at.result = where_it_fits(kPanelStride * outer);
  at.targets = where_it_fits(problem.backward ? kPanelStride * outer : 0);
  return at;
}

// With global memory, few blocks take all jobs in turn, so that it stays small and in the L2 cache.
inline std::int64_t general_blocks(std::int64_t jobs, const Placement& placement,
                                   const Device& device) {
  return placement.global_bytes == 0 ? jobs
                                     : lesser<std::int64_t>(jobs, 2 * device.multiprocessors);
}

// With room to align its start to a pack.
inline std::int64_t general_scratch_bytes(const Problem& problem, const Plan& plan,
                                          const Device& device) {
  const Placement placement = place(problem, device);
  if (placement.global_bytes == 0) return 0;
  const std::int64_t most_jobs =
      task_count(problem, plan) * greater(plan.parts, problem.backward ? 2 : 1);
  return general_blocks(most_jobs, placement, device) * placement.global_bytes + kPackBytes;
}

// What an instance knows of its placement. Accesses that are known to go to shared memory take
// 32-bit addresses, and so fewer instructions and registers.
enum class Memory : std::uint8_t { kShared, kAny };

// The build gives each instance a translation unit of its own.
template <class T, class Rule, Memory kMemory>
void launch_placed(const Work& work, const Placement& placement, std::int64_t blocks,
                   std::byte* scratch, cudaStream_t stream);

// Computes in T. float64 serves for checks, and is not worth the time to compile a second instance.
template <class T, class Rule>
void launch_general(const Work& work, const Device& device, std::byte* scratch,
                    cudaStream_t stream) {
  const Placement placement = place(work.problem, device);
  const std::int64_t blocks = general_blocks(work.jobs(), placement, device);
  if (placement.global_bytes > 0) {
    scratch += -reinterpret_cast<std::uintptr_t>(scratch) % kPackBytes;
  } else if constexpr (std::is_same_v<T, float>) {
    return launch_placed<T, Rule, Memory::kShared>(work, placement, blocks, scratch, stream);
  }
  launch_placed<T, Rule, Memory::kAny>(work, placement, blocks, scratch, stream);
}

}  // namespace linattn::cuda::attention
