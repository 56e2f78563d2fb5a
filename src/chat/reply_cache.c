#include "chat/reply_cache.h"

#include <stdlib.h>

#include "base/python_json.h"
#include "base/utf8.h"
#include "chat/preamble.h"

enum {
    MAX_EQUAL_REPLIES = 16, /* With the same text after the same history. */
    ID_KEY_BYTES = 16,      /* The end of an id, which is random and the same in every API. */
};

void qw_reply_cache_init(qw_reply_cache *cache, qw_store *store, qw_digest namespace_id) {
    *cache = (qw_reply_cache){.store = store, .namespace_id = namespace_id};
    pthread_mutex_init(&cache->lock, NULL);
}

void qw_reply_cache_destroy(qw_reply_cache *cache) {
    pthread_mutex_destroy(&cache->lock);
}

/* --- Keys --- */

/* It leaves out the tools, so that a request without them can find the record. */
static qw_digest id_key(qw_digest messages, qw_str id) {
    return qw_digest_text(qw_digest_text(messages, QW_STR("id")),
                          qw_str_from(id, id.size - qw_min(id.size, ID_KEY_BYTES)));
}

static qw_digest text_key(qw_digest messages, qw_digest tools, qw_str text) {
    return qw_digest_text(qw_digest_pair(qw_digest_text(messages, QW_STR("text")), tools), text);
}

static qw_digest layout_key(const qw_reply_cache *cache, qw_digest layout) {
    return qw_digest_pair(qw_digest_text(cache->namespace_id, QW_STR("layout")), layout);
}

/* Element i covers the system blocks and the other messages before message i. */
static qw_digest *digest_prefixes(const qw_reply_cache *cache, const qw_conversation *c,
                                  qw_digest system) {
    qw_digest *prefixes = qw_alloc(c->messages.count + 1, sizeof *prefixes);
    size_t first = qw_conversation_preamble(c);
    prefixes[first] = qw_digest_pair(cache->namespace_id, system);
    for (size_t i = first; i < c->messages.count; i++)
        prefixes[i + 1] = qw_digest_pair(prefixes[i], qw_digest_message(&c->messages.items[i]));
    return prefixes;
}

/* The digest of a history's reasoning is the XOR of one term for each message, so that the terms of
 * reasoning that was sent can be told from those that were restored. */
static qw_digest toggle(qw_digest a, qw_digest b) {
    return (qw_digest){{a.words[0] ^ b.words[0], a.words[1] ^ b.words[1]}};
}

static qw_digest reasoning_term(qw_digest prefix, qw_str reasoning) {
    return reasoning.size > 0 ? qw_digest_text(prefix, reasoning) : (qw_digest){0};
}

static qw_digest get_digest(const qw_json *record, const char *key) {
    qw_digest digest;
    return qw_digest_parse(qw_json_get_text(record, key).data, &digest) ? digest : (qw_digest){0};
}

static void put_digest(qw_json *record, const char *key, qw_digest digest) {
    json_object_object_add(record, key, json_object_new_string(qw_digest_hex(digest).text));
}

/* --- Restoring --- */

static qw_json *read_layout(const qw_reply_cache *cache, qw_conversation *c, qw_digest layout) {
    return qw_conversation_keep_json(c, qw_record_read(cache->store, layout_key(cache, layout)));
}

/* The key holds the id, so finding a record proves that the id was issued for this history. */
static void restore_missing_tools(const qw_reply_cache *cache, qw_conversation *c,
                                  const qw_digest *prefixes) {
    qw_json *list = NULL;
    for (size_t i = qw_conversation_history(c); i > 0 && !list; i--) {
        const qw_message *m = &c->messages.items[i - 1];
        qw_str id = m->calls.count > 0 ? m->calls.items[0].id : m->reply_id;
        if (m->role == QW_ASSISTANT && id.size >= ID_KEY_BYTES)
            list = qw_record_read(cache->store, id_key(prefixes[i - 1], id));
    }
    if (list)
        qw_preamble_restore_tools(c,
                                  read_layout(cache, c, get_digest(qw_json_at(list, 0), "layout")));
    qw_json_free(list);
}

/* A record that equals a message. `before` and `after` are the digests of the reasoning that has to
 * come from records, because the request did not send it: before that message, and through it. */
typedef struct {
    size_t message;
    qw_json *record;
    qw_digest before, after;
} candidate;

typedef struct {
    const qw_reply_cache *cache;
    qw_conversation *conversation;
    qw_preamble_id preamble;
    const qw_digest *prefixes;
    qw_digest sent_reasoning;       /* Of the messages searched so far. */
    QW_ARRAY(candidate) candidates; /* By message, and then oldest first. */
    size_t first_proven;
    size_t layout_message; /* The last message that is known to be ours, or 0. */
    qw_digest layout;      /* The one that it was generated under. */
} search;

static bool can_be_restored(const search *s, qw_digest reasoning, size_t before_message) {
    bool found = qw_digest_equal(reasoning, (qw_digest){0});
    for (size_t i = s->candidates.count; i > 0 && !found; i--) {
        const candidate *earlier = &s->candidates.items[i - 1];
        found = earlier->message < before_message && qw_digest_equal(earlier->after, reasoning);
    }
    return found;
}

static void consider(search *s, size_t index, qw_json *record) {
    const qw_message *m = &s->conversation->messages.items[index];
    bool proven = qw_reply_record_is_proven(record, m);
    if (proven) s->first_proven = qw_min(s->first_proven, index);
    if (!qw_digest_equal(get_digest(record, "tools"), s->preamble.tools)) return;
    if (proven) { /* Even if the client has changed the call. */
        s->layout_message = index;
        s->layout = get_digest(record, "layout");
    }
    qw_digest before = toggle(get_digest(record, "earlier_reasoning"), s->sent_reasoning);
    if (!qw_reply_record_matches(record, m, &s->conversation->tools) ||
        !can_be_restored(s, before, index))
        return;
    qw_str restored =
        qw_message_reasoning(m).size > 0 ? QW_STR("") : qw_json_get_text(record, "reasoning");
    qw_digest after = toggle(before, reasoning_term(s->prefixes[index], restored));
    QW_PUSH(&s->candidates, (candidate){index, json_object_get(record), before, after});
}

static void find_candidates(search *s, qw_record_keys *found) {
    const qw_conversation *c = s->conversation;
    /* A message that the reply continues is the client's own, whatever it equals. */
    for (size_t i = 0; i < qw_conversation_history(c); i++) {
        const qw_message *m = &c->messages.items[i];
        if (m->role != QW_ASSISTANT) continue;
        qw_digest key = m->calls.count > 0
                            ? id_key(s->prefixes[i], m->calls.items[0].id)
                            : text_key(s->prefixes[i], s->preamble.tools, qw_utf8_trim(m->text));
        qw_json *list = qw_record_read(s->cache->store, key);
        if (list) QW_PUSH(found, key);
        for (size_t j = 0; j < qw_json_length(list); j++) consider(s, i, qw_json_at(list, j));
        qw_json_free(list);
        s->sent_reasoning =
            toggle(s->sent_reasoning, reasoning_term(s->prefixes[i], qw_message_reasoning(m)));
    }
}

/* Picks among the candidates for one message. Once a later record was chosen, it has fixed the
 * reasoning that is `required` here. Until then, replies that differ in their reasoning come from
 * conversations that cannot be told apart, and none is used. */
static const candidate *pick(const search *s, const candidate *options, size_t count,
                             const qw_digest *required) {
    const candidate *best = NULL;
    for (size_t i = 0; i < count; i++) {
        if (!qw_digest_equal(options[i].after, required ? *required : options[0].after)) {
            if (!required) return NULL;
        } else if (!best ||
                   !qw_digest_equal(get_digest(best->record, "layout"), s->preamble.layout)) {
            best = &options[i];
        }
    }
    return best;
}

/* Goes from the last message to the first. Returns the digest of the reasoning that it restored. */
static qw_digest apply_candidates(search *s) {
    const candidate *all = s->candidates.items;
    const candidate *later = NULL;
    qw_digest restored = {0};
    for (size_t end = s->candidates.count, first = end; end > 0; end = first) {
        while (first > 0 && all[first - 1].message == all[end - 1].message) first--;
        const candidate *chosen = pick(s, all + first, end - first, later ? &later->before : NULL);
        if (!chosen) continue;
        qw_conversation_keep_json(s->conversation, json_object_get(chosen->record));
        qw_reply_record_apply(chosen->record, &s->conversation->messages.items[chosen->message]);
        if (!later) restored = chosen->after;
        if (!later && chosen->message >= s->layout_message)
            s->layout = get_digest(chosen->record, "layout");
        later = chosen;
    }
    return restored;
}

qw_reply_context qw_reply_cache_restore(qw_reply_cache *cache, qw_conversation *c,
                                        qw_record_keys *found) {
    search s = {cache, c, qw_preamble_identify(c), .first_proven = SIZE_MAX};
    qw_digest *prefixes = digest_prefixes(cache, c, s.preamble.system);
    if (c->tools.count == 0) {
        restore_missing_tools(cache, c, prefixes);
        if (c->tools.count > 0) s.preamble = qw_preamble_identify(c);
    }
    s.prefixes = prefixes;
    s.layout = s.preamble.layout;
    find_candidates(&s, found);
    qw_digest restored = apply_candidates(&s);
    if (!qw_digest_equal(s.layout, s.preamble.layout)) {
        qw_preamble_reorder(c, read_layout(cache, c, s.layout));
        s.preamble = qw_preamble_identify(c);
    }
    qw_reply_context context = {prefixes[c->messages.count], s.preamble.tools,
                                toggle(s.sent_reasoning, restored), s.preamble.layout,
                                s.first_proven};
    for (size_t i = 0; i < s.candidates.count; i++) qw_json_free(s.candidates.items[i].record);
    free(s.candidates.items);
    free(prefixes);
    return context;
}

/* --- Recording --- */

static void write_json(const qw_reply_cache *cache, qw_epoch epoch, qw_digest key,
                       const qw_json *json) {
    qw_buf text = {0};
    qw_python_dumps(&text, json);
    qw_store_put_record(cache->store, epoch, key, qw_buf_str(&text));
    qw_buf_free(&text);
}

static void add_layout(const qw_reply_cache *cache, qw_epoch epoch, qw_digest layout,
                       const qw_conversation *c) {
    if (c->tools.count == 0 && qw_conversation_preamble(c) < 2) return;
    qw_digest key = layout_key(cache, layout);
    qw_buf existing = {0};
    if (!qw_store_get_record(cache->store, key, &existing)) {
        qw_json *description = qw_preamble_describe(c);
        write_json(cache, epoch, key, description);
        qw_json_free(description);
    }
    qw_buf_free(&existing);
}

/* Lets a reply without calls prove, by its own id, which tools its conversation had. */
static void add_reply_id(const qw_reply_cache *cache, qw_epoch epoch,
                         const qw_reply_context *context, const char *id) {
    qw_json *record = json_object_new_object();
    qw_json *list = json_object_new_array();
    put_digest(record, "layout", context->layout);
    json_object_array_add(list, record);
    write_json(cache, epoch, id_key(context->messages, qw_str_of(id)), list);
    qw_json_free(list);
}

/* The stored replies under `key`, without any that equals `record`, and with room for one more. */
static qw_json *other_replies(const qw_reply_cache *cache, qw_digest key, const qw_json *record) {
    qw_json *stored = qw_record_read(cache->store, key);
    qw_json *list = json_object_new_array();
    for (size_t i = 0; i < qw_json_length(stored); i++)
        if (!qw_json_equal(qw_json_at(stored, i), record))
            json_object_array_add(list, json_object_get(qw_json_at(stored, i)));
    if (qw_json_length(list) >= MAX_EQUAL_REPLIES) json_object_array_del_idx(list, 0, 1);
    qw_json_free(stored);
    return list;
}

qw_digest qw_reply_cache_add(qw_reply_cache *cache, qw_epoch epoch, const qw_reply_context *context,
                             const qw_conversation *c, const char *id, qw_json *record) {
    put_digest(record, "tools", context->tools);
    put_digest(record, "earlier_reasoning", context->reasoning);
    put_digest(record, "layout", context->layout);
    const qw_json *call = qw_json_at(qw_json_get(record, "calls"), 0);
    qw_digest key =
        call ? id_key(context->messages, qw_json_get_text(call, "id"))
             : text_key(context->messages, context->tools, qw_json_get_text(record, "text"));
    add_layout(cache, epoch, context->layout, c);
    if (!call && c->tools.count > 0) add_reply_id(cache, epoch, context, id);
    pthread_mutex_lock(&cache->lock);
    qw_json *list = other_replies(cache, key, record);
    json_object_array_add(list, json_object_get(record));
    write_json(cache, epoch, key, list);
    pthread_mutex_unlock(&cache->lock);
    qw_json_free(list);
    return key;
}
