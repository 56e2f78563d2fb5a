#include <cublas_v2.h>
#include <cuda_fp16.h>

extern "C" {
#include "card.h"
}

namespace {

constexpr int BLOCKS = 4096;
constexpr int THREADS = 512;

__global__ void fill(half *values, size_t count) {
    for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += BLOCKS * THREADS) {
        size_t bits = i * 0x9e3779b97f4a7c15U;
        values[i] =
            __float2half(float(int(((bits ^ bits >> 31) * 0xbf58476d1ce4e5b9U) >> 32)) * 0x1p-33F);
    }
}

__global__ void read_all(const uint4 *data, size_t count, unsigned *sink) {
    unsigned sum = 0;
#pragma unroll 4
    for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += BLOCKS * THREADS) {
        uint4 words = __ldcs(data + i);
        sum += words.x ^ words.y ^ words.z ^ words.w;
    }
    if (sum == 1) *sink = sum;
}

/* Runs work(random halves) for long enough that the clock settles, and returns seconds a round. */
template <class Work> double time_rounds(size_t halves, int rounds, Work work) {
    half *data = nullptr;
    if (cudaMalloc(&data, halves * sizeof *data)) return INFINITY;
    fill<<<BLOCKS, THREADS>>>(data, halves);
    cudaEvent_t from;
    cudaEvent_t to;
    cudaEventCreate(&from);
    cudaEventCreate(&to);
    for (int round = -rounds / 4; round < rounds; round++) {
        if (round == 0) cudaEventRecord(from);
        work(data);
    }
    cudaEventRecord(to);
    float ms = INFINITY;
    cudaEventSynchronize(to);
    cudaEventElapsedTime(&ms, from, to);
    cudaEventDestroy(from);
    cudaEventDestroy(to);
    cudaFree(data);
    return ms / 1e3 / rounds;
}

} // namespace

double read_bytes_per_second() {
    constexpr size_t BYTES = size_t{2} << 30;
    return BYTES / time_rounds(BYTES / 2, 100, [](half *data) {
               read_all<<<BLOCKS, THREADS>>>(reinterpret_cast<uint4 *>(data), BYTES / 16,
                                             reinterpret_cast<unsigned *>(data));
           });
}

double flops_per_second() {
    constexpr size_t N = 8192;
    cublasHandle_t blas;
    if (cublasCreate(&blas)) return 0;
    bool failed = false;
    double seconds = time_rounds(3 * N * N, 200, [&](half *data) {
        float one = 1;
        float zero = 0;
        failed |= cublasGemmEx(blas, CUBLAS_OP_T, CUBLAS_OP_N, N, N, N, &one, data, CUDA_R_16F, N,
                               data + N * N, CUDA_R_16F, N, &zero, data + 2 * N * N, CUDA_R_16F, N,
                               CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT) != CUBLAS_STATUS_SUCCESS;
    });
    cublasDestroy(blas);
    return failed ? 0 : 2.0 * N * N * N / seconds;
}
