// What kernels.cpp offers, once for each instruction set.
#pragma once

#include "cpu/queue.h"
#include "window/gather.h"

namespace linattn::cpu::window {

using namespace linattn::window;

inline constexpr int kBlock = 128;  // tokens that a task owns

// An invariant call's blocks start wherever it may be cut, so that a query meets the same tiles.
inline constexpr int kInvariantBlock = 64;

// Whether a forward pass takes a sequence of so many tokens in HeadTiles, and not in blocks.
LINATTN_INLINE bool is_one_token(const Problem& problem, std::int64_t tokens) {
  const bool is_step = problem.step_lengths != nullptr;
  return tokens == 1 && !problem.is_invariant && (is_step || !problem.layout.sequences.offsets);
}

// Cuts the output heads of a sequence of one token into tiles, which are its tasks. A tile's heads
// share their keys and values, and read them together.
struct HeadTiles {
  int size;  // 1, 2 or 4; a value head's last tile may have fewer heads
  int group;
  int per_group;
  int per_sequence;

  LINATTN_INLINE explicit HeadTiles(const Problem& problem)
      : size(problem.dtype == DType::kFloat64 ? 1 : (problem.group() > 2 ? 4 : problem.group())),
        group(problem.group()),
        per_group(ceil_div(group, size)),
        per_sequence(problem.heads / group * per_group) {}

  struct Tile {
    std::int64_t sequence;
    int first;  // output head
    int count;
  };

  LINATTN_INLINE Tile operator[](std::int64_t task) const {
    const auto tile = static_cast<int>(task % per_sequence);
    const int in_group = tile % per_group * size;
    return {task / per_sequence, tile / per_group * group + in_group,
            lesser(size, group - in_group)};
  }
};

// Each is one worker: it takes tasks until none is left.
struct Kernels {
  void (*pass)(const Problem& problem, Pass pass, const Tasks& tasks, Queue& queue);
  // On HeadTiles: the output of each sequence of one token, a step's update of the pool, or both.
  void (*one_token)(const Problem& problem, bool attends, bool advances, Queue& queue);
  void (*gather)(const Gather& gather, const Blocks& blocks, Queue& queue);
};

}  // namespace linattn::cpu::window
