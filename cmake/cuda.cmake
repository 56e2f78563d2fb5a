# The CUDA back end. Its runtime is linked statically and finds the driver when it is first used, so
# the program starts on any machine.
option(QWARM_CUDA "Build the CUDA back end" OFF)
set(QWARM_CUDA_ARCHS "80;86;89;90a;120" CACHE STRING
  "Compute capabilities to compile for; the first also goes in as PTX, for all other GPUs")
option(QWARM_EMULATE_GPU "Offer test programs that run the CUDA back end on the CPU" OFF)

file(GLOB cuda_sources CONFIGURE_DEPENDS src/backend/cuda/*.cu src/backend/cuda/*.cpp)

if(QWARM_EMULATE_GPU)
  enable_language(CXX)
endif()
if(NOT QWARM_CUDA)
  target_sources(qwarm_core PRIVATE src/backend/cuda/absent.c)
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_STANDARD 17)
enable_language(CXX CUDA)
find_package(CUDAToolkit 12.4 REQUIRED)

set(cuda_flags -O3 -lineinfo --threads=0)
if(QWARM_WERROR)
  list(APPEND cuda_flags --Werror=all-warnings)
endif()
include(cmake/cuda_archs.cmake)
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE known_archs)
cuda_gencode_flags(gencode_flags "${QWARM_CUDA_ARCHS}" "${known_archs}")
list(APPEND cuda_flags ${gencode_flags})

# The directory's options are the C compiler's, so these targets start afresh.
function(cuda_options target)
  set_target_properties(${target} PROPERTIES COMPILE_OPTIONS "")
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>"
    "$<$<COMPILE_LANGUAGE:CXX>:-std=c++20;-O2;-g;-fno-exceptions;-Wall;-Wshadow;-Wconversion>"
    "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${QWARM_WERROR}>>:-Werror>")
endfunction()

add_library(qwarm_cuda STATIC ${cuda_sources})
cuda_options(qwarm_cuda)
# A draft's kernels must round as those for one token do, and the twins as the CPU's do, so products
# and sums are only fused by hand.
set_source_files_properties(src/backend/cuda/delta_decode.cu src/backend/cuda/gate_decode.cu
  src/backend/cuda/gemv_dense.cu src/backend/cuda/gemv_experts.cu src/backend/cuda/twin.cu
  PROPERTIES COMPILE_OPTIONS -fmad=false)
target_link_libraries(qwarm_cuda PUBLIC qwarm_core CUDA::cudart_static)
target_link_libraries(qwarm_core PUBLIC qwarm_cuda)

if(QWARM_TESTS AND TARGET CUDA::cublas)
  add_subdirectory(bench/cuda)
endif()
