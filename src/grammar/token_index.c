#include "grammar/token_index.h"

#include <stdlib.h>

#include "base/utf8.h"

typedef struct {
    qw_str bytes;
    qw_token token;
} entry;

typedef QW_ARRAY(entry) entries;

static int by_bytes(const void *a, const void *b) {
    return qw_str_compare(((const entry *)a)->bytes, ((const entry *)b)->bytes);
}

/* Frees the entries. */
static qw_trie build_trie(entries *list) {
    qw_trie trie = {0};
    size_t path[QW_MAX_TOKEN_BYTES] = {0};
    qw_str last = QW_STR("");
    if (list->items) qsort(list->items, list->count, sizeof *list->items, by_bytes);
    for (size_t i = 0; i < list->count; i++) {
        qw_str bytes = list->items[i].bytes;
        size_t shared = 0; /* Two tokens with the same bytes get a last node each. */
        while (shared < qw_min(last.size, bytes.size - 1) &&
               last.data[shared] == bytes.data[shared])
            shared++;
        for (size_t depth = shared; depth < bytes.size; depth++) {
            path[depth] = trie.count;
            qw_token token = depth + 1 == bytes.size ? list->items[i].token : QW_NO_TOKEN;
            QW_PUSH(&trie, (qw_trie_node){0, token, (uint16_t)depth, (uint8_t)bytes.data[depth]});
        }
        for (size_t depth = 0; depth < bytes.size && trie.items; depth++)
            trie.items[path[depth]].next = (uint32_t)trie.count;
        last = bytes;
    }
    free(list->items);
    return trie;
}

static size_t plain_length(qw_str bytes) {
    for (size_t i = 0; i < bytes.size; i++)
        if ((uint8_t)bytes.data[i] < 0x20 || strchr("\"\\<>", bytes.data[i])) return 0;
    return qw_utf8_valid_prefix(bytes) == bytes.size ? qw_utf8_length(bytes) : 0;
}

qw_token_index *qw_token_index_create(const qw_vocab *vocab) {
    qw_token_index *index = qw_alloc(1, sizeof *index);
    index->lengths = qw_alloc(qw_round_up(vocab->size, 64), sizeof *index->lengths);
    index->plain_bits = qw_alloc(qw_div_up(vocab->size, 64), sizeof *index->plain_bits);
    entries plain = {0};
    entries others = {0};
    for (size_t id = 0; id < vocab->size; id++) {
        entry e = {qw_vocab_piece(vocab, (qw_token)id), (qw_token)id};
        if (vocab->pieces[id].control || e.bytes.size == 0 || e.bytes.size > QW_MAX_TOKEN_BYTES)
            continue;
        size_t length = plain_length(e.bytes);
        index->lengths[id] = (uint8_t)length;
        index->plain_bits[id / 64] |= (uint64_t)(length > 0) << id % 64;
        index->longest_plain = qw_max(index->longest_plain, length);
        QW_PUSH(length > 0 ? &plain : &others, e);
    }
    index->plain = build_trie(&plain);
    index->others = build_trie(&others);
    return index;
}

void qw_token_index_free(qw_token_index *index) {
    if (!index) return;
    free(index->plain.items);
    free(index->others.items);
    free(index->lengths);
    free(index->plain_bits);
    free(index);
}
