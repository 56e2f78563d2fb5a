/* gpu.h: what the host files of the CUDA back end share. */
#pragma once
#include "backend/cuda/expert_cache.h"
#include "backend/cuda/ngram_feed.h"
#include "backend/cuda/offload.h"
#include "backend/cuda/stream_kernels.h"
#include "backend/cuda/transfer.h"

extern "C" {
#include "backend/backend.h"
#include "backend/page_owners.h"
}

/* Returns a failed call of the CUDA runtime to the caller, who has a qw_error called err. */
#define CUDA_TRY(call)                                                                             \
    do {                                                                                           \
        if (cudaError_t cuda_error = (call)) return qw::cuda_failure(cuda_error, err);             \
    } while (0)

namespace qw {

constexpr size_t LOGIT_ROWS = 32;    /* Per pass over the head, when every token is scored. */
constexpr size_t PREFILL_SPANS = 16; /* The most in a prefill pass. */
constexpr size_t PREFILL_CURSORS = 3 * PREFILL_SPANS; /* Of all its views. */

constexpr size_t ALLOCATION_BYTES = 2 * QW_MIB; /* The driver rounds up to this. */
/* Of the GPU's free memory, the expert cache leaves this much to the driver and other programs. */
constexpr size_t CACHE_HEADROOM_BYTES = 256 * QW_MIB;

/* Where a layer's first products put their results, side by side in a row. */
struct Columns {
    int key, value;   /* After the queries. */
    int z, a, b;      /* After the convolved channels. */
    int projected;    /* The wider of those two rows. */
    int gate, scores; /* The shared expert's gate, after the router's scores; their row. */
    int logits;
};

/* A sequence's own memory, in floats. The DeltaNet layers' states come first. */
struct SequenceLayout {
    size_t history, outputs; /* The rings; `outputs` is only there with an MTP layer. */
    size_t ngram_inputs;     /* The n-gram layer's ring. */
    size_t pending;          /* All before this makes a snapshot. */
    size_t page_table, end;
};

/* Qwen4's part of the scratch. */
struct StreamBuffers {
    float *values, *shares;              /* As in Streams. */
    float *other_shares, *gate_parts[2]; /* As in Gate. */
    qw_half *wide_input;
    float *products; /* Those of a gate, the n-gram layer or the indexer. */
    int stride;      /* Of the n-gram layer's rows, and room for any of the others. */
    qw_half *index_queries;
    unsigned *ranks; /* In `products`, after the indexer's. */
    size_t rank_count;
    int *chosen;
};

/* What the host works out for each token of a Qwen4 pass. Kernels read it where it is. */
struct Feed {
    Placement *placements;
    NgramFeed ngrams;
};

/* Scratch, all in one allocation. A decode pass uses the start of each buffer. */
struct Buffers {
    uint64_t *rope_freq;
    Cursors *cursors;
    Cursor *prefill_cursors;
    qw_token *tokens;
    float *residual, *squares;
    float *zeros; /* See normalized_stream. */
    float *decode_logits, *prefill_logits;
    qw_half *input, *update;
    qw_half *mixed; /* The input of a layer's last product. */
    float *scores;
    Routing routing;
    qw_half *expert_hidden;
    StreamBuffers streams;

    /* These overlap: attention's, DeltaNet's, the experts' and the last are never used together. */
    void *projected;
    qw_half *queries;
    float *parts;
    size_t part_rows;
    float *gates;
    qw_half *keys, *values;
    qw_half *expert_updates;
    float *embeddings; /* An image's, for the MTP layer. */
};

/* Pinned host memory, which a decode graph reads and writes directly. */
struct Mailbox {
    TopkPart parts[DECODE_TOKENS][TOPK_PARTS];
    Cursors cursors;
    qw_token tokens[DECODE_TOKENS];
};

/* All that the launches of a decode pass depend on. */
struct DecodeShape {
    int tokens;
    AttentionPlan attention;
    bool guesses; /* It runs the MTP layer and not the model. */
};

struct Graph {
    DecodeShape shape;
    cudaGraphExec_t exec;
    uint64_t last_use;
};

/* Graphs are captured when first needed, and the least recently used gives way. */
struct Graphs {
    Graph cached[64];
    uint64_t uses;
};

/* Pages of KV that no sequence holds. A few are kept, since freeing one stalls the device. */
struct SparePages {
    qw_half *pages[16];
    size_t count;
};

struct Sequence {
    qw_seq base;
    float *memory;   /* On the device; see SequenceLayout. */
    qw_half **pages; /* The host's copy of the table. A page has each plane's rows in turn. */
    qw_page_owners owners;
    qw_token_log log;
    int slot, unsettled; /* As in Cursor. */
    int logits_row;      /* Of its first wanted logits in the last decode pass. */
};

struct Gpu {
    qw_backend base;
    qw_weight_arena arena;
    char name[288];
    const qw_weights *weights;
    Device device;
    cudaStream_t stream;
    Transfer transfer;
    /* For n-grams and the CPU's products; or NULL. Other threads use the caller's, for copies. */
    qw_pool *pool;
    Columns columns;
    SequenceLayout layout;
    void *block;
    Buffers buffers;
    Mailbox *mailbox;
    Feed feed;
    float *host_logits; /* Pinned: one row on its way to the caller. */
    SparePages spare;
    size_t allocated_bytes; /* By `allocate`. */
    ExpertCache experts;
    Offload offload;
    Graphs graphs;
};

inline Gpu &gpu_of(qw_backend *backend) {
    return *reinterpret_cast<Gpu *>(backend);
}

inline Sequence &sequence_of(qw_seq *seq) {
    return *reinterpret_cast<Sequence *>(seq);
}

/* Only a failed allocation leaves the device usable. */
inline qw_status cuda_failure(cudaError_t error, qw_error *err) {
    cudaGetLastError();
    if (error == cudaErrorMemoryAllocation)
        return QW_FAIL(err, QW_NO_MEMORY, "the GPU is out of memory");
    return QW_FAIL(err, QW_DEVICE_LOST, "the GPU failed: %s", cudaGetErrorString(error));
}

template <class T> cudaError_t pin_zeros(T **out, size_t count) {
    cudaError_t error = cudaMallocHost(reinterpret_cast<void **>(out), count * sizeof(T));
    if (!error) memset(*out, 0, count * sizeof(T));
    return error;
}

/* --- buffers.cpp: sizes, and the views of memory that kernels take --- */

/* Hands out parts of a block; without a block, it only adds up their sizes. */
struct Carver {
    char *block;
    size_t used;

    template <class T> void carve(T *&part, size_t count) {
        part = block ? reinterpret_cast<T *>(block + used) : nullptr;
        used += qw_round_up(count * sizeof(T), 256);
    }
};

Columns columns_of(const qw_shape &shape);
SequenceLayout sequence_layout_of(const qw_weights &weights);

/* Lays out the scratch for prefill passes of `tokens`, and returns its size. `block` may be NULL.
 */
size_t lay_out(Gpu &gpu, size_t tokens, void *block);

/* Where the rows of a plane lie in a page. */
struct PageRows {
    size_t offset, row_bytes;

    char *in(qw_half *page) const {
        return reinterpret_cast<char *>(page) + offset;
    }
};

constexpr qw_plane_id PAGED_PLANES[] = {QW_PLANE_KV, QW_PLANE_INDEX, QW_PLANE_MTP_KV,
                                        QW_PLANE_MTP_INDEX};

PageRows page_rows(const Gpu &gpu, qw_plane_id plane); /* Of no bytes if the model lacks it. */
size_t page_bytes(const Gpu &gpu);

/* These describe a whole decode pass. `index` counts layers of the mixer's own kind. */
Stream stream_of(const Gpu &gpu, const float *norm);
/* For a product whose input is normalised already: its sums of squares make a factor of 1. */
Stream normalized_stream(const Gpu &gpu, const qw_half *input);
Attention attention_of(const Gpu &gpu, const qw_attention_weights &w, size_t index, int tokens);
DeltaNet delta_net_of(const Gpu &gpu, const qw_delta_weights &w, size_t index, int tokens);
Attention mtp_attention_of(const Gpu &gpu, int tokens);
/* For the MTP layer after a pass, or as a guess begins. */
Join join_of(const Gpu &gpu, const qw_token *tokens, int count, bool guesses);

/* The MTP layer comes after the last. */
inline size_t index_of(const qw_weights &w, const qw_layer &layer) {
    return &layer == &w.mtp.layer ? w.shape.layers : size_t(&layer - w.layers);
}

/* The norm that follows a layer. */
inline const float *norm_after(const qw_weights &w, size_t layer) {
    return layer + 1 < w.shape.layers ? w.layers[layer + 1].mixer_norm : w.final_norm;
}

/* The gate behind that norm. */
inline const qw_stream_gate &gate_after(const qw_weights &w, size_t layer) {
    return layer + 1 < w.shape.layers ? w.layers[layer + 1].mixer_gate : w.final_gate;
}

/* --- allocation.cpp --- */

/* Spare pages and cached experts give way to it. `what` is for the error. */
qw_status allocate(Gpu &gpu, void **out, size_t bytes, const char *what, qw_error *err);
void deallocate(Gpu &gpu, void *memory, size_t bytes); /* Accepts NULL. */
qw_status take_page(Gpu &gpu, qw_half **out, qw_error *err);
void give_back_page(Gpu &gpu, qw_half *page);
void free_spare_pages(Gpu &gpu);

/* --- sequence.cpp --- */

qw_status open_seq(qw_backend *backend, qw_seq **out, qw_error *err);
void close_seq(qw_backend *backend, qw_seq *seq);
qw_status reserve(qw_backend *backend, qw_seq *seq, size_t length, qw_error *err);
void release(qw_backend *backend, qw_seq *seq, size_t length);
void set_length(qw_backend *backend, qw_seq *seq, size_t length);
qw_status copy_state(qw_backend *backend, qw_seq *to, qw_seq *from, qw_error *err);
qw_status copy_rows(qw_backend *backend, qw_seq *to, qw_seq *from, size_t count, qw_error *err);
qw_status share_rows(qw_backend *backend, qw_seq *to, qw_seq *from, size_t count, qw_error *err);
size_t shared_rows(qw_backend *backend, qw_seq *seq, qw_seq *other);
qw_status commit(qw_backend *backend, qw_seq *seq, size_t count, qw_error *err);

/* Enqueues the pending updates of the state. Only decode can start without this. */
void settle(Gpu &gpu, Sequence &seq);

/* Both return the cursor for the sequence's next tokens. A prefill appends them at once. A decode
 * pass, where they start at `first_token`, leaves that to `commit`. */
Cursor begin_prefill(Gpu &gpu, Sequence &seq, int tokens);
Cursor begin_decode(const Gpu &gpu, const qw_span &span, int first_token);
/* The cursor alone. */
Cursor next_cursor(const Gpu &gpu, const Sequence &seq, int first_token, int tokens);

/* Readies `to` for a copy of `from`'s state as of now, and returns its memory. */
float *begin_snapshot(Sequence &to, const Sequence &from);

/* --- planes.cpp --- */

qw_status save(qw_backend *backend, qw_seq *seq, size_t plane, size_t first, size_t count,
               void *out, qw_error *err);
qw_status load(qw_backend *backend, qw_seq *seq, size_t plane, size_t first, size_t count,
               const void *bytes, qw_error *err);

/* --- prefill_views.cpp, prefill.cpp and decode.cpp only enqueue work --- */

/* The spans lie one after another in buffers.tokens. Each cursor has a first_token of 0. */
struct PrefillPass {
    Cursor spans[PREFILL_SPANS];
    float *snapshots[PREFILL_SPANS];     /* The memory that gets the state after a span, or NULL. */
    qw_image_span images[PREFILL_SPANS]; /* The tokens of a span in an image are zeros. */
    size_t count;
    int tokens;
    /* Set by upload_views: */
    const Cursor *on_device;
    Placement *placements;
};

/* Calls visit(the host's cursor, the device's, the span's first token). */
template <class Visit> void for_spans(const PrefillPass &pass, Visit visit) {
    for (size_t i = 0, first = 0; i < pass.count; first += size_t(pass.spans[i++].tokens))
        visit(pass.spans[i], pass.on_device + i, first);
}

struct PrefillViews {
    PrefillPass spans;
    PrefillPass joined; /* For attention: the spans, with those that follow on made one. */
    PrefillPass ends;   /* The last token of each span whose output is wanted. */
    size_t end_rows[PREFILL_SPANS]; /* Their places in the pass. */
    bool needs_every_output;
};

/* scores_end[span] says whether its last token's output is wanted. NULL asks for every token's. */
PrefillViews upload_views(const Gpu &gpu, const PrefillPass &pass, const bool *scores_end);

/* The part of a layer's attention that is span number `index`'s, which starts at token `first`. */
inline Attention attention_of_span(const Gpu &gpu, Attention a, const PrefillPass &pass,
                                   size_t index, size_t first) {
    const qw_shape &s = gpu.weights->shape;
    a.by_span = a.by_token = pass.on_device + index;
    a.tokens = pass.spans[index].tokens;
    a.projected = static_cast<const qw_half *>(a.projected) + first * size_t(a.stride);
    a.out += first * s.heads * s.head_dim;
    a.image_first = int(pass.images[index].first);
    a.image_cols = int(pass.images[index].cols);
    return a;
}

/* Takes the tokens through the layers. That leaves a row of output for each token, or else for each
 * of the `ends`. */
void enqueue_prefill(const Gpu &gpu, const PrefillViews &views);
/* Fills buffers.prefill_logits for up to LOGIT_ROWS of those rows. */
void enqueue_head(const Gpu &gpu, size_t first, size_t count);
/* Gives the MTP layer its rows, which uses up the pass's output. */
void enqueue_mtp_rows(const Gpu &gpu, const PrefillViews &views);

/* Goes from the mailbox's cursors and tokens to its top-k parts. */
void enqueue_decode(const Gpu &gpu, const DecodeShape &shape);

/* --- graphs.cpp --- */

cudaError_t launch_decode(Gpu &gpu, const DecodeShape &shape);
void free_graphs(Gpu &gpu);

/* --- tower.cpp --- */

qw_status open_tower(qw_backend *backend, const qw_tower_weights *weights, qw_tower **out,
                     qw_error *err);

/* --- run.cpp --- */

qw_status run(qw_backend *backend, const qw_span *spans, size_t count, qw_error *err);
qw_status fetch_logits(qw_backend *backend, qw_seq *seq, size_t row, float *logits, qw_error *err);
qw_status guess(qw_backend *backend, const qw_guess *guesses, size_t count, qw_error *err);

} // namespace qw
