// Where a warp's columns of the state come from at the start of a piece, and go to at its end: the
// caller's states, or the summaries and carries of a split.
#pragma once

#include "cuda/attention/gated/sweep/callers_states.cuh"
#include "cuda/attention/gated/sweep/state.cuh"

namespace linattn::cuda::attention::gated {

template <class V, Sweep kSweep>
class StateIo {
  // Whether all of a state's loads are in flight at once, and not a quarter at a time. That takes
  // more code and registers, and pays for short prompts.
  static constexpr bool kLoadsAtOnce = kTakesPool<V, kSweep> && V::kKeyTiles <= 8;

 public:
  LINATTN_DEVICE StateIo(const SweepWork& work, const Task& task, const Piece& piece,
                         StateColumns<V>& state)
      : work_(work),
        problem_(work.problem),
        task_(task),
        piece_(piece),
        callers_(work, piece, task.head),
        state_(state) {}

  LINATTN_DEVICE void open() {
    for_each_register([](float& own) { own = 0; });
    if (V::kErases && task_.of_transition) {
      const Floats identity =
          Floats::of([](int e) { return reread::row_of(e) == reread::column_of(e) ? 1.0F : 0.0F; });
      const int own = tile();
      state_.for_each_key_tile([&](int c) { state_.tiles[c] = c == own ? identity : Floats{}; });
    } else if (piece_.opens(kSweep)) {
      if (const HeadState from = callers_.source(kKv)) load(from);
    } else if (!work_.summarises) {
      const Floats* carry = summary_tiles(work_.summaries.states);
      state_.for_each_key_tile([&](int c) { state_.tiles[c] = carry[c * kWarp]; });
    }
  }

  LINATTN_DEVICE void close() {
    if (work_.summarises) {
      const Summaries& all = work_.summaries;
      Floats* summary = summary_tiles(task_.of_transition ? all.transitions : all.states);
      state_.for_each_key_tile([&](int c) { summary[c * kWarp] = state_.tiles[c]; });
    } else {
      if (const HeadState to = callers_.target(kKv)) store(to);
      if (!V::kRaw && !problem_.backward && problem_.centre && piece_.closes(kSweep))
        clear_centre();
    }
  }

 private:
  LINATTN_DEVICE int tile() const { return task_.first_tile + reread::warp(); }
  LINATTN_DEVICE int first_state_tile() const { return tile() * key_tiles(problem_.key_dim); }

  LINATTN_DEVICE Floats* summary_tiles(const Rows& rows) const {
    return own_row<Floats>(rows, 0, task_.head, task_.summary) + first_state_tile() * kWarp +
           reread::lane();
  }

  // Problem::centre must be written, but these kernels' backward pass does not centre the values.
  // It keeps more digits instead; see Format::write_terms().
  LINATTN_DEVICE void clear_centre() const {
    const int value = tile() * kTile + reread::lane();
    if (reread::lane() < kTile && value < problem_.value_dim)
      problem_.centre.at<float>(piece_.sequence, task_.head)[value] = 0;
  }

  // Halves are widened only once all are there, so that no load waits for the one before.
  LINATTN_DEVICE void load(HeadState from) {
    if (callers_.dtype() == DType::kFloat32)
      return for_each_element<float, kLoadsAtOnce>(from,
                                                   [](float& own, float stored) { own = stored; });
    for_each_element<std::uint16_t, kLoadsAtOnce>(
        from, [](float& own, std::uint16_t bits) { own = __uint_as_float(bits); });
    callers_.dtype() == DType::kFloat16 ? widen<DType::kFloat16>() : widen<DType::kBFloat16>();
  }

  template <DType kDType>
  LINATTN_DEVICE void widen() {
    for_each_register([](float& own) { own = unpack<kDType>(__float_as_uint(own), 0); });
  }

  LINATTN_DEVICE void store(HeadState to) {
    if (callers_.dtype() == DType::kFloat32)
      return for_each_element<float>(to, [](float own, float& stored) { stored = own; });
    for_each_element<std::uint16_t>(to, [&](float own, std::uint16_t& bits) {
      const std::uint32_t float16 = pack<DType::kFloat16>(own, 0);
      const std::uint32_t bfloat16 = pack<DType::kBFloat16>(own, 0);
      bits = callers_.dtype() == DType::kFloat16 ? float16 : bfloat16;
    });
  }

  template <class Visit>
  LINATTN_DEVICE void for_each_register(Visit visit) {
#pragma unroll
    for (int n = 0; n < V::kKeyTiles * kPerLane; ++n)
      visit(state_.tiles[n / kPerLane].x[n % kPerLane]);
  }

  // Calls visit(register, element) for this lane's part of one of the caller's states. The lane's
  // four keys of each tile rotate through the first one's registers. Unrolled, this loop's bounds
  // and addresses would crowd a wide state out of the registers.
  template <class Element, bool kUnrolls = false, class Visit>
  LINATTN_DEVICE void for_each_element(HeadState stored, Visit visit) {
    constexpr std::int64_t kAdjacent = sizeof(Element);
    const std::int64_t key_stride = callers_.values_first() ? kAdjacent : stored.row_stride;
    const std::int64_t value_stride = callers_.values_first() ? stored.row_stride : kAdjacent;
    const int value = tile() * kTile + channel_at(reread::lane() / 4);
    std::byte* const first = stored.data + value * value_stride;
#pragma unroll(kUnrolls ? 4 : 1)
    for (int n = 0; n < 4; ++n) {
      const int column = reread::column_of(element_at(0, n));
      const int key = V::kRaw ? column : channel_at(column);
      std::byte* address = first + key * key_stride;
#pragma unroll
      for (int c = 0; c < V::kKeyTiles; ++c, address += kTile * key_stride) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float* x = state_.tiles[c].x + 2 * half;
          float own = x[0];
          if (c * kTile < problem_.key_dim - key && value + 2 * half < problem_.value_dim)
            visit(own, *reinterpret_cast<Element*>(address + 2 * half * value_stride));
          x[0] = x[1];
          x[1] = x[4];
          x[4] = x[5];
          x[5] = own;
        }
      }
    }
  }

  const SweepWork& work_;
  const Problem& problem_;
  const Task& task_;
  const Piece& piece_;
  const CallersStates<V, kSweep> callers_;
  StateColumns<V>& state_;
};

}  // namespace linattn::cuda::attention::gated
