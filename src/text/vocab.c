#include "text/vocab.h"

#include <stdlib.h>
#include <xxhash.h>

static size_t table_size(size_t entries) {
    size_t size = 16;
    while (size < 2 * entries) size *= 2;
    return size;
}

static void reserve_merges(qw_vocab *vocab, size_t count) {
    free(vocab->merges);
    vocab->merges_size = table_size(count);
    vocab->merges = qw_alloc(vocab->merges_size, sizeof *vocab->merges);
    for (size_t i = 0; i < vocab->merges_size; i++) vocab->merges[i].left = QW_NO_TOKEN;
}

void qw_vocab_init(qw_vocab *vocab, size_t size, size_t max_merges) {
    *vocab = (qw_vocab){.size = size, .by_text_size = table_size(size)};
    qw_buf_extend(&vocab->text, 0);
    vocab->pieces = qw_alloc(size, sizeof *vocab->pieces);
    vocab->reachable = qw_alloc(size, sizeof *vocab->reachable);
    vocab->by_text = qw_alloc(vocab->by_text_size, sizeof *vocab->by_text);
    reserve_merges(vocab, max_merges);
    for (size_t i = 0; i < vocab->by_text_size; i++) vocab->by_text[i] = QW_NO_TOKEN;
    for (size_t i = 0; i < QW_COUNT(vocab->of_byte); i++) vocab->of_byte[i] = QW_NO_TOKEN;
}

void qw_vocab_free(qw_vocab *vocab) {
    qw_buf_free(&vocab->text);
    free(vocab->pieces);
    free(vocab->controls.items);
    free(vocab->by_text);
    free(vocab->merges);
    free((void *)vocab->reachable);
}

static qw_token *text_slot(const qw_vocab *vocab, qw_str bytes) {
    for (size_t at = XXH3_64bits(bytes.data, bytes.size);; at++) {
        qw_token *slot = &vocab->by_text[at & (vocab->by_text_size - 1)];
        if (*slot == QW_NO_TOKEN || qw_str_equal(qw_vocab_piece(vocab, *slot), bytes)) return slot;
    }
}

static qw_merge *merge_slot(const qw_vocab *vocab, qw_token left, qw_token right) {
    for (size_t at = qw_mix64((uint64_t)left << 32 | (uint32_t)right);; at++) {
        qw_merge *slot = &vocab->merges[at & (vocab->merges_size - 1)];
        if (slot->left == QW_NO_TOKEN || (slot->left == left && slot->right == right)) return slot;
    }
}

static void set_piece(qw_vocab *vocab, qw_token id, qw_str bytes, bool control) {
    vocab->pieces[id] = (qw_piece){(uint32_t)vocab->text.size, (uint32_t)bytes.size, control};
    qw_buf_append(&vocab->text, bytes);
}

void qw_vocab_add(qw_vocab *vocab, qw_token id, qw_str bytes) {
    set_piece(vocab, id, bytes, false);
    *text_slot(vocab, bytes) = id;
    if (bytes.size == 1) vocab->of_byte[(uint8_t)bytes.data[0]] = id;
}

void qw_vocab_add_control(qw_vocab *vocab, qw_token id, qw_str text) {
    set_piece(vocab, id, text, true);
    QW_PUSH(&vocab->controls, id);
    vocab->starts_control[(uint8_t)text.data[0]] = true;
}

bool qw_vocab_add_merge(qw_vocab *vocab, qw_str bytes, size_t split) {
    qw_merge merge = {qw_vocab_find(vocab, qw_str_slice(bytes, 0, split)),
                      qw_vocab_find(vocab, qw_str_from(bytes, split)), qw_vocab_find(vocab, bytes),
                      (uint32_t)vocab->merge_count++};
    if (merge.left == QW_NO_TOKEN || merge.right == QW_NO_TOKEN || merge.result == QW_NO_TOKEN)
        return false;
    *merge_slot(vocab, merge.left, merge.right) = merge;
    return true;
}

void qw_vocab_merge_by_ids(qw_vocab *vocab) {
    QW_ARRAY(qw_merge) merges = {0};
    for (qw_token id = 0; (size_t)id < vocab->size; id++) {
        qw_str bytes = qw_vocab_piece(vocab, id);
        for (size_t split = 1; split < bytes.size && !vocab->pieces[id].control; split++) {
            qw_merge merge = {qw_vocab_find(vocab, qw_str_slice(bytes, 0, split)),
                              qw_vocab_find(vocab, qw_str_from(bytes, split)), id, (uint32_t)id};
            if (merge.left != QW_NO_TOKEN && merge.right != QW_NO_TOKEN) QW_PUSH(&merges, merge);
        }
    }
    reserve_merges(vocab, merges.count);
    for (size_t i = 0; i < merges.count; i++)
        *merge_slot(vocab, merges.items[i].left, merges.items[i].right) = merges.items[i];
    vocab->merge_count = merges.count;
    vocab->takes_whole_words = true;
    free(merges.items);
}

qw_token qw_vocab_find(const qw_vocab *vocab, qw_str bytes) {
    return *text_slot(vocab, bytes);
}

const qw_merge *qw_vocab_merge(const qw_vocab *vocab, qw_token left, qw_token right) {
    const qw_merge *slot = merge_slot(vocab, left, right);
    return slot->left == QW_NO_TOKEN ? NULL : slot;
}
