/* engine.h: runs requests, one at a time, on the thread that owns the back end; the others wait on
 * disk. All calls are thread-safe. */
#pragma once
#include "engine/budget.h"
#include "engine/drafter.h"
#include "engine/live.h"
#include "engine/sampler.h"

enum { QW_MAX_WAITING = 64, QW_MIN_GAIN = 512, QW_ID_SIZE = 48 };
enum { QW_MAX_AHEAD = 8, QW_MAX_JOBS = QW_MAX_WAITING + 1 + QW_MAX_AHEAD };

/* A place in the prompt that is worth a checkpoint; QW_SAVE_UNDO places the undo snapshot. */
typedef struct {
    size_t token;
    qw_save_kind kind;
} qw_mark;

/* What the reply so far means for the sequence. */
typedef struct {
    bool stop;
    bool may_match;         /* The next prompt could hold the reply as it was generated. */
    bool expects_follow_up; /* It calls a tool, whose result should come soon. */
} qw_verdict;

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
    double decode_seconds; /* From the first token to the last, while it had the back end. */
    qw_divergence divergence;
    /* The ids that were run, prompt and reply. The prompt's part may be another tokenization of
     * its bytes. Valid only during on_end. */
    const qw_tokens *sequence;
} qw_outcome;

/* Tokens per second. Decoding counts the steps between the first token and the last. */
static inline double qw_prefill_rate(const qw_outcome *o) {
    return o->prefill_seconds > 0 ? (double)o->computed_tokens / o->prefill_seconds : 0;
}

static inline double qw_decode_rate(const qw_outcome *o) {
    return o->decode_seconds > 0 ? (double)o->decode_steps / o->decode_seconds : 0;
}

static inline size_t qw_of_all_sources(const size_t tokens[QW_DRAFT_SOURCES]) {
    return tokens[QW_BY_LOOKUP] + tokens[QW_BY_MTP];
}

/* The engine copies the arrays. */
typedef struct {
    char id[QW_ID_SIZE];
    const qw_token *prompt; /* At least one token. */
    size_t prompt_count;
    bool exact; /* Resume only from these very ids. */
    const qw_mark *marks;
    size_t mark_count;

    qw_sampling sampling;
    bool logprobs;
    size_t top_logprobs;
    size_t max_tokens; /* Clamped to the room in the context. With 0 the prompt is only read. */
    /* Nobody waits for it: it runs only while nothing else would, and is dropped once a request
     * has overtaken it. */
    bool ahead;

    /* Called on the engine's thread, so they must be quick and must not call the engine.
     * on_end comes exactly once, and nothing comes after it. */
    void (*on_score)(void *context, const qw_sample *sample); /* Or NULL; prompt token 1 onward. */
    qw_steering (*steer)(void *context);                      /* Before each token of the reply. */
    qw_verdict (*on_token)(void *context, const qw_sample *sample, bool last);
    void (*on_end)(void *context, const qw_outcome *outcome);
    void *context;
} qw_request;

/* Frees the back end after `seconds` without work, and brings an equal one back for the next
 * request. Both are called on the engine's thread. */
typedef struct {
    double seconds; /* 0: never. */
    void (*unload)(void *context);
    qw_status (*reload)(void *context, qw_backend **out, qw_error *err);
    void *context;
} qw_unloading;

typedef struct {
    qw_backend *backend; /* Both are borrowed until the engine is closed. */
    qw_store *store;     /* NULL turns all reuse off. */
    qw_spelling spelling;
    uint64_t key_seed; /* From the store's namespace. */
    qw_budget budget;
    qw_save_policy policy;
    qw_window_rule window;   /* Borrows its tokens. */
    qw_drafting drafting;    /* As far as the back end can. */
    double deadline_seconds; /* A request that has waited this long goes next. */
    double idle_seconds;     /* The live sequence is saved after this long without work. */
    qw_unloading unloading;
} qw_engine_config;

typedef struct qw_engine qw_engine;

QW_MUST_USE qw_status qw_engine_open(const qw_engine_config *config, qw_engine **out,
                                     qw_error *err);

/* Ends every request, saves the live sequence and waits for the disk. Later requests are refused.
 */
void qw_engine_stop(qw_engine *engine);
void qw_engine_close(qw_engine *engine); /* Stops it if need be. Accepts NULL. */

/* Refuses at once what is too long (QW_OVERFLOW) or one too many (QW_BUSY). */
QW_MUST_USE qw_status qw_engine_submit(qw_engine *engine, const qw_request *request, qw_error *err);

/* Ends the request at its next step. Returns whether there is one with this id. */
bool qw_engine_cancel(qw_engine *engine, const char *id);

/* Blocks until no job is left, and the last on_end has returned. */
void qw_engine_drain(qw_engine *engine);

/* The next request starts without the live sequence, and nothing of it is saved. */
void qw_engine_forget(qw_engine *engine);

const qw_budget *qw_engine_budget(const qw_engine *engine);

typedef struct {
    size_t running, waiting; /* Work done ahead is among them. */
    bool loaded;
} qw_engine_load;

qw_engine_load qw_engine_get_load(qw_engine *engine);

/* A job as of its last step. */
typedef struct {
    char id[QW_ID_SIZE];
    bool running, ahead;
    double seconds; /* Since it was submitted. */
    size_t prompt_tokens, cached_tokens, computed_tokens, generated_tokens;
    double prefill_rate, decode_rate;
} qw_job_view;

/* Also describes every job, in the order of their arrival. */
qw_engine_load qw_engine_list(qw_engine *engine, qw_job_view jobs[QW_MAX_JOBS]);
