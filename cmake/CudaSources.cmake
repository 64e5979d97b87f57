# The CUDA back end's translation units, for nvcc and for the emulator: LINATTN_CUDA_SOURCES.

set(LINATTN_CUDA_SOURCES
  attention/backend.cpp
  attention/clear_tail.cu
  attention/decay.cu
  attention/scan.cu
  attention/tensor_core/staged/plan.cpp
  attention/tensor_core/staged/stages.cpp
  attention/tensor_core/staged/weigh.cu
  attention/step.cu
  conv/backend.cu)
list(TRANSFORM LINATTN_CUDA_SOURCES PREPEND "${PROJECT_SOURCE_DIR}/cuda/")

# A file for each instance of the large kernels, so that they compile side by side.
foreach(rule IN ITEMS Additive Delta)
  string(TOLOWER ${rule} file)
  set(types float float double)
  set(memories Shared Any Any)
  foreach(type memory IN ZIP_LISTS types memories)
    set(instance "${PROJECT_BINARY_DIR}/instances/general_${file}_${type}_${memory}.cu")
    configure_file(cuda/attention/general/instance.cu.in "${instance}" @ONLY)
    list(PREPEND LINATTN_CUDA_SOURCES "${instance}")
  endforeach()
endforeach()

foreach(dtype IN ITEMS BFloat16 Float16)
  foreach(width IN ITEMS 64 128)
    set(instance "${PROJECT_BINARY_DIR}/instances/fused_${dtype}_${width}.cu")
    configure_file(cuda/attention/tensor_core/fused/instance.cu.in "${instance}" @ONLY)
    list(PREPEND LINATTN_CUDA_SOURCES "${instance}")
  endforeach()
  foreach(kind IN ITEMS Additive Quotient Delta)
    foreach(per_channel IN ITEMS false true)
      set(kernels chunks)
      # See Format::sweeps_per_channel().
      if(NOT per_channel OR (dtype STREQUAL "BFloat16" AND NOT kind STREQUAL "Quotient"))
        list(APPEND kernels sweeps)
      endif()
      foreach(file IN LISTS kernels)
        set(instance "${PROJECT_BINARY_DIR}/instances/${file}_${dtype}_${kind}_${per_channel}.cu")
        configure_file(cuda/attention/tensor_core/staged/${file}.cu.in "${instance}" @ONLY)
        list(PREPEND LINATTN_CUDA_SOURCES "${instance}")
      endforeach()
    endforeach()
  endforeach()
endforeach()
