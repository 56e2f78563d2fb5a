#include "reply/constraint.h"

#include <stdlib.h>

#include "grammar/plain_mask.h"
#include "reply/reply_matcher.h"

struct qw_constraint {
    const qw_vocab *vocab;
    const qw_token_index *index;
    qw_token end_of_turn, end_of_text, end_of_thought;
    qw_reply_matcher matcher;
    qw_reply_cursor cursor;
    bool reasoning;
    qw_value_types value_types;

    /* For the next token: */
    qw_mask mask;
    qw_open_strings strings;
    bool strings_are_complete; /* No plain token can lead into a string that is not among them. */
    size_t room;               /* Every plain token of up to this many characters fits. */
    qw_plain_masks plain_masks;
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
    bool fits = ends_turn(c, token) ? qw_reply_may_end(&c->matcher, &c->cursor)
                                    : (!control || qw_reply_expects_control(&c->cursor, bytes)) &&
                                          would_take(c, c->cursor, bytes, control);
    qw_json_matcher_rewind(&c->matcher.json, mark);
    return fits;
}

static void set_bit(qw_constraint *c, qw_token token) {
    c->bits[token / 64] |= (uint64_t)1 << token % 64;
}

static void clear_bit(qw_constraint *c, qw_token token) {
    c->bits[token / 64] &= ~((uint64_t)1 << token % 64);
}

/* Runs the matcher over a trie, and sets the bits of the tokens that it takes. With `corrects`, the
 * bits already hold the tokens that fit the open strings, so it skips the subtrees that stay within
 * those strings. */
static void walk(qw_constraint *c, const qw_trie *trie, bool corrects) {
    qw_json_matcher *json = &c->matcher.json;
    bool clears = trie == &c->index->plain && qw_reply_in_doubt(&c->cursor);
    c->path[0].cursor = c->cursor;
    c->path[0].mark = qw_json_matcher_mark(json);
    for (size_t at = 0; at < trie->count;) {
        qw_trie_node node = trie->items[at];
        qw_reply_cursor *cursor = &c->path[node.depth + 1].cursor;
        *cursor = c->path[node.depth].cursor;
        qw_json_matcher_rewind(json, c->path[node.depth].mark);
        if (!qw_reply_take(&c->matcher, cursor, node.byte, false)) {
            for (; clears && at < node.next; at++)
                if (trie->items[at].token != QW_NO_TOKEN) clear_bit(c, trie->items[at].token);
            at = node.next;
            continue;
        }
        c->path[node.depth + 1].mark = qw_json_matcher_mark(json);
        if (node.token != QW_NO_TOKEN) set_bit(c, node.token);
        at = corrects && qw_reply_follows_open_strings(cursor) ? node.next : at + 1;
    }
    qw_json_matcher_rewind(json, c->path[0].mark);
}

static const uint64_t *fill(void *context) {
    qw_constraint *c = context;
    if (c->reasoning) {
        memset(c->bits, 0xff, c->bit_words * sizeof *c->bits);
    } else {
        qw_plain_masks_fill(&c->plain_masks, &c->strings, c->bits);
        if (c->room < c->index->longest_plain) walk(c, &c->index->plain, c->strings_are_complete);
        walk(c, &c->index->others, false);
    }
    for (size_t i = 0; i < c->vocab->controls.count; i++) {
        qw_token token = c->vocab->controls.items[i];
        clear_bit(c, token);
        if (allows(c, token)) set_bit(c, token);
    }
    size_t empty = 0;
    while (empty < c->bit_words && !c->bits[empty]) empty++;
    if (empty == c->bit_words) set_bit(c, c->end_of_turn);
    return c->bits;
}

const qw_mask *qw_constraint_mask(qw_constraint *c) {
    c->strings.count = 0;
    c->strings_are_complete = qw_reply_open_strings(&c->matcher, &c->cursor, &c->strings);
    c->room = qw_reply_in_doubt(&c->cursor) ? 0 : qw_open_strings_room(&c->strings);
    bool is_broad = c->reasoning || qw_open_strings_take_words(&c->strings);
    c->mask = (qw_mask){allows, fill, c, .is_broad = is_broad};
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
        qw_reply_commit(&c->matcher, &c->cursor);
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

bool qw_constraint_is_answer(const qw_constraint *c) {
    return qw_reply_is_answer(&c->cursor);
}

const qw_value_types *qw_constraint_value_types(const qw_constraint *c) {
    return &c->value_types;
}

qw_status qw_constraint_create(const qw_conversation *conversation, const qw_tokenizer *tokenizer,
                               const qw_token_index *index, qw_reply_layout layout,
                               qw_constraint **out, qw_error *err) {
    *out = NULL;
    qw_token end_of_thought = qw_tokenizer_control(tokenizer, "</think>");
    if (layout.after_reasoning && end_of_thought == QW_NO_TOKEN)
        return QW_FAIL(
            err, QW_UNSUPPORTED,
            "the tokenizer lacks </think>, so output can only be constrained with thinking off");
    qw_constraint *c = qw_alloc(1, sizeof *c);
    c->vocab = &tokenizer->vocab;
    c->index = index;
    c->end_of_turn = qw_tokenizer_control(tokenizer, "<|im_end|>");
    c->end_of_text = qw_tokenizer_control(tokenizer, "<|endoftext|>");
    c->end_of_thought = end_of_thought;
    c->reasoning = layout.after_reasoning;
    c->bit_words = qw_div_up(c->vocab->size, 64);
    c->plain_masks = (qw_plain_masks){index, c->bit_words};
    c->bits = qw_alloc(c->bit_words, sizeof *c->bits);
    bool marks_calls = qw_tokenizer_control(tokenizer, QW_CALL_START) != QW_NO_TOKEN &&
                       qw_tokenizer_control(tokenizer, QW_CALL_END) != QW_NO_TOKEN;
    qw_status st = qw_reply_matcher_init(&c->matcher, conversation, layout, marks_calls, err);
    if (st != QW_OK) {
        qw_constraint_free(c);
        return st;
    }
    c->cursor = qw_reply_start(&c->matcher);
    *out = c;
    return QW_OK;
}

void qw_constraint_free(qw_constraint *c) {
    if (!c) return;
    qw_reply_matcher_free(&c->matcher);
    free(c->value_types.items);
    qw_plain_masks_free(&c->plain_masks);
    free(c->strings.items);
    free(c->bits);
    free(c);
}
