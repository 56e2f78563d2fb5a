/* block_output.cuh: what a mixer or an FFN adds to a token's residual, or to its streams. */
#pragma once
#include "backend/cuda/device.cuh"
#include "backend/cuda/stream_kernels.h"

namespace qw {

DEVICE float4 folded(Fold fold, float4 stream, float4 output, float share) {
    if (fold == Fold::NONE || fold == Fold::START) return fold == Fold::NONE ? stream : output;
    return stream + output * (fold == Fold::SHARED ? share : 1);
}

/* In prefill. */
struct BlockOutput {
    const Update &u;
    size_t token;
    const Route *routes;
    int active;
    float share; /* Of u.update, which is the shared expert's if there are others. */

    /* Every thread of the block calls this. */
    DEVICE BlockOutput(const Update &update, size_t index) : u(update), token(index) {
        __shared__ Route own[QW_MAX_ACTIVE_EXPERTS];
        const Router &router = u.routing.router;
        active = u.expert_updates ? router.active : 0;
        share = active ? sigmoid(router.scores[token * router.stride + router.gate_col]) : 1;
        if (threadIdx.x < active) own[threadIdx.x] = u.routing.routes[token * active + threadIdx.x];
        routes = own;
        __syncthreads();
    }

    DEVICE float4 at(int col) const {
        int width = u.stream.width;
        float4 sum = load4(u.update + token * width + col) * share;
#pragma unroll 8
        for (int i = 0; i < active; i++)
            sum = sum +
                  load4(u.expert_updates + size_t(routes[i].row) * width + col) * routes[i].share;
        return sum * (1 / HEADROOM);
    }
};

} // namespace qw
