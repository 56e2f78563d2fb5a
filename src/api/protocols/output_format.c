#include "api/protocols/output_format.h"

#include "api/protocols/fields.h"

typedef enum {
    FORMAT,      /* {"type": "json_schema", ...}, as OpenAI and Anthropic write it. */
    SCHEMA,      /* A JSON Schema, or a string that holds one. */
    JSON_SWITCH, /* True asks for any JSON object. */
    REGEX,
    CHOICES,
} field_kind;

static const struct {
    const char *path;
    field_kind kind;
} ENFORCED[] = {
    {"response_format", FORMAT},
    {"text.format", FORMAT},
    {"output_format", FORMAT},
    {"output_config.format", FORMAT},
    {"json_schema", SCHEMA}, /* llama.cpp and SGLang. */
    {"format", SCHEMA},      /* Ollama, which also takes "json". */
    {"regex", REGEX},        /* SGLang. */
    {"guided_json", SCHEMA}, /* The rest are vLLM's. */
    {"guided_regex", REGEX},
    {"guided_choice", CHOICES},
    {"structured_outputs.json", SCHEMA},
    {"structured_outputs.json_object", JSON_SWITCH},
    {"structured_outputs.regex", REGEX},
    {"structured_outputs.choice", CHOICES},
};

#define REFUSED                                                                                    \
    "grammar grammar_string ebnf structural_tag logit_bias logits_processors allowed_token_ids "   \
    "bad_words banned_strings banned_tokens structured_outputs"

static bool is_enforced(const char *prefix, const char *key) {
    for (size_t i = 0; i < QW_COUNT(ENFORCED); i++)
        if (qw_str_starts(qw_str_of(ENFORCED[i].path), prefix) &&
            strcmp(ENFORCED[i].path + strlen(prefix), key) == 0)
            return true;
    return false;
}

static qw_status refuse(const char *prefix, const char *key, qw_error *err) {
    return QW_FAIL(err, QW_UNSUPPORTED,
                   "'%s%.60s' is not supported; qwarm can hold a reply to a JSON Schema "
                   "(response_format), a regular expression (guided_regex) or a list of choices "
                   "(guided_choice)",
                   prefix, key);
}

/* Refuses the members of one object that would constrain the reply and are not enforced. */
static qw_status check_members(const qw_json *object, const char *prefix, bool all_constrain,
                               qw_error *err) {
    for (qw_json_member m = qw_json_first(object); m.key; m = qw_json_next(m)) {
        qw_str key = qw_str_of(m.key);
        if (qw_is_one_of(key, "guided_decoding_backend backend disable_fallback")) continue;
        if (qw_str_is(key, "structured_outputs") && qw_json_is_object(m.value)) continue;
        bool constrains =
            all_constrain || qw_str_starts(key, "guided_") || qw_is_one_of(key, REFUSED);
        if (constrains && qw_field_is_set(m.value) && !is_enforced(prefix, m.key))
            return refuse(prefix, m.key, err);
    }
    return QW_OK;
}

static qw_status check_schema(const qw_json *schema, const char *field, qw_error *err) {
    if (!schema || qw_json_is_object(schema) || qw_json_is_bool(schema)) return QW_OK;
    return QW_FAIL(err, QW_INVALID, "the 'schema' of '%s' must be an object", field);
}

static qw_status read_format(const qw_json *value, qw_output_format *format, qw_error *err) {
    qw_str type = qw_json_get_text(value, "type");
    format->wanted =
        !qw_str_is(type, "text") && (!qw_json_is_object(value) || qw_field_is_set(value));
    if (!format->wanted) return QW_OK;
    if (!qw_str_is(type, "json_object") && !qw_str_is(type, "json_schema"))
        return QW_FAIL(err, QW_INVALID, "'%s' must have the type text, json_object or json_schema",
                       format->field);
    if (qw_json_get(value, "json_schema")) value = qw_json_get(value, "json_schema");
    format->schema = qw_json_get(value, "schema");
    /* Some clients put the schema itself where its wrapper belongs. */
    if (!format->schema && qw_json_get(value, "properties")) format->schema = value;
    QW_TRY(check_schema(format->schema, format->field, err));
    return qw_json_read_bool(value, "strict", &format->strict, err);
}

static qw_status read_schema(qw_generation_request *request, const qw_json *value,
                             qw_output_format *format, qw_error *err) {
    if (qw_is_one_of(qw_json_text(value), "json")) return QW_OK;
    if (qw_json_is_string(value)) {
        qw_json *parsed = NULL;
        qw_status st = qw_json_parse(qw_json_text(value), QW_MAX_BODY_VALUES, &parsed, err);
        if (st != QW_OK) qw_error_prefix(err, "'%s'", format->field);
        QW_TRY(st);
        value = qw_conversation_keep_json(&request->conversation, parsed);
    }
    if (!qw_json_is_object(value))
        return QW_FAIL(err, QW_INVALID, "'%s' must be a JSON Schema", format->field);
    /* JSON Schema has no keyword "schema", so this is OpenAI's {"name": ..., "schema": ...}. */
    bool is_wrapped = qw_json_is_object(qw_json_get(value, "schema"));
    format->schema = is_wrapped ? qw_json_get(value, "schema") : value;
    return QW_OK;
}

static qw_status read_choices(const qw_json *value, qw_output_format *format, qw_error *err) {
    bool valid = qw_json_length(value) > 0;
    for (size_t i = 0; i < qw_json_length(value); i++)
        valid &= qw_json_is_string(qw_json_at(value, i));
    format->choices = value;
    if (valid) return QW_OK;
    return QW_FAIL(err, QW_INVALID, "'%s' must be a list of at least one string", format->field);
}

/* What *format points to is not kept yet. */
static qw_status read_field(qw_generation_request *request, const qw_json *value, field_kind kind,
                            qw_output_format *format, qw_error *err) {
    if (kind == FORMAT) return read_format(value, format, err);
    format->wanted = format->strict = true;
    if (kind == SCHEMA) return read_schema(request, value, format, err);
    if (kind == CHOICES) return read_choices(value, format, err);
    if (kind == JSON_SWITCH) return QW_OK;
    format->regex = qw_json_text(value);
    if (qw_json_is_string(value)) return QW_OK;
    return QW_FAIL(err, QW_INVALID, "'%s' must be a string", format->field);
}

static bool is_json(const qw_output_format *format) {
    return !format->regex.data && !format->choices;
}

/* Clients that serve several servers send the same wish in several fields, or json_object beside a
 * schema. Anything else is a conflict. */
static qw_status merge(qw_output_format *merged, const qw_output_format *next, qw_error *err) {
    bool both_json = is_json(merged) && is_json(next);
    bool same = qw_json_equal(merged->schema, next->schema) &&
                qw_json_equal(merged->choices, next->choices) &&
                qw_str_equal(merged->regex, next->regex);
    if (!merged->wanted || (both_json && !merged->schema))
        *merged = *next;
    else if (same)
        merged->strict |= next->strict;
    else if (!both_json || next->schema)
        return QW_FAIL(err, QW_INVALID, "'%s' and '%s' both constrain the reply; send only one",
                       merged->field, next->field);
    return QW_OK;
}

qw_status qw_read_output_format(qw_generation_request *request, const qw_json *body,
                                qw_error *err) {
    QW_TRY(check_members(body, "", false, err));
    QW_TRY(check_members(qw_json_get(body, "nvext"), "nvext.", false, err));
    QW_TRY(
        check_members(qw_json_get(body, "structured_outputs"), "structured_outputs.", true, err));
    qw_output_format merged = {0};
    for (size_t i = 0; i < QW_COUNT(ENFORCED); i++) {
        const qw_json *value = qw_field_at(body, ENFORCED[i].path);
        /* An empty schema still asks for JSON, and an empty list of choices is an error. */
        if (!qw_field_is_set(value) && !qw_json_is_object(value) && !qw_json_is_array(value))
            continue;
        qw_output_format format = {.field = ENFORCED[i].path};
        QW_TRY(read_field(request, value, ENFORCED[i].kind, &format, err));
        if (format.wanted) QW_TRY(merge(&merged, &format, err));
    }
    merged.schema = qw_keep_json(request, merged.schema);
    merged.choices = qw_keep_json(request, merged.choices);
    merged.regex = qw_keep_text(request, merged.regex);
    request->conversation.format = merged;
    return QW_OK;
}
