/* handoff.cuh: the GPU's side of cpu/ffn_worker.h. */
#pragma once
#include "backend/cuda/device.cuh"
#include "backend/cuda/twin.h"

namespace qw {

/* Every thread of a kernel's only block calls this, once it has written its routes. The first
 * one knows their count, which may be 0. */
DEVICE void post_request(const Handoff &h, int count) {
    qw_ffn_request *request = h.mailbox.request;
    if (threadIdx.x == 0 && count > 0) {
        request->layer = h.layer;
        request->tokens = h.tokens;
        request->count = count;
    }
    __syncthreads();
    if (threadIdx.x > 0 || count == 0) return;
    uint32_t asked = ++*h.asked;
    __threadfence_system();
    *static_cast<volatile uint32_t *>(&request->asked) = asked;
}

/* Every thread of a block calls this. */
DEVICE void await_answer(const Handoff &h) {
    if (threadIdx.x == 0) {
        uint32_t asked = __ldcg(h.asked);
        while (*static_cast<volatile uint32_t *>(&h.mailbox.request->answered) != asked) idle();
        __threadfence_system();
    }
    __syncthreads();
}

} // namespace qw
