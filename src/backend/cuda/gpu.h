/* gpu.h: what the host files of the CUDA back end share. */
#pragma once
#include "backend/cuda/kernels.h"
#include "backend/cuda/transfer.h"

extern "C" {
#include "backend/backend.h"
}

/* Returns a failed call of the CUDA runtime to the caller, who has a qw_error called err. */
#define CUDA_TRY(call)                                                                             \
    do {                                                                                           \
        if (cudaError_t cuda_error = (call)) return qw::cuda_failure(cuda_error, err);             \
    } while (0)

namespace qw {

constexpr size_t LOGIT_ROWS = 32; /* Per pass over the head, when every token is scored. */

/* Where a layer's first products put their results, side by side in a row. */
struct Columns {
    int key, value;   /* After the queries. */
    int z, a, b;      /* After the convolved channels. */
    int projected;    /* The wider of those two rows. */
    int gate, scores; /* The shared expert's gate, after the router's scores; their row. */
    int logits;
};

/* All in one allocation. A step uses the start of each. */
struct Buffers {
    float *state, *history, *pending;
    uint64_t *turns;
    qw_half **pages;
    Cursor *cursor;
    qw_token *tokens;
    float *residual, *squares, *logits;
    qw_half *input, *update;
    qw_half *mixed; /* The input of a layer's last product. */
    float *scores;
    Routing routing;
    qw_half *expert_hidden;

    /* These overlap: attention's, DeltaNet's and the experts' are never in use together. */
    void *projected;
    qw_half *queries;
    float *parts;
    size_t part_rows;
    float *keys, *gates;
    qw_half *values;
    qw_half *expert_updates;
};

/* Pinned, so that a step's graph reads and writes it directly. */
struct Mailbox {
    ShortlistPart parts[SHORTLIST_PARTS];
    Cursor cursor;
};

struct Gpu {
    qw_backend base;
    qw_weight_home home;
    char name[288];
    const qw_weights *weights;
    Device device;
    cudaStream_t stream;
    Transfer transfer;
    Columns columns;
    void *block;
    Buffers buffers;
    Mailbox *mailbox;
    qw_half **pages;     /* The host's copy of buffers.pages. */
    size_t *first_pages; /* Per page: the first of its allocation. */
    int conv_slot;
    bool unsettled;
    cudaGraphExec_t step_graph; /* Captured at the first step, when the weights are in place. */
};

qw_status cuda_failure(cudaError_t error, qw_error *err);

/* --- open.cpp --- */

void close_gpu(qw_backend *backend);
extern const qw_backend_ops GPU_OPS;

/* --- buffers.cpp --- */

Columns columns_of(const qw_shape &shape);

/* Returns the size. Without a block, that is all it does. */
size_t lay_out(Gpu &gpu, size_t batch, void *block);

/* What both paths pass to their kernels. `index` counts layers of the mixer's own kind. */
Stream stream_of(const Gpu &gpu, const float *norm);
Attention attention_of(const Gpu &gpu, const qw_attention_weights &w, size_t index, size_t tokens);
DeltaNet delta_net_of(const Gpu &gpu, const qw_delta_weights &w, size_t index, size_t tokens);

/* The norm that follows a layer. */
inline const float *norm_after(const qw_weights &w, size_t layer) {
    return layer + 1 < w.shape.layers ? w.layers[layer + 1].mixer_norm : w.final_norm;
}

/* --- batch.cpp, step.cpp. They only enqueue. --- */

/* Takes buffers.tokens through the layers. Without `needs_output`, only KV and state come of it. */
void enqueue_batch(const Gpu &gpu, size_t tokens, bool needs_output);
/* Fills buffers.logits for up to LOGIT_ROWS of the batch's tokens. */
void enqueue_head(const Gpu &gpu, size_t first, size_t count);

/* From the mailbox's cursor to its shortlist. */
void enqueue_step(const Gpu &gpu);

} // namespace qw
