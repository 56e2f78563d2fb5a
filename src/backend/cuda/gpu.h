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
    float *outputs; /* With an MTP layer: as in Join. */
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
    float *gates;
    qw_half *keys, *values;
    qw_half *expert_updates;
};

/* Pinned, so that a step's graph reads and writes it directly. */
struct Mailbox {
    TopkPart parts[STEP_TOKENS][TOPK_PARTS];
    Cursor cursor;
    qw_token tokens[STEP_TOKENS];
};

/* They are captured when first needed: by then the weights are in place. */
struct Graphs {
    cudaGraphExec_t steps[STEP_TOKENS * 4]; /* By tokens, and the plan's `windowed` and `apart`. */
    cudaGraphExec_t guess;
};

struct Gpu {
    qw_backend base;
    qw_weight_arena arena;
    char name[288];
    const qw_weights *weights;
    Device device;
    cudaStream_t stream;
    Transfer transfer;
    Columns columns;
    void *block;
    Buffers buffers;
    Mailbox *mailbox;
    /* The host's copy of buffers.pages. A page has the model's rows, then the MTP layer's. */
    qw_half **pages;
    size_t *first_pages; /* Per page: the first of its allocation. */
    qw_window window;
    int slot, unsettled; /* As in Cursor. */
    size_t listed_row;   /* Of the logits: the one that the last top-k list was of. */
    Graphs graphs;
};

inline Gpu &gpu_of(qw_backend *backend) {
    return *reinterpret_cast<Gpu *>(backend);
}

/* --- open.cpp --- */

qw_status cuda_failure(cudaError_t error, qw_error *err);
/* For copies. One only fails once the device is lost, and carrying on could save or restore wrong
 * bytes. */
void must(cudaError_t error);
void close_gpu(qw_backend *backend);

/* --- ops.cpp --- */

extern const qw_backend_ops GPU_OPS;
extern const qw_mtp_ops GPU_MTP;

/* --- passes.cpp: the calls of the seam that compute --- */

/* Before anything but a step touches the state. */
void settle(Gpu &gpu);

qw_status forward(qw_backend *backend, const qw_token *tokens, size_t count, qw_logits want,
                  float *logits, qw_error *err);
qw_status step(qw_backend *backend, qw_token token, qw_topk *out, qw_error *err);
void step_logits(qw_backend *backend, float *logits);
qw_status verify(qw_backend *backend, const qw_token *tokens, size_t count, float *logits,
                 qw_error *err);
qw_status commit(qw_backend *backend, size_t count, qw_error *err);
void topk(qw_backend *backend, size_t index, qw_topk *out);
qw_status guess(qw_backend *backend, qw_token token, size_t first_row, size_t count, qw_token *out,
                float *logits, qw_error *err);

/* --- buffers.cpp --- */

Columns columns_of(const qw_shape &shape);

/* Returns the size. Without a block, that is all it does. */
size_t lay_out(Gpu &gpu, size_t batch, void *block);

/* Where rows of KV lie in a page. */
struct PageRows {
    size_t offset, row_bytes;
};

PageRows model_rows(const Gpu &gpu);
PageRows mtp_rows(const Gpu &gpu); /* Of no bytes without that layer. */
size_t page_bytes(const Gpu &gpu);

/* What both paths pass to their kernels. `index` counts layers of the mixer's own kind. */
Stream stream_of(const Gpu &gpu, const float *norm);
Attention attention_of(const Gpu &gpu, const qw_attention_weights &w, size_t index, size_t tokens);
DeltaNet delta_net_of(const Gpu &gpu, const qw_delta_weights &w, size_t index, size_t tokens);
Attention mtp_attention_of(const Gpu &gpu, size_t tokens);
/* For the MTP layer after a pass, or as a guess begins. */
Join join_of(const Gpu &gpu, const qw_token *tokens, size_t count, bool guesses);

/* The norm that follows a layer. */
inline const float *norm_after(const qw_weights &w, size_t layer) {
    return layer + 1 < w.shape.layers ? w.layers[layer + 1].mixer_norm : w.final_norm;
}

/* --- batch.cpp, step.cpp. They only enqueue. --- */

/* Takes buffers.tokens through the layers. Without `needs_output`, only KV and state come of it. */
void enqueue_batch(const Gpu &gpu, size_t tokens, const AttentionPlan &plan, bool needs_output);
/* Fills buffers.logits for up to LOGIT_ROWS of the batch's tokens. */
void enqueue_head(const Gpu &gpu, size_t first, size_t count);
/* Gives the MTP layer the batch's rows, which uses up the batch's output. */
void enqueue_mtp_rows(const Gpu &gpu, size_t tokens);

/* Both go from the mailbox's cursor and tokens to its topks. */
void enqueue_step(const Gpu &gpu, size_t tokens, const AttentionPlan &plan);
void enqueue_guess(const Gpu &gpu, const AttentionPlan &plan);

} // namespace qw
