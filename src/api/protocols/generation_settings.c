#include "api/protocols/generation_settings.h"

#include "api/protocols/fields.h"
#include "api/protocols/output_format.h"
#include "api/protocols/thinking.h"

enum { MAX_STOPS = 64, MAX_STOP_BYTES = 256 };

static qw_status read_seed(const qw_json *body, uint64_t *seed, qw_error *err) {
    qw_json *value = qw_json_get(body, "seed");
    *seed = qw_entropy();
    if (!value || qw_means_off(value)) return QW_OK;
    if (!qw_json_is_number(value)) return QW_FAIL(err, QW_INVALID, "'seed' must be a number");
    const char *digits = json_object_get_string(value);
    *seed = qw_checksum(digits, strcspn(digits, "."), 0).words[0];
    return QW_OK;
}

static qw_status read_stops(qw_generation_request *request, const qw_json *body, const char *key,
                            qw_error *err) {
    const qw_json *stops = qw_json_get(body, key);
    size_t count = qw_json_is_array(stops) ? qw_json_length(stops) : stops != NULL;
    if (count > MAX_STOPS)
        return QW_FAIL(err, QW_INVALID, "'%s' may hold at most %d strings", key, MAX_STOPS);
    for (size_t i = 0; i < count; i++) {
        const qw_json *stop = qw_json_is_array(stops) ? qw_json_at(stops, i) : stops;
        if (!qw_json_is_string(stop) || qw_json_text(stop).size > MAX_STOP_BYTES)
            return QW_FAIL(err, QW_INVALID,
                           "'%s' must be a string or a list of strings, of at most %d bytes each",
                           key, MAX_STOP_BYTES);
        if (qw_json_text(stop).size > 0)
            QW_PUSH(&request->generation.stops, qw_keep_text(request, qw_json_text(stop)));
    }
    return QW_OK;
}

static qw_status read_forced_output(qw_generation_request *request, const qw_json *force,
                                    qw_error *err) {
    qw_generation *g = &request->generation;
    if (!force) return QW_OK;
    qw_str finish = QW_STR("stop");
    QW_TRY(qw_json_read_text(force, "finish", &finish, err));
    QW_TRY(qw_json_read_text(force, "reasoning", &g->forced_reasoning, err));
    g->forced_reasoning = qw_keep_text(request, g->forced_reasoning);
    g->forced_text = qw_keep_member(request, force, "text");
    g->forced_cut = qw_str_is(finish, "length");
    if (!qw_json_is_string(qw_json_get(force, "text")) ||
        (!g->forced_cut && !qw_str_is(finish, "stop")))
        return QW_FAIL(
            err, QW_INVALID,
            "'qwarm_force' must be {\"text\": \"...\", \"finish\": \"stop\" or \"length\"}");
    return QW_OK;
}

static qw_status read_token_limit(const qw_json *body, size_t least, size_t *limit, qw_error *err) {
    static const char *const KEYS[] = {"n_predict", "max_tokens", "max_output_tokens",
                                       "max_completion_tokens"};
    for (size_t i = 0; i < QW_COUNT(KEYS); i++) {
        if (qw_means_off(qw_json_get(body, KEYS[i])))
            *limit = SIZE_MAX;
        else
            QW_TRY(qw_json_read_size(body, KEYS[i], least, SIZE_MAX, limit, err));
    }
    return QW_OK;
}

/* Replaces the defaults in request->generation with what the body sets. */
static qw_status read_generation(qw_generation_request *request, const qw_json *body,
                                 size_t least_tokens, qw_error *err) {
    qw_generation *g = &request->generation;
    size_t choices = 1;
    QW_TRY(read_token_limit(body, least_tokens, &g->max_tokens, err));
    QW_TRY(qw_json_read_size(body, "n", 1, SIZE_MAX, &choices, err));
    if (choices > 1)
        return QW_FAIL(err, QW_UNSUPPORTED, "'n' must be 1: send a request per choice");
    QW_TRY(qw_read_thinking_budget(body, &g->thinking_budget, err));
    QW_TRY(qw_sampling_read(body, &g->sampling, err));
    QW_TRY(read_seed(body, &g->sampling.seed, err));
    QW_TRY(read_stops(request, body, "stop", err));
    QW_TRY(read_stops(request, body, "stop_sequences", err));
    QW_TRY(qw_json_read_bool(body, "ignore_eos", &g->ignore_eos, err));
    return read_forced_output(request, qw_json_get(body, "qwarm_force"), err);
}

static qw_status read_continuation(qw_conversation *c, const qw_json *body, qw_error *err) {
    static const char KEY[] = "continue_final_message";
    QW_TRY(
        qw_json_read_bool(qw_json_get(body, "chat_template_kwargs"), KEY, &c->continues_last, err));
    QW_TRY(qw_json_read_bool(body, KEY, &c->continues_last, err));
    if (!c->continues_last || qw_ends_with_answer(c)) return QW_OK;
    return QW_FAIL(err, QW_INVALID,
                   "'%s' needs a last message that is the assistant's and has no tool calls", KEY);
}

bool qw_ends_with_answer(const qw_conversation *c) {
    if (c->messages.count == 0) return false;
    const qw_message *last = &c->messages.items[c->messages.count - 1];
    return last->role == QW_ASSISTANT && last->calls.count == 0;
}

qw_status qw_read_chat_settings(qw_generation_request *request, const qw_json *body,
                                qw_error *err) {
    qw_conversation *c = &request->conversation;
    QW_TRY(qw_read_output_format(request, body, err));
    QW_TRY(qw_read_thinking(c, body, err));
    QW_TRY(read_continuation(c, body, err));
    request->generation.sampling = qw_runtime_sampling(request->runtime, c);
    request->generation.max_tokens = SIZE_MAX;
    return read_generation(request, body, 1, err);
}

qw_status qw_read_completion_settings(qw_generation_request *request, const qw_json *body,
                                      size_t default_tokens, qw_error *err) {
    QW_TRY(qw_read_output_format(request, body, err));
    if (request->conversation.format.wanted)
        return QW_FAIL(err, QW_UNSUPPORTED,
                       "'%s' is not supported for a bare prompt; use /v1/chat/completions",
                       request->conversation.format.field);
    request->generation.sampling = qw_runtime_sampling(request->runtime, NULL);
    request->generation.max_tokens = default_tokens;
    return read_generation(request, body, 0, err);
}
