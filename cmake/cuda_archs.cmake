# Sets `out` to nvcc's -gencode flags for the compute capabilities in `wanted`. `known` is the
# output of `nvcc --list-gpu-arch`.
#
# The first capability also goes in as PTX, which the driver compiles for any later GPU. A GPU that
# is newer than the toolkit, such as an RTX 50 with CUDA 12.4, gets the PTX of 8.0.
function(cuda_gencode_flags out wanted known)
  string(REGEX MATCHALL "[0-9]+[a-z]?" wanted "${wanted}")
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  set(flags "")
  set(ptx "")
  foreach(arch ${wanted})
    string(REGEX MATCH "[0-9]+" number ${arch})
    if(NOT number IN_LIST known)
      set(ptx 80)
      continue()
    endif()
    list(APPEND flags -gencode=arch=compute_${arch},code=sm_${arch})
    if(NOT ptx)
      set(ptx ${arch})
    endif()
  endforeach()
  if(NOT ptx)
    set(ptx 80)
  endif()
  set(${out} ${flags} -gencode=arch=compute_${ptx},code=compute_${ptx} PARENT_SCOPE)
endfunction()
