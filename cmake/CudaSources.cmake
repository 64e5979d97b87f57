# The CUDA back end's translation units, for nvcc and for the emulator: LINATTN_CUDA_SOURCES.

file(GLOB_RECURSE LINATTN_CUDA_SOURCES CONFIGURE_DEPENDS cuda/*.cpp cuda/*.cu)

# A file for each instance of the large kernels, so that they compile side by side. The template, in
# cuda/, is filled in from the caller's variables.
function(linattn_cuda_instance name template)
  set(instance "${PROJECT_BINARY_DIR}/instances/${name}.cu")
  configure_file(cuda/${template} "${instance}" @ONLY)
  set(LINATTN_CUDA_SOURCES "${instance}" ${LINATTN_CUDA_SOURCES} PARENT_SCOPE)
endfunction()

set(rules Additive Delta StateSpace)
set(files additive delta state_space)
foreach(rule file IN ZIP_LISTS rules files)
  set(types float float double)
  set(memories Shared Any Any)
  foreach(type memory IN ZIP_LISTS types memories)
    linattn_cuda_instance(general_${file}_${type}_${memory} attention/general/instance.cu.in)
  endforeach()
endforeach()

foreach(dtype IN ITEMS BFloat16 Float16)
  foreach(width IN ITEMS 64 128)
    linattn_cuda_instance(fused_${dtype}_${width} attention/fused/instance.cu.in)
  endforeach()
  linattn_cuda_instance(window_${dtype} window/tensor_core/instance.cu.in)
  set(folders raw raw computed computed computed computed)
  set(all_operands Raw Raw Computed Computed Computed Computed)
  set(kinds Additive Delta Additive Quotient Delta Dplr)
  foreach(folder operands kind IN ZIP_LISTS folders all_operands kinds)
    linattn_cuda_instance(sweep_${dtype}_${kind}_${folder} attention/gated/sweep/instance.cu.in)
  endforeach()
  foreach(folder IN ITEMS raw computed)
    linattn_cuda_instance(gradients_${dtype}_${folder} attention/gated/${folder}/gradients.cu.in)
  endforeach()
endforeach()
