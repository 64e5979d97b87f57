# `make test-extended` builds these, so that they keep compiling. benchmarks/gpu_check.sh runs them.
foreach(program IN ITEMS panels_test primitives_test split_tiles_test tiles_test)
  add_executable(${program} EXCLUDE_FROM_ALL ${program}.cu ../emulator/models.cpp ../cpp/half.cpp)
  add_dependencies(extended ${program})
  target_include_directories(${program} PRIVATE ../emulator ../cpp)
  target_compile_options(${program} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
  target_link_libraries(${program} PRIVATE linattn_settings)
endforeach()
