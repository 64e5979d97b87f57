# Installs the library, its headers and what find_package(linattn) reads.
include(CMakePackageConfigHelpers)

set_target_properties(linattn PROPERTIES EXPORT_NAME _library)
if(LINATTN_PYTHON)
  set_target_properties(linattn PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib")
else()
  set_target_properties(linattn PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
install(TARGETS linattn EXPORT linattnTargets LIBRARY DESTINATION lib)
install(DIRECTORY csrc/include/ DESTINATION include)

get_filename_component(_linattn_torch_root "${_linattn_torch_cpu}/../.." ABSOLUTE)
set(_package lib/cmake/linattn)
configure_package_config_file(cmake/linattnConfig.cmake.in linattnConfig.cmake
  INSTALL_DESTINATION ${_package})
write_basic_package_version_file(linattnConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT linattnTargets NAMESPACE linattn:: DESTINATION ${_package})
install(FILES
  cmake/LinattnTorch.cmake
  "${PROJECT_BINARY_DIR}/linattnConfig.cmake"
  "${PROJECT_BINARY_DIR}/linattnConfigVersion.cmake"
  DESTINATION ${_package})
