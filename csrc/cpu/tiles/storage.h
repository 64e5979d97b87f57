// Reads and writes the four dtypes as vectors of the type that the arithmetic uses.
#pragma once

#include "base/dtype.h"
#include "cpu/tiles/simd.h"

namespace linattn::cpu::LINATTN_ISA {

struct BFloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};

// For AVX-512 intrinsics, whose unmasked forms draw false warnings from GCC 12.
inline constexpr std::uint16_t kAllLanes = 0xffff;

using Words = Vec<std::uint32_t>;
using HalfWords = Simd<std::uint16_t, kLanes<float>>;

LINATTN_INLINE HalfWords load_half_words(const void* from) {
  HalfWords x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

LINATTN_INLINE void store_half_words(void* to, HalfWords x) { std::memcpy(to, &x, sizeof x); }

LINATTN_INLINE Words widen(HalfWords x) {
#if defined(__AVX512F__)  // GCC 12 would convert each half of the vector on its own
  return bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(kAllLanes, bit_cast<__m256i>(x)));
#elif defined(__AVX2__)
  return bit_cast<Words>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(x)));
#else
  return __builtin_convertvector(x, Words);
#endif
}

LINATTN_INLINE Vec<float> load(const BFloat16* from) {
  return bit_cast<Vec<float>>(widen(load_half_words(from)) << 16);
}

LINATTN_INLINE void store(BFloat16* to, Vec<float> x) {
  const auto bits = bit_cast<Words>(x);
  const Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  const Words rounded =
      x == x ? nearest_even : Words{} + 0x7fc0;  // NOLINT(misc-redundant-expression)
  store_half_words(to, __builtin_convertvector(rounded, HalfWords));
}

// The portable float16 conversions form no subnormal float32 number, so FlushSubnormals leaves
// float16 subnormals alone, as it does in the hardware's conversions.
LINATTN_INLINE Vec<float> load(const Float16* from) {
  const HalfWords half = load_half_words(from);
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(kAllLanes, bit_cast<__m256i>(half));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(bit_cast<__m128i>(half));
#else
  const Words bits = widen(half);
  const Words size = bits & 0x7fff;
  const Words normal = (size << 13) + ((127 - 15) << 23);
  // A count of 2^-24, put in the last bits of 0.5.
  const auto subnormal = bit_cast<Words>(bit_cast<Vec<float>>(size | 0x3f000000) - 0.5F);
  const Words finite = size < 0x0400 ? subnormal : normal;
  return bit_cast<Vec<float>>((size < 0x7c00 ? finite : normal | 0x7f800000) | (bits & 0x8000)
                                                                                   << 16);
#endif
}

LINATTN_INLINE void store(Float16* to, Vec<float> x) {
#if defined(__AVX512F__)
  store_half_words(
      to, bit_cast<HalfWords>(_mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT)));
#elif defined(__F16C__)
  store_half_words(to, bit_cast<HalfWords>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)));
#else
  const auto bits = bit_cast<Words>(x);
  const Words size = bits & 0x7fffffff;
  const Words normal = (size - ((127 - 15) << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  const Words subnormal = bit_cast<Words>(bit_cast<Vec<float>>(size) + 0.5F) - 0x3f000000;
  const Words finite = size < ((127 - 14) << 23) ? subnormal : normal;
  const Words beyond = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words half = (size < ((127 + 16) << 23) ? finite : beyond) | ((bits >> 16) & 0x8000);
  store_half_words(to, __builtin_convertvector(half, HalfWords));
#endif
}

// The ends of rows: the first `count` lanes, and no memory beyond them.
#if defined(__AVX512BW__)
LINATTN_INLINE __mmask64 first_bytes(std::size_t count) {
  return count < 64 ? (__mmask64{1} << count) - 1 : ~__mmask64{0};
}

template <class T, class Stored>
LINATTN_INLINE Vec<T> load_some(const Stored* from, int count) {
  Stored padded[kVectorBytes / sizeof(Stored)];
  _mm512_storeu_si512(padded, _mm512_maskz_loadu_epi8(first_bytes(count * sizeof(Stored)), from));
  return load(padded);
}

template <class T, class Stored>
LINATTN_INLINE void store_some(Stored* to, Vec<T> x, int count) {
  const __mmask64 bytes = first_bytes(count * sizeof(Stored));
  Stored padded[kLanes<T>];
  store(padded, x);
  if constexpr (sizeof padded == 64) {
    _mm512_mask_storeu_epi8(to, bytes, _mm512_loadu_si512(padded));
  } else {
    _mm256_mask_storeu_epi8(to, static_cast<__mmask32>(bytes), _mm256_loadu_epi8(padded));
  }
}
#else
template <class T, class Stored>
Vec<T> load_some(const Stored* from, int count) {
#ifdef __AVX2__
  if constexpr (std::is_same_v<Stored, float>)
    return _mm256_maskload_ps(from, bit_cast<__m256i>(lane_numbers<int>() < count));
#endif
  Stored padded[kLanes<T>] = {};
  std::memcpy(padded, from, count * sizeof(Stored));
  return load(padded);
}

template <class T, class Stored>
void store_some(Stored* to, Vec<T> x, int count) {
#ifdef __AVX2__
  if constexpr (std::is_same_v<Stored, float>)
    return _mm256_maskstore_ps(to, bit_cast<__m256i>(lane_numbers<int>() < count), x);
#endif
  Stored padded[kLanes<T>];
  store(padded, x);
  std::memcpy(to, padded, count * sizeof(Stored));
}
#endif

// to[c] = map(from[c], c) for the first `width` columns, then zeros to the end of that vector.
template <class T, class Stored, class Map>
LINATTN_INLINE void read_row(const Stored* from, int width, T* to, Map map) {
  int c = 0;
  for (; c + kLanes<T> <= width; c += kLanes<T>) store(to + c, map(load(from + c), c));
  if (c == width) return;
  const Vec<T> last = map(load_some<T>(from + c, width - c), c);
  store(to + c, lane_numbers<T>() < T(width - c) ? last : Vec<T>{});
}

// The same for a `map` that works in place on an array of vectors, kCount long where it can be.
template <int kCount, class T, class Stored, class Map>
LINATTN_INLINE void map_row(const Stored* from, int width, T* to, Map map) {
  int c = 0;
  for (; c + kCount * kLanes<T> <= width; c += kCount * kLanes<T>) {
    Vec<T> x[kCount];
    LINATTN_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = load(from + c + i * kLanes<T>);
    map(x);
    LINATTN_UNROLL
    for (int i = 0; i < kCount; ++i) store(to + c + i * kLanes<T>, x[i]);
  }
  read_row(from + c, width - c, to + c, [&](Vec<T> one, int) LINATTN_LAMBDA {
    Vec<T> x[1] = {one};
    map(x);
    return x[0];
  });
}

// to[c] = make(c) for the first `width` columns.
template <class T, class Stored, class Make>
LINATTN_INLINE void write_row(Stored* to, int width, Make make) {
  int c = 0;
  for (; c + kLanes<T> <= width; c += kLanes<T>) store(to + c, make(c));
  if (c < width) store_some<T>(to + c, make(c), width - c);
}

// Calls visit.operator()<Stored>() for the C++ type of `dtype`, which is computed on as T.
template <class T, class Visit>
LINATTN_INLINE void with_storage(DType dtype, Visit visit) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::kBFloat16) return visit.template operator()<BFloat16>();
    if (dtype == DType::kFloat16) return visit.template operator()<Float16>();
  }
  visit.template operator()<T>();
}

}  // namespace linattn::cpu::LINATTN_ISA
