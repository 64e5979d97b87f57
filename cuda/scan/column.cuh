// A thread's channel on the chunk that its block has begun. scan/column.h has the interface.
//
// Registers cannot be indexed, so every loop runs over a whole chunk. The tokens that are ignored
// or missing are not kept, and a thread beyond the band's last channel keeps none.
#pragma once

#include "cuda/scan/layout.h"
#include "cuda/tiles/elements.cuh"
#include "scan/column.h"

namespace linattn::cuda::scan {

// Numbers that are loaded 16 bytes at a time.
template <class T, int kCount>
struct alignas(lesser<int>(16, kCount * sizeof(T))) Pack {
  T at[kCount];

  LINATTN_DEVICE T operator[](int i) const { return at[i]; }
};

template <class T, int kTokens>
class Column {
 public:
  using Scalar = T;
  using Lanes = T;
  static constexpr int kChunk = kTokens;
  static constexpr int kWidth = width_for(sizeof(T));

  LINATTN_DEVICE Column(const Problem& problem, const Plan& plan, int band, std::int64_t batch,
                        Pass pass)
      : problem_(problem),
        plan_(plan),
        place_(plan.place_of(problem, band)),
        layout_(problem, kWidth, kChunk, pass == Pass::kBackward),
        batch_(batch) {}

  LINATTN_DEVICE const Problem& problem() const { return problem_; }

  template <int kCount, class Step>
  LINATTN_DEVICE static void repeat(Step step) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) step(i);
  }

  template <class Step>
  LINATTN_DEVICE void each(Step step) const {
    repeat<kChunk>(step);
  }

  template <class Step>
  LINATTN_DEVICE void each_reversed(Step step) const {
    repeat<kChunk>([&](int i) { step(kChunk - 1 - i); });
  }

  LINATTN_DEVICE static constexpr bool has_one_token() { return kChunk == 1; }
  LINATTN_DEVICE bool kept(int token) const { return (kept_ >> token & 1) != 0; }

  // All loads start before any is used.
  template <class... Chunks>
  LINATTN_DEVICE void load(const Field (&fields)[sizeof...(Chunks)], Chunks&... to) const {
    const Field* field = fields;
    (fetch(problem_.tokens[*field++], to), ...);
    field = fields;
    (widen(problem_.tokens[*field++].dtype, to), ...);
  }

  LINATTN_DEVICE void store(Field field, const T (&from)[kChunk]) const {
    const Tokens& to = problem_.tokens[field];
    with_dtype(to.dtype, [&](DType dtype) {
      each_element(to, [&](int i, std::byte* element, bool whole) {
        if (whole || i < stored_) store_element(dtype, element, 0, whole || kept(i) ? from[i] : 0);
      });
    });
  }

  LINATTN_DEVICE T get(Tile<T> tile, int plane) const { return tile[plane][thread_index()]; }
  LINATTN_DEVICE void set(Tile<T> tile, int plane, T x) const { tile[plane][thread_index()] = x; }

  LINATTN_DEVICE T rate(int plane) const {
    return *reinterpret_cast<const T*>(problem_.rate.at(0, channel(), plane));
  }
  LINATTN_DEVICE T bias() const { return weight(problem_.bias); }
  LINATTN_DEVICE T skip() const { return weight(problem_.skip); }

  LINATTN_DEVICE Pack<T, kChunk> basis(Basis which, int plane) const {
    return bases()[which * problem_.planes + plane];
  }

  LINATTN_DEVICE void add_basis_grad(Basis which, int /*plane*/, int token, T x) const {
    shared()[(which * kChunk + token) * kWidth + thread_index()] = x;
  }

  // Sums each row of the threads' terms. Neighbouring rows read in different orders, and so from
  // different banks.
  LINATTN_DEVICE void end_basis_grads(int plane) const {
    constexpr int kPack = 16 / sizeof(T);
    const int row = thread_index() / kParts;
    const int part = thread_index() % kParts;
    const auto* packs = reinterpret_cast<const Pack<T, kPack>*>(shared() + row * kWidth) + part;
    const int swap = row % 2 * kParts;
    T sums[kPack] = {};
    __syncthreads();
    repeat<kWidth / (kPack * kParts)>([&](int i) {
      const Pack<T, kPack> terms = (packs + (i % 2 == 0 ? swap : -swap))[i * kParts];
      repeat<kPack>([&](int j) { sums[j] += terms[j]; });
    });
    __syncthreads();
    repeat<kPack - 1>([&](int j) { sums[0] += sums[j + 1]; });
    const T total = sum_lanes<kParts>(sums[0]);
    if (own_share_ != nullptr) own_share_[plane * problem_.sequences.length] = total;
  }

  LINATTN_DEVICE static T exp(T x) {
    if constexpr (sizeof(T) == 4) return ptx::exp2(x * kLog2E);
    return std::exp(x);
  }
  LINATTN_DEVICE void exp(const T (&x)[kChunk], T rate, T (&to)[kChunk]) const {
    if constexpr (sizeof(T) == 4) {
      each([&](int i) { to[i] = ptx::exp2(x[i] * (rate * kLog2E)); });
    } else {
      each([&](int i) { to[i] = std::exp(x[i] * rate); });
    }
  }
  LINATTN_DEVICE static DecayFactor<T> decay(T log) {
    return DecayFactor<T>::template of<T>(log, exp(log));
  }
  LINATTN_DEVICE static T reciprocal(T x) {
    if constexpr (sizeof(T) == 4) return ptx::reciprocal(x);
    return 1 / x;
  }
  LINATTN_DEVICE static T rounded(DType dtype, T x) { return rounded_to(dtype, x); }
  LINATTN_DEVICE static T binary_exponent(T x) {
    return static_cast<T>(__float_as_uint(x) >> 23) - 127;
  }

 protected:
  static constexpr int kParts = kWidth / (kBases * kChunk);  // threads that sum a row of terms
  static constexpr unsigned kAll = (1U << kChunk) - 1;

  LINATTN_DEVICE static T* shared() { return reinterpret_cast<T*>(ptx::shared_memory()); }
  LINATTN_DEVICE static bool is_half(DType dtype) { return sizeof(T) == 4 && size_of(dtype) == 2; }

  // step(dtype) as a constant, so that its loops do not branch. kFloat32 stands for T.
  template <class Step>
  LINATTN_DEVICE static void with_dtype(DType dtype, Step step) {
    if (!is_half(dtype)) return step(DType::kFloat32);
    dtype == DType::kFloat16 ? step(DType::kFloat16) : step(DType::kBFloat16);
  }

  LINATTN_DEVICE Pack<T, kChunk>* bases() const {
    return reinterpret_cast<Pack<T, kChunk>*>(shared() + layout_.bases);
  }

  LINATTN_DEVICE Tile<T> basis_share() const {
    return plan_.basis_share<T>(problem_, batch_, place_.index);
  }

  LINATTN_DEVICE bool has_channel() const { return thread_index() < place_.count; }
  LINATTN_DEVICE int channel() const {
    return place_.first + lesser(thread_index(), place_.count - 1);
  }

  LINATTN_DEVICE std::byte* element_of(const Tokens& tokens, std::int64_t token) const {
    return tokens.at(batch_, token) + std::int64_t{channel()} * size_of(tokens.dtype);
  }

  const Problem& problem_;
  const Plan& plan_;
  const BandPlace place_;
  const SharedLayout layout_;
  const std::int64_t batch_;
  std::int64_t first_token_ = 0;
  T* own_share_ = nullptr;  // of plane 0, if this thread stores a row's sum
  int stored_ = 0;          // tokens for which this thread stores results
  unsigned kept_ = 0;       // a bit for each

 private:
  // step(i, element, whether all tokens are kept). That usual case has a loop without tests.
  template <class Step>
  LINATTN_DEVICE void each_element(const Tokens& tokens, Step step) const {
    std::byte* element = element_of(tokens, first_token_);
    const auto loop = [&](bool whole) {
      each([&](int i) {
        step(i, element, whole);
        element += tokens.rows.row_stride;
      });
    };
    kChunk > 1 && kept_ == kAll ? loop(true) : loop(false);
  }

  // Half precision is left in the low bits.
  LINATTN_DEVICE void fetch(const Tokens& from, T (&to)[kChunk]) const {
    const auto fetch_with = [&](auto get) {
      each_element(from, [&](int i, const std::byte* element, bool whole) {
        to[i] = whole || kept(i) ? get(element) : 0;
      });
    };
    if (!is_half(from.dtype))
      return fetch_with([](const std::byte* x) { return *reinterpret_cast<const T*>(x); });
    fetch_with([](const std::byte* x) {
      return __uint_as_float(*reinterpret_cast<const std::uint16_t*>(x));
    });
  }

  LINATTN_DEVICE void widen(DType dtype, T (&x)[kChunk]) const {
    if constexpr (sizeof(T) == 4) {
      if (dtype == DType::kFloat16)
        each([&](int i) { x[i] = unpack<DType::kFloat16>(__float_as_uint(x[i]), 0); });
      if (dtype == DType::kBFloat16)
        each([&](int i) { x[i] = unpack<DType::kBFloat16>(__float_as_uint(x[i]), 0); });
    }
  }

  LINATTN_DEVICE T weight(const Planes& from) const {
    return from ? load_element<T>(from.dtype, from.at(0, channel(), 0), 0) : 0;
  }
};

}  // namespace linattn::cuda::scan
