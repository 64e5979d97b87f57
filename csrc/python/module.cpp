// linattn._C. Importing it loads the operator library, which registers torch.ops.linattn.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <array>
#include <exception>
#include <stdexcept>

#include "ops/build_info.h"

namespace {

PyObject* to_list(const std::vector<std::string>& strings) {
  PyObject* list = PyList_New(0);
  for (const std::string& string : strings) {
    if (list == nullptr) break;
    PyObject* item = PyUnicode_FromString(string.c_str());
    if (item == nullptr || PyList_Append(list, item) != 0) Py_CLEAR(list);
    Py_XDECREF(item);
  }
  return list;
}

PyObject* build_info(PyObject* /*module*/, PyObject* /*no_arguments*/) {
  try {
    const linattn::ops::BuildInfo info = linattn::ops::build_info();
    return Py_BuildValue("{s:s, s:O, s:s, s:N}",                       //
                         "torch_version", info.torch_version.c_str(),  //
                         "cuda", info.cuda ? Py_True : Py_False,       //
                         "cpu_isa", info.cpu_isa.c_str(),              //
                         "supported_cpu_isas", to_list(info.supported_cpu_isas));
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

std::array<PyMethodDef, 2> functions{{{"build_info", build_info, METH_NOARGS, nullptr}, {}}};

PyModuleDef definition{
    PyModuleDef_HEAD_INIT, "_C", nullptr, 0, functions.data(), nullptr, nullptr, nullptr, nullptr};

}  // namespace

// NOLINTNEXTLINE(bugprone-reserved-identifier): Python derives this name from the module's
PyMODINIT_FUNC PyInit__C() { return PyModuleDef_Init(&definition); }
