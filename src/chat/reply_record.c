#include "chat/reply_record.h"

#include "base/utf8.h"
#include "grammar/schema.h"

#define MAX_RECORD_VALUES ((size_t)1000000)

static qw_json *parse(qw_str text) {
    qw_json *json = NULL;
    qw_error ignored;
    return qw_json_parse(text, MAX_RECORD_VALUES, &json, &ignored) == QW_OK ? json : NULL;
}

qw_json *qw_record_read(qw_store *store, qw_digest key) {
    qw_buf text = {0};
    qw_json *json = qw_store_get_record(store, key, &text) ? parse(qw_buf_str(&text)) : NULL;
    qw_buf_free(&text);
    return json;
}

/* NULL if the text between two control tokens is not UTF-8. */
static qw_json *describe_tokens(const qw_tokenizer *tokenizer, const qw_tokens *tokens) {
    qw_json *parts = json_object_new_array();
    qw_buf text = {0};
    bool valid = true;
    for (size_t i = 0; i <= tokens->count && valid; i++) {
        if (i < tokens->count && !tokenizer->vocab.pieces[tokens->items[i]].control) {
            qw_tokenizer_decode(tokenizer, &tokens->items[i], 1, &text);
            continue;
        }
        valid = qw_utf8_valid_prefix(qw_buf_str(&text)) == text.size;
        if (text.size > 0) json_object_array_add(parts, qw_json_string(qw_buf_str(&text)));
        if (i < tokens->count) json_object_array_add(parts, json_object_new_int(tokens->items[i]));
        qw_buf_truncate(&text, 0);
    }
    qw_buf_free(&text);
    if (!valid) qw_json_free(parts);
    return valid ? parts : NULL;
}

static qw_json *describe_text(const qw_reply *reply, qw_item_kind kind) {
    qw_buf text = {0};
    qw_reply_join(reply, kind, &text);
    qw_json *string = qw_json_string(qw_utf8_trim(qw_buf_str(&text)));
    qw_buf_free(&text);
    return string;
}

static qw_json *describe_calls(const qw_reply *reply) {
    qw_json *calls = json_object_new_array();
    for (size_t i = 0; i < reply->items.count; i++) {
        const qw_item *item = &reply->items.items[i];
        if (item->kind != QW_ITEM_CALL || !item->complete) continue;
        qw_json *call = json_object_new_object();
        json_object_object_add(call, "id", json_object_new_string(item->id));
        json_object_object_add(call, "name", qw_json_string(qw_buf_str(&item->name)));
        json_object_object_add(call, "arguments", parse(qw_buf_str(&item->text)));
        json_object_array_add(calls, call);
    }
    return calls;
}

qw_json *qw_reply_record_create(const qw_reply *reply, const qw_tokenizer *tokenizer,
                                const qw_tokens *generated) {
    qw_json *parts = describe_tokens(tokenizer, generated);
    if (!parts) return NULL;
    qw_json *record = json_object_new_object();
    json_object_object_add(record, "reasoning", describe_text(reply, QW_ITEM_REASONING));
    json_object_object_add(record, "text", describe_text(reply, QW_ITEM_TEXT));
    json_object_object_add(record, "calls", describe_calls(reply));
    json_object_object_add(record, "generated", parts);
    return record;
}

/* Each protocol puts a prefix of its own before the id. */
static bool has_issued_id(const qw_call *sent, const qw_json *recorded) {
    qw_str id = qw_json_get_text(recorded, "id");
    return id.size > 0 && qw_str_ends(sent->id, id.data);
}

bool qw_reply_record_is_proven(const qw_json *record, const qw_message *m) {
    return m->calls.count > 0 &&
           has_issued_id(&m->calls.items[0], qw_json_at(qw_json_get(record, "calls"), 0));
}

/* Whether each of `arguments` is in `others` with the same value, or else is its own default. */
static bool arguments_within(const qw_json *arguments, const qw_json *others,
                             const qw_json *parameters) {
    for (qw_json_member m = qw_json_first(arguments); m.key; m = qw_json_next(m)) {
        qw_json *other = NULL;
        if (json_object_object_get_ex(others, m.key, &other)
                ? !qw_json_equal(m.value, other)
                : !qw_schema_is_default(parameters, m.key, m.value))
            return false;
    }
    return true;
}

static bool same_call(const qw_call *sent, const qw_json *recorded, const qw_tools *tools) {
    if (!has_issued_id(sent, recorded) ||
        !qw_str_equal(sent->name, qw_json_get_text(recorded, "name")))
        return false;
    const qw_json *arguments = qw_json_get(recorded, "arguments");
    const qw_tool *tool = qw_tools_find(tools, sent->name);
    const qw_json *parameters = tool ? tool->parameters : NULL;
    return arguments && arguments_within(arguments, sent->arguments, parameters) &&
           arguments_within(sent->arguments, arguments, parameters);
}

bool qw_reply_record_matches(const qw_json *record, const qw_message *m, const qw_tools *tools) {
    const qw_json *calls = qw_json_get(record, "calls");
    qw_str reasoning = qw_message_reasoning(m);
    bool same =
        qw_json_is_array(qw_json_get(record, "generated")) &&
        qw_str_equal(qw_utf8_trim(m->text), qw_json_get_text(record, "text")) &&
        (reasoning.size == 0 || qw_str_equal(reasoning, qw_json_get_text(record, "reasoning"))) &&
        m->calls.count == qw_json_length(calls);
    for (size_t i = 0; i < m->calls.count && same; i++)
        same = same_call(&m->calls.items[i], qw_json_at(calls, i), tools);
    return same;
}

void qw_reply_record_apply(const qw_json *record, qw_message *m) {
    m->generated = qw_json_get(record, "generated");
    m->reasoning = qw_json_get_text(record, "reasoning");
}
