# Fails if OBJECTS, compiled for the instruction set ISA, define a function that other objects may
# define too: the linker could keep this copy, and run its wide instructions on any processor.
execute_process(COMMAND "${NM}" --defined-only --demangle ${OBJECTS}
  OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
if(NOT listing MATCHES "::${ISA}::kKernels")
  message(FATAL_ERROR "${OBJECTS} do not hold the ${ISA} kernels")
endif()
string(REGEX MATCHALL " [TW] [^\n]*" functions "${listing}")
list(FILTER functions EXCLUDE REGEX "::${ISA}::|__clang_call_terminate")
if(functions)
  message(FATAL_ERROR "Shared with other instruction sets: ${functions}")
endif()
