// Brings a sweep the pieces of its records, in the order in which it uses them.
#pragma once

#include <utility>

#include "cuda/attention/staged/record.cuh"
#include "cuda/tiles/ring.cuh"

namespace linattn::cuda::attention::staged {

// In the order of a forward sweep. A reverse one takes them backwards.
enum class Piece : std::uint8_t { kReaders, kQueries, kMatrices, kWriters, kSecondWriters };

// In a record the chunk's decay lies between the queries and the writers, so that either piece can
// include it: a forward sweep first writes the writers into the state, and a reverse one the
// queries.
template <class V, int kKeyTiles>
struct Pieces {
  struct Readers {
    typename V::Keys tiles[kKeyTiles];
  };
  struct Queries {
    typename V::Queries tiles[kKeyTiles];
    float decays[kKeyTiles * kTile];
  };
  struct Writers {
    float decays[kKeyTiles * kTile];
    typename V::Keys tiles[kKeyTiles];
  };

  static constexpr int kFirst = int(V::kErases ? Piece::kReaders : Piece::kQueries);
  static constexpr int kLast = int(V::kWrites == 2 ? Piece::kSecondWriters : Piece::kWriters);
  static constexpr int kCount = kLast - kFirst + 1;
  static constexpr int kSlotBytes = greater(sizeof(Writers), sizeof(typename V::Matrices));
  using Slots = Ring<kSlotBytes, lesser(kMostSharedBytes / kSlotBytes, kCount + 2)>;
};

template <class V, int kKeyTiles, Sweep kSweep>
class Feed {
  using P = Pieces<V, kKeyTiles>;
  static constexpr bool kForward = kSweep == Sweep::kForward;

 public:
  // For `count` records, of which the sweep meets `first` first.
  LINATTN_DEVICE Feed(const Layout& layout, std::byte* first, int count, bool with_queries)
      : layout_(layout),
        record_(first),
        count_(count),
        with_queries_(with_queries),
        ring_(ptx::shared_memory()) {
    prime(std::make_integer_sequence<int, P::Slots::kAhead>());
  }

  LINATTN_DEVICE std::byte* record() const { return record_; }
  LINATTN_DEVICE bool has_record() const { return count_ > 0; }
  LINATTN_DEVICE void next_record() {
    record_ += stride();
    --count_;
  }

  // Each is a barrier, and ends the life of the piece before it.
  LINATTN_DEVICE const auto& readers() { return next<Piece::kReaders, typename P::Readers>(); }
  LINATTN_DEVICE const auto& queries() { return next<Piece::kQueries, typename P::Queries>(); }
  LINATTN_DEVICE const auto& matrices() { return next<Piece::kMatrices, typename V::Matrices>(); }
  LINATTN_DEVICE const auto& writers() { return next<Piece::kWriters, typename P::Writers>(); }
  LINATTN_DEVICE const auto& second_writers() {
    return next<Piece::kSecondWriters, typename P::Readers>();
  }

 private:
  LINATTN_DEVICE int stride() const { return kForward ? layout_.bytes : -layout_.bytes; }

  template <int... kTurns>
  LINATTN_DEVICE void prime(std::integer_sequence<int, kTurns...> /*turns*/) {
    (ring_.prime(kTurns, [&](std::byte* slot) { fetch<kTurns>(slot); }), ...);
  }

  template <Piece kPiece, class Part>
  LINATTN_DEVICE const Part& next() {
    constexpr int kTurn = kForward ? int(kPiece) - P::kFirst : P::kLast - int(kPiece);
    return *reinterpret_cast<const Part*>(
        ring_.next([&](std::byte* slot) { fetch<kTurn + P::Slots::kAhead>(slot); }));
  }

  // Turns count from the current record's first piece.
  template <int kTurn>
  LINATTN_DEVICE void fetch(std::byte* slot) const {
    constexpr int kLater = kTurn / P::kCount;
    constexpr auto kPiece =
        Piece(kForward ? P::kFirst + kTurn % P::kCount : P::kLast - kTurn % P::kCount);
    if (kLater >= count_) return;
    const std::byte* record = record_ + kLater * stride();
    if constexpr (kPiece == Piece::kReaders || kPiece == Piece::kSecondWriters) {
      const int part = kPiece == Piece::kReaders ? layout_.readers : layout_.second_writers;
      start_copy<kBlockThreads, sizeof(typename P::Readers)>(slot, record + part);
    } else if constexpr (kPiece == Piece::kQueries) {
      if (with_queries_) start_copy<kBlockThreads, sizeof(typename P::Queries)>(slot, record);
    } else if constexpr (kPiece == Piece::kMatrices) {
      start_copy<kBlockThreads, sizeof(typename V::Matrices)>(slot, record + layout_.matrices);
    } else {
      start_copy<kBlockThreads, sizeof(typename P::Writers)>(slot, record + layout_.decays);
    }
  }

  const Layout& layout_;
  std::byte* record_;
  int count_;
  const bool with_queries_;
  typename P::Slots ring_;
};

}  // namespace linattn::cuda::attention::staged
