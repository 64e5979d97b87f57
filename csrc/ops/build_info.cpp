#include "ops/build_info.h"

#include <torch/headeronly/version.h>

#include "cpu/isa.h"

namespace linattn::ops {

BuildInfo build_info() {
  BuildInfo info{TORCH_VERSION, LINATTN_HAS_CUDA, std::string(name_of(cpu::default_isa())), {}};
  for (const cpu::Isa isa : cpu::supported_isas())
    info.supported_cpu_isas.emplace_back(name_of(isa));
  return info;
}

}  // namespace linattn::ops
