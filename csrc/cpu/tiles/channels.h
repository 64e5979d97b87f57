// Moves a band of neighbouring channels between the caller's tensors and rows of scratch.
#pragma once

#include "base/planes.h"
#include "cpu/tiles/matrix.h"
#include "cpu/tiles/storage.h"

namespace linattn::cpu::LINATTN_ISA {

// Rows of scratch are padded to whole vectors, with zeros.
template <class T>
struct Channels {
  static constexpr int kWidest = 1024;

  int first = 0;
  int width = 0;

  // `row` is that of a token, from channel 0 on.
  LINATTN_INLINE std::byte* within(std::byte* row, DType dtype) const {
    return row + std::int64_t{first} * size_of(dtype);
  }

  void read(DType stored, const std::byte* from, T* to) const {
    with_storage<T>(stored, [&]<class Stored>() LINATTN_LAMBDA {
      read_row(reinterpret_cast<const Stored*>(from), width, to,
               [](Vec<T> x, int) LINATTN_LAMBDA { return x; });
    });
  }

  void write(DType stored, const T* from, std::byte* to) const {
    with_storage<T>(stored, [&]<class Stored>() LINATTN_LAMBDA {
      write_row<T>(reinterpret_cast<Stored*>(to), width,
                   [=](int c) LINATTN_LAMBDA { return load(from + c); });
    });
  }

  // An absent tensor gives zeros.
  void load_plane(const Planes& from, std::int64_t row, int plane, T* to) const {
    if (!from) return static_cast<void>(std::memset(to, 0, padded(width) * sizeof(T)));
    const int size = size_of(from.dtype);
    if (from.channel_stride == size) return read(from.dtype, from.at(row, first, plane), to);
    alignas(kVectorBytes) std::byte adjacent[kWidest * sizeof(T)];
    copy(from.dtype, from.at(row, first, plane), from.channel_stride, adjacent, size);
    read(from.dtype, adjacent, to);
  }

  void store_plane(const T* from, const Planes& to, std::int64_t row, int plane) const {
    if (!to) return;
    const int size = size_of(to.dtype);
    if (to.channel_stride == size) return write(to.dtype, from, to.at(row, first, plane));
    alignas(kVectorBytes) std::byte adjacent[kWidest * sizeof(T)];
    write(to.dtype, from, adjacent);
    copy(to.dtype, adjacent, size, to.at(row, first, plane), to.channel_stride);
  }

  // The first `count` planes, each as a row of `to`.
  void load_planes(const Planes& from, std::int64_t row, int count, View<T> to) const {
    const int squares = transposable(from, count);
    each_square(from, row, squares,
                [&](auto* square, std::int64_t stride, int p, int c)
                    LINATTN_LAMBDA { transpose_square(square, stride, to[p] + c, to.stride); });
    for (int p = squares; p < count; ++p) load_plane(from, row, p, to[p]);
  }

  void store_planes(View<T> from, int count, const Planes& to, std::int64_t row) const {
    const int squares = transposable(to, count);
    each_square(to, row, squares,
                [&](auto* square, std::int64_t stride, int p, int c)
                    LINATTN_LAMBDA { transpose_square(from[p] + c, from.stride, square, stride); });
    for (int p = squares; p < count; ++p) store_plane(from[p], to, row, p);
  }

 private:
  // How many planes can go as squares of vectors, because a channel's are adjacent.
  int transposable(const Planes& planes, int count) const {
    const bool fits =
        planes && planes.plane_stride == size_of(planes.dtype) && width % kLanes<T> == 0;
    return fits ? count / kLanes<T> * kLanes<T> : 0;
  }

  // visit(first element, elements between channels, plane, channel of the band) for each square.
  template <class Visit>
  LINATTN_INLINE void each_square(const Planes& planes, std::int64_t row, int count,
                                  Visit visit) const {
    with_storage<T>(planes.dtype, [&]<class Stored>() LINATTN_LAMBDA {
      const std::int64_t stride = planes.channel_stride / std::int64_t{sizeof(Stored)};
      for (int p = 0; p < count; p += kLanes<T>) {
        for (int c = 0; c < width; c += kLanes<T>)
          visit(reinterpret_cast<Stored*>(planes.at(row, first + c, p)), stride, p, c);
      }
    });
  }

  template <class From, class To>
  static void transpose_square(const From* from, std::int64_t from_stride, To* to,
                               std::int64_t to_stride) {
    Vec<T> square[kLanes<T>];
    each<kLanes<T>>([&](int i) LINATTN_LAMBDA { square[i] = load(from + i * from_stride); });
    transpose<T>(square);
    each<kLanes<T>>([&](int i) LINATTN_LAMBDA { store(to + i * to_stride, square[i]); });
  }

  void copy(DType stored, const std::byte* from, std::int64_t from_stride, std::byte* to,
            std::int64_t to_stride) const {
    with_storage<T>(stored, [=, count = width]<class Stored>() LINATTN_LAMBDA {
#pragma GCC unroll 4
      for (int c = 0; c < count; ++c)
        std::memcpy(to + c * to_stride, from + c * from_stride, sizeof(Stored));
    });
  }
};

}  // namespace linattn::cpu::LINATTN_ISA
