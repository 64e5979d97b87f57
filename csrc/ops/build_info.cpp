#include "ops/build_info.h"

#include <torch/headeronly/version.h>

#include "cpu/cpu.h"

namespace linattn::ops {

BuildInfo build_info() {
  BuildInfo info{TORCH_VERSION, LINATTN_HAS_CUDA, std::string(cpu::default_isa().name), {}};
  for (const cpu::Isa& isa : cpu::supported_isas()) info.supported_cpu_isas.emplace_back(isa.name);
  return info;
}

}  // namespace linattn::ops
