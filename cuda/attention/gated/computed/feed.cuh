// Brings a preparing warp its share of a piece: kGroups groups of channels from every kStride-th
// chunk. A group is always on its way, also across chunks.
#pragma once

#include "cuda/attention/gated/computed/token_pairs.cuh"
#include "cuda/attention/gated/token_gates.cuh"

namespace linattn::cuda::attention::gated {

struct ChunkGatesOfLane {
  TokenGates own;           // of token lane % 16
  std::uint32_t live_keys;  // as in Matrices
};

template <class V, Sweep kSweep, int kStride, int kGroups>
class ChunkFeed {
  using Cursor = ChunkCursor<V, kSweep>;

 public:
  // From the sweep's chunk `first` on.
  LINATTN_DEVICE ChunkFeed(const Problem& problem, const Task& task, const Piece& piece, int first,
                           int first_group)
      : problem_(problem),
        piece_(piece),
        has_queries_(task.has_queries),
        chunk_(Cursor::first_of(piece).next(first)),
        reader_(problem, piece.batch, task.head),
        loader_(problem, piece.batch, task.head, piece.tokens.begin + chunk_.offset, first_group),
        is_ignored_(ignores(chunk_)) {
    open_chunk();
    loader_.plan(live_);
    loader_.load();
  }

  // Before a chunk's first take().
  LINATTN_DEVICE ChunkGatesOfLane gates() const {
    if (problem_.state_space) __builtin_unreachable();  // Mamba-2 has raw operands
    return {reader_.read(pending_, (live_ >> lane() % kTile & 1) != 0), live_ & 0xffff};
  }

  // This warp's tiles of the chunk, from `first` on. `token_log2s` are the pair's decays per token.
  template <int kCount>
  LINATTN_DEVICE void take(int first, const RowValues& token_log2s, ChannelTile (&to)[kCount]) {
    loader_.take(first % 2, token_log2s, to);
  }

  // Starts to load the group after the n-th, whose tiles have been taken.
  LINATTN_DEVICE void load_after(int n) {
    if (n == kGroups - 1 || loader_.is_irregular()) {
      if (n == kGroups - 1) {
        chunk_ = chunk_.next(kStride);
        loader_.move(kStride * Cursor::kStep, -kGroups);
        open_chunk();
      }
      loader_.plan(live_);
    }
    loader_.load();
  }

 private:
  LINATTN_DEVICE static bool has_own_token(const Cursor& chunk) {
    return lane() % kTile < chunk.tokens();
  }
  LINATTN_DEVICE std::int64_t own_token(const Cursor& chunk) const {
    return piece_.tokens.begin + (chunk.offset + lane() % kTile);
  }
  LINATTN_DEVICE bool ignores(const Cursor& chunk) const {
    return has_own_token(chunk) && problem_.mask.ignores(piece_.batch, own_token(chunk));
  }

  LINATTN_DEVICE void open_chunk() {
    const bool exists = has_own_token(chunk_);
    const bool is_live = exists && problem_.key && !is_ignored_;
    const bool asks = has_queries_ && (V::kKind == Kind::kDplr ? is_live : exists);
    live_ = __ballot_sync(~0U, lane() < kTile ? is_live : asks);
    pending_ = reader_.load(own_token(chunk_), is_live);
    is_ignored_ = ignores(chunk_.next(kStride));
  }

  const Problem& problem_;
  const Piece& piece_;
  const bool has_queries_;
  Cursor chunk_;  // that is being loaded
  const TokenGateReader<false> reader_;
  PairLoader<V> loader_;
  bool is_ignored_;         // this lane's token of the next chunk to be opened
  std::uint32_t live_ = 0;  // see PairLoader::plan()
  PendingGates pending_;
};

}  // namespace linattn::cuda::attention::gated
