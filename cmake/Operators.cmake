# All that needs torch: the operators, the CUDA back end that they choose, and the Python module.

if(LINATTN_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python QUIET COMPONENTS Interpreter)
endif()
include(cmake/LinattnTorch.cmake)
if(LINATTN_FOUND_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "linattn needs PyTorch 2.11 or newer, found ${LINATTN_FOUND_TORCH_VERSION}")
endif()

include(cmake/CudaKernels.cmake)

# From a call to a back end's kernels.
add_library(linattn_adapter STATIC
  csrc/ops/adapter.cpp csrc/ops/call.cpp csrc/ops/check.cpp csrc/ops/results.cpp)
target_include_directories(linattn_adapter PUBLIC csrc/include)
target_link_libraries(linattn_adapter PUBLIC linattn::torch linattn_settings)

# The operators. This library does not link Python.
add_library(linattn SHARED
  csrc/ops/api.cpp
  csrc/ops/autocast.cpp
  csrc/ops/autograd.cpp
  csrc/ops/build_info.cpp
  csrc/ops/cpu.cpp
  csrc/ops/masks.cpp
  csrc/ops/meta.cpp
  csrc/ops/schemas.cpp)
target_include_directories(linattn PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(linattn PUBLIC linattn::torch PRIVATE linattn_adapter linattn_cpu)
set_property(SOURCE csrc/ops/build_info.cpp
  PROPERTY COMPILE_DEFINITIONS LINATTN_HAS_CUDA=$<IF:$<BOOL:${LINATTN_HAS_CUDA}>,true,false>)
if(LINATTN_HAS_CUDA)
  target_sources(linattn PRIVATE csrc/ops/cuda.cpp)
  target_link_libraries(linattn PRIVATE linattn_cuda "${_linattn_c10_cuda}")
else()
  target_sources(linattn PRIVATE csrc/ops/no_cuda.cpp)
  set_property(SOURCE csrc/ops/no_cuda.cpp
    PROPERTY COMPILE_DEFINITIONS LINATTN_WITHOUT_CUDA_BECAUSE="${LINATTN_WITHOUT_CUDA_BECAUSE}")
endif()
# Most of the time to compile these files goes to torch's headers.
set_target_properties(linattn linattn_adapter PROPERTIES UNITY_BUILD ON)
include(cmake/Package.cmake)

if(LINATTN_PYTHON)
  Python_add_library(_C MODULE WITH_SOABI csrc/python/module.cpp)  # pybind11 comes with torch
  target_link_libraries(_C PRIVATE linattn linattn_settings)
  set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS _C LIBRARY DESTINATION .)
  file(CONFIGURE OUTPUT torch_version.txt CONTENT "${LINATTN_FOUND_TORCH_VERSION}")
  install(FILES "${PROJECT_BINARY_DIR}/torch_version.txt" DESTINATION lib)
endif()
