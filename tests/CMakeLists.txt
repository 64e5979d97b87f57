# The system's GoogleTest, else this release.
include(FetchContent)
FetchContent_Declare(GTest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  URL_HASH SHA256=7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926
  DOWNLOAD_EXTRACT_TIMESTAMP ON
  FIND_PACKAGE_ARGS)
set(INSTALL_GTEST OFF)
set(BUILD_GMOCK OFF)
FetchContent_MakeAvailable(GTest)

# Adds the program ${name}_test, of these sources, as a test that `make test` leaves to
# `make test-extended`: the target `extended` builds it, and the label `extended` selects it.
add_custom_target(extended)
function(linattn_extended_test name)
  add_executable(${name}_test EXCLUDE_FROM_ALL ${ARGN})
  add_dependencies(extended ${name}_test)
  add_test(NAME ${name} COMMAND ${name}_test)
  set_tests_properties(${name} PROPERTIES LABELS extended)
endfunction()

# With a call for each check, the unrolled kernels compile a third faster than with inline checks.
set(LINATTN_ASAN_CALLS $<$<CXX_COMPILER_ID:GNU>:--param=asan-instrumentation-with-call-threshold=0>)

add_subdirectory(cpp)
if(NOT LINATTN_OPERATORS)
  return()
endif()
if(LINATTN_PYTHON)
  add_subdirectory(ops)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_subdirectory(emulator)
else()
  message(NOTICE "linattn: not testing the CUDA kernels, because the emulator needs x86-64")
endif()
if(LINATTN_HAS_CUDA)
  add_subdirectory(cuda)
endif()
