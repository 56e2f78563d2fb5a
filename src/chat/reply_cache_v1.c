#include "chat/reply_cache_v1.h"

#include <stdlib.h>

#include "base/utf8.h"
#include "chat/preamble.h"

/* A checkpoint at the end of a reply lacks "<|im_end|>\n", and the last token if a limit cut it. */
enum { UNSTORED_TOKENS = 3 };

/* This and the next two functions define the format's keys, and must not change. */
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

static qw_digest extend_key(qw_digest key, const qw_message *m) {
    key.words[0] += m->role;
    key = qw_digest_text(key, qw_utf8_trim(m->text));
    for (size_t i = 0; i < m->calls.count; i++) {
        key.words[0] += value_hash(m->calls.items[i].arguments);
        key = qw_digest_text(key, m->calls.items[i].name);
    }
    return key;
}

static qw_digest block_digest(const qw_message *m) {
    return qw_sha256(m->text.data, m->text.size);
}

static const qw_json *newest_match(const qw_json *replies, const qw_message *m,
                                   const qw_tools *tools) {
    for (size_t i = qw_json_length(replies); i > 0; i--)
        if (qw_reply_record_matches(qw_json_at(replies, i - 1), m, tools))
            return qw_json_at(replies, i - 1);
    return NULL;
}

bool qw_v1_trial_begin(const qw_reply_cache *cache, qw_conversation *c, qw_v1_trial *trial,
                       qw_record_keys *found) {
    *trial = (qw_v1_trial){0};
    qw_digest key = cache->namespace_id;
    const qw_json *last = NULL;
    for (size_t i = 0; i < qw_conversation_history(c); i++) {
        qw_message *m = &c->messages.items[i];
        if (m->role == QW_SYSTEM) continue;
        qw_json *stored = m->role == QW_ASSISTANT ? qw_record_read(cache->store, key) : NULL;
        const qw_json *record = newest_match(qw_json_get(stored, "replies"), m, &c->tools);
        if (record) QW_PUSH(found, key);
        key = extend_key(key, m);
        if (!record) {
            qw_json_free(stored);
            continue;
        }
        if (!last)
            *trial = (qw_v1_trial){qw_clone(c->messages.items, c->messages.count, sizeof *m),
                                   qw_clone(c->tools.items, c->tools.count, sizeof(qw_tool))};
        last = qw_conversation_keep_json(c, stored);
        qw_reply_record_apply(record, m);
    }
    if (qw_digest_parse(qw_json_get_text(last, "preamble").data, &key)) {
        const qw_json *preamble = qw_conversation_keep_json(c, qw_record_read(cache->store, key));
        qw_preamble_reorder_system(c, qw_json_get(preamble, "system"), block_digest);
        qw_preamble_reorder_tools(c, preamble);
    }
    return last != NULL;
}

void qw_v1_trial_end(qw_v1_trial *trial, qw_conversation *c, const qw_prompt *prompt,
                     size_t stored_tokens) {
    bool any_stored = false;
    for (size_t i = 0; i < prompt->regions.count; i++) {
        size_t index = prompt->regions.items[i].message;
        if (index >= c->messages.count || !c->messages.items[index].generated) continue;
        size_t end = i + 1 < prompt->regions.count ? prompt->regions.items[i + 1].place.token
                                                   : prompt->tokens.count;
        bool stored = stored_tokens > 0 && end <= stored_tokens + UNSTORED_TOKENS;
        any_stored |= stored;
        if (!stored || !c->messages.items[index].shows_reasoning)
            c->messages.items[index] = trial->messages[index];
    }
    if (!any_stored) {
        for (size_t i = 0; i < c->messages.count; i++) c->messages.items[i] = trial->messages[i];
        for (size_t i = 0; i < c->tools.count; i++) c->tools.items[i] = trial->tools[i];
    }
    free(trial->messages);
    free(trial->tools);
}
