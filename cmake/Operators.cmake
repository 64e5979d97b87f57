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

include(cmake/CudaSources.cmake)
include(cmake/CudaKernels.cmake)

# Most of the time to compile these files goes to torch's headers, so each group is one translation
# unit. Only the machinery parses the dispatcher's and autograd's headers.
add_library(linattn_torch_layer OBJECT)
target_include_directories(linattn_torch_layer PUBLIC csrc/include)
target_link_libraries(linattn_torch_layer PUBLIC linattn::torch linattn_settings linattn_cpu)
set_target_properties(linattn_torch_layer PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
# Keeps torch's headers from including every operator in ATen.
target_compile_definitions(linattn_torch_layer PUBLIC AT_PER_OPERATOR_HEADERS)
# -O2 compiles longer, and would save only 2% of the instructions of the tiniest call.
target_compile_options(linattn_torch_layer PRIVATE $<$<CONFIG:Release>:-O1>)

function(linattn_unity_group group folder)
  list(TRANSFORM ARGN PREPEND "${folder}/" OUTPUT_VARIABLE sources)
  target_sources(linattn_torch_layer PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
endfunction()

linattn_unity_group(machinery csrc/ops aliases.cpp autocast.cpp autograd.cpp check.cpp describe.cpp
  devices.cpp indices.cpp invariance.cpp library.cpp run.cpp serving.cpp signature.cpp stack.cpp
  value_checks.cpp views.cpp)

# All from a call to a back end's kernels. It registers nothing by itself, so the tests can use it
# to register other kernels and operators.
add_library(linattn_adapter STATIC csrc/ops/indices_on_cuda.cpp)
target_link_libraries(linattn_adapter PUBLIC linattn_torch_layer)

# Each folder of csrc/ops is an operator. Its cpu.cpp and cuda.cpp stay objects of their own, which a
# program links only if it asks for that device.
file(GLOB declarations RELATIVE "${PROJECT_SOURCE_DIR}" CONFIGURE_DEPENDS csrc/ops/*/operator.h)
foreach(declaration IN LISTS declarations)
  cmake_path(GET declaration PARENT_PATH folder)
  cmake_path(GET folder FILENAME name)
  file(GLOB files RELATIVE "${PROJECT_SOURCE_DIR}/${folder}" CONFIGURE_DEPENDS ${folder}/*.cpp)
  list(REMOVE_ITEM files cpu.cpp cuda.cpp)
  linattn_unity_group(${name} ${folder} ${files})
  target_sources(linattn_adapter PRIVATE ${folder}/cpu.cpp ${folder}/cuda.cpp)
endforeach()

# The registrations. This library does not link Python.
add_library(linattn SHARED csrc/ops/build_info.cpp csrc/ops/cpu.cpp csrc/ops/linear.cpp
  csrc/ops/mamba2_step.cpp)
target_include_directories(linattn PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(linattn PUBLIC linattn::torch
  PRIVATE linattn_torch_layer linattn_adapter linattn_cpu)
set_target_properties(linattn PROPERTIES UNITY_BUILD ON)
target_compile_definitions(linattn PRIVATE
  LINATTN_HAS_CUDA=$<IF:$<BOOL:${LINATTN_HAS_CUDA}>,true,false>)
if(LINATTN_HAS_CUDA)
  target_sources(linattn PRIVATE csrc/ops/cuda.cpp)
  target_link_libraries(linattn PRIVATE linattn_cuda "${_linattn_c10_cuda}")
else()
  target_sources(linattn PRIVATE csrc/ops/no_cuda.cpp)
  target_compile_definitions(linattn PRIVATE
    LINATTN_WITHOUT_CUDA_BECAUSE="${LINATTN_WITHOUT_CUDA_BECAUSE}")
endif()
include(cmake/Package.cmake)

if(LINATTN_PYTHON)
  Python_add_library(_C MODULE WITH_SOABI csrc/python/module.cpp)
  target_link_libraries(_C PRIVATE linattn linattn_settings)
  target_compile_options(_C PRIVATE $<$<CONFIG:Release>:-O1>)
  set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS _C LIBRARY DESTINATION .)
  file(CONFIGURE OUTPUT torch_version.txt CONTENT "${LINATTN_FOUND_TORCH_VERSION}")
  install(FILES "${PROJECT_BINARY_DIR}/torch_version.txt" DESTINATION lib)
endif()
