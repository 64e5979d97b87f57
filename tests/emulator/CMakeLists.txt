add_library(linattn_emulator STATIC barriers.cpp emulator.cpp fiber.cpp models.cpp ../cpp/half.cpp)
target_include_directories(linattn_emulator PUBLIC . PRIVATE ../cpp)
target_link_libraries(linattn_emulator PUBLIC linattn_core)
target_compile_options(linattn_emulator PRIVATE -O3 -fcf-protection=none)

add_executable(emulator_models_test models_test.cpp)
target_include_directories(emulator_models_test PRIVATE ../cpp)
target_link_libraries(emulator_models_test PRIVATE linattn_emulator GTest::gtest_main)
add_test(NAME emulator_models COMMAND emulator_models_test)

set_source_files_properties(${LINATTN_CUDA_SOURCES} PROPERTIES LANGUAGE CXX)

# The CUDA back end's own sources, compiled for the host with these flags. They take longer to
# compile than to run, so -O2 would lose time.
function(linattn_emulated_kernels target)
  add_library(${target} STATIC EXCLUDE_FROM_ALL ${LINATTN_CUDA_SOURCES})
  target_include_directories(${target} BEFORE PUBLIC include)
  target_link_libraries(${target} PUBLIC linattn_emulator)
  target_compile_options(${target} PUBLIC -O1 -fno-strict-aliasing -Wno-unknown-pragmas ${ARGN})
  target_precompile_headers(${target} PRIVATE
    <algorithm> <array> <cmath> <functional> <map> <span> <stdexcept> <string>)
endfunction()

set(kernel_tests backends.cpp cuts_test.cpp pool_test.cpp step_test.cpp)
set(fault_tests barriers_test.cpp faults_test.cpp)

linattn_emulated_kernels(emulated_plain)
add_executable(emulator_plain_test ${kernel_tests} ${fault_tests} costs_test.cpp)
target_link_libraries(emulator_plain_test PRIVATE emulated_plain linattn_contract)
add_test(NAME emulator_plain COMMAND emulator_plain_test)

if(LINATTN_PYTHON)
  add_library(emulated_backend MODULE torch_backend.cpp)
  target_link_libraries(emulated_backend PRIVATE linattn_adapter emulated_plain ${CMAKE_DL_LIBS})
  add_test(NAME emulator_pytest WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    COMMAND "${Python_EXECUTABLE}" -m pytest -q -p no:cacheprovider
      --numprocesses=auto --maxprocesses=4 --dist=worksteal
      --emulator=$<TARGET_FILE:emulated_backend> tests/python/kernels)
  set_tests_properties(emulator_pytest PROPERTIES COST 100)  # the longest, so it starts first
endif()

# Accesses out of bounds, in the contract and in the tests of the tiles.
set(sanitizers -fsanitize=address,alignment,bounds -fno-sanitize-recover=all)
linattn_emulated_kernels(emulated_address -g1 ${sanitizers} ${LINATTN_ASAN_CALLS})
target_link_options(emulated_address INTERFACE ${sanitizers})
linattn_extended_test(emulator_address ${kernel_tests} ${fault_tests})
target_link_libraries(emulator_address_test PRIVATE emulated_address linattn_contract)

foreach(subject IN ITEMS panels primitives split_tiles tiles)
  set_source_files_properties(../cuda/${subject}_test.cu PROPERTIES LANGUAGE CXX)
  linattn_extended_test(emulated_${subject} ../cuda/${subject}_test.cu)
  target_include_directories(emulated_${subject}_test PRIVATE ../cpp)
  target_link_libraries(emulated_${subject}_test PRIVATE emulated_address)
endforeach()

# Races within a block. An inlined memcpy, memmove or memset would hide its accesses.
linattn_emulated_kernels(emulated_thread -g1 -fsanitize=thread
  -fno-builtin-memcpy -fno-builtin-memmove -fno-builtin-memset)
linattn_extended_test(emulator_thread ${kernel_tests} ${fault_tests})
target_link_libraries(emulator_thread_test PRIVATE emulated_thread linattn_contract)
target_link_options(emulator_thread_test PRIVATE -fsanitize=thread)
# After a plain fork, ThreadSanitizer reports races between fibers that have none.
set_tests_properties(emulator_thread PROPERTIES COST 200
  ENVIRONMENT "TSAN_OPTIONS=halt_on_error=1;GTEST_DEATH_TEST_STYLE=threadsafe")

# Races between blocks: the same kernels, with block_races.cpp for ThreadSanitizer's runtime.
add_library(block_races OBJECT EXCLUDE_FROM_ALL block_races.cpp)
target_link_libraries(block_races PRIVATE linattn_emulator)
target_compile_options(block_races PRIVATE -O3)
target_link_options(block_races INTERFACE -no-pie LINKER:--wrap=memcpy,--wrap=memmove,--wrap=memset)
linattn_extended_test(emulator_block_races ${kernel_tests} block_races_test.cpp)
target_link_libraries(emulator_block_races_test PRIVATE block_races emulated_thread linattn_contract)
