find_package(Threads REQUIRED)

add_library(linattn_contract OBJECT array.cpp contract.cpp conv_contract.cpp half.cpp
  norm_contract.cpp reference.cpp scan_contract.cpp trial.cpp window_contract.cpp window_trial.cpp)
target_include_directories(linattn_contract PUBLIC .)
target_link_libraries(linattn_contract PUBLIC linattn_settings GTest::gtest_main)
# Only the reference runs long enough to repay the time that -O3 takes to compile.
target_compile_options(linattn_contract PRIVATE $<$<CONFIG:Release>:-O1>)
set_source_files_properties(reference.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

add_executable(cpu_test cpu_backends.cpp plan_test.cpp subnormal_test.cpp threads_test.cpp
  tiles_test.cpp)
linattn_add_for_each_isa(cpu_test tile_checks.cpp)
target_link_libraries(cpu_test PRIVATE linattn_contract linattn_cpu Threads::Threads)
add_test(NAME cpu COMMAND cpu_test)
if(NOT LINATTN_OPERATORS)
  return()
endif()

# The kernels once more under the sanitizers, at AVX-512's width but in baseline instructions.
# Without forced inlining and unrolling they compile three times as fast.
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
linattn_isa_objects(linattn_cpu_wide wide 64 SOURCES ${LINATTN_CPU_KERNELS}
  FLAGS -Wno-psabi -O1 -g1 -DLINATTN_UNROLL= -Dalways_inline=unused
    ${sanitizers} ${LINATTN_ASAN_CALLS})
set_target_properties(linattn_cpu_wide PROPERTIES EXCLUDE_FROM_ALL ON)
linattn_extended_test(sanitized_cpu sanitized_backend.cpp
  ../../csrc/attention/plan.cpp ${LINATTN_CPU_BACKENDS} ../../csrc/cpu/threads.cpp)
target_compile_options(sanitized_cpu_test PRIVATE -O1 -g1 ${sanitizers})
target_link_options(sanitized_cpu_test PRIVATE ${sanitizers})
target_link_libraries(sanitized_cpu_test PRIVATE linattn_contract linattn_cpu_wide Threads::Threads)

add_executable(api_test api_test.cpp)
target_link_libraries(api_test PRIVATE linattn linattn_settings GTest::gtest_main)
add_test(NAME api COMMAND api_test)
if(LINATTN_HAS_CUDA)  # which `make test` may have built without
  add_test(NAME api_with_cuda COMMAND api_test)
  set_tests_properties(api_with_cuda PROPERTIES LABELS extended)
endif()

foreach(isa IN ITEMS avx2 avx512)
  if(TARGET linattn_cpu_${isa})
    add_test(NAME ${isa}_symbols COMMAND "${CMAKE_COMMAND}" -DNM=${CMAKE_NM} -DISA=${isa}
      "-DOBJECTS=$<TARGET_OBJECTS:linattn_cpu_${isa}>"
      -P "${CMAKE_CURRENT_SOURCE_DIR}/check_isa_symbols.cmake")
  endif()
endforeach()

# These targets only give clang-tidy their flags. The benchmark compiles its own file, and
# tests/python builds the examples as a user would.
add_library(fma_limit OBJECT EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/benchmarks/peers/fma_limit.cpp")
add_library(no_cuda OBJECT EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/csrc/ops/no_cuda.cpp")
target_compile_definitions(no_cuda PRIVATE LINATTN_WITHOUT_CUDA_BECAUSE="")
target_link_libraries(no_cuda PRIVATE linattn_adapter)
foreach(program IN ITEMS generate run_saved train_and_decode)
  add_executable(${program} EXCLUDE_FROM_ALL "${PROJECT_SOURCE_DIR}/examples/libtorch/${program}.cpp")
  target_link_libraries(${program} PRIVATE linattn)
endforeach()
