# Compiles csrc/cpu/kernels.cpp for one instruction set, as the object library `target`.
function(linattn_isa_objects target isa vector_bytes)
  add_library(${target} OBJECT "${PROJECT_SOURCE_DIR}/csrc/cpu/kernels.cpp")
  target_link_libraries(${target} PRIVATE linattn_settings)
  target_compile_definitions(${target} PRIVATE LINATTN_ISA=${isa} LINATTN_VECTOR_BYTES=${vector_bytes})
  # Optimised in every build type: an inline function left out of line could carry wide instructions
  # into the portable code.
  target_compile_options(${target} PRIVATE -O3 -ffp-contract=fast -fno-math-errno ${ARGN})
endfunction()

# The torch-free CPU back end, as the static library `target`.
function(linattn_cpu_library target)
  set(source "${PROJECT_SOURCE_DIR}/csrc")
  add_library(${target} STATIC "${source}/cpu/driver.cpp" "${source}/cpu/isa.cpp")
  target_link_libraries(${target} PUBLIC linattn_core)
  set(isas portable)
  linattn_isa_objects(${target}_portable portable 16)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND isas avx2 avx512)
    linattn_isa_objects(${target}_avx2 avx2 32 -mavx2 -mfma -mf16c)
    linattn_isa_objects(${target}_avx512 avx512 64
      -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16 -mfma -mf16c)
  endif()
  foreach(isa IN LISTS isas)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_${isa}>)
  endforeach()
endfunction()
