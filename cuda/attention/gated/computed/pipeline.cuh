// The sweep's Pipeline (sweep/handover.cuh) for computed operands.
//
// A chunk has 16 tokens. Each preparing warp owns a slot in shared memory and takes every fourth
// chunk, so it sums over all channels without help. It fills its slot, hands it over, and waits to
// get it back. Where four slots do not fit, teams of two or four warps share a slot and divide the
// channels. A team's first warp, its leader, then adds their sums and completes the chunk.
#pragma once

#include "cuda/attention/gated/computed/feed.cuh"
#include "cuda/attention/gated/computed/matrices.cuh"
#include "cuda/attention/gated/computed/normalizer.cuh"

namespace linattn::cuda::attention::gated {

template <class V, int kTeam>
struct ComputedMemory {
  static constexpr int kSlots = kSweepingWarps / kTeam;
  static constexpr int kChannels = V::kKeyTiles * kTile;

  // What a rule has no use for takes the room of one element.
  Slot<V> slots[kSlots];
  ChunkSums<V> shares[kTeam > 1 ? kSlots * (kTeam - 1) * kWarp : 1];
  InversionScratch scratch[V::kErases ? kSlots : 1];
  alignas(16) float z[V::kErases ? 1 : kChannels];
  float total_log2_decays[V::kErases ? 1 : kSlots * kChannels];

  LINATTN_DEVICE static ComputedMemory& get() {
    return *reinterpret_cast<ComputedMemory*>(ptx::shared_memory());
  }
};

template <class Base, int kKeyTiles, Sweep kSweep>
struct ComputedPipeline {
  using V = SweepVariant<Base, kKeyTiles, 1>;

  static constexpr int kTeam = sizeof(ComputedMemory<V, 1>) <= kPipelineRoom   ? 1
                               : sizeof(ComputedMemory<V, 2>) <= kPipelineRoom ? 2
                                                                               : 4;
  using Memory = ComputedMemory<V, kTeam>;
  static constexpr int kSlots = Memory::kSlots;
  static constexpr int kSharedBytes = sizeof(Memory);
  static constexpr int kBlocksPerMultiprocessor = 1;

  // A barrier for each slot, at which this many warps meet.
  template <int kIndex, int kWarps>
  struct SlotBarrier {
    static constexpr int kFirst = 2 + kIndex * kSlots;
    LINATTN_DEVICE static void wait(int slot) {
      ptx::wait_at_nth_barrier<kFirst, kWarps * kWarp>(slot);
    }
    LINATTN_DEVICE static void arrive(int slot) {
      ptx::arrive_at_nth_barrier<kFirst, kWarps * kWarp>(slot);
    }
  };
  using Filled = SlotBarrier<0, 1 + kSweepingWarps>;     // from the leader to the sweeping warps
  using Swept = SlotBarrier<1, kSweepingWarps + kTeam>;  // from those to the team
  using HasZ = SlotBarrier<2, 2>;                        // from the last chunk's leader
  using HasShares = SlotBarrier<3, kTeam>;               // from the team to its leader

  class Chunk {
   public:
    LINATTN_DEVICE explicit Chunk(Slot<V>& slot) : slot_(slot) {}

    LINATTN_DEVICE const Matrices<V>& matrices() const { return slot_.matrices; }
    LINATTN_DEVICE void release_matrices() const {}
    LINATTN_DEVICE ColumnValues decay(int c) const {
      return load_channels(slot_.decays + c * kTile);
    }

    template <Feature kFeature>
    LINATTN_DEVICE auto tile(int c, int /*i*/) const {
      return slot_.template tile<kFeature>(c).load(Side::kRight);
    }
    template <Feature kFeature>
    LINATTN_DEVICE auto transposed_tile(int c, int /*i*/) const {
      return slot_.template tile<kFeature>(c).load_transposed(Side::kRight);
    }

   private:
    Slot<V>& slot_;
  };

  class Receiver {
   public:
    LINATTN_DEVICE explicit Receiver(const SweepWork& /*work*/) {}

    LINATTN_DEVICE void open(const Piece& /*piece*/) { holds_slot_ = false; }
    LINATTN_DEVICE Chunk next() {
      if (holds_slot_) close();
      holds_slot_ = true;
      Filled::wait(index_);
      return Chunk(*slot_);
    }
    LINATTN_DEVICE void close() {
      Swept::arrive(index_);
      const int step = index_ == kSlots - 1 ? 1 - kSlots : 1;
      index_ += step;
      slot_ += step;
    }

   private:
    // The chunks of successive pieces go on round the slots.
    int index_ = 0;
    Slot<V>* slot_ = Memory::get().slots;
    bool holds_slot_ = false;
  };

  class Preparer;
};

template <class Base, int kKeyTiles, Sweep kSweep>
class ComputedPipeline<Base, kKeyTiles, kSweep>::Preparer {
  static constexpr bool kForward = kSweep == Sweep::kForward;
  static constexpr int kGroups = kKeyTiles / 2 / kTeam;  // of one warp
  static constexpr int kAtOnce = V::kErases ? 1 : 2;
  using Z = Normalizer<V, kSweep>;

 public:
  LINATTN_DEVICE Preparer(const SweepWork& work, const Task& task)
      : work_(work), problem_(work.problem), task_(task) {}

  LINATTN_DEVICE void prepare(const Piece& piece) {
    if (normalizes()) {
      normalizer(piece).open();
      meet();
    }
    if (has_totals_) clear_totals();
    const int chunks = piece.chunks<kTile>();
    const int first = (slot() - first_slot_) & (kSlots - 1);
    if (first < chunks) prepare_own_chunks(piece, first, chunks);
    first_slot_ = (first_slot_ + chunks) & (kSlots - 1);
    if (normalizes()) {
      meet();
      normalizer(piece).close();
    }
    if (has_totals_) store_totals();
  }

 private:
  LINATTN_DEVICE int slot() const { return role_ / kTeam; }
  LINATTN_DEVICE int member() const { return role_ % kTeam; }
  LINATTN_DEVICE static void meet() { ptx::wait_at_barrier<1, kSweepingWarps * kWarp>(); }

  LINATTN_DEVICE bool normalizes() const { return Z::kIsPossible && problem_.normalize; }
  LINATTN_DEVICE Z normalizer(const Piece& piece) const {
    return {work_, task_, piece, Memory::get().z};
  }

  // Prepares the sweep's chunks first, first + kSlots, and so on.
  LINATTN_DEVICE void prepare_own_chunks(const Piece& piece, int first, int chunks) const {
    Slot<V>& to = Memory::get().slots[slot()];
    ChunkFeed<V, kSweep, kSlots, kGroups> feed(problem_, task_, piece, first, member() * kGroups);
#pragma unroll 1
    for (int n = first; n < chunks; n += kSlots) {
      const ChunkGatesOfLane gates = feed.gates();
      const RowValues token_log2s = by_pair(gates.own.log_decay * kLog2E, reread::lane());
      PairProducts<V> products;
#pragma unroll 1
      for (unsigned own = 0; own < 2 * kGroups; own += kAtOnce) {
        ChannelTile tiles[kAtOnce];
        feed.take(own, token_log2s, tiles);
        const bool ends_group = kAtOnce == 2 || own % 2 == 1;
        if (ends_group && !PairLoader<V>::kLoadsLate) feed.load_after(own / 2);
        typename PairProducts<V>::Operands operands[kAtOnce];
        if (V::kKind == Kind::kDelta ||
            (!V::kErases && problem_.feature_map == FeatureMap::kL2Norm)) {
#pragma unroll
          for (const ChannelTile& tile : tiles) products.add_squares(tile);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) operands[i] = products.add(tiles[i]);
        if (ends_group && PairLoader<V>::kLoadsLate) feed.load_after(own / 2);
        if (own == 0 && n != first) Swept::wait(slot());
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          products.store(operands[i], to, member() * kGroups + own / 2, own % 2 + i);
      }
      ChunkSums<V> sums = products.totals();
      if (!gather(sums)) continue;
      complete(sums, gates.own.weight, gates.live_keys);
      if constexpr (Z::kIsPossible) {
        if (normalizes()) normalize(piece, n, chunks);
      }
      Filled::arrive(slot());
    }
    Swept::wait(slot());
  }

  // Gives the leader its team's sums, and returns whether this warp is the leader.
  LINATTN_DEVICE bool gather(ChunkSums<V>& sums) const {
    if constexpr (kTeam == 1) {
      __syncwarp();
    } else {
      ChunkSums<V>* shares = Memory::get().shares + slot() * (kTeam - 1) * kWarp + lane();
      if (member() != 0) {
        shares[(member() - 1) * kWarp] = sums;
        HasShares::arrive(slot());
        return false;
      }
      HasShares::wait(slot());
#pragma unroll 1
      for (int other = 0; other < kTeam - 1; ++other) sums += shares[other * kWarp];
    }
    return true;
  }

  LINATTN_DEVICE void complete(const ChunkSums<V>& sums, float beta,
                               std::uint32_t live_keys) const {
    Memory& memory = Memory::get();
    Slot<V>& to = memory.slots[slot()];
    constexpr int kEach = Memory::kChannels / kWarp;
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
    if (lane == 0) to.matrices.live_keys = live_keys;
    MatrixWriter<V, kSweep>(problem_, to.matrices, memory.scratch + (V::kErases ? slot() : 0))
        .store(sums, beta);
  }

  // z passes from leader to leader, in the order of the chunks.
  LINATTN_DEVICE void normalize(const Piece& piece, int n, int chunks) const {
    Slot<V>& own = Memory::get().slots[slot()];
    const Z z = normalizer(piece);
    const Range tokens = piece.chunk<kTile, kSweep>(n);
    __syncwarp();
    const Split<3> writes = z.prepare(own, tokens);
    if (kSlots > 1 && n > 0) HasZ::wait(slot());
    const RowValues reads = z.sweep(own, tokens, writes);
    if (kSlots > 1 && n + 1 < chunks) HasZ::arrive((slot() + 1) % kSlots);
    if (kForward) z.weigh(own, tokens, reads);
  }

  // A summary's total log decays. Each leader sums those of its own chunks.
  LINATTN_DEVICE float* totals() const {
    return V::kErases ? nullptr : task_.total_log_decays(work_);
  }
  LINATTN_DEVICE float* own_totals() const {
    return Memory::get().total_log2_decays + slot() * Memory::kChannels;
  }

  LINATTN_DEVICE void clear_totals() const {
    for (int k = lane(); member() == 0 && k < Memory::kChannels; k += kWarp) own_totals()[k] = 0;
  }

  LINATTN_DEVICE void store_totals() const {
    constexpr int kThreads = kSweepingWarps * kWarp;
    meet();
    for (int k = thread_index() % kThreads; k < key_tiles(problem_.key_dim) * kTile;
         k += kThreads) {
      float sum = 0;
      for (int n = 0; n < kSlots; ++n)
        sum += Memory::get().total_log2_decays[n * Memory::kChannels + k];
      totals()[k] = sum * (1 / kLog2E);
    }
    meet();
  }

  const SweepWork& work_;
  const Problem& problem_;
  const Task& task_;
  const unsigned role_ = uniform_warp() - kSweepingWarps;
  const bool has_totals_ = totals() != nullptr;
  int first_slot_ = 0;  // of the next piece
};

}  // namespace linattn::cuda::attention::gated
