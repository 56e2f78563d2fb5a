#include "cli/bench/replay.h"

#include <stdlib.h>

#include "api/generation_request.h"
#include "api/routes.h"
#include "base/utf8.h"
#include "cli/bench/trace.h"
#include "cli/progress.h"
#include "cli/signals.h"

struct qw_replayer {
    qw_runtime runtime;
    qw_service service;

    pthread_mutex_t lock;   /* on_ended may run on the engine's thread. */
    QW_ARRAY(qw_key) known; /* The sequences so far, without those that are a prefix of another. */
    qw_replay_log *log;
    qw_trace_reader trace;
};

/* Adds the sequence to `known`, and returns the longest prefix that it shares with an earlier one.
 */
static size_t add_sequence(qw_replayer *r, const qw_token *tokens, size_t count) {
    qw_key key = qw_key_make(qw_model_files_spelling(&r->runtime.files), 0);
    qw_key_append(&key, tokens, count);
    size_t best = 0;
    size_t kept = 0;
    for (size_t i = 0; i < r->known.count; i++) {
        qw_key *earlier = &r->known.items[i];
        size_t agreement = qw_key_agreement(&key, 0, earlier);
        best = qw_max(best, agreement);
        if (agreement == earlier->bytes.size)
            qw_key_free(earlier);
        else
            r->known.items[kept++] = *earlier;
    }
    r->known.count = kept;
    QW_PUSH(&r->known, key);
    return qw_key_tokens_within(&key, best);
}

static void on_ended(void *context, const qw_report *report) {
    qw_replayer *r = context;
    const qw_outcome *o = report->outcome;
    const char *cause = report->ahead ? NULL : report->why->cause;
    pthread_mutex_lock(&r->lock);
    size_t prompt = o->sequence->count - o->generated_tokens;
    size_t fed = o->sequence->count - (o->generated_tokens > 0); /* The last was only sampled. */
    size_t known = qw_min(add_sequence(r, o->sequence->items, fed), prompt - 1);
    qw_replayed row = {
        r->trace.line, {o->prompt_tokens, o->computed_tokens, prompt - known, 0}, cause};
    if (!cause && row.tally.computed > row.tally.least)
        row.cause = "there was no checkpoint where the match ended";
    if (report->ahead)
        r->log->items[r->log->count - 1].tally.ahead += o->computed_tokens;
    else
        QW_PUSH(r->log, row);
    pthread_mutex_unlock(&r->lock);
}

qw_status qw_replayer_open(const char *model, const qw_options *options, qw_replayer **out,
                           qw_error *err) {
    qw_replayer *r = *out = qw_alloc(1, sizeof *r);
    pthread_mutex_init(&r->lock, NULL);
    qw_meter meter = {0};
    qw_status st = qw_runtime_open(&r->runtime, model, &options->runtime,
                                   (qw_observer){on_ended, r}, qw_meter_progress(&meter), err);
    qw_meter_clear(&meter);
    return st;
}

static void forget_sequences(qw_replayer *r) {
    while (r->known.count > 0) qw_key_free(&r->known.items[--r->known.count]);
}

void qw_replayer_close(qw_replayer *r) {
    if (!r) return;
    if (r->runtime.engine) qw_engine_forget(r->runtime.engine);
    qw_runtime_stop(&r->runtime);
    qw_runtime_close(&r->runtime);
    forget_sequences(r);
    free(r->known.items);
    pthread_mutex_destroy(&r->lock);
    free(r);
}

/* The recorded reply as the model would have written it. One that was interrupted is cut short. */
static qw_json *force_for(const qw_runtime *runtime, const qw_json *entry) {
    const qw_json *reply = qw_json_get(entry, "reply");
    const qw_json *calls = qw_json_get(reply, "tool_calls");
    qw_conversation scratch = {0};
    qw_message *message = qw_conversation_add(&scratch, QW_ASSISTANT, 0,
                                              qw_utf8_trim(qw_json_get_text(reply, "text")));
    for (size_t i = 0; i < qw_json_length(calls); i++) {
        const qw_json *call = qw_json_at(calls, i);
        qw_conversation_add_call(&scratch, message, QW_STR(""), qw_json_get_text(call, "name"),
                                 qw_json_get(call, "arguments"));
    }
    qw_prompt text = {.tokenizer = runtime->tokenizer};
    qw_render_answer(runtime->template, message->text, message, &text);
    qw_json *force = json_object_new_object();
    json_object_object_add(force, "reasoning",
                           qw_json_string(qw_utf8_trim(qw_json_get_text(reply, "reasoning"))));
    json_object_object_add(force, "text", qw_json_string(qw_buf_str(&text.text)));
    if (qw_json_is_true(qw_json_get(entry, "interrupted")))
        json_object_object_add(force, "finish", json_object_new_string("length"));
    qw_prompt_free(&text);
    qw_conversation_free(&scratch);
    return force;
}

static qw_status run_to_end(qw_replayer *r, qw_generation_request *x, qw_error *err) {
    while (!x->done && !qw_stop_is_pending()) qw_generation_request_poll(x, 0.1);
    if (!x->done) return QW_FAIL(err, QW_CANCELLED, "interrupted");
    *err = x->turn->outcome.error;
    QW_TRY(x->turn->outcome.status);
    qw_engine_drain(
        r->runtime.engine); /* A prefill for the next request counts in this one's row. */
    return QW_OK;
}

static void pair_ids(qw_replayer *r, const qw_json *entry, const qw_turn *turn) {
    const qw_reply *reply = &turn->reply;
    qw_trace_reader_rename_reply(&r->trace, qw_json_get(entry, "body"), turn->prepared.reply_id);
    const qw_json *recorded = qw_json_get(qw_json_get(entry, "reply"), "tool_calls");
    for (size_t i = 0, calls = 0; i < reply->items.count; i++) {
        const qw_item *item = &reply->items.items[i];
        if (!item->complete) continue;
        qw_str id = qw_json_get_text(qw_json_at(recorded, calls++), "id");
        qw_trace_reader_rename_call(&r->trace, id.data, item->id);
    }
}

static qw_status play(qw_replayer *r, const qw_json *entry, qw_error *err) {
    qw_str target = qw_json_get_text(entry, "path");
    char *path = qw_format("%.*s", (int)strcspn(target.data, "?"), target.data);
    qw_http_call call = {.service = &r->service, .runtime = &r->runtime};
    const char *other_method = NULL;
    const qw_route *route = qw_route_find("POST", path, &call.argument, &other_method);
    free(path);
    if (!route || !(route->flags & QW_ROUTE_RECORDED) ||
        !qw_json_is_object(qw_json_get(entry, "body")))
        return QW_FAIL(err, QW_INVALID,
                       "expected a 'path' that generates or counts tokens, and a 'body'");
    call.body = json_object_get(qw_json_get(entry, "body"));
    json_object_object_add(call.body, "stream", json_object_new_boolean(false));
    json_object_object_add(call.body, "qwarm_force", force_for(&r->runtime, entry));
    qw_status st = route->handler(&call, err);
    if (st == QW_OK && call.generation) st = run_to_end(r, call.generation, err);
    if (st == QW_OK && call.generation) pair_ids(r, entry, call.generation->turn);
    qw_generation_request_free(call.generation);
    qw_json_free(call.body);
    qw_buf_free(&call.out);
    return st;
}

static qw_status play_all(qw_replayer *r, qw_error *err) {
    for (;;) {
        qw_json *entry = NULL;
        QW_TRY(qw_trace_reader_next(&r->trace, &entry, err));
        if (!entry) return QW_OK;
        qw_status st = play(r, entry, err);
        qw_json_free(entry);
        QW_TRY(st);
    }
}

qw_status qw_replay(qw_replayer *r, const char *path, qw_replay_log *log, qw_error *err) {
    qw_engine_forget(r->runtime.engine);
    if (r->runtime.store) QW_TRY(qw_store_clear(r->runtime.store, err));
    forget_sequences(r);
    r->log = log;
    qw_status st = qw_trace_reader_open(&r->trace, path, err);
    if (st == QW_OK) st = play_all(r, err);
    if (st != QW_OK && r->trace.file) qw_error_prefix(err, "%s, line %zu", path, r->trace.line);
    qw_trace_reader_close(&r->trace);
    return st;
}
