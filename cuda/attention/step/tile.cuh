// A warp's tile of a state in registers, as shape.h lays it out: its loads, stores and arithmetic.
#pragma once

#include "cuda/attention/step/shape.h"

namespace linattn::cuda::attention::stepping {

template <class T, bool kValuesFirst>
class Tile {
  static constexpr int kSize = Pack<T>::kSize;
  static constexpr int kGroups = kTileRows / kGroupRows<T>;
  static constexpr bool kMayBeHalf = sizeof(T) == 4;

 public:
  // Neighbouring lanes lie along the channels that are adjacent in memory.
  LINATTN_DEVICE static int row_lane() {
    return kValuesFirst ? lane() % kRowLanes : lane() / kColumnLanes;
  }
  LINATTN_DEVICE static int column_lane() {
    return kValuesFirst ? lane() / kRowLanes : lane() % kColumnLanes;
  }

  LINATTN_DEVICE Tile(const Problem& problem, int top, int left)
      : problem_(problem), top_(top), column_(left + column_lane() * kSize) {}

  // Starts to load the tile from one head's state; without this it is zeros. Nothing waits for the
  // loads before finish_load(), so a pool in half precision stays narrow until then.
  LINATTN_DEVICE void start_load(const std::byte* state, std::int64_t stride) {
    if (is_half()) {
      load<Narrow, std::uint16_t>(state, stride);
    } else {
      load<Pack<T>, T>(state, stride);
    }
  }

  LINATTN_DEVICE void finish_load() {
    if constexpr (kMayBeHalf) {
      if (problem_.pool_dtype == DType::kBFloat16) widen<DType::kBFloat16>();
      if (problem_.pool_dtype == DType::kFloat16) widen<DType::kFloat16>();
    }
  }

  LINATTN_DEVICE void store(std::byte* state, std::int64_t stride) {
    if (!has_whole_squares(state, stride, is_half() ? 2 : sizeof(T))) {
      store_elements(state, stride);
    } else if (!is_half()) {
      for_each_whole_pack<Pack<T>>(state, stride,
                                   [](const Pack<T>& held, Pack<T>& to) { to = held; });
    } else if constexpr (kMayBeHalf) {
      problem_.pool_dtype == DType::kFloat16 ? store_narrow<DType::kFloat16>(state, stride)
                                             : store_narrow<DType::kBFloat16>(state, stride);
    }
  }

  // Returns reader^T S over the warp's rows, for this lane's columns. reader(p) is its p-th pack.
  template <class Reader>
  LINATTN_DEVICE Pack<T> read(Reader reader) {
    Pack<T> sums{};
    for_each_group([&](int group) {
      const Pack<T> weights = reader(first_row(group) / kSize);
      for_each_element(group, [&](T held, int r, int c) { sums.elements[c] += weights[r] * held; });
    });
#pragma unroll
    for (int step = 1; step < kRowLanes; step *= 2) {
      const int lanes = kValuesFirst ? step : step * kColumnLanes;
      sums += Pack<T>::of([&](int c) { return __shfl_xor_sync(~0U, sums.elements[c], lanes); });
    }
    return sums;
  }

  // writer(p), for the p-th pack of rows, returns a function of an element and its row and column
  // in the lane's square. That gives the element's new value.
  template <class Writer>
  LINATTN_DEVICE void write(Writer writer) {
    for_each_group([&](int group) {
      const auto updated = writer(first_row(group) / kSize);
      for_each_element(group, [&](T& held, int r, int c) { held = updated(held, r, c); });
    });
  }

 private:
  // A pack in half precision.
  struct alignas(8) Narrow {
    std::uint32_t pairs[2];
  };

  LINATTN_DEVICE bool is_half() const { return kMayBeHalf && problem_.has_half_pool(); }

  LINATTN_DEVICE int first_row(int group) const {
    return top_ + group * kGroupRows<T> + row_lane() * kSize;
  }

  // Whether each lane's square lies wholly inside or outside the state, with its packs aligned.
  LINATTN_DEVICE bool has_whole_squares(const std::byte* state, std::int64_t stride,
                                        unsigned element_bytes) const {
    const unsigned sizes = (problem_.key_dim | problem_.value_dim) * element_bytes;
    const auto address = static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(state) | stride);
    return ((address | sizes) & (kSize * element_bytes - 1)) == 0;
  }

  template <class Visit>
  LINATTN_DEVICE void for_each_group(Visit visit) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group > 0 && top_ + group * kGroupRows<T> >= problem_.key_dim) break;
      visit(group);
    }
  }

  template <class Visit>
  LINATTN_DEVICE void for_each_element(int group, Visit visit) {
#pragma unroll
    for (int n = 0; n < kSize * kSize; ++n) {
      const int r = n / kSize;
      const int c = n % kSize;
      visit(packs_[group][kValuesFirst ? c : r].elements[kValuesFirst ? r : c], r, c);
    }
  }

  // Calls visit(group, address) for the lane's squares that start inside the state.
  template <int kElementBytes, class Byte, class Visit>
  LINATTN_DEVICE void for_each_square(Byte* state, std::int64_t stride, Visit visit) {
    const std::int64_t row_bytes = kValuesFirst ? kElementBytes : stride;
    const int rows = column_ < problem_.value_dim ? problem_.key_dim - first_row(0) : 0;
    state += first_row(0) * row_bytes + column_ * (kValuesFirst ? stride : kElementBytes);
#pragma unroll
    for (int group = 0; group < kGroups; ++group, state += kGroupRows<T> * row_bytes) {
      if (group * kGroupRows<T> < rows) visit(group, state);
    }
  }

  // Calls visit(held, stored) for each pack, if has_whole_squares().
  template <class Stored, class Byte, class Visit>
  LINATTN_DEVICE void for_each_whole_pack(Byte* state, std::int64_t stride, Visit visit) {
    for_each_square<sizeof(Stored) / kSize>(state, stride, [&](int group, Byte* address) {
#pragma unroll
      for (int i = 0; i < kSize; ++i, address += stride)
        visit(packs_[group][i], *reinterpret_cast<Stored*>(address));
    });
  }

  // Calls visit(held, address, count) for each pack. The state has its first `count` elements.
  template <class Element, class Byte, class Visit>
  LINATTN_DEVICE void for_each_pack(Byte* state, std::int64_t stride, Visit visit) {
    for_each_square<sizeof(Element)>(state, stride, [&](int group, Byte* address) {
      const int rows = problem_.key_dim - first_row(group);
      const int columns = problem_.value_dim - column_;
#pragma unroll
      for (int i = 0; i < kSize; ++i, address += stride) {
        const int count = i >= (kValuesFirst ? columns : rows) ? 0 : kValuesFirst ? rows : columns;
        visit(packs_[group][i], reinterpret_cast<Element*>(address), count);
      }
    });
  }

  template <class Stored, class Element>
  LINATTN_DEVICE void load(const std::byte* state, std::int64_t stride) {
    if (has_whole_squares(state, stride, sizeof(Element))) {
      for_each_whole_pack<const Stored>(state, stride,
                                        [](Pack<T>& held, Stored from) { keep(held, from); });
    } else {
      for_each_pack<const Element>(
          state, stride,
          [](Pack<T>& held, const Element* from, int count) { keep(held, gather(from, count)); });
    }
  }

  LINATTN_DEVICE static void keep(Pack<T>& held, Pack<T> loaded) { held = loaded; }

  // The pack's first two elements get the bits of all four, for widen().
  LINATTN_DEVICE static void keep(Pack<T>& held, Narrow loaded) {
    held.elements[0] = __uint_as_float(loaded.pairs[0]);
    held.elements[1] = __uint_as_float(loaded.pairs[1]);
  }

  LINATTN_DEVICE static Pack<T> gather(const T* from, int count) {
    return Pack<T>::of([&](int e) { return e < count ? from[e] : T(0); });
  }

  LINATTN_DEVICE static Narrow gather(const std::uint16_t* from, int count) {
    const auto bits = [&](int e) -> std::uint32_t { return e < count ? from[e] : 0; };
    return {{bits(0) | bits(1) << 16, bits(2) | bits(3) << 16}};
  }

  template <DType kDType>
  LINATTN_DEVICE void widen() {
    for_each_group([&](int group) {
#pragma unroll
      for (Pack<T>& held : packs_[group]) {
        held =
            Pack<T>::of([&](int e) { return unpack<kDType>(__float_as_uint(held[e / 2]), e % 2); });
      }
    });
  }

  template <DType kDType>
  LINATTN_DEVICE void store_narrow(std::byte* state, std::int64_t stride) {
    for_each_whole_pack<Narrow>(state, stride, [](const Pack<T>& held, Narrow& to) {
      to = {{pack<kDType>(held[0], held[1]), pack<kDType>(held[2], held[3])}};
    });
  }

  LINATTN_DEVICE void store_elements(std::byte* state, std::int64_t stride) {
    const auto store_pack = [&](const Pack<T>& held, auto* to, int count) {
      const DType dtype = sizeof(*to) == sizeof(T)                 ? DType::kFloat32
                          : problem_.pool_dtype == DType::kFloat16 ? DType::kFloat16
                                                                   : DType::kBFloat16;
#pragma unroll
      for (int e = 0; e < kSize; ++e) {
        if (e < count) store_element(dtype, reinterpret_cast<std::byte*>(to), e, held[e]);
      }
    };
    is_half() ? for_each_pack<std::uint16_t>(state, stride, store_pack)
              : for_each_pack<T>(state, stride, store_pack);
  }

  const Problem& problem_;
  const int top_;
  const int column_;  // this lane's first
  Pack<T> packs_[kGroups][kSize] = {};
};

}  // namespace linattn::cuda::attention::stepping
