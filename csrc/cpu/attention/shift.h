// The two passes of attention/shift.h. A task is all heads of one segment.
#pragma once

#include "cpu/attention/kernels.h"
#include "cpu/tiles/storage.h"

namespace linattn::cpu::attention::LINATTN_ISA {

using namespace cpu::LINATTN_ISA;

template <class T>
struct VectorTeam {
  using Lanes = Vec<T>;

  struct Columns {
    int first;
    int count;  // the other lanes load as 0

    LINATTN_INLINE Lanes load(DType dtype, const std::byte* row) const {
      Lanes x;
      with_storage<T>(dtype, [&]<class Stored>() LINATTN_LAMBDA {
        const Stored* from = reinterpret_cast<const Stored*>(row) + first;
        x = count == kLanes<T> ? cpu::LINATTN_ISA::load(from) : load_some<T>(from, count);
      });
      return x;
    }

    LINATTN_INLINE void store(DType dtype, std::byte* row, Lanes x) const {
      with_storage<T>(dtype, [&]<class Stored>() LINATTN_LAMBDA {
        Stored* to = reinterpret_cast<Stored*>(row) + first;
        count == kLanes<T> ? cpu::LINATTN_ISA::store(to, x) : store_some<T>(to, x, count);
      });
    }
  };

  template <class Visit>
  LINATTN_INLINE static void for_each(int width, Visit visit) {
    for (int c = 0; c < width; c += kLanes<T>) visit(Columns{c, lesser(width - c, kLanes<T>)});
  }

  LINATTN_INLINE static T sum(Lanes x) { return sum_lanes<T>(x); }

  static void store_one(DType dtype, std::byte* row, int column, T x) {
    Columns{column, 1}.store(dtype, row, splat(x));
  }
};

template <class T>
void shift_as(ShiftPass pass, const Problem& problem, const Shift& shift, Queue& queue) {
  for (std::int64_t slot = 0; take(queue, slot);)
    ShiftSegment<T, VectorTeam<T>>(problem, shift, slot).run(pass, 0, problem.heads);
}

inline void shift_segments(ShiftPass pass, const Problem& problem, const Shift& shift,
                           Queue& queue) {
  const FlushSubnormals flush;
  (problem.dtype == DType::kFloat64 ? shift_as<double> : shift_as<float>)(pass, problem, shift,
                                                                          queue);
}

}  // namespace linattn::cpu::attention::LINATTN_ISA
