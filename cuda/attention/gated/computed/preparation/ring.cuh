// The shared memory of the sweep for computed operands, and the barriers that guard it.
//
// Each preparing warp owns a slot, and the chunks go round the slots. Where four do not fit, teams
// of two or four warps share one.
#pragma once

#include "cuda/attention/gated/computed/preparation/slot.cuh"
#include "cuda/attention/gated/computed/preparation/triangle_sums.cuh"
#include "cuda/attention/gated/raw_decay.cuh"

namespace linattn::cuda::attention::gated {

template <class V, int kWarpsInTeam>
struct SlotRing {
  static constexpr int kTeam = kWarpsInTeam;
  static constexpr int kSlots = kSweepingWarps / kTeam;
  static constexpr int kChannels = V::kKeyTiles * kTile;

  // What a variant has no use for takes the room of one element.
  Slot<V> slots[kSlots];
  ChunkSums<V> shares[kTeam > 1 ? kSlots * (kTeam - 1) * kWarp : 1];  // for the teams' leaders
  InversionScratch scratch[V::kErases ? kSlots : 1];
  alignas(16) float z[V::kErases ? 1 : kChannels];
  float total_log2_decays[V::kErases ? 1 : kSlots * kChannels];  // of a summary
  ChannelDecays<V::kTakesRawGates ? kChannels : 1> raw_decays;

  LINATTN_DEVICE static SlotRing& get() {
    return *reinterpret_cast<SlotRing*>(ptx::shared_memory());
  }

  // Of all preparing warps.
  LINATTN_DEVICE static void meet() { ptx::wait_at_barrier<1, kSweepingWarps * kWarp>(); }

  // A barrier for each slot, at which kWarps warps arrive or wait.
  template <int kIndex, int kWarps>
  struct Signal {
    static constexpr int kBarriers = 16;  // of a block
    static constexpr int kFirst = 2 + kIndex * kSlots;
    LINATTN_DEVICE static void wait(int slot) {
      static_assert(kFirst + kSlots <= kBarriers);
      ptx::wait_at_nth_barrier<kFirst, kWarps * kWarp>(slot);
    }
    LINATTN_DEVICE static void arrive(int slot) {
      ptx::arrive_at_nth_barrier<kFirst, kWarps * kWarp>(slot);
    }
  };
  using Filled = Signal<0, 1 + kSweepingWarps>;     // from the leader to the sweeping warps
  using Swept = Signal<1, kSweepingWarps + kTeam>;  // from those to the team
  using HasZ = Signal<2, 2>;                        // from the leader of the chunk before
  using HasShares = Signal<3, kTeam>;               // from the team to its leader
};

template <class V, int kTeam>
inline constexpr bool kRingFits = sizeof(SlotRing<V, kTeam>) <= kPipelineRoom;

template <class V>
using RingFor = SlotRing<V, kRingFits<V, 1>   ? 1
                            : kRingFits<V, 2> ? 2
                                              : 4>;

}  // namespace linattn::cuda::attention::gated
