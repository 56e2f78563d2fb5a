/* twin.h: the kernels of decode for a layer whose experts or FFN the CPU may compute.
 *
 * Each of the GPU's experts gets the bits that the CPU's kernels would give it: the same 8-bit
 * inputs, the same order of float operations (cpu/chain_method.h), and the same exponential. */
#pragma once
#include "backend/cuda/kernels.h"

extern "C" {
#include "backend/cpu/ffn_worker.h"
}

namespace qw {

static_assert(DECODE_TOKENS == QW_FFN_TOKENS);

/* A route's row is its place in the CPU's request, or this. */
constexpr int ON_GPU = -1;

/* A layer's way to the CPU. */
struct Handoff {
    qw_ffn_mailbox mailbox;
    uint32_t *asked; /* The GPU's own copy. */
    Route *routes;   /* [token][active] */
    int layer, tokens, active;
};

/* Rows of qw_input_group, in the form that the tensor cores take. */
struct QuantizedRows {
    qw_half *codes;
    float4 *spans; /* For 16 columns: the scale, their sum, and their group's. */
};

/* Normalises the stream's input, and writes it to the mailbox and to `out`. */
void launch_handoff_input(const Launch &launch, const Handoff &handoff, const Stream &stream,
                          int width, QuantizedRows out);

/* Asks the CPU for all tokens of a dense FFN. */
void launch_dense_request(const Launch &launch, const Handoff &handoff);

struct ExpertTiles {
    Tiles gate, up, down;
};

struct TwinExperts {
    ExpertTiles tiles;
    QuantizedRows inputs, activations; /* A row per token, and per route. */
    float *expanded;                   /* [route][gate | up] */
    float *outputs;                    /* [route][hidden] */
};

/* Computes the routes that are ON_GPU. */
void launch_twin_experts(const Launch &launch, const Handoff &handoff, const TwinExperts &experts);

/* Waits for the CPU, and adds each token's experts to the stream in the order of their ranks. */
struct Combination {
    Handoff handoff;
    Stream stream;
    const float *outputs;       /* Of TwinExperts. */
    const float *shared_output; /* [token][hidden], over HEADROOM; or NULL. */
    Router router;
};

void launch_combination(const Launch &launch, const Combination &combination);

} // namespace qw
