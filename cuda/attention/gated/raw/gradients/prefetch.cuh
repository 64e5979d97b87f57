// Brings what the multiprocessor will read next into the L2 cache: the block's next head, or after
// its last one the first head of the block that follows it. A block has room for only two pieces,
// so without this DRAM would idle while it computes, and it would idle while DRAM answers.
#pragma once

#include "cuda/attention/gated/raw/gradients/features.cuh"

namespace linattn::cuda::attention::gated::raw {

template <class V>
class Prefetch {
  using Memory = GradientMemory<V>;

 public:
  // By one warp, before a barrier and the first after().
  LINATTN_DEVICE static void find_successor(const GradientWork& work) {
    Successor& successor = Memory::get().successor;
    const unsigned block = reread::block_index() + work.resident_blocks;
    const auto [span, head] = work.share_of<V>(block);
    Feed<V>::locate(work, span, head, successor.streams);
    FeatureRows<V>::locate(work, span, head, successor.features);
    if (reread::lane() == 0)
      successor.tokens = block < work.blocks ? static_cast<int>(span.tokens.size()) : 0;
  }

  // The whole block calls it, during its `head`-th head.
  LINATTN_DEVICE static void after(const GradientWork& work, int head) {
    Memory& memory = Memory::get();
    const bool is_last = head + 1 == work.heads_in_group<V>();
    const int tokens = is_last ? memory.successor.tokens : memory.tokens;
    if (tokens <= 0) return;
    const StreamRows* streams = is_last ? memory.successor.streams : memory.streams(head + 1);
    const int columns = lesser(work.problem.value_dim, kMostColumns);
#pragma unroll
    for (int n = 0; n < kStates; ++n) rows<2 * kMostColumns>(streams[2 * n], tokens, 2 * columns);
    constexpr int kTileBytes = sizeof(StoredTile<1>);
    const int stride = work.key_tiles * kTileBytes;
#pragma unroll
    for (int n = kStates; n < kStreams; ++n)
      rows<V::kSlabTiles * kTileBytes>({streams[2 * n].first, stride}, value_tiles(columns),
                                       stride);
    if (!is_last) return;
#pragma unroll
    for (int n = 0; n < 2; ++n)
      rows<2 * V::kSlab>(memory.successor.features[n], tokens, 2 * work.problem.key_dim);
  }

 private:
  // Of the values. With more, the blocks together would ask for more than the cache holds.
  static constexpr int kMostColumns = 128;
  static constexpr int kSector = 64;  // the bytes that one prefetch brings

  // The first `bytes` of each of `count` rows, but at most kRowBytes.
  template <int kRowBytes>
  LINATTN_DEVICE static void rows(const StreamRows& from, int count, int bytes) {
    const unsigned place = reread::thread_index() * kSector;
    const int column = place % kRowBytes;
    constexpr int kStep = kGradientThreads * kSector / kRowBytes;
    if (from.first == nullptr || column >= bytes) return;
    const std::byte* address = from.first + column + place / kRowBytes * from.stride;
#pragma unroll 1
    for (int row = place / kRowBytes; row < count; row += kStep, address += kStep * from.stride)
      ptx::prefetch(address);
  }
};

}  // namespace linattn::cuda::attention::gated::raw
