// One launch of a staged kernel as it sees it: a slab of chunks, and their records.
#pragma once

#include "base/segments.h"
#include "cuda/attention/staged/format.h"
#include "cuda/launch.h"

namespace linattn::cuda::attention::staged {

using namespace linattn::attention;

// A sequence's chunks, which lie in consecutive slots of its row of the batch. A non-causal one is
// swept as if all of its keys came before its first query.
struct Timeline {
  std::int64_t sequence;  // the row of the states
  std::int64_t batch;     // the row of the tokens
  Range keys;
  Range queries;
  Range slots;
  std::int64_t first_query_slot;

  LINATTN_INLINE static Timeline of(const Problem& problem, int chunk, std::int64_t sequence) {
    const bool packed = bool(problem.offsets);
    const Range keys =
        packed ? problem.key_sequences().packed_tokens(sequence) : Range{0, problem.key_length};
    const Range queries = packed ? keys : Range{0, problem.query_length};
    const std::int64_t first =
        packed ? (problem.causal ? 1 : 2) * (sequence + keys.begin / chunk) : 0;
    const std::int64_t first_query =
        first + (problem.causal ? 0 : ceil_div<std::int64_t>(keys.size(), chunk));
    const Range slots{first, first_query + ceil_div<std::int64_t>(queries.size(), chunk)};
    return {sequence, packed ? 0 : sequence, keys, queries, slots, first_query};
  }

  // One that lies before every slab.
  LINATTN_INLINE static Timeline none() { return {0, 0, {}, {}, {-1, -1}, -1}; }

  // The sequence that a slot may belong to.
  LINATTN_INLINE static Timeline around(const Problem& problem, int chunk, std::int64_t batch,
                                        std::int64_t slot) {
    if (!problem.offsets) return of(problem, chunk, batch);
    return of(problem, chunk,
              linattn::Split{chunk}.packed_owner(problem.key_sequences(),
                                                 problem.causal ? slot : slot / 2));
  }
};

// The states that a sweep takes over from the slab before it and leaves for the next, with a row
// for each row of the slab. Only one sequence of a row crosses each end.
struct Carry {
  StateRows from;
  StateRows to;
};

struct Work {
  Problem problem;
  Layout layout;
  Range rows;  // of the batch
  Range slots;
  std::byte* records;
  Carry forward;
  Carry reverse;
  // If false, a forward sweep only moves the state on, and records nothing.
  bool has_queries;

  LINATTN_INLINE std::int64_t chunks() const { return rows.size() * slots.size() * problem.heads; }

  // The slab holds parts of at most most_sequences(), from first_sequence() on.
  LINATTN_INLINE std::int64_t first_sequence(int chunk) const {
    return Timeline::around(problem, chunk, rows.begin, slots.begin).sequence;
  }
  std::int64_t most_sequences() const {
    return problem.offsets ? lesser(problem.sequences, slots.size()) : rows.size();
  }

  LINATTN_INLINE std::byte* record(std::int64_t batch, int head, std::int64_t slot) const {
    const std::int64_t line = (batch - rows.begin) * problem.heads + head;
    return records + (line * slots.size() + slot - slots.begin) * layout.bytes;
  }
};

// What one launch of the sweeps covers.
struct Sweeps {
  int first_tile;  // of the values
  int end_tile;
  Sweep first;  // direction
  Sweep last;
  int tiles_per_block = 0;  // any other warps only help to copy
  int blocks_per_head = 0;

  LINATTN_INLINE int directions() const { return first == last ? 1 : 2; }

  void set_tiles_per_block(int tiles) {
    tiles_per_block = tiles;
    blocks_per_head = ceil_div(end_tile - first_tile, tiles);
  }

  std::int64_t blocks(const Work& work, std::int64_t sequences) const {
    return sequences * work.problem.heads * directions() * blocks_per_head;
  }
};

// The build gives each instance of these two a translation unit of its own.
template <DType kDType, Kind kKind, bool kPerChannel>
struct ChunkKernels {
  static void prepare(const Work& work, cudaStream_t stream);
  static void find_gradients(const Work& work, cudaStream_t stream);
};
template <DType kDType, Kind kKind, bool kPerChannel>
void launch_sweeps(const Work& work, const Sweeps& sweeps, cudaStream_t stream);

void launch_weigh(const Work& work, int chunk, cudaStream_t stream);

}  // namespace linattn::cuda::attention::staged
