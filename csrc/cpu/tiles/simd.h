// Vectors of the width that this file is compiled for, on the compiler's vector extensions.
//
// This header and those that include it are compiled once per instruction set, inside the namespace
// LINATTN_ISA. They must not instantiate anything that another set's copy could share, such as
// std::vector<float>: tests/cpp/check_isa_symbols.cmake holds them to that.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "base/portability.h"

#ifndef LINATTN_UNROLL  // the sanitized build does without, to compile in time
#define LINATTN_UNROLL _Pragma("GCC unroll 32")
#endif

namespace linattn::cpu::LINATTN_ISA {

inline constexpr int kVectorBytes = LINATTN_VECTOR_BYTES;
#ifdef __aarch64__
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = kVectorBytes == 64 ? 32 : 16;
#endif

#if defined(__FMA__) || defined(__aarch64__)
inline constexpr bool kFuses = true;  // whether a * b + c rounds once
#else
inline constexpr bool kFuses = false;
#endif

// step(i) for each i below kCount, unrolled so that arrays of vectors stay in registers.
template <int kCount, class Step>
LINATTN_INLINE void each(Step step) {
  LINATTN_UNROLL
  for (int i = 0; i < kCount; ++i) step(i);
}

template <class T, int N>
struct SimdOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));  // NOLINT(modernize-use-using)
};
template <class T, int N>
using Simd = typename SimdOf<T, N>::Type;

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
using Vec = Simd<T, kLanes<T>>;
template <class T>
using Bits = std::conditional_t<std::is_integral_v<T>, T,
                                std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>;

template <class To, class From>
LINATTN_INLINE To bit_cast(From x) {
  return __builtin_bit_cast(To, x);
}

template <class T>
LINATTN_INLINE Vec<T> splat(T x) {
  return x - Vec<T>{};  // unlike an addition, this is exact for -0 and folds away
}

template <class T>
struct UnalignedOf {  // unlike memcpy, a store through this can alias only other T
  typedef Vec<T> Type __attribute__((aligned(sizeof(T))));  // NOLINT(modernize-use-using)
};

LINATTN_INLINE Vec<float> load(const float* from) {
  return *reinterpret_cast<const UnalignedOf<float>::Type*>(from);
}
LINATTN_INLINE Vec<double> load(const double* from) {
  return *reinterpret_cast<const UnalignedOf<double>::Type*>(from);
}
LINATTN_INLINE void store(float* to, Vec<float> x) {
  *reinterpret_cast<UnalignedOf<float>::Type*>(to) = x;
}
LINATTN_INLINE void store(double* to, Vec<double> x) {
  *reinterpret_cast<UnalignedOf<double>::Type*>(to) = x;
}

// The larger of the two; a NaN in x stays.
template <class T>
LINATTN_INLINE Vec<T> at_least(Vec<T> x, T low) {
  Vec<T> bound = splat(low);
#if defined(__AVX2__) && !defined(__clang__)
  asm("" : "+v"(bound));  // against a constant, GCC compares and blends instead
#endif
  return bound > x ? bound : x;
}

// {0, 1, 2, ...}
template <class T>
LINATTN_INLINE Vec<T> lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) LINATTN_LAMBDA {
    return Vec<T>{T(I)...};
  }(std::make_integer_sequence<int, kLanes<T>>{});
}

// Lane i of the result is lane pick(i) of a followed by b.
template <class T, int N = kLanes<T>, class Pick>
LINATTN_INLINE Simd<T, N> shuffle(Simd<T, N> a, Simd<T, N> b, Pick /*pick*/) {
  return [&]<int... I>(std::integer_sequence<int, I...>) LINATTN_LAMBDA {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick{}(I)...);
#else
    return __builtin_shuffle(a, b, Simd<Bits<T>, N>{Bits<T>(Pick{}(I))...});
#endif
  }(std::make_integer_sequence<int, N>{});
}

template <class T, int kStep = kLanes<T> / 2>
LINATTN_INLINE T sum_lanes(Vec<T> x) {
  if constexpr (kStep == 0) {
    return x[0];
  } else {
    return sum_lanes<T, kStep / 2>(x + shuffle<T>(x, x, [](int i) { return i ^ kStep; }));
  }
}

// With a NaN among them, it is any of the lanes.
template <class T, int kStep = kLanes<T> / 2>
LINATTN_INLINE T max_lanes(Vec<T> x) {
  if constexpr (kStep == 0) {
    return x[0];
  } else {
    const Vec<T> other = shuffle<T>(x, x, [](int i) { return i ^ kStep; });
    return max_lanes<T, kStep / 2>(x > other ? x : other);
  }
}

// Exchanges the off-diagonal blocks of every size from kStep lanes up.
template <class T, int kStep>
LINATTN_INLINE void swap_blocks(Vec<T> (&rows)[kLanes<T>]) {
  constexpr int kN = kLanes<T>;
  if constexpr (kStep < kN) {
    LINATTN_UNROLL
    for (int r = 0; r < kN; ++r) {
      if ((r & kStep) != 0) continue;
      const Vec<T> a = rows[r];
      const Vec<T> b = rows[r + kStep];
      rows[r] = shuffle<T>(a, b, [](int i) { return (i & kStep) != 0 ? kN + i - kStep : i; });
      rows[r + kStep] =
          shuffle<T>(a, b, [](int i) { return (i & kStep) != 0 ? kN + i : i + kStep; });
    }
    swap_blocks<T, 2 * kStep>(rows);
  }
}

// Transposes a square of vectors: first inside each 16 bytes, where interleaving is one cheap
// instruction on every processor, then in whole blocks.
template <class T>
LINATTN_INLINE void transpose(Vec<T> (&rows)[kLanes<T>]) {
  constexpr int kN = kLanes<T>;
  constexpr int kGroup = 16 / sizeof(T);
  constexpr auto kLow = [](int i) { return i / kGroup * kGroup + i % kGroup / 2 + i % 2 * kN; };
  constexpr auto kHigh = [](int i) { return decltype(kLow){}(i) + kGroup / 2; };
  LINATTN_UNROLL
  for (int round = 1; round < kGroup; round *= 2) {
    Vec<T> zipped[kN];
    LINATTN_UNROLL
    for (int r = 0; r < kN; r += 2) {
      const int from = r / kGroup * kGroup + r % kGroup / 2;
      zipped[r] = shuffle<T>(rows[from], rows[from + kGroup / 2], kLow);
      zipped[r + 1] = shuffle<T>(rows[from], rows[from + kGroup / 2], kHigh);
    }
    LINATTN_UNROLL
    for (int r = 0; r < kN; ++r) rows[r] = zipped[r];
  }
  swap_blocks<T, kGroup>(rows);
}

// While it lives, this thread treats subnormal float32 and float64 numbers as zero. Arithmetic on
// them can be a hundred times slower, and very negative inputs produce many.
class FlushSubnormals {
 public:
  FlushSubnormals() { write(saved_ | kFlags); }
  ~FlushSubnormals() { write(saved_); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlags = 0x8040;  // MXCSR: flush to zero, denormals are zero
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t flags) { _mm_setcsr(static_cast<unsigned>(flags)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlags = 1 << 24;  // FPCR.FZ
  static std::uint64_t read() {
    std::uint64_t flags = 0;
    asm volatile("mrs %0, fpcr" : "=r"(flags));
    return flags;
  }
  static void write(std::uint64_t flags) { asm volatile("msr fpcr, %0" : : "r"(flags)); }
#else
#error "linattn supports x86-64 and AArch64"
#endif
  std::uint64_t saved_ = read();
};

}  // namespace linattn::cpu::LINATTN_ISA
