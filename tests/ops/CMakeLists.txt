add_library(second_operator MODULE gain.cpp)
target_link_libraries(second_operator PRIVATE linattn_adapter)
target_compile_options(second_operator PRIVATE -O0)
add_test(NAME second_operator
  COMMAND "${Python_EXECUTABLE}" -m pytest -q -p no:cacheprovider
    "${CMAKE_CURRENT_SOURCE_DIR}/test_second_operator.py")
set_tests_properties(second_operator PROPERTIES
  ENVIRONMENT "LINATTN_SECOND_OPERATOR=$<TARGET_FILE:second_operator>")
