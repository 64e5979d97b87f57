add_library(linattn_emulator STATIC emulator.cpp fiber.cpp models.cpp ../cpp/half.cpp)
target_include_directories(linattn_emulator PUBLIC . PRIVATE ../cpp)
target_link_libraries(linattn_emulator PUBLIC linattn_core)
target_compile_options(linattn_emulator PRIVATE -O3 -fcf-protection=none)

set_source_files_properties(${LINATTN_CUDA_SOURCES} PROPERTIES LANGUAGE CXX)

# The CUDA back end's own sources, compiled for the host with these flags.
function(linattn_emulated_kernels target)
  add_library(${target} STATIC ${LINATTN_CUDA_SOURCES})
  target_include_directories(${target} BEFORE PUBLIC include)
  target_link_libraries(${target} PUBLIC linattn_emulator)
  target_compile_options(${target} PUBLIC -fno-strict-aliasing -Wno-unknown-pragmas ${ARGN})
  target_link_options(${target} PUBLIC ${ARGN})
endfunction()

linattn_emulated_kernels(emulated_plain -O2)
linattn_emulated_kernels(emulated_address -O1 -g1 -fsanitize=address,alignment,bounds -fno-sanitize-recover=all
  ${LINATTN_ASAN_CALLS})
linattn_emulated_kernels(emulated_thread -O1 -g1 -fsanitize=thread)

foreach(sanitizer IN ITEMS address thread)
  add_executable(emulator_${sanitizer}_test backends.cpp faults_test.cpp)
  target_link_libraries(emulator_${sanitizer}_test PRIVATE emulated_${sanitizer} linattn_contract)
  add_test(NAME emulator_${sanitizer} COMMAND emulator_${sanitizer}_test)
endforeach()
# After a plain fork, ThreadSanitizer reports races between fibers that have none.
set_tests_properties(emulator_thread PROPERTIES COST 200  # the longest, so it starts first
  ENVIRONMENT "TSAN_OPTIONS=halt_on_error=1;GTEST_DEATH_TEST_STYLE=threadsafe")

foreach(subject IN ITEMS panels primitives split_tiles tiles)
  set_source_files_properties(../cuda/${subject}_test.cu PROPERTIES LANGUAGE CXX)
  add_executable(emulated_${subject}_test ../cuda/${subject}_test.cu)
  target_include_directories(emulated_${subject}_test PRIVATE ../cpp)
  target_link_libraries(emulated_${subject}_test PRIVATE emulated_address)
  add_test(NAME emulated_${subject} COMMAND emulated_${subject}_test)
endforeach()

add_executable(emulator_models_test models_test.cpp)
target_include_directories(emulator_models_test PRIVATE ../cpp)
target_link_libraries(emulator_models_test PRIVATE linattn_emulator GTest::gtest_main)
add_test(NAME emulator_models COMMAND emulator_models_test)

if(LINATTN_PYTHON)
  add_library(emulated_backend MODULE torch_backend.cpp)
  target_link_libraries(emulated_backend PRIVATE linattn_adapter emulated_plain)
  add_test(NAME emulator_pytest WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    COMMAND "${Python_EXECUTABLE}" -m pytest -q -p no:cacheprovider
      --numprocesses=auto --maxprocesses=4 --dist=worksteal
      --emulator=$<TARGET_FILE:emulated_backend> tests/python/kernels)
  set_tests_properties(emulator_pytest PROPERTIES COST 100)
endif()
