// Brings a preparing warp its share of a piece: some groups of channels from every kStride-th
// chunk. The next group is always on its way, also from one chunk to the next.
#pragma once

#include "cuda/attention/gated/computed/preparation/loader.cuh"
#include "cuda/attention/gated/sweep/task.cuh"
#include "cuda/attention/gated/token_gates.cuh"

namespace linattn::cuda::attention::gated {

// What a chunk's tokens have apart from their channels.
struct ChunkTokens {
  RowValues log2_decays;    // of this lane's pair, under a decay per token
  float weight;             // TokenGates::weight of token lane % 16
  std::uint32_t live_keys;  // as in Matrices
};

template <class V, Sweep kSweep, int kStride>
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
        loader_(problem, piece.batch, task.head, piece.tokens.begin + chunk_.offset, first_group) {
    load_tokens(chunk_);
    open_chunk();
    loader_.plan(live_);
    loader_.load();
  }

  // Before a chunk's first take().
  LINATTN_DEVICE ChunkTokens tokens() const {
    if (V::kKind == Kind::kDplr) return {RowValues::all(-0.0F), 0, live_ & 0xffff};
    const int lane = reread::lane();
    const TokenGates own = reader_.read(pending_, (live_ >> lane % kTile & 1) != 0);
    return {by_pair(own.log_decay * kLog2E, lane), own.weight, live_ & 0xffff};
  }

  // This warp's tiles of the chunk, from `first` on.
  template <int kCount>
  LINATTN_DEVICE void take(unsigned first, const ChunkTokens& tokens, ChannelTile (&to)[kCount]) {
    loader_.take(first % 2, tokens.log2_decays, to);
  }

  // Starts to load the next chunk's ChunkTokens. It comes between tokens() and the load of that
  // chunk's first group.
  LINATTN_DEVICE void look_ahead() { load_tokens(chunk_.next(kStride)); }

  // Starts to load the group after the n-th of this warp's `groups`, once that has been taken.
  LINATTN_DEVICE void load_after(int n, int groups) {
    const bool ends_chunk = n == groups - 1;
    if (ends_chunk || loader_.is_irregular()) {
      if (ends_chunk) {
        chunk_ = chunk_.next(kStride);
        loader_.move(kStride * Cursor::kStep, -groups);
        open_chunk();
      }
      loader_.plan(live_);
    }
    // Under a rule that erases, the products take long enough to hide DRAM.
    if (!V::kErases && chunk_.next(kStride).tokens() == kTile)
      loader_.prefetch(kStride * Cursor::kStep);
    loader_.load();
  }

 private:
  LINATTN_DEVICE static bool has_own_token(const Cursor& chunk) {
    return reread::lane() % kTile < chunk.tokens();
  }

  LINATTN_DEVICE void load_tokens(const Cursor& chunk) {
    const std::int64_t token = piece_.tokens.begin + (chunk.offset + reread::lane() % kTile);
    const bool exists = has_own_token(chunk);
    is_ignored_ = exists && problem_.mask.ignores(piece_.batch, token);
    pending_ = reader_.load(token, exists);
  }

  LINATTN_DEVICE void open_chunk() {
    const bool exists = has_own_token(chunk_);
    const bool is_live = exists && problem_.key && !is_ignored_;
    const bool asks = has_queries_ && (problem_.ignores_queries ? is_live : exists);
    live_ = __ballot_sync(~0U, reread::lane() < kTile ? is_live : asks);
  }

  const Problem& problem_;
  const Piece& piece_;
  const bool has_queries_;
  Cursor chunk_;  // that is being loaded
  const TokenGateReader<V> reader_;
  PairLoader<V> loader_;
  std::uint32_t live_ = 0;  // see PairLoader::plan()

  // Of token lane % 16 in the next chunk to be opened.
  bool is_ignored_ = false;
  PendingGates pending_;
};

}  // namespace linattn::cuda::attention::gated
