// Brings into the L2 cache what the next block on this multiprocessor will read first. A block ends
// with a long stretch of arithmetic and starts with a wait for DRAM, and this overlaps the two.
#pragma once

#include "cuda/attention/gated/raw/gradients/features.cuh"

namespace linattn::cuda::attention::gated::raw {

template <class V>
class Prefetch {
  using Memory = GradientMemory<V>;

 public:
  // By one warp, before a barrier and start().
  LINATTN_DEVICE static void find_successor(const GradientWork& work) {
    Successor& successor = Memory::get().successor;
    const unsigned block = reread::block_index() + work.resident_blocks;
    const auto [span, head] = work.share_of<V>(block);
    Feed<V>::locate(work, span, head, successor.streams);
    FeatureRows<V>::locate(work, span, head, successor.features);
    // With a second slab, the blocks together would ask for more than the cache holds.
    const bool is_wanted = block < work.blocks && work.problem.key_dim <= V::kSlab;
    if (reread::lane() == 0)
      successor.tokens = is_wanted ? static_cast<int>(span.tokens.size()) : 0;
  }

  // The whole block calls it, once it has read all of its own values and states.
  LINATTN_DEVICE static void start(const GradientWork& work) {
    const auto& [streams, features, tokens] = Memory::get().successor;
    if (tokens <= 0) return;
    const int columns = lesser(work.problem.value_dim, kMostColumns);
#pragma unroll
    for (int n = 0; n < kStates; ++n) rows<2 * kMostColumns>(streams[2 * n], tokens, 2 * columns);
    constexpr int kTileBytes = sizeof(StoredTile<1>);
    const int stride = work.key_tiles * kTileBytes;
#pragma unroll
    for (int n = kStates; n < kStreams; ++n)
      rows<V::kSlabTiles * kTileBytes>({streams[2 * n].first, stride}, value_tiles(columns),
                                       stride);
#pragma unroll
    for (int n = 0; n < 2; ++n) rows<2 * V::kSlab>(features[n], tokens, 2 * work.problem.key_dim);
  }

 private:
  // Of the values. The later ones are not read soon.
  static constexpr int kMostColumns = 128;
  static constexpr int kLine = 128;  // the bytes that one prefetch brings

  // The first `bytes` of each of `count` rows, but at most kRowBytes.
  template <int kRowBytes>
  LINATTN_DEVICE static void rows(const StreamRows& from, int count, int bytes) {
    const unsigned place = reread::thread_index() * kLine;
    const int column = place % kRowBytes;
    constexpr int kStep = kGradientThreads * kLine / kRowBytes;
    if (from.first == nullptr || column >= bytes) return;
    const std::byte* address = from.first + column + place / kRowBytes * from.stride;
#pragma unroll 1
    for (int row = place / kRowBytes; row < count; row += kStep, address += kStep * from.stride)
      ptx::prefetch(address);
  }
};

}  // namespace linattn::cuda::attention::gated::raw
