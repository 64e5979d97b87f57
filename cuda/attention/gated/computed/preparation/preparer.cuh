// What a preparing warp does with computed operands.
//
// It takes whole chunks, so it sums over all channels without help. It fills its slot, hands it
// over, and waits to get it back. The warps of a team divide the channels, and the first, its
// leader, adds their sums and completes the chunk.
#pragma once

#include "cuda/attention/gated/computed/preparation/feed.cuh"
#include "cuda/attention/gated/computed/preparation/matrices.cuh"
#include "cuda/attention/gated/computed/preparation/normalizer.cuh"
#include "cuda/attention/gated/computed/preparation/pair_products.cuh"
#include "cuda/attention/gated/computed/preparation/ring.cuh"
#include "cuda/attention/gated/computed/preparation/saved_sums.cuh"

namespace linattn::cuda::attention::gated {

template <class V, Sweep kSweep>
class ComputedPreparer {
  using Ring = RingFor<V>;
  using Feed = ChunkFeed<V, kSweep, Ring::kSlots>;
  using Z = Normalizer<V, kSweep>;
  static constexpr bool kForward = kSweep == Sweep::kForward;
  static constexpr bool kLoadsSums = V::kSavesTriangles && !kForward;
  static constexpr int kSlots = Ring::kSlots;
  static constexpr int kTeam = Ring::kTeam;

 public:
  LINATTN_DEVICE ComputedPreparer(const SweepWork& work, const Task& task)
      : work_(work), problem_(work.problem), task_(task) {
    if (!has_raw_channels<V>(problem_)) return;
    constexpr int kThreads = kSweepingWarps * kWarp;
    Ring::get().raw_decays.fill(problem_.raw_gates, task.head, thread_index() % kThreads, kThreads);
    Ring::meet();
  }

  LINATTN_DEVICE void prepare(const Piece& piece) {
    if (normalizes()) {
      normalizer(piece).open();
      Ring::meet();
    }
    if (has_totals_) clear_totals();
    const int chunks = piece.chunks<kTile>();
    const int first = (slot() - first_slot_) & (kSlots - 1);
    if (first < chunks) prepare_own_chunks(piece, first, chunks);
    first_slot_ = (first_slot_ + chunks) & (kSlots - 1);
    if (normalizes()) {
      Ring::meet();
      normalizer(piece).close();
    }
    if (has_totals_) store_totals();
  }

 private:
  LINATTN_DEVICE int slot() const { return role_ / kTeam % kSlots; }
  LINATTN_DEVICE int member() const { return role_ % kTeam; }
  LINATTN_DEVICE Slot<V>& own_slot() const { return Ring::get().slots[slot()]; }

  // This warp's share of the channels.
  LINATTN_DEVICE int groups() const {
    return ceil_div(V::kFitsExactly ? V::kKeyTiles : key_tiles(problem_.key_dim), 2 * kTeam);
  }

  LINATTN_DEVICE bool normalizes() const { return Z::kIsPossible && problem_.normalize; }
  LINATTN_DEVICE Z normalizer(const Piece& piece) const {
    return {work_, task_, piece, Ring::get().z};
  }

  // Of the piece's chunk with this index, counted forward in time.
  LINATTN_DEVICE auto saved_sums(const Piece& piece, int index) const {
    return SavedSums<V>(work_.forward.sums, task_.head, piece, index * kTile);
  }

  // Prepares the sweep's chunks first, first + kSlots, and so on.
  LINATTN_DEVICE void prepare_own_chunks(const Piece& piece, int first, int chunks) const {
    Feed feed(problem_, task_, piece, first, member() * groups());
#pragma unroll 1
    for (int n = first; n < chunks; n += kSlots) {
      const ChunkTokens tokens = feed.tokens();
      ChunkSums<V> sums;
      if constexpr (kLoadsSums) {
        sums = saved_sums(piece, chunks - 1 - n).load();
        add_channels(feed, tokens, n == first);
      } else {
        sums = add_channels(feed, tokens, n == first);
      }
      if (!gather(sums)) continue;
      if constexpr (V::kSavesTriangles && kForward) {
        if (work_.forward.sums && task_.first_tile == 0) saved_sums(piece, n).store(sums);
      }
      complete(sums, tokens);
      if constexpr (Z::kIsPossible) {
        if (normalizes()) normalize(piece, n, chunks);
      }
      Ring::Filled::arrive(slot());
    }
    Ring::Swept::wait(slot());
  }

  // Stores the operands of this warp's channels, and returns the sums over them unless
  // kLoadsSums. It starts while the sweeping warps may still have the slot.
  LINATTN_DEVICE ChunkSums<V> add_channels(Feed& feed, const ChunkTokens& tokens,
                                           bool has_slot) const {
    // Tiles, as the registers allow.
    constexpr int kAtOnce = !V::kErases || (kLoadsSums && kTeam == 1) ? 2 : 1;
    static_assert(kAtOnce == 1 || kTeam == 1 || V::kKeyTiles > 8, "look_ahead() needs two turns");
    constexpr bool kLoadsLate = PairLoader<V>::kLoadsLate;
    PairProducts<V> products;
#pragma unroll 1
    for (unsigned first = 0; first < 2U * groups(); first += kAtOnce) {
      const int group = static_cast<int>(first / 2);
      const bool ends_group = (first + kAtOnce) % 2 == 0;
      ChannelTile tiles[kAtOnce];
      feed.take(first, tokens, tiles);
      if (ends_group && !kLoadsLate) feed.load_after(group, groups());
      if (V::kKind == Kind::kDelta ||
          (!V::kErases && problem_.feature_map == FeatureMap::kL2Norm)) {
#pragma unroll
        for (const ChannelTile& tile : tiles) products.add_squares(tile);
      }
      typename PairProducts<V>::Operands operands[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n)
        operands[n] = kLoadsSums ? products.decayed(tiles[n]) : products.add(tiles[n]);
      if (ends_group && kLoadsLate) feed.load_after(group, groups());

      if (first == 0) {  // this branch also keeps the compiler from waiting any earlier
        feed.look_ahead();
        if (!has_slot) Ring::Swept::wait(slot());
      }
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n)
        products.store(operands[n], own_slot(), member() * groups() + group, first % 2 + n);
    }
    return kLoadsSums ? ChunkSums<V>{} : products.totals();
  }

  // Gives the leader its team's sums, and returns whether this warp is the leader.
  LINATTN_DEVICE bool gather(ChunkSums<V>& sums) const {
    if constexpr (kTeam == 1) {
      __syncwarp();
    } else {
      ChunkSums<V>* shares = Ring::get().shares + slot() * (kTeam - 1) * kWarp + reread::lane();
      if (member() != 0) {
        if (!kLoadsSums) shares[(member() - 1) * kWarp] = sums;
        Ring::HasShares::arrive(slot());
        return false;
      }
      Ring::HasShares::wait(slot());
#pragma unroll 1
      for (int other = 0; !kLoadsSums && other < kTeam - 1; ++other) sums += shares[other * kWarp];
    }
    return true;
  }

  // Stores the chunk's decays and Matrices.
  LINATTN_DEVICE void complete(const ChunkSums<V>& sums, const ChunkTokens& tokens) const {
    Slot<V>& to = own_slot();
    constexpr int kEach = Ring::kChannels / kWarp;
    const int lane = reread::lane();
    float log2s[kEach];
#pragma unroll
    for (int n = 0; n < kEach; ++n) log2s[n] = to.decays[n * kWarp + lane];
    if (has_totals_) {
#pragma unroll
      for (int n = 0; n < kEach; ++n) own_totals()[n * kWarp + lane] += log2s[n];
    }
#pragma unroll
    for (int n = 0; n < kEach; ++n) to.decays[n * kWarp + lane] = chunk_decay(log2s[n]);
    if (lane == 0) to.matrices.live_keys = tokens.live_keys;
    MatrixWriter<V, kSweep>(problem_, to.matrices, Ring::get().scratch + (V::kErases ? slot() : 0))
        .store(sums, tokens.weight);
  }

  // z passes from leader to leader, in the order of the chunks.
  LINATTN_DEVICE void normalize(const Piece& piece, int n, int chunks) const {
    Slot<V>& own = own_slot();
    const Z z = normalizer(piece);
    const Range tokens = piece.chunk<kTile, kSweep>(n);
    __syncwarp();
    const Split<3> writes = z.prepare(own, tokens);
    if (kSlots > 1 && n > 0) Ring::HasZ::wait(slot());
    const RowValues reads = z.sweep(own, tokens, writes);
    if (kSlots > 1 && n + 1 < chunks) Ring::HasZ::arrive((slot() + 1) % kSlots);
    if (kForward) z.weigh(own, tokens, reads);
  }

  // A summary's total log decays. Each leader sums those of its own chunks.
  LINATTN_DEVICE float* totals() const {
    return V::kErases ? nullptr : task_.total_log_decays(work_);
  }
  LINATTN_DEVICE float* own_totals() const {
    return Ring::get().total_log2_decays + slot() * Ring::kChannels;
  }

  LINATTN_DEVICE void clear_totals() const {
    for (int k = lane(); member() == 0 && k < Ring::kChannels; k += kWarp) own_totals()[k] = 0;
  }

  LINATTN_DEVICE void store_totals() const {
    constexpr int kThreads = kSweepingWarps * kWarp;
    Ring::meet();
#pragma unroll 1
    for (int k = thread_index() % kThreads; k < key_tiles(problem_.key_dim) * kTile;
         k += kThreads) {
      float sum = 0;
      for (int n = 0; n < kSlots; ++n)
        sum += Ring::get().total_log2_decays[n * Ring::kChannels + k];
      totals()[k] = sum * (1 / kLog2E);
    }
    Ring::meet();
  }

  const SweepWork& work_;
  const Problem& problem_;
  const Task& task_;
  const unsigned role_ = uniform_warp() - kSweepingWarps;
  const bool has_totals_ = totals() != nullptr;
  int first_slot_ = 0;  // of the next piece
};

}  // namespace linattn::cuda::attention::gated
