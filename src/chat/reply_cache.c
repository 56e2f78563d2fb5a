#include "chat/reply_cache.h"

#include <stdlib.h>

#include "base/python_json.h"
#include "base/utf8.h"
#include "grammar/schema.h"

enum { MAX_REPLIES = 4 }; /* Per history: retries, and agents that were given the same task. */
#define MAX_NOTE_VALUES ((size_t)1000000)

static qw_digest chain(qw_digest before, qw_str bytes) {
    qw_digest parts[] = {before, qw_sha256(bytes.data, bytes.size)};
    return qw_sha256(parts, sizeof parts);
}

/* The same for equal values, in whatever order their keys stand. */
static uint64_t value_hash(const qw_json *value) {
    uint64_t hash = json_object_get_type(value);
    for (qw_json_member m = qw_json_first(value); m.key; m = qw_json_next(m))
        hash += qw_checksum(m.key, strlen(m.key), value_hash(m.value)).words[0];
    for (size_t i = 0; i < qw_json_length(value); i++)
        hash = qw_mix64(hash + value_hash(qw_json_at(value, i)));
    if (!value || qw_json_is_object(value) || qw_json_is_array(value)) return hash;
    qw_str text = qw_json_is_string(value) ? qw_json_text(value)
                                           : qw_str_of(json_object_get_string((qw_json *)value));
    return qw_checksum(text.data, text.size, hash).words[0];
}

static qw_digest chain_message(qw_digest key, const qw_message *m) {
    key.words[0] += m->role;
    key = chain(key, qw_utf8_trim(m->text));
    for (size_t i = 0; i < m->calls.count; i++) {
        key.words[0] += value_hash(m->calls.items[i].arguments);
        key = chain(key, m->calls.items[i].name);
    }
    return key;
}

static qw_json *read_note(const qw_reply_cache *recall, qw_digest key) {
    qw_buf text = {0};
    qw_json *note = NULL;
    qw_error ignored;
    if (qw_store_get_note(recall->store, key, &text) &&
        qw_json_parse(qw_buf_str(&text), MAX_NOTE_VALUES, &note, &ignored) != QW_OK)
        note = NULL;
    qw_buf_free(&text);
    return note;
}

static void write_note(const qw_reply_cache *recall, qw_digest key, const qw_json *note) {
    qw_buf text = {0};
    qw_python_dumps(&text, note);
    qw_store_put_note(recall->store, key, qw_buf_str(&text));
    qw_buf_free(&text);
}

static bool same_call(const qw_conversation *c, const qw_call *sent, const qw_json *ours) {
    if (!qw_str_equal(sent->name, qw_json_get_text(ours, "name"))) return false;
    const qw_json *arguments = qw_json_get(ours, "arguments");
    const qw_tool *tool = qw_tools_find(&c->tools, sent->name);
    for (qw_json_member m = qw_json_first(arguments); m.key; m = qw_json_next(m))
        if (!qw_json_equal(m.value, qw_json_get(sent->arguments, m.key))) return false;
    for (qw_json_member m = qw_json_first(sent->arguments); m.key; m = qw_json_next(m))
        if (!qw_json_get(arguments, m.key) &&
            !qw_schema_is_default(tool ? tool->parameters : NULL, m.key, m.value))
            return false;
    return true;
}

static bool same_reply(const qw_conversation *c, const qw_message *sent, const qw_json *ours) {
    const qw_json *calls = qw_json_get(ours, "calls");
    qw_str reasoning = sent->reasoning.data ? qw_utf8_trim(sent->reasoning) : QW_STR("");
    bool same =
        qw_str_equal(qw_utf8_trim(sent->text), qw_json_get_text(ours, "text")) &&
        (reasoning.size == 0 || qw_str_equal(reasoning, qw_json_get_text(ours, "reasoning"))) &&
        sent->calls.count == qw_json_length(calls);
    for (size_t i = 0; i < sent->calls.count && same; i++)
        same = same_call(c, &sent->calls.items[i], qw_json_at(calls, i));
    return same;
}

/* Among equal replies, the one whose call id came back, or else the newest. */
static const qw_json *find_reply(const qw_conversation *c, const qw_message *sent,
                                 const qw_json *note) {
    const qw_json *replies = qw_json_get(note, "replies");
    const qw_json *found = NULL;
    for (size_t i = 0; i < qw_json_length(replies); i++) {
        const qw_json *ours = qw_json_at(replies, i);
        if (!same_reply(c, sent, ours)) continue;
        found = qw_json_get(ours, "generated");
        if (sent->calls.count > 0 &&
            qw_str_ends(sent->calls.items[0].id,
                        qw_json_get_text(qw_json_at(qw_json_get(ours, "calls"), 0), "id").data))
            break;
    }
    return found;
}

static qw_hex text_hash(qw_str text) {
    return qw_digest_hex(qw_sha256(text.data, text.size));
}

/* Given each element's label, fills `order` with their positions in the order of the `known`
 * labels. False unless both are the same set. */
static bool match_order(const qw_json *known, const qw_hex *labels, size_t count, size_t *order) {
    qw_json *positions = json_object_new_object();
    for (size_t i = 0; i < count; i++)
        json_object_object_add(positions, labels[i].text, json_object_new_uint64(i));
    bool same = qw_json_length(known) == count;
    for (size_t i = 0; i < count && same; i++) {
        const char *label = qw_json_text(qw_json_at(known, i)).data;
        same = qw_json_as_size(qw_json_get(positions, label), count, &order[i]);
        json_object_object_del(positions, label);
    }
    qw_json_free(positions);
    return same;
}

/* `text_at` is the offset of the qw_str that identifies an element. */
static bool reorder(const qw_json *known, void *elements, size_t count, size_t size,
                    size_t text_at) {
    qw_hex *labels = qw_alloc(count, sizeof *labels);
    size_t *order = qw_alloc(count, sizeof *order);
    char *copy = qw_clone(elements, count, size);
    for (size_t i = 0; i < count; i++)
        labels[i] = text_hash(*(const qw_str *)(copy + i * size + text_at));
    bool same = match_order(known, labels, count, order);
    for (size_t i = 0; i < count && same; i++)
        memcpy((char *)elements + i * size, copy + order[i] * size, size);
    free(copy);
    free(order);
    free(labels);
    return same;
}

/* Deferred tools come and go, and are not at the top anyway. Returns how many others there are. */
static size_t move_deferred_last(qw_tools *tools) {
    qw_tool *copy = qw_clone(tools->items, tools->count, sizeof *copy);
    size_t shown = 0;
    for (size_t i = 0; i < tools->count; i++)
        if (!copy[i].deferred) tools->items[shown++] = copy[i];
    for (size_t i = 0, next = shown; i < tools->count; i++)
        if (copy[i].deferred) tools->items[next++] = copy[i];
    free(copy);
    return shown;
}

/* `answered` says that the history holds a reply of ours, so it is no stranger's that starts alike.
 */
static void restore_preamble(const qw_reply_cache *recall, qw_conversation *c, qw_digest key,
                             bool answered) {
    const qw_json *preamble = qw_conversation_keep_json(c, read_note(recall, key));
    bool same_system =
        reorder(qw_json_get(preamble, "system"), c->messages.items, qw_conversation_preamble(c),
                sizeof(qw_message), offsetof(qw_message, text));
    if (c->tools.count > 0) {
        reorder(qw_json_get(preamble, "tool_hashes"), c->tools.items, move_deferred_last(&c->tools),
                sizeof(qw_tool), offsetof(qw_tool, definition));
        return;
    }
    const qw_json *definitions = qw_json_get(preamble, "tools");
    for (size_t i = 0; i < qw_json_length(definitions) && same_system && answered; i++) {
        QW_PUSH(&c->tools, (qw_tool){.name = QW_STR(""),
                                     .definition = qw_json_text(qw_json_at(definitions, i))});
        c->call_policy = QW_CALLS_NONE;
    }
}

qw_history qw_reply_cache_history(qw_reply_cache *recall, qw_conversation *c) {
    qw_history history = {recall->namespace_id, qw_alloc(c->messages.count, sizeof(bool))};
    qw_digest preamble;
    bool has_preamble = false;
    bool answered = false;
    size_t last = SIZE_MAX; /* The last message that the key covers. */
    for (size_t i = 0; i <= c->messages.count; i++) {
        qw_message *m = i < c->messages.count ? &c->messages.items[i] : NULL;
        if (m && m->role == QW_SYSTEM) continue;
        /* A request ended before each reply, and before a user who interrupted a tool loop. */
        bool may_have_ended =
            !m || m->role == QW_ASSISTANT ||
            (m->role == QW_USER && last != SIZE_MAX && c->messages.items[last].role == QW_TOOL);
        const qw_json *note =
            may_have_ended ? qw_conversation_keep_json(c, read_note(recall, history.key)) : NULL;
        bool noted = qw_digest_parse(qw_json_get_text(note, "preamble").data, &preamble);
        has_preamble |= noted;
        if (noted && last != SIZE_MAX) history.served[last] = true;
        if (!m) break;
        if (m->role == QW_ASSISTANT) m->generated = find_reply(c, m, note);
        answered |= m->generated != NULL;
        history.key = chain_message(history.key, m);
        last = i;
    }
    if (has_preamble) restore_preamble(recall, c, preamble, answered);
    return history;
}

void qw_history_free(qw_history *history) {
    free(history->served);
    *history = (qw_history){0};
}

static qw_json *add_array(qw_json *object, const char *key) {
    qw_json *array = json_object_new_array();
    json_object_object_add(object, key, array);
    return array;
}

/* Stores the preamble under the hash of its own text. */
static qw_digest note_preamble(const qw_reply_cache *recall, const qw_conversation *c) {
    qw_json *note = json_object_new_object();
    qw_json *system = add_array(note, "system");
    qw_json *hashes = add_array(note, "tool_hashes");
    qw_json *tools = add_array(note, "tools");
    qw_digest key = chain(recall->namespace_id, QW_STR("preamble"));
    for (size_t i = 0, count = qw_conversation_preamble(c); i < count; i++) {
        json_object_array_add(system,
                              json_object_new_string(text_hash(c->messages.items[i].text).text));
        key = chain(key, c->messages.items[i].text);
    }
    key.words[0]++;
    for (size_t i = 0; i < c->tools.count; i++) {
        qw_str definition = c->tools.items[i].definition;
        if (c->tools.items[i].deferred) continue;
        json_object_array_add(hashes, json_object_new_string(text_hash(definition).text));
        json_object_array_add(tools, qw_json_string(definition));
        key = chain(key, definition);
    }
    qw_buf existing = {0};
    if (!qw_store_get_note(recall->store, key, &existing)) write_note(recall, key, note);
    qw_buf_free(&existing);
    qw_json_free(note);
    return key;
}

/* Takes `lock`, which finish_change gives back. */
static qw_json *begin_change(qw_reply_cache *recall, qw_digest key) {
    pthread_mutex_lock(&recall->lock);
    qw_json *note = read_note(recall, key);
    if (qw_json_is_object(note)) return note;
    qw_json_free(note);
    return json_object_new_object();
}

static void finish_change(qw_reply_cache *recall, qw_digest key, qw_json *note) {
    write_note(recall, key, note);
    pthread_mutex_unlock(&recall->lock);
    qw_json_free(note);
}

void qw_reply_cache_note_request(qw_reply_cache *recall, const qw_history *history,
                                 const qw_conversation *c) {
    if (c->tools.count == 0 && qw_conversation_preamble(c) < 2) return;
    qw_hex preamble = qw_digest_hex(note_preamble(recall, c));
    qw_json *note = begin_change(recall, history->key);
    json_object_object_add(note, "preamble", json_object_new_string(preamble.text));
    finish_change(recall, history->key, note);
}

static bool add_generated(qw_json *parts, const qw_tokenizer *tokenizer, const qw_tokens *tokens) {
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
    return valid;
}

static void add_prose(qw_json *record, const char *key, const qw_reply *reply, qw_item_kind kind) {
    qw_buf text = {0};
    qw_reply_join(reply, kind, &text);
    json_object_object_add(record, key, qw_json_string(qw_utf8_trim(qw_buf_str(&text))));
    qw_buf_free(&text);
}

static void add_calls(qw_json *calls, const qw_reply *reply) {
    for (size_t i = 0; i < reply->items.count; i++) {
        const qw_item *item = &reply->items.items[i];
        qw_json *arguments = NULL;
        qw_error ignored;
        if (!item->complete ||
            qw_json_parse(qw_buf_str(&item->text), MAX_NOTE_VALUES, &arguments, &ignored) != QW_OK)
            continue;
        qw_json *call = json_object_new_object();
        json_object_object_add(call, "id", json_object_new_string(item->id));
        json_object_object_add(call, "name", qw_json_string(qw_buf_str(&item->name)));
        json_object_object_add(call, "arguments", arguments);
        json_object_array_add(calls, call);
    }
}

bool qw_reply_cache_note_reply(qw_reply_cache *recall, const qw_history *history,
                               const qw_reply *reply, const qw_tokenizer *tokenizer,
                               const qw_tokens *generated) {
    qw_json *record = json_object_new_object();
    add_prose(record, "reasoning", reply, QW_ITEM_REASONING);
    add_prose(record, "text", reply, QW_ITEM_TEXT);
    add_calls(add_array(record, "calls"), reply);
    if (!add_generated(add_array(record, "generated"), tokenizer, generated)) {
        qw_json_free(record);
        return false;
    }
    qw_json *note = begin_change(recall, history->key);
    qw_json *replies = qw_json_get(note, "replies");
    if (!qw_json_is_array(replies)) replies = add_array(note, "replies");
    if (qw_json_length(replies) >= MAX_REPLIES) json_object_array_del_idx(replies, 0, 1);
    json_object_array_add(replies, record);
    finish_change(recall, history->key, note);
    return true;
}
