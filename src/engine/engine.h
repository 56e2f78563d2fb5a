/* engine.h: runs requests on the thread that owns the back end, and resumes each from the deepest
 * point that memory or the store holds. It is the engine's only public header.
 * All calls are thread-safe. */
#pragma once
#include "backend/backend.h"
#include "store/store.h"

enum {
    QW_MAX_WAITING = 64,   /* Requests beyond those that can run at once. */
    QW_MAX_SEQUENCES = 64, /* The most that can run at once. */
    QW_MAX_AHEAD = 8,      /* Requests with `ahead` set. */
    QW_MAX_JOBS = QW_MAX_WAITING + QW_MAX_SEQUENCES + QW_MAX_AHEAD,
    QW_MIN_GAIN = 512, /* The usual qw_save_policy.min_gain. */
    QW_ID_SIZE = 48,
    QW_MAX_TOP_LOGPROBS = 20,
    QW_MAX_BANS = 8,
    QW_DIVERGENCE_TOKENS = 24,
};

static inline size_t qw_path_end(const qw_path *path) {
    return path->count ? path->items[path->count - 1].end_token : 0;
}

/* --- Sampling --- */

/* Applied in this order. The penalties count the tokens of the reply, and not the prompt's. */
typedef struct {
    float repetition_penalty; /* 1: off. */
    float presence_penalty, frequency_penalty;
    float temperature; /* 0: greedy. */
    size_t top_k;      /* 0: off. */
    float top_p, min_p;
    uint64_t seed;
} qw_sampling;

/* Log-probabilities are the model's own, before any setting is applied. */
typedef struct {
    qw_scored chosen;
    qw_scored top[QW_MAX_TOP_LOGPROBS];
    size_t top_count;
} qw_sample;

/* A set of tokens, which is never empty. */
typedef struct {
    bool (*allows)(void *context, qw_token token);
    const uint64_t *(*fill)(void *context); /* The whole set, as a bit per token. It is slower. */
    void *context;
    bool is_broad; /* The set is so large that testing the best tokens one by one beats `fill`. */
} qw_mask;

/* What the next token must be, or must not be. The mask and the bans apply before every setting,
 * and not to a forced token. */
typedef struct {
    qw_token forced;     /* Or QW_NO_TOKEN. */
    const qw_mask *mask; /* Or NULL. */
    qw_token bans[QW_MAX_BANS];
    size_t ban_count;
} qw_steering;

/* --- Outcomes --- */

/* Where a request resumed. */
typedef enum {
    QW_FROM_NOTHING,
    QW_FROM_TIP,  /* The end of a sequence in memory. */
    QW_FROM_UNDO, /* An earlier snapshot of one. */
    QW_FROM_DISK, /* A checkpoint, which may still be on its way to the disk. */
} qw_origin;

/* How far any sequence or checkpoint agrees with a prompt. */
typedef struct {
    size_t token; /* In the prompt. */
    bool broke;   /* The known text continues differently there, with these tokens: */
    qw_token known[QW_DIVERGENCE_TOKENS];
    size_t known_count;
} qw_divergence;

typedef enum { QW_BY_LOOKUP, QW_BY_MTP, QW_DRAFT_SOURCES } qw_draft_source;

typedef struct {
    qw_status status; /* QW_CANCELLED after a cancel, QW_UNAVAILABLE if the engine stopped. */
    qw_error error;
    bool started;
    qw_origin origin;
    qw_save_kind save_kind; /* Of the checkpoint, for QW_FROM_DISK. */
    size_t prompt_tokens, cached_tokens, computed_tokens, generated_tokens;
    size_t decode_steps; /* Tokens after the first, which the prefill gives. */
    size_t drafted_tokens[QW_DRAFT_SOURCES], accepted_tokens[QW_DRAFT_SOURCES];
    size_t restored_bytes, preemptions;
    double queue_seconds, restore_seconds, prefill_seconds, first_token_seconds;
    size_t encoded_images;
    double encode_seconds;
    double decode_seconds; /* From the first token to the last, except while it was pre-empted. */
    qw_divergence divergence;
    /* The ids that were run, prompt and reply. The prompt's part may be another tokenization of
     * its bytes. Valid only during on_end. */
    const qw_tokens *sequence;
} qw_outcome;

/* These two give tokens per second. */
static inline double qw_prefill_rate(const qw_outcome *o) {
    return o->prefill_seconds > 0 ? (double)o->computed_tokens / o->prefill_seconds : 0;
}

static inline double qw_decode_rate(const qw_outcome *o) {
    return o->decode_seconds > 0 ? (double)o->decode_steps / o->decode_seconds : 0;
}

static inline size_t qw_of_all_sources(const size_t tokens[QW_DRAFT_SOURCES]) {
    return tokens[QW_BY_LOOKUP] + tokens[QW_BY_MTP];
}

/* --- Requests --- */

/* A place in the prompt where a later prompt is likely to resume. */
typedef struct {
    size_t token;
    qw_save_kind kind;
} qw_mark;

/* An image's tokens spell its id over and over, so prompts with different images part within this
 * many tokens of its start. */
enum { QW_IMAGE_ID_TOKENS = sizeof(qw_digest) / sizeof(uint16_t) };

/* Token number `index` of the image. Checkpoints store these. */
static inline qw_token qw_image_token(qw_digest id, size_t index) {
    index %= QW_IMAGE_ID_TOKENS;
    return QW_NO_TOKEN - 1 - (uint16_t)(id.words[index / 4] >> (index % 4 * 16));
}

typedef struct {
    size_t token; /* Its first one in the prompt. It has one for each cell of its grid. */
    qw_grid grid;
    qw_digest id; /* Covers all that its embeddings depend on. */
    /* For qw_vision_hooks.load_pixels; borrowed until on_end. If its data is NULL, the request is
     * cancelled where it would have to encode the image. */
    qw_str source;
} qw_prompt_image;

/* What the caller makes of the reply so far. */
typedef struct {
    bool stop;
    bool may_match;         /* The next prompt could hold the reply as it was generated. */
    bool expects_follow_up; /* It calls a tool, whose result should come soon. */
} qw_verdict;

/* The engine copies the arrays. */
typedef struct {
    char id[QW_ID_SIZE];
    qw_epoch epoch;         /* The store's, when the request arrived. 0 stands for the present. */
    const qw_token *prompt; /* At least one token. */
    size_t prompt_count;
    bool exact; /* Resume only from these very ids, and from no other spelling of their bytes. */
    const qw_mark *marks;
    size_t mark_count;
    const qw_prompt_image *images; /* In the order of the prompt. */
    size_t image_count;

    qw_sampling sampling;
    bool logprobs;
    size_t top_logprobs;
    size_t max_tokens; /* Clamped to the room in the context. With 0 the prompt is only read. */
    /* Work ahead: a prompt that no client has sent yet. It runs only while nothing else would, and
     * is cancelled when a request that starts with it arrives. */
    bool ahead;
    /* For autocomplete. Nothing of it is ever saved. It keeps a snapshot in memory at each mark of
     * any kind, and has sequences of its own beyond `max_sequences`, so it waits for no reply. */
    bool transient;

    /* Called on the engine's thread, so they must be quick and must not call the engine.
     * on_end comes exactly once, and nothing comes after it. */
    void (*on_score)(void *context, const qw_sample *sample); /* Or NULL; prompt token 1 onward. */
    qw_steering (*steer)(void *context);                      /* Before each token of the reply. */
    qw_verdict (*on_token)(void *context, const qw_sample *sample, bool last);
    void (*on_end)(void *context, const qw_outcome *outcome);
    void *context;
} qw_request;

/* --- Memory. A budget is plain values, so any thread may use one. --- */

/* With a store, a sequence needs an undo snapshot, and one more while it is saved. */
enum { QW_BUDGETED_SNAPSHOTS = 2 };

typedef struct {
    size_t limit_bytes;
    size_t fixed_bytes; /* The weights, and all that one sequence needs besides its rows. */
    size_t token_bytes;
    size_t context;       /* The longest sequence that is served. */
    bool memory_bound;    /* Memory set `context`, not the model or the user. */
    size_t max_sequences; /* That run at once and stay in memory, if they fit. 0 counts as 1. */
    /* See qw_machine_memory_now. NULL if KV is not in the host's memory. */
    const char *system_root;
} qw_budget;

/* The bytes of a token's rows or of a snapshot, over all planes of that kind. */
size_t qw_plane_bytes(const qw_backend *backend, qw_plane_kind kind);

/* Tokens between checkpoints: as many as take the bytes of one snapshot, and at least 2,048. */
size_t qw_default_interval(const qw_shape *shape);

/* The write queue holds a full checkpoint and one more snapshot. */
size_t qw_queue_bytes(const qw_shape *shape, size_t interval);

/* Sets `context` to `wanted`, or to what fits if that is less. Fails if hardly anything fits. */
QW_MUST_USE qw_status qw_budget_fit(qw_budget *budget, size_t wanted, qw_error *err);

/* QW_OVERFLOW unless a prompt of this length leaves room for a reply, and the memory that is free
 * right now can take the rows beyond `held_tokens`. */
QW_MUST_USE qw_status qw_budget_admit(const qw_budget *budget, size_t tokens, size_t held_tokens,
                                      qw_error *err);

/* --- The engine --- */

typedef struct {
    size_t interval;  /* Tokens between checkpoints. */
    size_t min_gain;  /* A checkpoint that would save fewer tokens is skipped. */
    unsigned kv_bits; /* On disk: 16, 8 or 4. */
} qw_save_policy;

/* An attention window also keeps the system turn, which these tokens start and end. That depends on
 * nothing but the tokens so far, so conversations with the same opening share its rows. */
typedef struct {
    size_t recent; /* 0: no window. */
    qw_tokens system_start;
    qw_token turn_end;
} qw_window_rule;

typedef struct {
    bool lookup, mtp;
    size_t fixed_tokens; /* Not 0: always draft this many, whatever it costs. */
} qw_drafting;

/* Engines whose models take turns in the same memory. */
typedef struct qw_swap_group qw_swap_group;

/* `load_seconds` stands for the time of a swap until one was measured. */
qw_swap_group *qw_swap_group_create(double load_seconds);
void qw_swap_group_free(qw_swap_group *group); /* After its engines have stopped. Accepts NULL. */

typedef enum { QW_UNLOAD_IDLE, QW_UNLOAD_REQUESTED, QW_UNLOAD_SWAP } qw_unload_reason;

/* Frees the back end after `seconds` without work, on request or for another engine of its group,
 * and opens one with the same weights for the next request. Both are called on the engine's thread.
 */
typedef struct {
    double seconds; /* 0: never. */
    void (*unload)(void *context, qw_unload_reason reason);
    qw_status (*reload)(void *context, qw_backend **out, qw_error *err);
    void *context;
    qw_swap_group *group; /* Or NULL. */
} qw_unloading;

/* Both are called on the engine's thread, and only for requests with images. */
typedef struct {
    /* *budgeted_bytes is what the tower takes of the memory that sequences live in. */
    qw_status (*open_tower)(void *context, qw_backend *backend, qw_tower **out,
                            size_t *budgeted_bytes, qw_error *err);
    /* The caller frees *rgb, which is as in qw_pixels. */
    qw_status (*load_pixels)(void *context, const qw_prompt_image *image, qw_pages *rgb,
                             qw_error *err);
    void *context;
} qw_vision_hooks;

typedef struct {
    qw_backend *backend; /* Borrowed; NULL to start unloaded. */
    qw_store *store;     /* Borrowed until the engine is closed. NULL turns all reuse off. */
    qw_spelling spelling;
    uint64_t key_seed; /* From the store's namespace. */
    qw_budget budget;
    qw_save_policy policy;
    qw_window_rule window; /* Borrows its tokens. */
    qw_vision_hooks vision;
    qw_drafting drafting;    /* As far as the back end can. */
    double deadline_seconds; /* A request that has waited this long goes next. */
    double idle_seconds;     /* A sequence may be saved after this long without work. */
    qw_unloading unloading;
    /* Or NULL. Called once, on the engine's thread, after a QW_DEVICE_LOST has ended every request
     * and the queued checkpoints are on disk. It must not call the engine. */
    void (*on_device_lost)(void *context, const qw_error *why);
    void *context;
} qw_engine_config;

typedef struct qw_engine qw_engine;

QW_MUST_USE qw_status qw_engine_open(const qw_engine_config *config, qw_engine **out,
                                     qw_error *err);

/* Ends every request, saves every sequence and waits for the disk. Later requests are refused. */
void qw_engine_stop(qw_engine *engine);
void qw_engine_close(qw_engine *engine); /* Stops it if need be. Accepts NULL. */

/* Refuses at once what is too long (QW_OVERFLOW) or one too many (QW_BUSY). */
QW_MUST_USE qw_status qw_engine_submit(qw_engine *engine, const qw_request *request, qw_error *err);

/* Ends the request after the batch that is running. Returns whether there is one with this id. */
bool qw_engine_cancel(qw_engine *engine, const char *id);

/* Blocks until the last on_end has returned, and the store has every checkpoint that is due. */
void qw_engine_drain(qw_engine *engine);

/* Drops every sequence without saving it: an idle one now, and another when its request ends. */
void qw_engine_forget(qw_engine *engine);

/* Removes the conversation that starts with the `count` tokens of `opening` from memory and from
 * the store, and waits until that is done. Its requests run on, and are never saved. Checkpoints
 * within the first `keep` tokens stay, as do those that other conversations build on. */
QW_MUST_USE qw_status qw_engine_forget_conversation(qw_engine *engine, const qw_token *opening,
                                                    size_t count, size_t keep, qw_error *err);

/* Saves the sequences and frees the model as soon as no request is left. It does not wait. */
void qw_engine_unload(qw_engine *engine);

const qw_budget *qw_engine_budget(const qw_engine *engine);

typedef struct {
    size_t running, waiting; /* Work ahead is among them. */
    bool loaded;
} qw_engine_load;

qw_engine_load qw_engine_get_load(qw_engine *engine);

/* A job as of the last batch. */
typedef struct {
    char id[QW_ID_SIZE];
    bool running, ahead;
    double seconds; /* Since it was submitted. */
    size_t prompt_tokens, cached_tokens, computed_tokens, generated_tokens;
    double prefill_rate, decode_rate;
} qw_job_view;

/* Also describes every job, in the order of their arrival. */
qw_engine_load qw_engine_list(qw_engine *engine, qw_job_view jobs[QW_MAX_JOBS]);
