// Finds the instance of a kernel for a Format.
#pragma once

#include "cuda/attention/gated/work.h"

namespace linattn::cuda::attention::gated {

// Returns visit.operator()<dtype, kind, operands>() for the format.
template <class Visit>
auto with_format(const Format& format, Visit visit) {
  const auto with_kind = [&]<DType kDType>() {
    using enum Kind;
    using enum Operands;
    if (format.is_raw()) {
      return format.erases() ? visit.template operator()<kDType, kDelta, kRaw>()
                             : visit.template operator()<kDType, kAdditive, kRaw>();
    }
    if (format.kind == kAdditive) return visit.template operator()<kDType, kAdditive, kComputed>();
    if (format.kind == kQuotient) return visit.template operator()<kDType, kQuotient, kComputed>();
    if (format.kind == kDelta) return visit.template operator()<kDType, kDelta, kComputed>();
    return visit.template operator()<kDType, kDplr, kComputed>();
  };
  return format.dtype == DType::kBFloat16 ? with_kind.template operator()<DType::kBFloat16>()
                                          : with_kind.template operator()<DType::kFloat16>();
}

inline auto sweep_launcher(const Format& format, int key_dim) {
  return with_format(format, [&]<DType kDType, Kind kKind, Operands kOperands>() {
    if (key_dim <= 64) return &launch_sweep<kDType, kKind, kOperands, 4>;
    if (key_dim <= 128) return &launch_sweep<kDType, kKind, kOperands, 8>;
    return &launch_sweep<kDType, kKind, kOperands, 16>;
  });
}

inline auto gradients_launcher(const Format& format) {
  return with_format(format, []<DType kDType, Kind kKind, Operands kOperands>() {
    if constexpr (kOperands == Operands::kRaw) {
      return &launch_raw_gradients<kDType, kKind>;
    } else {
      return &launch_computed_gradients<kDType, kKind>;
    }
  });
}

}  // namespace linattn::cuda::attention::gated
