#include "support/rig.h"

#include <stdio.h>
#include <unistd.h>

#include "backend/one_seq.h"
#include "base/clock.h"
#include "engine/sampler.h"

#define PATIENCE_SECONDS 120

rig rig_make(memory_fs *fs) {
    return (rig){
        .store_config = {.fs = &fs->fs,
                         .dir = "/cache",
                         .limits = {0, 0.8},
                         .namespaces = {{{{1, 2}}, "hash"}},
                         .namespace_count = 1,
                         .queue_bytes = 100 * QW_KIB},
        .engine_config = {.spelling = hash_spelling(),
                          .budget = {.limit_bytes = QW_GIB,
                                     .token_bytes = HASH_ROW_BYTES,
                                     .context = RIG_CONTEXT,
                                     .system_root = "/absent"},
                          .policy = {RIG_INTERVAL, RIG_MIN_GAIN, 16},
                          .deadline_seconds = 1000,
                          .idle_seconds = 1000},
    };
}

void rig_start(rig *r) {
    qw_error err;
    hash_options options = r->backend_options;
    options.drafts |= r->engine_config.drafting.lookup;
    options.mtp |= r->engine_config.drafting.mtp;
    r->backend = hash_backend_open(options);
    r->store = qw_store_open(&r->store_config);
    r->engine_config.backend = &r->backend->base;
    r->engine_config.store = r->store;
    r->engine_config.key_seed = r->store_config.namespaces[0].id.words[0];
    CHECK_OK(qw_engine_open(&r->engine_config, &r->engine, &err));
}

void rig_stop(rig *r) {
    if (r->backend) rig_set_gate(r, 0);
    qw_engine_close(r->engine);
    qw_store_close(r->store);
    if (r->backend) r->backend->base.ops->close(&r->backend->base);
}

void rig_restart(rig *r) {
    rig_stop(r);
    rig_start(r);
}

size_t rig_stored_rows(rig *r) {
    size_t count = 0;
    size_t rows = 0;
    qw_listing *all = qw_store_list(r->store, &count);
    for (size_t i = 0; i < count; i++) rows += all[i].about.end_token - all[i].about.first_token;
    free(all);
    return rows;
}

void dialogue_add(dialogue *d, size_t count, uint64_t seed) {
    for (size_t i = 0; i < count; i++)
        QW_PUSH(&d->tokens, (qw_token)random_below(&seed, HASH_FIRST_PAIR));
}

void dialogue_add_system(dialogue *d, size_t count, uint64_t seed) {
    dialogue_add(d, count, seed);
    d->system_end = d->tokens.count;
}

void dialogue_add_human(dialogue *d, size_t count, uint64_t seed) {
    dialogue_add(d, count, seed);
    d->human_end = d->tokens.count;
}

dialogue dialogue_copy(const dialogue *d, size_t count) {
    dialogue copy = {.system_end = d->system_end <= count ? d->system_end : 0,
                     .human_end = d->human_end <= count ? d->human_end : 0};
    qw_tokens_append(&copy.tokens, d->tokens.items, count);
    return copy;
}

void dialogue_free(dialogue *d) {
    free(d->tokens.items);
    *d = (dialogue){0};
}

static qw_steering steer(void *context) {
    return (qw_steering){QW_NO_TOKEN};
}

static qw_verdict on_token(void *context, const qw_sample *sample, bool last) {
    ask *a = context;
    pthread_mutex_lock(&a->lock);
    QW_PUSH(&a->reply, sample->chosen);
    pthread_cond_signal(&a->changed);
    pthread_mutex_unlock(&a->lock);
    return (qw_verdict){false, !a->unmatchable, a->calls_tool};
}

static void on_end(void *context, const qw_outcome *outcome) {
    ask *a = context;
    pthread_mutex_lock(&a->lock);
    a->outcome = *outcome;
    qw_tokens_append(&a->sequence, outcome->sequence->items, outcome->sequence->count);
    if (a->counter) a->end_order = atomic_fetch_add(a->counter, 1);
    a->ended = true;
    pthread_cond_signal(&a->changed);
    pthread_mutex_unlock(&a->lock);
}

static void free_ask(ask *a) {
    free(a->prompt.items);
    free(a->sequence.items);
    free(a->reply.items);
    pthread_cond_destroy(&a->changed);
    pthread_mutex_destroy(&a->lock);
}

qw_status rig_submit(rig *r, const dialogue *d, ask *a) {
    pthread_mutex_init(&a->lock, NULL);
    pthread_cond_init(&a->changed, NULL);
    snprintf(a->id, sizeof a->id, "%p", (void *)a);
    qw_tokens_append(&a->prompt, d->tokens.items, d->tokens.count);
    qw_tokens_append(&a->prompt, (qw_token[RIG_OPENING]){HASH_CONTROL, HASH_NEWLINE},
                     a->ahead ? 0 : RIG_OPENING);
    qw_mark marks[] = {{d->system_end, QW_SAVE_SYSTEM},
                       {d->human_end, QW_SAVE_HUMAN},
                       {d->tokens.count, QW_SAVE_UNDO}};
    qw_request request = {
        .prompt = a->prompt.items,
        .prompt_count = a->prompt.count,
        .marks = marks,
        .mark_count = QW_COUNT(marks),
        .sampling = {.repetition_penalty = 1, .top_p = 1},
        .logprobs = true,
        .max_tokens = a->reply_tokens,
        .ahead = a->ahead,
        .transient = a->transient,
        .steer = steer,
        .on_token = on_token,
        .on_end = on_end,
        .context = a,
    };
    memcpy(request.id, a->id, sizeof request.id);
    qw_error err;
    qw_status st = qw_engine_submit(r->engine, &request, &err);
    if (st != QW_OK) free_ask(a);
    return st;
}

void ask_await_tokens(ask *a, size_t count) {
    double until = qw_now() + PATIENCE_SECONDS;
    pthread_mutex_lock(&a->lock);
    while (!a->ended && a->reply.count < count && qw_now() < until)
        qw_cond_wait_for(&a->changed, &a->lock, 1);
    pthread_mutex_unlock(&a->lock);
    CHECK(qw_now() < until);
}

static void check_same_bytes(const qw_token *a, size_t a_count, const qw_token *b, size_t b_count) {
    qw_key x = qw_key_make(hash_spelling(), 0);
    qw_key y = qw_key_make(hash_spelling(), 0);
    qw_key_append(&x, a, a_count);
    qw_key_append(&y, b, b_count);
    CHECK(qw_str_equal(qw_buf_str(&x.bytes), qw_buf_str(&y.bytes)));
    qw_key_free(&x);
    qw_key_free(&y);
}

static void check_against_cold_run(const rig *r, const ask *a) {
    size_t prompt = a->sequence.count - a->reply.count;
    check_same_bytes(a->sequence.items, prompt, a->prompt.items, a->prompt.count);
    qw_backend *b = &hash_backend_open(r->backend_options)->base;
    qw_seq *seq = NULL;
    float logits[HASH_VOCAB];
    qw_error err;
    CHECK_OK(b->ops->open_seq(b, &seq, &err));
    CHECK_OK(qw_backend_prefill(b, seq, a->sequence.items, prompt, QW_LOGITS_LAST, logits, &err));
    for (size_t i = 0; i < a->reply.count; i++) {
        if (i > 0)
            CHECK_OK(qw_backend_decode(b, seq, a->sequence.items[prompt + i - 1], logits, &err));
        qw_sample want;
        CHECK_OK(qw_score_token(&(qw_logit_row){logits, HASH_VOCAB, HASH_VOCAB},
                                a->sequence.items[prompt + i], 1, &want, &err));
        CHECK(a->reply.items[i].token == want.top[0].token);
        CHECK(a->reply.items[i].value == want.top[0].value);
    }
    b->ops->close_seq(b, seq);
    b->ops->close(b);
}

static void add_reply(dialogue *d, const ask *a) {
    qw_tokens_append(&d->tokens, a->prompt.items + d->tokens.count,
                     a->prompt.count - d->tokens.count);
    for (size_t i = 0; i < a->reply.count; i++) {
        qw_token token = a->reply.items[i].token;
        bool pair = token >= HASH_FIRST_PAIR && token != HASH_CONTROL;
        if (pair) QW_PUSH(&d->tokens, token / HASH_FIRST_PAIR - 1);
        QW_PUSH(&d->tokens, pair ? token % HASH_FIRST_PAIR : token);
    }
}

qw_outcome rig_finish(rig *r, ask *a, dialogue *d) {
    ask_await_tokens(a, SIZE_MAX);
    CHECK(a->outcome.generated_tokens == a->reply.count);
    if (a->outcome.status == QW_OK && !r->unchecked) check_against_cold_run(r, a);
    if (d) add_reply(d, a);
    free_ask(a);
    return a->outcome;
}

qw_outcome rig_ask(rig *r, dialogue *d, size_t reply_tokens) {
    ask a = {.reply_tokens = reply_tokens};
    CHECK(rig_submit(r, d, &a) == QW_OK);
    qw_outcome outcome = rig_finish(r, &a, d);
    CHECK(outcome.status == QW_OK && outcome.generated_tokens == reply_tokens);
    CHECK(outcome.cached_tokens + outcome.computed_tokens == outcome.prompt_tokens);
    qw_engine_drain(r->engine);
    return outcome;
}

qw_outcome rig_probe(rig *r, const dialogue *d) {
    dialogue copy = dialogue_copy(d, d->tokens.count);
    qw_outcome outcome = rig_ask(r, &copy, 2);
    dialogue_free(&copy);
    return outcome;
}

void rig_set_gate(rig *r, size_t tokens) {
    atomic_store(&r->backend->gate, tokens);
}

void rig_await_gate(rig *r) {
    const hash_backend *b = r->backend;
    double until = qw_now() + PATIENCE_SECONDS;
    while ((atomic_load(&b->fed) < atomic_load(&b->gate) || !atomic_load(&b->is_at_gate)) &&
           qw_now() < until)
        usleep(200);
    CHECK(qw_now() < until);
}
