// The sweep's Pipeline (sweep/handover.cuh) for computed operands. A chunk has 16 tokens, and the
// sweeping warps take the chunks from a ring of slots.
#pragma once

#include "cuda/attention/gated/computed/preparation/preparer.cuh"

namespace linattn::cuda::attention::gated {

template <class Base, int kKeyTiles, Sweep kSweep>
struct ComputedPipeline {
  using V = SweepVariant<Base, kKeyTiles, 1>;
  using Ring = RingFor<V>;
  using Preparer = ComputedPreparer<V, kSweep>;

  static constexpr int kSharedBytes = sizeof(Ring);
  static constexpr int kBlocksPerMultiprocessor = 1;

  class Chunk {
   public:
    LINATTN_DEVICE explicit Chunk(Slot<V>& slot) : slot_(slot) {}

    LINATTN_DEVICE const Matrices<V>& matrices() const { return slot_.matrices; }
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
    LINATTN_DEVICE void open() { holds_slot_ = false; }
    LINATTN_DEVICE Chunk next() {
      if (holds_slot_) close();
      holds_slot_ = true;
      Ring::Filled::wait(index_);
      return Chunk(*slot_);
    }
    LINATTN_DEVICE void close() {
      Ring::Swept::arrive(index_);
      const int step = index_ == Ring::kSlots - 1 ? 1 - Ring::kSlots : 1;
      index_ += step;
      slot_ += step;
    }

   private:
    // The chunks of successive pieces go on round the slots.
    int index_ = 0;
    Slot<V>* slot_ = Ring::get().slots;
    bool holds_slot_ = false;
  };
};

}  // namespace linattn::cuda::attention::gated
