#include "store/key.h"

#include <stdlib.h>

enum { ESCAPE = 0xff, ESCAPED_BYTE = 0, ESCAPED_CONTROL = 1 };
enum { FIRST_ANCHOR = 32, ANCHOR_SPACING = 1024 };

/* Extends the hash to `offset`. It is weak, and only finds candidates: a restore compares bytes. */
static qw_point advance(const qw_key *key, qw_point point, size_t offset) {
    for (; point.offset < offset; point.offset++) {
        uint64_t rotated = point.hash << 23 | point.hash >> 41;
        point.hash = (rotated + (uint8_t)key->bytes.data[point.offset] + 1) * 0x9e3779b97f4a7c15U;
    }
    return point;
}

qw_key qw_key_make(qw_spelling spelling, uint64_t seed) {
    qw_key key = {.spelling = spelling};
    qw_buf_extend(&key.bytes, 0);
    QW_RESERVE(&key.tokens, 0);
    QW_PUSH(&key.points, (qw_point){0, seed});
    return key;
}

void qw_key_free(qw_key *key) {
    free(key->tokens.items);
    free(key->points.items);
    qw_buf_free(&key->bytes);
    *key = (qw_key){0};
}

static void spell(qw_key *key, qw_token token) {
    bool control = false;
    qw_str piece = {0};
    if (!qw_token_is_image(token))
        piece = key->spelling.piece(key->spelling.context, token, &control);
    if (control || piece.size == 0) {
        char escape[2 + sizeof token] = {(char)ESCAPE, ESCAPED_CONTROL};
        memcpy(escape + 2, &token, sizeof token);
        qw_buf_append(&key->bytes, (qw_str){escape, sizeof escape});
        return;
    }
    char *out = qw_buf_extend(&key->bytes, 2 * piece.size);
    for (size_t i = 0; i < piece.size; i++) {
        *out++ = piece.data[i];
        if ((uint8_t)piece.data[i] == ESCAPE) *out++ = ESCAPED_BYTE;
    }
    qw_buf_truncate(&key->bytes, (size_t)(out - key->bytes.data));
}

void qw_key_append(qw_key *key, const qw_token *tokens, size_t count) {
    qw_tokens_append(&key->tokens, tokens, count);
    QW_RESERVE(&key->points, key->points.count + count);
    for (size_t i = 0; i < count; i++) {
        spell(key, tokens[i]);
        qw_point *last = &key->points.items[key->points.count++ - 1];
        last[1] = advance(key, *last, key->bytes.size);
    }
}

void qw_key_truncate(qw_key *key, size_t tokens) {
    key->tokens.count = tokens;
    key->points.count = tokens + 1;
    qw_buf_truncate(&key->bytes, key->points.items[tokens].offset);
}

size_t qw_key_tokens_within(const qw_key *key, size_t offset) {
    size_t low = 0;
    for (size_t high = key->points.count; high - low > 1;) {
        size_t middle = low + (high - low) / 2;
        if (key->points.items[middle].offset <= offset)
            low = middle;
        else
            high = middle;
    }
    return low;
}

qw_point qw_key_point_at(const qw_key *key, size_t offset) {
    return advance(key, key->points.items[qw_key_tokens_within(key, offset)], offset);
}

bool qw_key_passes(const qw_key *key, qw_point point) {
    return point.offset <= key->bytes.size && qw_key_point_at(key, point.offset).hash == point.hash;
}

size_t qw_key_agreement(const qw_key *key, size_t offset, const qw_key *other) {
    enum { STRIDE = 256 };
    const char *a = key->bytes.data + offset;
    const char *b = other->bytes.data;
    size_t limit = qw_min(key->bytes.size - offset, other->bytes.size);
    size_t same = 0;
    while (same + STRIDE <= limit && memcmp(a + same, b + same, STRIDE) == 0) same += STRIDE;
    while (same < limit && a[same] == b[same]) same++;
    return same;
}

bool qw_key_starts_with(const qw_key *key, const qw_key *prefix) {
    return qw_key_agreement(key, 0, prefix) == prefix->bytes.size;
}

/* 32, 64, ... 1,024, and then every 1,024. */
size_t qw_next_anchor(size_t offset) {
    if (offset >= ANCHOR_SPACING) return qw_round_up(offset + 1, ANCHOR_SPACING);
    size_t anchor = FIRST_ANCHOR;
    while (anchor <= offset) anchor *= 2;
    return anchor;
}

static size_t anchors_up_to(size_t offset) {
    size_t count = offset / ANCHOR_SPACING;
    for (size_t anchor = FIRST_ANCHOR; anchor < ANCHOR_SPACING; anchor *= 2)
        count += anchor <= offset;
    return count;
}

size_t qw_anchors_between(size_t after, size_t up_to) {
    return anchors_up_to(up_to) - anchors_up_to(after);
}
