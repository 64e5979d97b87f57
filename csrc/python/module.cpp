// linattn._C. Importing it loads the operator library, which registers torch.ops.linattn.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "ops/build_info.h"

PYBIND11_MODULE(_C, module) {
  module.def("build_info", [] {
    using pybind11::arg;
    const linattn::ops::BuildInfo info = linattn::ops::build_info();
    return pybind11::dict(arg("torch_version") = info.torch_version, arg("cuda") = info.cuda,
                          arg("cpu_isa") = info.cpu_isa,
                          arg("supported_cpu_isas") = info.supported_cpu_isas);
  });
}
