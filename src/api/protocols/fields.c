#include "api/protocols/fields.h"

#include <strings.h>

#include "chat/sampling.h"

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

static qw_status read_stops(const qw_json *body, const char *key, qw_generation *g, qw_error *err) {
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
        if (qw_json_text(stop).size > 0) QW_PUSH(&g->stops, qw_json_text(stop));
    }
    return QW_OK;
}

static qw_status read_force(const qw_json *force, qw_generation *g, qw_error *err) {
    if (!force) return QW_OK;
    qw_str finish = QW_STR("stop");
    QW_TRY(qw_json_read_text(force, "finish", &finish, err));
    QW_TRY(qw_json_read_text(force, "reasoning", &g->forced_reasoning, err));
    g->forced_text = qw_json_get_text(force, "text");
    g->forced_cut = qw_str_is(finish, "length");
    if (!qw_json_is_string(qw_json_get(force, "text")) ||
        (!g->forced_cut && !qw_str_is(finish, "stop")))
        return QW_FAIL(
            err, QW_INVALID,
            "'qwarm_force' must be {\"text\": \"...\", \"finish\": \"stop\" or \"length\"}");
    return QW_OK;
}

/* Only Anthropic's API has a name for it; on the others, each server has its own. */
static qw_status read_thinking_budget(const qw_json *body, size_t *budget, qw_error *err) {
    static const struct {
        const char *object, *key;
    } PLACES[] = {{"thinking", "budget_tokens"},    {"reasoning", "max_tokens"},
                  {NULL, "thinking_budget"},        {NULL, "thinking_token_budget"},
                  {NULL, "thinking_budget_tokens"}, {"chat_template_kwargs", "thinking_budget"}};
    *budget = SIZE_MAX;
    for (size_t i = 0; i < QW_COUNT(PLACES); i++) {
        const qw_json *object = PLACES[i].object ? qw_json_get(body, PLACES[i].object) : body;
        if (!qw_means_off(qw_json_get(object, PLACES[i].key)))
            QW_TRY(qw_json_read_size(object, PLACES[i].key, 0, SIZE_MAX, budget, err));
    }
    return QW_OK;
}

qw_status qw_read_generation(qw_generation_request *x, size_t least_tokens, size_t default_tokens,
                             qw_error *err) {
    static const char *const LIMITS[] = {"n_predict", "max_tokens", "max_output_tokens",
                                         "max_completion_tokens"};
    const qw_json *body = x->body;
    qw_generation *g = &x->generation;
    g->sampling = x->service->chat->config.default_sampling;
    g->max_tokens = default_tokens;
    for (size_t i = 0; i < QW_COUNT(LIMITS); i++) {
        if (qw_means_off(qw_json_get(body, LIMITS[i])))
            g->max_tokens = SIZE_MAX;
        else
            QW_TRY(qw_json_read_size(body, LIMITS[i], least_tokens, SIZE_MAX, &g->max_tokens, err));
    }
    size_t choices = 1;
    QW_TRY(qw_json_read_size(body, "n", 1, SIZE_MAX, &choices, err));
    if (choices > 1)
        return QW_FAIL(err, QW_UNSUPPORTED, "'n' must be 1: send a request per choice");
    if (qw_json_first(qw_json_get(body, "logit_bias")).key)
        return QW_FAIL(err, QW_UNSUPPORTED, "'logit_bias' is not supported");
    QW_TRY(read_thinking_budget(body, &g->thinking_budget, err));
    QW_TRY(qw_sampling_read(body, &g->sampling, err));
    QW_TRY(read_seed(body, &g->sampling.seed, err));
    QW_TRY(read_stops(body, "stop", g, err));
    QW_TRY(read_stops(body, "stop_sequences", g, err));
    QW_TRY(qw_json_read_bool(body, "ignore_eos", &g->ignore_eos, err));
    return read_force(qw_json_get(body, "qwarm_force"), g, err);
}

void qw_read_effort(qw_conversation *c, const qw_json *effort, bool switches) {
    const char *name = qw_json_text(effort).data;
    if (!*name) return;
    if (switches) c->thinking = strcasecmp(name, "none") == 0 ? QW_OFF : QW_ON;
    bool low = strcasecmp(name, "low") == 0 || strcasecmp(name, "minimal") == 0;
    c->effort = low                               ? QW_EFFORT_LOW
                : strcasecmp(name, "medium") == 0 ? QW_EFFORT_MEDIUM
                                                  : QW_EFFORT_HIGH;
}

static qw_status read_switch(const qw_json *object, const char *key, qw_switch *out,
                             qw_error *err) {
    bool on = false;
    QW_TRY(qw_json_read_bool(object, key, &on, err));
    if (qw_json_get(object, key)) *out = on ? QW_ON : QW_OFF;
    return QW_OK;
}

qw_status qw_read_template_switches(qw_generation_request *x, qw_error *err) {
    qw_conversation *c = &x->conversation;
    const qw_json *switches = qw_json_get(x->body, "chat_template_kwargs");
    qw_read_effort(c, qw_json_get(switches, "reasoning_effort"), false);
    QW_TRY(read_switch(x->body, "enable_thinking", &c->thinking, err));
    QW_TRY(read_switch(switches, "enable_thinking", &c->thinking, err));
    return read_switch(switches, "preserve_thinking", &c->preserve_thinking, err);
}

qw_status qw_read_role(const qw_json *message, qw_role *out, qw_error *err) {
    const char *name = qw_json_get_text(message, "role").data;
    if (strcasecmp(name, "developer") == 0) name = "system";
    if (strcasecmp(name, "function") == 0) name = "tool";
    for (*out = QW_SYSTEM; *out <= QW_TOOL; ++*out)
        if (strcasecmp(name, qw_role_name(*out)) == 0) return QW_OK;
    return QW_FAIL(err, QW_INVALID,
                   "'role' is '%.40s'; it must be system, developer, user, assistant or tool",
                   name);
}

/* A type's name comes from the client, and only its plain start goes into a note. */
static int plain_size(qw_str type) {
    return (int)qw_min(strspn(type.data, "abcdefghijklmnopqrstuvwxyz0123456789_"), 40);
}

/* A deferred tool is defined where it is first referred to. */
static void append_tool(const qw_conversation *c, qw_str name, qw_buf *out) {
    qw_tool *tool = qw_tools_find(&c->tools, name);
    qw_buf_puts(out, "\nThis function is available:\n");
    qw_buf_append(out, tool && tool->deferred && !tool->loaded ? tool->definition : name);
    if (tool) tool->loaded = true;
}

qw_status qw_append_part(const qw_conversation *c, const qw_json *part, qw_buf *out,
                         qw_error *err) {
    qw_str type = qw_json_get_text(part, "type");
    const qw_json *source = qw_json_get(part, "source");
    const qw_json *text = qw_json_is_string(part) ? part : qw_json_get(part, "text");
    if (qw_str_is(type, "refusal")) text = qw_json_get(part, "refusal");
    if (qw_str_is(qw_json_get_text(source, "type"), "text")) text = qw_json_get(source, "data");
    bool refers = qw_str_is(type, "tool_reference");
    if (qw_json_is_string(text))
        qw_buf_append(out, qw_json_text(text));
    else if (refers)
        append_tool(c, qw_json_get_text(part, "tool_name"), out);
    else if (qw_str_is(type, "search_result"))
        return qw_append_content(c, qw_json_get(part, "content"), out, err);
    else if (type.size == 0 || qw_str_ends(type, "text"))
        return QW_FAIL(err, QW_INVALID, "a part of 'content' has no 'text'");
    else if (qw_str_has(type, "image"))
        qw_buf_puts(out, "[image omitted: this model reads only text]");
    else
        qw_buf_printf(out, "[%.*s omitted: this server cannot read it]", plain_size(type),
                      type.data);
    return QW_OK;
}

qw_status qw_append_content(const qw_conversation *c, const qw_json *content, qw_buf *out,
                            qw_error *err) {
    if (content && !qw_json_is_string(content) && !qw_json_is_array(content))
        return QW_FAIL(err, QW_INVALID, "'content' must be a string or a list of parts");
    qw_buf_append(out, qw_json_text(content));
    for (size_t i = 0; i < qw_json_length(content); i++)
        QW_TRY(qw_append_part(c, qw_json_at(content, i), out, err));
    return QW_OK;
}

qw_status qw_read_content(qw_conversation *c, const qw_json *content, qw_str *out, qw_error *err) {
    *out = qw_json_text(content);
    if (qw_json_is_string(content)) return QW_OK;
    qw_buf text = {0};
    qw_status st = qw_append_content(c, content, &text, err);
    *out = qw_conversation_keep_text(c, &text);
    return st;
}

qw_status qw_read_each(const qw_json *object, const char *key, qw_element_fn *read, void *context,
                       qw_error *err) {
    const qw_json *array = qw_json_get(object, key);
    if (array && !qw_json_is_array(array))
        return QW_FAIL(err, QW_INVALID, "'%s' must be a list", key);
    for (size_t i = 0; i < qw_json_length(array); i++) {
        const qw_json *element = qw_json_at(array, i);
        qw_status st = qw_json_is_object(element) ? read(context, element, i, err)
                                                  : QW_FAIL(err, QW_INVALID, "must be an object");
        if (st == QW_OK) continue;
        qw_error_prefix(err, "%s[%zu]", key, i);
        return st;
    }
    return QW_OK;
}

qw_status qw_read_tools(qw_generation_request *x, qw_element_fn *read, void *context,
                        qw_error *err) {
    QW_TRY(qw_read_each(x->body, "tools", read, context, err));
    if (x->conversation.tools.count <= QW_MAX_TOOLS) return QW_OK;
    return QW_FAIL(err, QW_INVALID, "'tools' holds more than the limit of %d tools", QW_MAX_TOOLS);
}

qw_status qw_read_name(const qw_json *object, qw_str *out, qw_error *err) {
    *out = qw_json_get_text(object, "name");
    if (qw_json_is_string(qw_json_get(object, "name"))) return QW_OK;
    return QW_FAIL(err, QW_INVALID, "'name' is missing");
}

void qw_add_hosted_tool(qw_conversation *c, qw_str type) {
    qw_buf note = {0};
    qw_buf_printf(&note, "{\"type\": \"%.*s\", \"note\": \"Not available here. Do not call it.\"}",
                  plain_size(type), type.data);
    qw_tool tool = {.name = QW_STR(""), .definition = qw_conversation_keep_text(c, &note)};
    QW_PUSH(&c->tools, tool);
}

qw_status qw_read_tool_choice(qw_generation_request *x, qw_error *err) {
    qw_conversation *c = &x->conversation;
    bool parallel = true;
    QW_TRY(qw_json_read_bool(x->body, "parallel_tool_calls", &parallel, err));
    c->single_call = !parallel;
    const qw_json *choice = qw_json_get(x->body, "tool_choice");
    const qw_json *function = qw_json_get(choice, "function");
    c->required_tool = qw_json_get_text(function ? function : choice, "name");
    const char *mode = qw_json_text(choice).data;
    if (c->required_tool.size > 0 || strcasecmp(mode, "required") == 0 ||
        strcasecmp(mode, "any") == 0)
        c->call_policy = QW_CALLS_REQUIRED;
    else if (strcasecmp(mode, "none") == 0)
        c->call_policy = QW_CALLS_NONE;
    else if (choice && !qw_json_is_object(choice) && strcasecmp(mode, "auto") != 0)
        return QW_FAIL(err, QW_INVALID,
                       "'tool_choice' must be auto, none, required or a named tool");
    return QW_OK;
}

qw_status qw_read_format(qw_conversation *c, const qw_json *format, const char *field,
                         qw_error *err) {
    qw_str type = qw_json_get_text(format, "type");
    if (!format || qw_str_is(type, "text") ||
        (qw_json_is_object(format) && !qw_json_first(format).key))
        return QW_OK;
    if (!qw_str_is(type, "json_object") && !qw_str_is(type, "json_schema"))
        return QW_FAIL(err, QW_INVALID, "'%s' must have the type text, json_object or json_schema",
                       field);
    if (qw_json_get(format, "json_schema")) format = qw_json_get(format, "json_schema");
    const qw_json *schema = qw_json_get(format, "schema");
    if (schema && !qw_json_is_object(schema) && !qw_json_is_bool(schema))
        return QW_FAIL(err, QW_INVALID, "the 'schema' of '%s' must be an object", field);
    c->format = (qw_output_format){.wanted = true, .schema = schema, .field = field};
    return qw_json_read_bool(format, "strict", &c->format.strict, err);
}

qw_status qw_read_token_ids(const qw_tokenizer *tokenizer, const qw_json *array, qw_tokens *out,
                            qw_error *err) {
    for (size_t i = 0; i < qw_json_length(array); i++) {
        size_t id = 0;
        if (!qw_json_as_size(qw_json_at(array, i), INT32_MAX, &id) ||
            !qw_tokenizer_knows(tokenizer, id))
            return QW_FAIL(err, QW_INVALID,
                           "element %zu is no token id of this model, which has %zu tokens", i,
                           tokenizer->vocab.size);
        QW_PUSH(out, (qw_token)id);
    }
    return QW_OK;
}
