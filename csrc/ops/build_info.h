#pragma once

#include <string>
#include <vector>

namespace linattn::ops {

struct BuildInfo {
  std::string torch_version;
  bool cuda;
  std::string cpu_isa;
  std::vector<std::string> supported_cpu_isas;
};

__attribute__((visibility("default"))) BuildInfo build_info();

}  // namespace linattn::ops
