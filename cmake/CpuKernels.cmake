# Each operator's kernels, which are compiled once for each instruction set.
file(GLOB LINATTN_CPU_KERNELS CONFIGURE_DEPENDS csrc/cpu/*/kernels.cpp csrc/cpu/*/rules/*.cpp
  csrc/cpu/*/paired/*.cpp)
file(GLOB LINATTN_CPU_BACKENDS CONFIGURE_DEPENDS csrc/cpu/*/backend.cpp)

# Compiles SOURCES for one instruction set, with its FLAGS, as the object library `target`.
function(linattn_isa_objects target isa vector_bytes)
  cmake_parse_arguments(PARSE_ARGV 3 arg "" "" "SOURCES;FLAGS")
  add_library(${target} OBJECT ${arg_SOURCES})
  target_link_libraries(${target} PRIVATE linattn_settings)
  target_compile_definitions(${target} PRIVATE LINATTN_ISA=${isa} LINATTN_VECTOR_BYTES=${vector_bytes})
  # Optimised in every build type: an inline function left out of line could carry wide instructions
  # into the portable code. The hot loops are vectorised and unrolled by hand, so -O3 would only
  # lengthen the build.
  target_compile_options(${target} PRIVATE -O2 -ftree-vectorize -ffp-contract=fast -fno-math-errno ${arg_FLAGS})
endfunction()

# Adds these sources to `target`, once for each instruction set, as the libraries ${target}_${isa}.
function(linattn_add_for_each_isa target)
  set(isas portable)
  linattn_isa_objects(${target}_portable portable 16 SOURCES ${ARGN})
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND isas avx2 avx512)
    linattn_isa_objects(${target}_avx2 avx2 32 SOURCES ${ARGN} FLAGS -mavx2 -mfma -mf16c)
    linattn_isa_objects(${target}_avx512 avx512 64 SOURCES ${ARGN}
      FLAGS -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16 -mfma -mf16c)
  endif()
  foreach(isa IN LISTS isas)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_${isa}>)
  endforeach()
endfunction()

# The torch-free CPU back end.
add_library(linattn_cpu STATIC
  ${LINATTN_CPU_BACKENDS} csrc/cpu/dispatch.cpp csrc/cpu/isa.cpp csrc/cpu/threads.cpp)
target_link_libraries(linattn_cpu PUBLIC linattn_core)
linattn_add_for_each_isa(linattn_cpu ${LINATTN_CPU_KERNELS})
