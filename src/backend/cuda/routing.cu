/* Sorts a batch's tokens by expert. Integer atomics decide a token's row among its expert's, which
 * varies from run to run and changes no result: a product does not depend on its row. */
#include "backend/cuda/top_experts.cuh"

namespace qw {
namespace {

constexpr int THREADS = 256;

/* A warp per token. Leaves each route's row relative to its expert's first. */
__global__ void choose_kernel(const Routing r) {
    int token = blockIdx.x * (THREADS / 32) + warp_id();
    if (token >= r.tokens) return;
    Choice c = choose_experts(r.router.scores + size_t(token) * r.router.stride, r.router.experts,
                              r.router.active);
    c.share = share_of(c, r.router.active);
    if (lane_id() < r.router.active)
        r.routes[token * r.router.active + lane_id()] = {
            c.expert, atomicAdd(r.counts + c.expert, 1), c.share};
}

/* A thread per expert. */
__global__ void plan_kernel(const Routing r, int run_tokens) {
    __shared__ int2 sizes[QW_MAX_EXPERTS]; /* In rows and in runs. */
    int expert = threadIdx.x;
    int count = r.counts[expert];
    sizes[expert] = {count, div_up(count, run_tokens)};
    r.counts[expert] = 0;
    __syncthreads();
    int row = 0;
    int run = 0;
#pragma unroll 16
    for (int before = 0; before < expert; before++) {
        row += sizes[before].x;
        run += sizes[before].y;
    }
    r.starts[expert] = row;
    for (int done = 0; done < count; done += run_tokens)
        r.runs[run++] = {expert, row + done, min(run_tokens, count - done)};
    if (expert == r.router.experts - 1) *r.run_count = run;
}

__global__ void place_kernel(const Routing r) {
    int index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= r.tokens * r.router.active) return;
    Route &route = r.routes[index];
    route.row += r.starts[route.expert];
    r.gather[route.row] = index / r.router.active;
}

} // namespace

void launch_routing(const Launch &launch, const Routing &r) {
    start(launch, choose_kernel, div_up(r.tokens, THREADS / 32), THREADS, 0, r);
    start(launch, plan_kernel, 1, r.router.experts, 0, r, gemm_tokens(*launch.device));
    start(launch, place_kernel, div_up(r.tokens * r.router.active, THREADS), THREADS, 0, r);
}

} // namespace qw
