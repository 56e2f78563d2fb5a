/* backend.h: the seam between the engine and the hardware. It is the whole forward pass of one
 * sequence, so each back end may fuse as it likes. One thread at a time may use a back end.
 *
 * Exported bytes have one layout on every back end:
 *   a KV row      binary16 [attention layer][key, value][KV head][head_dim], keys rotated;
 *   a state layer binary32 [value head][key 128][value 128], then the convolution's last inputs
 *                 [3, oldest first][channel].
 * They are all that a sequence depends on: after importing them, it continues bit for bit. */
#pragma once
#include "base/pool.h"
#include "model/weights.h"

typedef enum {
    QW_LOGITS_NONE,
    QW_LOGITS_LAST, /* [vocab] */
    QW_LOGITS_ALL,  /* [token][vocab] */
} qw_logits;

enum { QW_MAX_TOPK = 768, QW_MAX_DRAFT = 32 };

/* The best of a row of logits, in no order. Every other logit is lower than all of these. */
typedef struct {
    qw_scored best[QW_MAX_TOPK];
    size_t count;
    float normalizer; /* log(sum(exp(logits))) of the whole row; not finite if the row is not. */
} qw_topk;

/* A token attends to the first `opening` positions and the last `recent`, its own among them.
 * With `recent` 0 it attends to all. */
typedef struct {
    size_t opening, recent;
} qw_window;

/* Positions from the opening's end up to this one are hidden from the token at `position`. */
static inline size_t qw_window_start(qw_window window, size_t position) {
    return window.recent && position >= window.recent ? position + 1 - window.recent : 0;
}

typedef struct qw_backend qw_backend;

/* The model's multi-token prediction layer. Every token that is fed gives it a row of KV, laid out
 * as one attention layer's, from that token and the model's output before it. Only guesses depend
 * on any of this. */
typedef struct {
    /* Guesses `count` tokens after `token`, which is the next to be fed, from the rows that start
     * at `first_row`. There must be room for as many. `logits` is NULL, or [count][vocab]. */
    qw_status (*guess)(qw_backend *backend, qw_token token, size_t first_row, size_t count,
                       qw_token *out, float *logits, qw_error *err);
    void (*export_rows)(qw_backend *backend, size_t first, size_t count, void *rows);
    void (*import_rows)(qw_backend *backend, size_t first, size_t count, const void *rows);
    /* [hidden], after the final norm, of the last token. It goes stale and is reset with the state.
     */
    void (*export_output)(qw_backend *backend, float *output);
    void (*import_output)(qw_backend *backend, const float *output);
} qw_mtp_ops;

typedef struct {
    /* Makes room for a sequence of `length` tokens. The calls that add rows need it first. */
    qw_status (*reserve)(qw_backend *backend, size_t length, qw_error *err);
    /* Appends tokens, which must be below the vocabulary's size. */
    qw_status (*forward)(qw_backend *backend, const qw_token *tokens, size_t count, qw_logits want,
                         float *logits, qw_error *err);
    /* Optional: appends a generated token, and keeps the row of logits where it was computed. It
     * may round differently from forward. step_logits fetches the row of the last top-k list, until
     * the next token is fed or guessed. */
    qw_status (*step)(qw_backend *backend, qw_token token, qw_topk *out, qw_error *err);
    void (*step_logits)(qw_backend *backend, float *logits);
    /* Optional, for drafts: computes logits [token][vocab] for 1 to most_verified tokens, and
     * leaves the sequence and its exports as they were. commit then appends the first `count` of
     * them. Any other call that changes the sequence or its room drops the draft. */
    qw_status (*verify)(qw_backend *backend, const qw_token *tokens, size_t count, float *logits,
                        qw_error *err);
    qw_status (*commit)(qw_backend *backend, size_t count, qw_error *err);
    /* Optional: the top-k list after the draft's token `index`. verify then takes NULL for logits.
     */
    void (*topk)(qw_backend *backend, size_t index, qw_topk *out);
    /* Optional: applies to the tokens that are fed from now on. */
    void (*set_window)(qw_backend *backend, qw_window window);

    void (*export_kv)(qw_backend *backend, size_t first, size_t count, void *rows);
    /* Appends rows. The state is then stale until it is imported. */
    void (*import_kv)(qw_backend *backend, size_t count, const void *rows);
    /* Drops the rows from `length` on. The state is then stale until it is imported or reset. */
    void (*cut)(qw_backend *backend, size_t length);
    /* Gives back the memory of rows beyond `length`, which must not be in use. */
    void (*release)(qw_backend *backend, size_t length);

    /* `layer` counts DeltaNet layers only. */
    void (*export_state)(qw_backend *backend, size_t layer, void *state);
    void (*import_state)(qw_backend *backend, size_t layer, const void *state);
    void (*reset_state)(qw_backend *backend);

    void (*close)(qw_backend *backend);
} qw_backend_ops;

/* Callers only read these fields. */
struct qw_backend {
    const qw_backend_ops *ops;
    const qw_mtp_ops *mtp; /* NULL unless the weights have that layer and the back end runs it. */
    const char *name;
    const char *device_name; /* NULL on the CPU. */
    const qw_shape *shape;
    qw_weight_arena *arena; /* Where the weights must be loaded; NULL for the host. */
    size_t device_bytes;    /* With an arena: what weights, KV and fixed_bytes may take there. */
    size_t length;          /* Rows of KV in use. */
    size_t capacity;        /* Rows of KV in memory. */
    size_t fixed_bytes;     /* Memory besides weights and KV: the state and scratch. */
    size_t least_batch;     /* Smaller calls of forward are much slower per token. */
    size_t best_batch;      /* Larger calls of forward are no faster per token. */
    size_t most_verified;   /* At most QW_MAX_DRAFT; 0 without verify. */

    bool shares_memory;       /* The arena's memory is part of the host's. */
    const char *limit_advice; /* How a user can raise device_bytes, or NULL. */
};

/* All borrow their arguments until close. The weights need only be planned, and must be loaded
 * before the first token. */

/* Plain f32 loops on one thread: the oracle for every other back end. */
QW_MUST_USE qw_status qw_reference_open(const qw_weights *weights, qw_backend **out, qw_error *err);

/* `kernels` names an instruction set of cpu/kernels.h, or is NULL for the best one here.
 * Results depend on neither the number of threads nor how tokens are split over calls, of forward
 * or of verify. */
QW_MUST_USE qw_status qw_cpu_open(const qw_weights *weights, qw_pool *pool, const char *kernels,
                                  qw_backend **out, qw_error *err);

extern const bool qw_cuda_is_built;

/* The first NVIDIA GPU. `limit_bytes` caps its memory, unless it is 0. QW_NOT_FOUND means that
 * there is none to use, and any other failure that there is one. The results of forward do not
 * depend on how tokens are split over calls, and those of verify equal those of step. */
QW_MUST_USE qw_status qw_cuda_open(const qw_weights *weights, qw_pool *pool, size_t limit_bytes,
                                   qw_backend **out, qw_error *err);

extern const bool qw_mlx_is_built;

typedef enum {
    QW_MLX_GPU,       /* Computes in the float type of most of the weights. */
    QW_MLX_CPU,       /* Computes in f32. */
    QW_MLX_REHEARSAL, /* For tests: the GPU's types, fused kernels and check, on the CPU device. */
} qw_mlx_device;

/* Apple's MLX. Its buffers are sized for `limit_bytes`, unless that is 0. QW_NOT_FOUND means that
 * there is no such device, and QW_UNSUPPORTED that MLX cannot hold the weights exactly. Rounding
 * depends on how tokens are split over calls. A failed pass leaves the sequence empty. */
QW_MUST_USE qw_status qw_mlx_open(const qw_weights *weights, qw_pool *pool, qw_mlx_device device,
                                  size_t limit_bytes, qw_backend **out, qw_error *err);
