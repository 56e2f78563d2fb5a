add_executable(bench_cuda speed.c card.cu)
cuda_options(bench_cuda)
target_compile_options(bench_cuda PRIVATE $<$<COMPILE_LANGUAGE:C>:-O2 -Wall>)
target_link_libraries(bench_cuda qwarm_core CUDA::cublas)
