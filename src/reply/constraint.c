#include "reply/constraint.h"

#include <stdlib.h>

#include "reply/reply_matcher.h"

struct qw_constraint {
    const qw_vocab *vocab;
    const qw_token_index *index;
    qw_token end_of_turn, end_of_text, end_of_thought;
    qw_reply_matcher matcher;
    qw_reply_cursor cursor;
    bool reasoning;
    qw_value_types value_types;

    /* For the next token. Plain tokens of up to `room` characters fit. A longer one can only fit
     * what the schema spells out, which is all that `tight` takes. */
    qw_mask mask;
    size_t room;
    qw_reply_cursor tight;
    uint64_t *bits;
    size_t bit_words;

    struct {
        qw_reply_cursor cursor;
        qw_matcher_mark mark;
    } path[QW_MAX_TOKEN_BYTES + 1];
};

static bool ends_turn(const qw_constraint *c, qw_token token) {
    return token == c->end_of_turn || token == c->end_of_text;
}

static bool would_take(qw_constraint *c, qw_reply_cursor cursor, qw_str bytes, bool marked) {
    for (size_t i = 0; i < bytes.size; i++)
        if (!qw_reply_take(&c->matcher, &cursor, (uint8_t)bytes.data[i], marked)) return false;
    return bytes.size > 0 && bytes.size <= QW_MAX_TOKEN_BYTES;
}

static bool allows(void *context, qw_token token) {
    qw_constraint *c = context;
    if (c->reasoning) return !ends_turn(c, token);
    size_t length = c->index->lengths[token];
    if (length > 0 && length <= c->room) return true;
    qw_str bytes = qw_vocab_piece(c->vocab, token);
    bool control = c->vocab->pieces[token].control;
    qw_matcher_mark mark = qw_json_matcher_mark(&c->matcher.json);
    bool fits = ends_turn(c, token)
                    ? qw_reply_may_end(&c->matcher, &c->cursor)
                    : (!control || qw_reply_expects_control(&c->cursor, bytes)) &&
                          would_take(c, length > 0 ? c->tight : c->cursor, bytes, control);
    qw_json_matcher_rewind(&c->matcher.json, mark);
    return fits;
}

static void set_bit(qw_constraint *c, qw_token token) {
    c->bits[token / 64] |= (uint64_t)1 << token % 64;
}

static void walk(qw_constraint *c, const qw_trie *trie, const qw_reply_cursor *start) {
    qw_json_matcher *json = &c->matcher.json;
    c->path[0].cursor = *start;
    c->path[0].mark = qw_json_matcher_mark(json);
    for (size_t at = 0; at < trie->count;) {
        qw_trie_node node = trie->items[at];
        qw_reply_cursor *cursor = &c->path[node.depth + 1].cursor;
        *cursor = c->path[node.depth].cursor;
        qw_json_matcher_rewind(json, c->path[node.depth].mark);
        if (!qw_reply_take(&c->matcher, cursor, node.byte, false)) {
            at = node.next;
            continue;
        }
        c->path[node.depth + 1].mark = qw_json_matcher_mark(json);
        if (node.token != QW_NO_TOKEN) set_bit(c, node.token);
        at++;
    }
    qw_json_matcher_rewind(json, c->path[0].mark);
}

static void fill_plain(qw_constraint *c) {
    const qw_token_index *index = c->index;
    if (c->room >= index->longest_plain) {
        memcpy(c->bits, index->plain_bits, c->bit_words * sizeof *c->bits);
        return;
    }
    memset(c->bits, 0, c->bit_words * sizeof *c->bits);
    uint8_t room = (uint8_t)c->room;
    for (size_t group = 0; room > 0 && group < c->bit_words * 8; group++) {
        uint8_t fits[8];
        for (size_t i = 0; i < 8; i++) fits[i] = index->lengths[group * 8 + i] <= room;
        uint64_t bytes = 0;
        memcpy(&bytes, fits, sizeof bytes);
        /* The product gathers the low bit of each byte in its top byte. */
        c->bits[group / 8] |=
            (bytes * 0x0102040810204080U >> 56) << group % 8 * 8 & index->plain_bits[group / 8];
    }
    walk(c, &index->plain, &c->tight);
}

static const uint64_t *fill(void *context) {
    qw_constraint *c = context;
    if (c->reasoning) {
        memset(c->bits, 0xff, c->bit_words * sizeof *c->bits);
    } else {
        fill_plain(c);
        walk(c, &c->index->others, &c->cursor);
    }
    for (size_t i = 0; i < c->vocab->controls.count; i++) {
        qw_token token = c->vocab->controls.items[i];
        c->bits[token / 64] &= ~((uint64_t)1 << token % 64);
        if (allows(c, token)) set_bit(c, token);
    }
    size_t empty = 0;
    while (empty < c->bit_words && !c->bits[empty]) empty++;
    if (empty == c->bit_words) set_bit(c, c->end_of_turn);
    return c->bits;
}

const qw_mask *qw_constraint_mask(qw_constraint *c) {
    c->room = qw_reply_room(&c->cursor);
    c->tight = c->cursor;
    if (c->room > 0) qw_reply_drop_room(&c->tight);
    c->mask = (qw_mask){allows, fill, c, .is_broad = c->reasoning || c->room > 0};
    return &c->mask;
}

static bool take_bytes(qw_constraint *c, qw_str bytes, bool marked) {
    for (size_t i = 0; i < bytes.size; i++) {
        bool was_in_value = qw_reply_is_in_value(&c->cursor);
        if (!qw_reply_take(&c->matcher, &c->cursor, (uint8_t)bytes.data[i], marked)) return false;
        unsigned types = qw_reply_value_types(&c->cursor);
        if (was_in_value)
            c->value_types.items[c->value_types.count - 1] = types;
        else if (qw_reply_is_in_value(&c->cursor))
            QW_PUSH(&c->value_types, types);
        qw_reply_compact(&c->matcher, &c->cursor);
    }
    return true;
}

bool qw_constraint_take(qw_constraint *c, qw_token token) {
    if (ends_turn(c, token)) return allows(c, token);
    if (!c->reasoning)
        return take_bytes(c, qw_vocab_piece(c->vocab, token), c->vocab->pieces[token].control);
    c->reasoning = token != c->end_of_thought;
    return true;
}

bool qw_constraint_take_text(qw_constraint *c, qw_str text) {
    return take_bytes(c, text, false);
}

bool qw_constraint_is_json(const qw_constraint *c) {
    return qw_reply_is_json(&c->cursor);
}

const qw_value_types *qw_constraint_value_types(const qw_constraint *c) {
    return &c->value_types;
}

qw_status qw_constraint_create(const qw_conversation *conversation, const qw_tokenizer *tokenizer,
                               const qw_token_index *index, bool thinking, qw_constraint **out,
                               qw_error *err) {
    *out = NULL;
    qw_token end_of_thought = qw_tokenizer_control(tokenizer, "</think>");
    if (thinking && end_of_thought == QW_NO_TOKEN)
        return QW_FAIL(
            err, QW_UNSUPPORTED,
            "the tokenizer lacks </think>, so output can only be constrained with thinking off");
    qw_constraint *c = qw_alloc(1, sizeof *c);
    c->vocab = &tokenizer->vocab;
    c->index = index;
    c->end_of_turn = qw_tokenizer_control(tokenizer, "<|im_end|>");
    c->end_of_text = qw_tokenizer_control(tokenizer, "<|endoftext|>");
    c->end_of_thought = end_of_thought;
    c->reasoning = thinking;
    c->bit_words = qw_div_up(c->vocab->size, 64);
    c->bits = qw_alloc(c->bit_words, sizeof *c->bits);
    bool marks_calls = qw_tokenizer_control(tokenizer, QW_CALL_START) != QW_NO_TOKEN &&
                       qw_tokenizer_control(tokenizer, QW_CALL_END) != QW_NO_TOKEN;
    qw_status st = qw_reply_matcher_init(&c->matcher, conversation, marks_calls, err);
    if (st != QW_OK) {
        qw_constraint_free(c);
        return st;
    }
    c->cursor = qw_reply_start(&c->matcher, thinking);
    *out = c;
    return QW_OK;
}

void qw_constraint_free(qw_constraint *c) {
    if (!c) return;
    qw_reply_matcher_free(&c->matcher);
    free(c->value_types.items);
    free(c->bits);
    free(c);
}
