# Built everywhere, so that it keeps compiling. benchmarks/gpu_check.sh runs it.
add_executable(primitives_test primitives_test.cu ../emulator/models.cpp ../cpp/half.cpp)
target_include_directories(primitives_test PRIVATE ../emulator ../cpp)
target_compile_options(primitives_test PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
target_link_libraries(primitives_test PRIVATE linattn_settings)
