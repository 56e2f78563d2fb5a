/* backend.h: the interface between the engine and the hardware. One call runs the whole forward
 * pass for a batch of spans, so each back end may fuse as it likes. One thread at a time may use a
 * back end, except as `concurrent_copies` allows.
 *
 * A back end holds any number of sequences. All that a sequence depends on lies in its planes,
 * which have one layout on every back end: after they are loaded, it continues bit for bit. */
#pragma once
#include "base/pool.h"
#include "model/tower.h"
#include "model/weights.h"

enum {
    QW_MAX_TOPK = 768,
    QW_MAX_DRAFT = 32, /* Tokens in one decode span. */
    QW_MAX_PLANES = 8,
};

/* --- Planes --- */

typedef enum {
    QW_PLANE_ROWS,  /* One unit per token, which later tokens leave unchanged. */
    QW_PLANE_STATE, /* A fixed number of units, which every token changes. */
} qw_plane_kind;

/* For the back ends. The first two are always there, so they are also indices of the list. */
typedef enum {
    QW_PLANE_KV,
    QW_PLANE_DELTA,
    QW_PLANE_INDEX,
    QW_PLANE_TOKENS,
    QW_PLANE_NGRAM,
    QW_PLANE_MTP_KV,
    QW_PLANE_MTP_INDEX,
    QW_PLANE_MTP_OUTPUT,
} qw_plane_id;

typedef struct {
    char tag[5]; /* Four characters that name the layout. Checkpoints store them. */
    qw_plane_kind kind;
    size_t unit_bytes; /* May be 0: a model without attention layers has empty rows. */
    size_t units;      /* Of a state plane. May be 0. */
    bool drafts_only;  /* Only `guess` depends on it, so it may be left unloaded. */
    bool compressible; /* Units are binary16 numbers, which a store may round if the user asks. */
    qw_plane_id id;
} qw_plane;

/* Lists a model's planes, and returns how many there are. Those of the multi-token prediction
 * (MTP) layer come last, and only `with_mtp`. INDX, TLOG, NGRM and MTPI are Qwen4's.
 *
 *   KV16 rows   binary16 [attention layer][key, value][KV head][head_dim], keys rotated.
 *   KVQ8 rows   in its place with `quantized_kv`: the same, with the cells of kv_cell.h for heads.
 *   STAT state  a unit per DeltaNet layer: binary32 [value head][key 128][value 128], then the
 *               convolution's last inputs [3, oldest first][channel].
 *   INDX rows   binary16 [attention layer][128]. A block's last row has the block's finished key,
 *               and each other row its token's raw key, so an open block needs no state.
 *   TLOG rows   qw_logged_token of token_log.h: the id that was fed, and its rotary positions.
 *   NGRM state  one unit: binary32 [9, oldest first][stream][hidden], the last inputs of the n-gram
 *               layer's convolution.
 *   MTPK rows   the MTP layer's KV, laid out as one attention layer's. Row t is made from token t
 *               and the model's output before it.
 *   MTP8 rows   in its place with `quantized_kv`.
 *   MTPI rows   that layer's part of INDX.
 *   MTPO state  one unit: binary32 [hidden], the last token's output after the final norm; for
 *               Qwen4 [stream][hidden], before the final gate. */
size_t qw_list_planes(const qw_shape *shape, bool with_mtp, qw_plane planes[QW_MAX_PLANES]);

/* --- Spans --- */

/* A back end's handle for one sequence. Callers only read these fields. */
typedef struct {
    size_t length;   /* Rows in use. */
    size_t capacity; /* Rows in memory. */
} qw_seq;

typedef enum {
    QW_PREFILL, /* Any number of tokens, which `run` appends. */
    /* Generated tokens. `run` appends a span of one. A longer one is a draft, of at most
     * `max_draft` tokens: it leaves the sequence as it was until `commit`. */
    QW_DECODE,
} qw_phase;

typedef enum {
    QW_LOGITS_NONE,
    QW_LOGITS_LAST, /* One row. */
    QW_LOGITS_ALL,  /* A row per token. */
} qw_logits;

/* The best of a row of logits, in no order. Every other logit that could be
 * listed is lower than all of these. */
typedef struct {
    qw_scored best[QW_MAX_TOPK];
    size_t count;
    float normalizer; /* log(sum(exp(logits))) of the whole row; not finite if the row is not. */
} qw_topk;

/* A token attends to the first `opening` rows and the last `recent`, its own among them.
 * With `recent` 0 it attends to all. */
typedef struct {
    size_t opening, recent;
} qw_window;

/* Rows from the opening's end up to this one are hidden from the token in row `index`. */
static inline size_t qw_window_start(qw_window window, size_t index) {
    return window.recent && index >= window.recent ? index + 1 - window.recent : 0;
}

/* Consecutive tokens of one image. An image enters the model as its tokens' embeddings. */
typedef struct {
    const float *embeddings; /* [token][hidden], from the first of these tokens on. */
    size_t first;            /* That token's number in the image, counted by rows. */
    size_t cols;             /* Of the image's grid. */
} qw_image_span;

/* Without its first `count` tokens. A zeroed span stays so. */
static inline qw_image_span qw_image_span_from(qw_image_span image, size_t count, size_t hidden) {
    if (!image.embeddings) return image;
    image.embeddings += count * hidden;
    image.first += count;
    return image;
}

/* How far past the position of its image's start rotary pair `pair` of token number `token` is.
 * The pairs take turns to follow time, which stands still in an image, the row and the column. */
QW_INLINE size_t qw_image_position(size_t token, size_t cols, size_t pair) {
    if (pair >= 32 || pair % 3 == 0) return 0;
    return pair % 3 == 1 ? token / cols : token % cols;
}

/* Tokens that continue a sequence, which must have room for them. */
typedef struct {
    qw_seq *seq;
    qw_phase phase;
    const qw_token *tokens; /* Each below the vocabulary's size. */
    size_t count;           /* At least 1. */
    /* The first token's rotary position; the others follow it. Its row is seq->length, which need
     * not be the same number. */
    size_t position;
    qw_window window;

    qw_logits want;
    float *logits; /* [wanted row][vocab], or NULL. */
    /* [wanted row], or NULL. Only for decode spans, on a back end that `has_topk`. */
    qw_topk *topk;
    size_t topk_ids; /* The lists leave out the ids from this one on, unless it is 0. */

    /* NULL, or for a prefill span on a back end that `chains_spans`: a handle that is in no span of
     * the call. It gets the state after this span, as from `copy_state`. */
    qw_seq *snapshot;

    /* Zero, or for a prefill span on a back end that `takes_images`: all its tokens lie in this
     * image. `tokens` is then not read, and `position` is that of the image's start. The MTP layer
     * gets the same embeddings and positions as the model. */
    qw_image_span image;

    /* How many more of a prompt's tokens follow these in `tokens`. It changes no result: a back end
     * may fetch ahead what they need. */
    size_t upcoming;
} qw_span;

/* Asks the MTP layer for the tokens that follow `token`, which is the next to be fed. The sequence
 * must have room for `count` more rows, and is left as it was. */
typedef struct {
    qw_seq *seq;
    qw_token token;
    size_t position;  /* The rotary position of `token`. */
    size_t first_row; /* The MTP layer attends to its rows from this one on. */
    size_t count;
    qw_token *out; /* [count] */
    float *logits; /* [count][vocab], or NULL. */
} qw_guess;

/* --- The vision tower --- */

/* Turns pixels into embeddings, one image at a time, on the thread that owns the back end. The work
 * comes in stages, so that replies can go on between them. The result depends on the pixels alone.
 */
typedef struct qw_tower qw_tower;
struct qw_tower {
    /* Call it for each stage in order, with the same arguments. Stage 0 drops any unfinished image.
     * The last fills embeddings[token][hidden]; the others may return before their work is done. */
    qw_status (*run)(qw_tower *tower, qw_pixels pixels, size_t stage, float *embeddings,
                     qw_error *err);
    void (*close)(qw_tower *tower); /* Before its back end. */
    const char *name;
    size_t stages;
    size_t bytes; /* Of its weights. An image's activations are held only while it runs. */
};

/* --- Operations --- */

typedef struct qw_backend qw_backend;

/* QW_DEVICE_LOST from any call means that every later one will fail too, and that all sequences
 * are gone. They and the back end must still be closed. */
typedef struct {
    /* An empty sequence with no room. QW_NO_MEMORY changes nothing. */
    qw_status (*open_seq)(qw_backend *backend, qw_seq **out, qw_error *err);
    void (*close_seq)(qw_backend *backend, qw_seq *seq);
    /* Makes room for `length` rows. QW_NO_MEMORY changes nothing. */
    qw_status (*reserve)(qw_backend *backend, qw_seq *seq, size_t length, qw_error *err);
    /* Gives back the room beyond `length` rows, which must not be in use. */
    void (*release)(qw_backend *backend, qw_seq *seq, size_t length);
    /* Drops the rows from `length` on, or takes into use rows that were loaded. The state planes
     * are then stale until they are loaded or copied; a length of 0 resets them instead. */
    void (*set_length)(qw_backend *backend, qw_seq *seq, size_t length);
    /* Copies the state planes, and no rows. A sequence without rows can so hold a snapshot. */
    qw_status (*copy_state)(qw_backend *backend, qw_seq *to, qw_seq *from, qw_error *err);
    /* Copies the first `count` rows of every plane of rows. They must be in use in `from`, and
     * reserved in `to`, whose length stays as it is. Pages that the two share are skipped. */
    qw_status (*copy_rows)(qw_backend *backend, qw_seq *to, qw_seq *from, size_t count,
                           qw_error *err);
    /* These two are NULL on a back end that shares no pages. The first gives `to`, which has no
     * room yet, the whole pages among `from`'s first `count` rows; `copy_rows` must follow. The
     * second counts the rows of `seq` in pages that `other` has too, or with NULL any sequence.
     * Those rows must not be loaded or computed again. */
    qw_status (*share_rows)(qw_backend *backend, qw_seq *to, qw_seq *from, size_t count,
                            qw_error *err);
    size_t (*shared_rows)(qw_backend *backend, qw_seq *seq, qw_seq *other);

    /* Runs spans of different sequences. Together, the decode spans have at most
     * `max_decode_tokens`. After a failure, those sequences must be given a length of 0. */
    qw_status (*run)(qw_backend *backend, const qw_span *spans, size_t count, qw_error *err);
    /* Appends the first `count` tokens of the sequence's draft. The next `run` or `guess` drops
     * every draft that was not committed, and any other change to a sequence drops its own. */
    qw_status (*commit)(qw_backend *backend, qw_seq *seq, size_t count, qw_error *err);
    /* With `has_topk`: the whole row behind topk[row] of this sequence's span, until the next
     * `run` or `guess`. */
    qw_status (*fetch_logits)(qw_backend *backend, qw_seq *seq, size_t row, float *logits,
                              qw_error *err);
    /* With `has_mtp`: at most `max_decode_tokens` guesses, for different sequences. */
    qw_status (*guess)(qw_backend *backend, const qw_guess *guesses, size_t count, qw_error *err);

    /* These copy `count` units of a plane, from unit `first` on. Rows must be in use to be saved,
     * and reserved to be loaded. Drafts are never saved. */
    qw_status (*save)(qw_backend *backend, qw_seq *seq, size_t plane, size_t first, size_t count,
                      void *out, qw_error *err);
    qw_status (*load)(qw_backend *backend, qw_seq *seq, size_t plane, size_t first, size_t count,
                      const void *bytes, qw_error *err);

    /* Loads a tower onto the device, and does not use `weights` afterwards. It is NULL on a back
     * end without a tower of its own; qw_cpu_tower_open then serves. QW_NO_MEMORY changes nothing.
     */
    qw_status (*open_tower)(qw_backend *backend, const qw_tower_weights *weights, qw_tower **out,
                            qw_error *err);

    void (*close)(qw_backend *backend); /* After all its sequences. */
} qw_backend_ops;

/* Callers only read these fields. */
struct qw_backend {
    const qw_backend_ops *ops;
    const char *name;
    const char *device_name; /* NULL on the CPU. */
    const qw_shape *shape;
    qw_plane planes[QW_MAX_PLANES];
    size_t plane_count;

    bool has_mtp;  /* The weights have that layer, and the back end runs it. */
    bool has_topk; /* It picks the best logits on its device. */
    bool takes_images;
    /* A token's bits are the same in prefill and in decode. */
    bool phases_round_alike;
    /* One `run` may hold several prefill spans of a sequence, in order, and any may have a
     * snapshot. That costs far less than a call for each. */
    bool chains_spans;
    /* Other threads may call `save` and `load` while the owning thread uses the back end:
     *   - `save` on rows in use, whatever else is done to their sequence meanwhile;
     *   - `save` on the state planes of a sequence that was last the target of a snapshot or
     *     of `copy_state`;
     *   - `load` on a sequence that was just given a length, and that no other call uses. */
    bool concurrent_copies;

    size_t min_prefill;  /* Shorter prefill spans are much slower per token. */
    size_t best_prefill; /* Longer ones are no faster per token. */
    /* How long all the weights that the host keeps take to reach the device, which even a prefill
     * of `min_prefill` can need. It is 0 if there are none, and until the weights are loaded. */
    double streaming_seconds;
    /* The bytes of those that the CPU multiplies in a second of decode; 0 if it takes no part. */
    double cpu_rate;
    size_t max_draft;         /* At most QW_MAX_DRAFT; 1 if it takes no drafts. */
    size_t max_decode_tokens; /* At least max_draft. */

    qw_weight_arena *arena; /* Where the weights must be loaded; NULL for the host. */
    size_t device_bytes;    /* With an arena: what weights, scratch and sequences may take there. */
    size_t scratch_bytes;   /* Memory besides the weights and the sequences. */
    size_t seq_bytes;       /* What each sequence takes besides its rows. */
    size_t page_rows;       /* `reserve` rounds up to a multiple of this. */
    bool shares_memory;     /* The arena's memory is part of the host's. */
    const char *limit_advice; /* How a user can raise device_bytes, or NULL. */
};

/* --- Opening --- */

/* All borrow their arguments until close. The weights need only be planned, and must be loaded
 * before the first token. */

/* Plain f32 loops on one thread: the oracle for every other back end. */
QW_MUST_USE qw_status qw_reference_open(const qw_weights *weights, qw_backend **out, qw_error *err);
/* Its `open_tower`, which ignores the back end. */
QW_MUST_USE qw_status qw_reference_open_tower(qw_backend *backend, const qw_tower_weights *weights,
                                              qw_tower **out, qw_error *err);

/* `kernels` names an instruction set of cpu/kernels.h, or is NULL for the best one here.
 * A token's bits depend on nothing but its own sequence: not on the number of threads, the phase,
 * the other spans, or how tokens are split over calls. */
QW_MUST_USE qw_status qw_cpu_open(const qw_weights *weights, qw_pool *pool, const char *kernels,
                                  qw_backend **out, qw_error *err);

/* The vision tower on the CPU, whose embeddings any back end can take. Its weights and an image's
 * keys and values have 16 bits. `may_round` allows the same for the inputs of its products, where
 * that is faster. Its bits do not depend on the number of threads. */
QW_MUST_USE qw_status qw_cpu_tower_open(const qw_tower_weights *weights, qw_pool *pool,
                                        const char *kernels, bool may_round, qw_tower **out,
                                        qw_error *err);

extern const bool qw_cuda_is_built;

/* The first NVIDIA GPU. `limit_bytes` caps its memory, unless it is 0. QW_NOT_FOUND means that
 * there is none to use, and any other failure that there is one. Only this back end takes weights
 * with `host_bytes`; the CPU multiplies those with `kernels`, as in qw_cpu_open. Prefill and decode
 * round differently, and decode does so in layers with such weights. Within a phase, a token's bits
 * depend on nothing but its own sequence: not on the limit, or on where an expert is. */
QW_MUST_USE qw_status qw_cuda_open(const qw_weights *weights, qw_pool *pool, const char *kernels,
                                   size_t limit_bytes, qw_backend **out, qw_error *err);

extern const bool qw_mlx_is_built;

typedef enum {
    QW_MLX_GPU,       /* Computes in the float type of most of the weights. */
    QW_MLX_CPU,       /* Computes in f32. */
    QW_MLX_REHEARSAL, /* For tests: the GPU's types, fused kernels and check, on the CPU device. */
} qw_mlx_device;

/* Apple's MLX. Its buffers are sized for `limit_bytes`, unless that is 0. QW_NOT_FOUND means that
 * there is no such device, and QW_UNSUPPORTED that MLX cannot hold the weights exactly. Rounding
 * depends on how tokens are split over calls. */
QW_MUST_USE qw_status qw_mlx_open(const qw_weights *weights, qw_pool *pool, qw_mlx_device device,
                                  size_t limit_bytes, qw_backend **out, qw_error *err);
