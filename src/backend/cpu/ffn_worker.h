/* ffn_worker.h: a thread that computes experts or dense FFNs in host memory for a GPU, in the
 * middle of its pass. The two meet in memory that both can reach, so the GPU's driver takes no
 * part.
 */
#pragma once
#include "backend/cpu/kernels.h"
#include "model/weights.h"

enum {
    QW_FFN_TOKENS = 16,
    QW_FFN_ROUTES = QW_FFN_TOKENS * QW_MAX_ACTIVE_EXPERTS,
};

/* A dense FFN counts as expert 0, and takes every token in order. */
typedef struct {
    uint16_t expert, token;
} qw_ffn_route;

/* The GPU writes a request and its inputs, and then raises `asked`. The worker writes the outputs,
 * and then sets `answered` to the same. */
typedef struct {
    uint32_t answered;
    char gap[124]; /* Each side polls a cache line that only the other writes. */
    uint32_t asked;
    uint32_t layer, tokens, count;
    qw_ffn_route routes[QW_FFN_ROUTES]; /* Sorted by expert. */
} qw_ffn_request;

typedef struct {
    qw_ffn_request *request;
    float *inputs;  /* [token][hidden] */
    float *outputs; /* [route][hidden] */
} qw_ffn_mailbox;

typedef struct qw_ffn_worker qw_ffn_worker;

/* Borrows all it is given. It uses `pool` only while it answers. Experts need integer weights. */
QW_MUST_USE qw_status qw_ffn_worker_open(const qw_weights *weights, const qw_kernels *kernels,
                                         qw_pool *pool, qw_ffn_mailbox mailbox, qw_ffn_worker **out,
                                         qw_error *err);
void qw_ffn_worker_close(qw_ffn_worker *worker); /* Accepts NULL. */

/* While it is awake, it spins for requests. */
void qw_ffn_worker_set_awake(qw_ffn_worker *worker, bool awake);

/* The bytes of weights that it gets through in a second, for one token. Call it while the worker
 * sleeps, with the weights' `host_bytes` of memory; the weights need not be there yet. */
double qw_ffn_worker_measure(qw_ffn_worker *worker, const uint8_t *memory);
