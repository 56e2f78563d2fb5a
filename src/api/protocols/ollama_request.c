#include "api/protocols/ollama_request.h"

#include "api/protocols/chat_messages.h"
#include "api/protocols/generation_settings.h"
#include "api/protocols/logprobs.h"
#include "api/protocols/ollama_context.h"
#include "api/protocols/tools.h"
#include "base/utf8.h"

static void share_member(qw_json *object, const char *key, const qw_json *value) {
    json_object_object_add(object, key, json_object_get((qw_json *)value));
}

/* Makes a copy of the body that also has the members of its `options`, where the other protocols
 * have them. The request keeps nothing of it. Free *out even after a failure. */
static qw_status flatten_options(const qw_json *body, qw_json **out, qw_error *err) {
    const qw_json *options = qw_json_get(body, "options");
    qw_json *flat = *out = json_object_new_object();
    if (options && !qw_json_is_object(options))
        return QW_FAIL(err, QW_INVALID, "'options' must be an object");
    for (qw_json_member m = qw_json_first(body); m.key; m = qw_json_next(m))
        share_member(flat, m.key, m.value);
    for (qw_json_member m = qw_json_first(options); m.key; m = qw_json_next(m))
        if (m.value) share_member(flat, m.key, m.value);
    const qw_json *limit = qw_json_get(options, "num_predict");
    if (limit && !qw_json_is_number(limit))
        return QW_FAIL(err, QW_INVALID, "'num_predict' must be a number");
    int64_t tokens = json_object_get_int64(limit); /* 0, -1 and -2 all mean no limit. */
    if (tokens > 0) json_object_object_add(flat, "max_tokens", json_object_new_int64(tokens));
    return QW_OK;
}

/* `bare` says that there is no conversation. */
static qw_status read_settings(qw_generation_request *request, const qw_json *body, bool bare,
                               qw_error *err) {
    qw_json *flat = NULL;
    qw_status st = flatten_options(body, &flat, err);
    if (st == QW_OK) st = qw_read_logprobs(request, flat, err);
    if (st == QW_OK)
        st = bare ? qw_read_completion_settings(request, flat, SIZE_MAX, err)
                  : qw_read_chat_settings(request, flat, err);
    qw_json_free(flat);
    return st;
}

qw_status qw_ollama_read_chat(qw_generation_request *request, const qw_json *body, qw_error *err) {
    qw_conversation *c = &request->conversation;
    bool uses_functions = false;
    QW_TRY(qw_refuse_functions(body, err));
    QW_TRY(qw_read_chat_messages(request, body, &uses_functions, err));
    /* Some clients end the list with an empty message for the reply that they are waiting for. */
    if (qw_ends_with_answer(c) && c->messages.items[c->messages.count - 1].text.size == 0)
        c->messages.count--;
    c->continues_last = qw_ends_with_answer(c);
    return read_settings(request, body, false, err);
}

/* A template that only inserts the prompt is another way to say `raw`. */
static qw_status read_raw(const qw_json *body, bool *raw, qw_error *err) {
    qw_str template = QW_STR("");
    QW_TRY(qw_json_read_bool(body, "raw", raw, err));
    QW_TRY(qw_json_read_text(body, "template", &template, err));
    template = qw_utf8_trim(template);
    if (template.size == 0) return QW_OK;
    *raw = qw_str_is(template, "{{ .Prompt }}") || qw_str_is(template, "{{.Prompt}}");
    if (*raw) return QW_OK;
    return QW_FAIL(err, QW_UNSUPPORTED,
                   "'template' is not supported; send the finished prompt with \"raw\": true");
}

static qw_status read_bare(qw_generation_request *request, const qw_json *body,
                           const qw_fim_input *input, qw_bare_prompt *bare, qw_error *err) {
    size_t max_tokens = qw_chat_token_limit(request->runtime->chat);
    if (qw_field_is_set(qw_json_get(body, "images")) ||
        qw_field_is_set(qw_json_get(body, "context")))
        return QW_FAIL(err, QW_UNSUPPORTED,
                       "'images' and 'context' are not supported with 'raw' or 'suffix'");
    QW_TRY(read_settings(request, body, true, err));
    if (input->suffix.size > 0) return qw_read_fim_prompt(request, input, max_tokens, bare, err);
    return qw_read_bare_prompt(request, qw_json_get(body, "prompt"), max_tokens, bare, err);
}

qw_status qw_ollama_read_generate(qw_generation_request *request, const qw_json *body,
                                  qw_bare_prompt *bare, qw_error *err) {
    qw_fim_input input = {QW_STR(""), QW_STR("")};
    qw_str system = {0};
    bool raw = false;
    QW_TRY(qw_json_read_text(body, "prompt", &input.prefix, err));
    QW_TRY(qw_json_read_text(body, "suffix", &input.suffix, err));
    QW_TRY(qw_json_read_text(body, "system", &system, err));
    QW_TRY(read_raw(body, &raw, err));
    if (raw || input.suffix.size > 0) return read_bare(request, body, &input, bare, err);

    qw_conversation *c = &request->conversation;
    if (system.size > 0) qw_conversation_add(c, QW_SYSTEM, 0, qw_keep_text(request, system));
    QW_TRY(qw_ollama_read_context(request, qw_json_get(body, "context"), err));
    QW_TRY(qw_add_chat_message(request, QW_USER, c->messages.count, body, "prompt", err));
    return read_settings(request, body, false, err);
}
