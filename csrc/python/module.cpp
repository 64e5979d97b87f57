// linattn._C. Importing it loads the operator library, which registers torch.ops.linattn.
// pybind11's own headers, which torch ships, compile far faster than torch/extension.h.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "linattn/invariance.h"
#include "ops/build_info.h"

namespace {

pybind11::dict build_info() {
  using pybind11::literals::operator""_a;
  const linattn::ops::BuildInfo info = linattn::ops::build_info();
  return pybind11::dict("torch_version"_a = info.torch_version, "cuda"_a = info.cuda,
                        "cpu_isa"_a = info.cpu_isa,
                        "supported_cpu_isas"_a = info.supported_cpu_isas);
}

}  // namespace

PYBIND11_MODULE(_C, python_module) {
  python_module.def("build_info", build_info);
  python_module.def("is_batch_invariant", linattn::is_batch_invariant);
  python_module.def("set_batch_invariant", linattn::set_batch_invariant);
}
