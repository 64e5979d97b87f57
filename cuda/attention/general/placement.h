// How a block of the general kernel lays out its scratch, and where it keeps it.
#pragma once

#include <utility>

#include "attention/centre.h"
#include "cuda/attention/work.h"
#include "cuda/tiles/padding.h"

namespace linattn::cuda::attention {

inline constexpr int kGeneralChunk = kPanelRows;
inline constexpr int kSourceTableBytes = 160;  // see loader.cuh

// Where each array of job.cuh starts, in bytes. The state has a memory of its own.
struct ScratchLayout {
  int readers, selectors, contents, result, targets, scores, decays, gates;
  int z, centre, survival, norms, total_high, total_low;
  int weights, offsets, diagonal, l2_factors, rule_gates;
  int sources, route;
  int chunk_bytes;
  int state_bytes;
};

inline ScratchLayout lay_out_scratch(const Problem& problem) {
  const int element = size_of(state_dtype(problem.dtype));
  const int keys = packs_in(problem.key_dim, element);
  const int values = packs_in(problem.value_dim, element);
  const int tokens = packs_in(kGeneralChunk, element);
  const int channels = problem.log_decay.width > 1 ? keys : 0;
  const int panel = kPanelStride * greater(keys, values);

  ScratchLayout at{};
  const auto take = [&](int packs) {
    return std::exchange(at.chunk_bytes, at.chunk_bytes + packs * kPackBytes);
  };
  for (int* start : {&at.readers, &at.selectors, &at.contents, &at.result}) *start = take(panel);
  at.targets = take(problem.backward ? panel : 0);
  at.scores = take(kPanelStride * tokens);
  at.decays = take(kPanelStride * (tokens + 1));
  at.gates = take(kPanelStride * channels);
  at.z = take(keys);
  at.centre = take(values);
  at.survival = take(keys);
  at.norms = take(packs_in(Sample::kMaxSize, element));
  for (int* start : {&at.total_high, &at.total_low}) *start = take(greater(1, channels));
  for (int* start : {&at.weights, &at.offsets, &at.diagonal, &at.l2_factors, &at.rule_gates})
    *start = take(tokens);
  at.sources = take(kSourceTableBytes / kPackBytes);
  at.route = take(packs_in(1, sizeof(Route)));

  // Roles differ in which side of the state is its rows.
  const int packs = greater(keys * odd_stride(values), values * odd_stride(keys));
  at.state_bytes = packs * (kPackBytes / element) * kPackBytes;
  return at;
}

// What shared memory cannot hold goes to global memory: first the state, then the chunk as well.
// Few blocks then take all jobs in turn, so that this memory stays small and in the L2 cache.
enum class InShared : std::uint8_t { kAll, kChunk, kNothing };

struct Placement {
  ScratchLayout layout;
  InShared in_shared;
  int shared_bytes;
  int global_bytes;  // per block
  std::int64_t max_blocks;
};

inline Placement place(const Problem& problem, const Device& device) {
  constexpr int kMostShared =
      99 << 10;  // all that a consumer card has; an H100 fits two such blocks
  const int room = lesser(device.shared_bytes, kMostShared);
  const ScratchLayout layout = lay_out_scratch(problem);
  const int all = layout.chunk_bytes + layout.state_bytes;
  const int few = 2 * device.multiprocessors;
  if (all <= room) return {layout, InShared::kAll, all, 0, std::numeric_limits<int>::max()};
  if (layout.chunk_bytes > room) return {layout, InShared::kNothing, 0, all, few};
  return {layout, InShared::kChunk, layout.chunk_bytes, layout.state_bytes, few};
}

// With room to align its start to a pack.
inline std::int64_t general_scratch_bytes(const Problem& problem, const Plan& plan,
                                          const Device& device) {
  const Placement placement = place(problem, device);
  if (placement.global_bytes == 0) return 0;
  const std::int64_t most_jobs =
      task_count(problem, plan) * greater(plan.parts, problem.backward ? 2 : 1);
  return lesser(most_jobs, placement.max_blocks) * placement.global_bytes + kPackBytes;
}

// The build gives each instance a translation unit of its own.
template <class T, class Rule, InShared kInShared>
void launch_placed(const Work& work, const Placement& placement, std::byte* scratch,
                   cudaStream_t stream);

template <class T, class Rule>
void launch_general(const Work& work, const Device& device, std::byte* scratch,
                    cudaStream_t stream) {
  using enum InShared;
  const Placement placement = place(work.problem, device);
  auto launcher = launch_placed<T, Rule, kAll>;
  if (placement.in_shared == kChunk) launcher = launch_placed<T, Rule, kChunk>;
  if (placement.in_shared == kNothing) launcher = launch_placed<T, Rule, kNothing>;
  if (placement.in_shared != kAll)
    scratch += -reinterpret_cast<std::uintptr_t>(scratch) % kPackBytes;
  launcher(work, placement, scratch, stream);
}

}  // namespace linattn::cuda::attention
