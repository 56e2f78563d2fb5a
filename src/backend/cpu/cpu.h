/* cpu.h: what the files of the CPU back end share. Each file below calls only those before it.
 *
 * A pass takes a batch of tokens through the layers. Matrix products cover all of its tokens, so
 * they share one read of the weights. Attention and DeltaNet work on one segment at a time. */
#pragma once
#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/seq.h"

enum {
    /* Prefill tokens per pass. More would push the activations out of the caches. */
    QW_CPU_BATCH = 256,
    /* The same with experts. Each sees only a few of the tokens, and needs enough of them to pay
     * for reading its weights. */
    QW_CPU_EXPERT_BATCH = 1024,
    QW_CPU_MAX_DRAFT = 16,
    QW_CPU_DECODE_TOKENS = 32, /* Per pass, on top of the prefill tokens. */
    QW_CPU_HEAD_ROWS = 64,     /* Rows of logits per read of the output head. */
    QW_CPU_INDEX_TOKENS = 24,  /* Per read of the indexer's keys. */
    /* Added to strides, so that rows of a power of two do not share cache sets. */
    QW_PAD_FLOATS = 16,
};

/* [token][stride] */
typedef struct {
    float *data;
    size_t stride;
} qw_rows;

static inline float *qw_row(qw_rows rows, size_t token) {
    return rows.data + token * rows.stride;
}

static inline qw_rows qw_rows_from(qw_rows rows, size_t token) {
    return (qw_rows){qw_row(rows, token), rows.stride};
}

/* The inputs of a matrix product: floats, and the same as int8 for integer weights. */
typedef struct {
    qw_rows floats;
    qw_input_group *groups; /* NULL if no weights need them. */
    size_t group_stride;
} qw_inputs;

static inline qw_inputs qw_inputs_from(qw_inputs inputs, size_t token) {
    if (inputs.floats.data) inputs.floats.data = qw_row(inputs.floats, token);
    if (inputs.groups) inputs.groups += token * inputs.group_stride;
    return inputs;
}

/* Consecutive tokens of one sequence in a pass: a span, part of a long one, or one guess. */
typedef struct {
    qw_cpu_seq *seq;
    const qw_token *tokens;
    size_t count;
    size_t kv_row, position; /* Of the first token. */
    qw_image_span image;     /* As in qw_span, which says what it makes of the fields above. */
    qw_window window;
    const float *previous_output; /* For the MTP layer: the output before the first token. */
    size_t chain_index;           /* How many segments of its sequence precede it in the pass. */
    qw_cpu_seq *snapshot;         /* Gets the state after its last token. May be NULL. */
    /* A draft leaves the sequence's state as it is, and fills qw_draft_records from this row on. */
    bool is_draft;
    size_t first_record;
    float *logits; /* [logit_rows][vocab], for its last tokens. */
    size_t logit_rows;
    size_t first_token; /* Its place in the pass. */
} qw_segment;

typedef struct {
    qw_segment *segments;
    size_t segment_count, tokens;
    uint32_t *segment_of; /* [token] */
} qw_pass;

/* What is needed to commit the drafts of the last `run`. */
typedef struct {
    qw_segment segments[QW_CPU_DECODE_TOKENS];
    size_t count;
    qw_rows projected;    /* [DeltaNet layer][QW_CPU_DECODE_TOKENS]: inputs of the recurrence. */
    qw_rows outputs;      /* [QW_CPU_DECODE_TOKENS]: the model's, as in the MTPO plane. */
    qw_rows ngram_inputs; /* [QW_CPU_DECODE_TOKENS]: those of the n-gram layer's convolution. */
} qw_draft_records;

/* One of the experts that a token is routed to, and its weight in the mixture. */
typedef struct {
    uint32_t token, expert;
    float share;
} qw_route;

typedef struct {
    qw_route *by_token, *by_expert;
    size_t busy;      /* How many experts have a token. */
    size_t *starts;   /* [busy + 1], into by_expert. */
    qw_inputs hidden; /* A row per route of by_expert, only in the forms that some layer needs. */
} qw_routing;

/* The indexer's work on up to QW_CPU_INDEX_TOKENS tokens. */
typedef struct {
    float *queries;  /* [token][head][128] */
    uint32_t *ranks; /* [token][rank_stride]: each block's score, as a number to compare. */
    size_t rank_stride;
    uint32_t *rows; /* [token][qw_shape_indexed_rows] */
    size_t *counts; /* [token]: of those rows. */
} qw_choices;

typedef struct {
    qw_backend base;
    const qw_weights *weights;
    const qw_kernels *kernels;
    qw_pool *pool;
    qw_pages scratch; /* Every pointer below points into it. */

    qw_pass pass;
    qw_rows residual;
    qw_inputs input;        /* Of the next matrix product. */
    qw_rows projected;      /* The outputs of a layer's first products, side by side. */
    qw_rows rotation;       /* RoPE's cosines, then its sines. */
    qw_rows thread_scratch; /* A row per thread. */
    qw_scored *thread_best; /* [thread][QW_CPU_HEAD_ROWS]: the highest logit that each has seen. */
    float *attention_parts;
    qw_routing routing;
    qw_draft_records drafts;

    /* Only for Qwen4. */
    qw_rows streams, shares;   /* The latter: how much of `residual` each stream has yet to get. */
    qw_ngram_rows *ngram_rows; /* [token] */
    qw_choices choices;
} qw_cpu;

/* The model's outputs, as the MTP layer takes them. */
static inline qw_rows qw_cpu_outputs(const qw_cpu *cpu) {
    return cpu->base.shape->stream_rank ? cpu->streams : cpu->residual;
}

/* `rotation` has each pair's cosine, and then each one's sine. */
static inline void qw_rotate(float *head, const float *rotation, size_t pairs) {
    for (size_t j = 0; j < pairs; j++) {
        float a = head[j];
        float b = head[pairs + j];
        head[j] = a * rotation[j] - b * rotation[pairs + j];
        head[pairs + j] = b * rotation[j] + a * rotation[pairs + j];
    }
}

static inline const qw_segment *qw_cpu_segment_of(const qw_cpu *cpu, size_t token) {
    return &cpu->pass.segments[cpu->pass.segment_of[token]];
}

/* Call after writing `count` columns of a token's input, in whole groups. */
static inline void qw_cpu_quantize_input(const qw_cpu *cpu, size_t token, size_t col,
                                         size_t count) {
    qw_inputs row = qw_inputs_from(cpu->input, token);
    if (row.groups)
        cpu->kernels->quantize(row.groups + col / QW_GROUP_COLS, row.floats.data + col,
                               count / QW_GROUP_COLS);
}

/* --- pass.c --- */

void qw_cpu_clear_pass(qw_cpu *cpu);
void qw_cpu_add_segment(qw_cpu *cpu, qw_segment segment); /* Sets first_token, and logs it. */
void qw_cpu_embed_token(const qw_cpu *cpu, size_t token, float *out);
void qw_cpu_normalize_row(const qw_cpu *cpu, float *out, const float *x, const float *norm);
void qw_cpu_normalize(qw_cpu *cpu, const float *norm); /* From the residual to the input. */

/* --- project.c --- */

/* out (+)= matrix * inputs, on the calling thread. */
void qw_cpu_multiply(const qw_kernels *kernels, const qw_matrix *matrix, qw_inputs inputs,
                     size_t tokens, qw_rows out, bool accumulate);
/* projected = the matrices times the input, each starting on a whole tile. */
void qw_cpu_project(qw_cpu *cpu, const qw_matrix *const *matrices, size_t count);
/* residual += matrix * input */
void qw_cpu_project_back(qw_cpu *cpu, const qw_matrix *matrix);

/* Where one row of logits goes. Either pointer may be NULL. */
typedef struct {
    float *logits;  /* [vocab] */
    qw_token *best; /* The token with the highest logit; among equals, the lowest. */
} qw_head_target;

/* Multiplies the output head by the first `count` rows of the input, at most QW_CPU_HEAD_ROWS. */
void qw_cpu_project_head(qw_cpu *cpu, const qw_head_target *targets, size_t count);
size_t qw_cpu_head_scratch(void); /* In floats, like the other sizes below. */

/* --- streams.c --- */

/* Makes the input of a mixer, an FFN or the head: from the residual, or through the gate. */
void qw_cpu_begin_block(qw_cpu *cpu, const float *norm, const qw_stream_gate *gate);
/* The next fold then gives every stream the whole residual. */
void qw_cpu_clear_streams(const qw_cpu *cpu, size_t token);
/* Adds each stream's share of the residual to it, and clears the residual. */
void qw_cpu_fold_residual(const qw_cpu *cpu, size_t token);

/* --- ngram_layer.c --- */

/* Finds the pass's rows of the table, which the disk fetches during the first layers. */
void qw_cpu_prefetch_ngrams(qw_cpu *cpu);
QW_MUST_USE qw_status qw_cpu_add_ngrams(qw_cpu *cpu, qw_error *err);
void qw_cpu_ngram_commit(const qw_cpu *cpu, const qw_segment *draft, size_t count);

/* --- indexer.c --- */

/* Consecutive tokens of one sequence, in one attention layer. */
typedef struct {
    const qw_cpu *cpu;
    const qw_attention_weights *weights;
    qw_cpu_seq *seq;
    size_t index;
    size_t pass_token, kv_row, tokens;
    qw_window window;
    size_t key_col; /* Of the indexer's raw key in `projected`. Its queries follow. */
} qw_indexing;

void qw_cpu_store_index_keys(qw_indexing tokens);
void qw_cpu_choose_rows(qw_indexing tokens); /* Fills cpu->choices. */
size_t qw_cpu_index_scratch(void);

static inline uint32_t *qw_cpu_chosen_rows(const qw_cpu *cpu, size_t token) {
    return cpu->choices.rows + token * qw_shape_indexed_rows(cpu->base.shape);
}

/* --- attention.c and delta_net.c. These take the normalised input and add to the residual.
 * `index` counts layers of their own kind. --- */

void qw_cpu_prepare_rotation(qw_cpu *cpu);
void qw_cpu_attention(qw_cpu *cpu, const qw_attention_weights *weights, size_t index);
/* Only stores the tokens' keys and values. */
void qw_cpu_store_kv(qw_cpu *cpu, const qw_attention_weights *weights, size_t index);
size_t qw_cpu_attention_scratch(const qw_shape *shape);
size_t qw_cpu_attention_parts(const qw_shape *shape);

void qw_cpu_delta_net(qw_cpu *cpu, const qw_delta_weights *weights, size_t index);
/* Advances a sequence's state over the first `count` tokens of its draft. */
void qw_cpu_delta_commit(const qw_cpu *cpu, const qw_delta_weights *weights, size_t index,
                         const qw_segment *draft, size_t count);
size_t qw_cpu_delta_scratch(void);

/* --- experts.c --- */

/* Adds the routed experts to the residual. The router's scores are in `projected`. */
void qw_cpu_experts(qw_cpu *cpu, const qw_expert_weights *weights, size_t router_col);
size_t qw_cpu_expert_scratch(const qw_shape *shape);

/* --- feed_forward.c --- */

/* Normalises the residual, and adds the layer's FFN and experts to it. */
void qw_cpu_feed_forward(qw_cpu *cpu, const qw_layer *layer);

/* --- mtp.c --- */

/* After a pass through all layers: stores the MTP layer's KV and the model's outputs. It
 * overwrites the residual. */
void qw_cpu_update_mtp(qw_cpu *cpu);
void qw_cpu_guess_tokens(qw_cpu *cpu, const qw_guess *guesses, size_t count);

/* --- run.c: operations of backend.h --- */

qw_status qw_cpu_run(qw_backend *backend, const qw_span *spans, size_t count, qw_error *err);
qw_status qw_cpu_commit(qw_backend *backend, qw_seq *seq, size_t count, qw_error *err);
qw_status qw_cpu_guess(qw_backend *backend, const qw_guess *guesses, size_t count, qw_error *err);

/* --- cpu.c --- */
