// A vector of channels on the chunk that its band has loaded. scan/column.h has the interface.
#pragma once

#include "cpu/scan/kernels.h"
#include "cpu/tiles/exp.h"
#include "cpu/tiles/matrix.h"
#include "cpu/tiles/storage.h"

namespace linattn::cpu::scan::LINATTN_ISA {

using namespace cpu::LINATTN_ISA;
namespace simd = cpu::LINATTN_ISA;

// What the columns of a band share. It has only the tokens that are not ignored.
template <class T>
struct Loaded {
  const Problem& problem;
  int count = 0;
  View<T> fields[kFields] = {};  // [token][channel]
  View<T> bases[kBases] = {};    // [token][plane]
  View<T> weights = {};          // [WeightPlane][channel]
  View<T> basis_grads = {};      // [basis, plane][token, lane], summed over the columns
};

// to[i] = exp(x[i] rate). Several advance in step, since one alone would wait for its own results.
template <class T>
__attribute__((noinline)) void exp_of_products(const Vec<T>* x, Vec<T> rate, Vec<T>* to,
                                               int count) {
  constexpr int kGroup = kRegisters / 4;
  int first = 0;
  for (; first + kGroup <= count; first += kGroup) {
    Vec<T> group[kGroup];
    each<kGroup>([&](int i) LINATTN_LAMBDA { group[i] = x[first + i] * rate; });
    exp_of<T>(group);
    each<kGroup>([&](int i) LINATTN_LAMBDA { to[first + i] = group[i]; });
  }
  for (; first < count; ++first) to[first] = exp_of<T>(x[first] * rate);
}

template <class T>
class Column {
 public:
  using Scalar = T;
  using Lanes = Vec<T>;
  static constexpr int kChunk = cpu::kChunk;

  LINATTN_INLINE Column(const Loaded<T>& loaded, int first)
      : loaded_(loaded), first_(first), count_(loaded.count) {}

  LINATTN_INLINE const Problem& problem() const { return loaded_.problem; }

  template <int kCount, class Step>
  LINATTN_INLINE static void repeat(Step step) {
    for (int i = 0; i < kCount; ++i) step(i);
  }

  // A chunk has at least one token.
  template <class Step>
  LINATTN_INLINE void each(Step step) const {
    int i = 0;
    do step(i);
    while (++i < count_);
  }

  template <class Step>
  LINATTN_INLINE void each_reversed(Step step) const {
    int i = count_ - 1;
    do step(i);
    while (--i >= 0);
  }

  LINATTN_INLINE bool has_one_token() const { return count_ == 1 && !problem().is_invariant; }
  LINATTN_INLINE static constexpr bool kept(int /*token*/) { return true; }

  template <class... Chunks>
  LINATTN_INLINE void load(const Field (&fields)[sizeof...(Chunks)], Chunks&... to) const {
    const Field* field = fields;
    (load_rows(loaded_.fields[*field++], to), ...);
  }

  LINATTN_INLINE void store(Field field, const Lanes (&from)[kChunk]) const {
    const View<T> rows = loaded_.fields[field];
    each([&](int i) LINATTN_LAMBDA { simd::store(rows[i] + first_, from[i]); });
  }

  LINATTN_INLINE Lanes get(Tile<T> tile, int plane) const {
    return simd::load(tile[plane] + first_);
  }
  LINATTN_INLINE void set(Tile<T> tile, int plane, Lanes x) const {
    simd::store(tile[plane] + first_, x);
  }

  LINATTN_INLINE Lanes rate(int plane) const { return weight(kRatePlanes + plane); }
  LINATTN_INLINE Lanes bias() const { return weight(kBiasPlane); }
  LINATTN_INLINE Lanes skip() const { return weight(kSkipPlane); }

  LINATTN_INLINE auto basis(Basis which, int plane) const {
    struct ByToken {
      const T* first;
      std::int64_t stride;
      LINATTN_INLINE T operator[](int token) const { return first[token * stride]; }
    };
    return ByToken{loaded_.bases[which].data + plane, loaded_.bases[which].stride};
  }

  LINATTN_INLINE void add_basis_grad(Basis which, int plane, int token, Lanes x) const {
    T* sum = loaded_.basis_grads[which * problem().planes + plane] + token * kLanes<T>;
    simd::store(sum, simd::load(sum) + x);
  }
  LINATTN_INLINE void end_basis_grads(int /*plane*/) const {}

  LINATTN_INLINE void exp(const Lanes (&x)[kChunk], Lanes rate, Lanes (&to)[kChunk]) const {
    exp_of_products<T>(x, rate, to, count_);
  }

  LINATTN_INLINE static Lanes exp(Lanes x) {
    Lanes one[1] = {x};
    exp_nonpositive<T>(one);
    return one[0];
  }
  LINATTN_INLINE static DecayFactor<Lanes> decay(Lanes log) { return decay_factor<T>(log); }
  LINATTN_INLINE static Lanes reciprocal(Lanes x) { return 1 / x; }
  LINATTN_INLINE static Lanes rounded(DType dtype, Lanes x) {
    with_storage<T>(dtype, [&]<class Stored>() LINATTN_LAMBDA {
      Stored stored[kLanes<T>];
      simd::store(stored, x);
      x = simd::load(stored);
    });
    return x;
  }
  LINATTN_INLINE static Lanes binary_exponent(Lanes x) {
    return __builtin_convertvector(bit_cast<Vec<int>>(x) >> 23, Lanes) - 127;
  }

 private:
  LINATTN_INLINE void load_rows(View<T> rows, Lanes (&to)[kChunk]) const {
    each([&](int i) LINATTN_LAMBDA { to[i] = simd::load(rows[i] + first_); });
  }

  LINATTN_INLINE Lanes weight(int plane) const {
    return simd::load(loaded_.weights[plane] + first_);
  }

  const Loaded<T>& loaded_;
  int first_;  // channel of the band
  int count_;
};

}  // namespace linattn::cpu::scan::LINATTN_ISA
